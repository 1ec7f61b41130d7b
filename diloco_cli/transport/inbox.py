"""A bounded queue from the network's threads to a loop."""

import threading
from typing import Generic, TypeVar

T = TypeVar("T")


class Inbox(Generic[T]):
    """When it is full, `put` waits, and so in turn does the peer."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: list[T] = []
        self._weight = 0
        self._closed = False
        self._changed = threading.Condition()

    def put(self, item: T, weight: int = 0) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or not weight or self._weight < self._capacity)
            if not self._closed:
                self._items.append(item)
                self._weight += weight
                self._changed.notify_all()

    def take(self, timeout: float) -> list[T]:
        """Everything that has arrived, waiting up to `timeout` for the first."""
        with self._changed:
            self._changed.wait_for(lambda: self._items, max(0.0, timeout))
            items, self._items, self._weight = self._items, [], 0
            self._changed.notify_all()
            return items

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
