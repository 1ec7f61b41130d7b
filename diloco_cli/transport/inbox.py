"""A bounded queue from the network's threads to a loop."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Inbox(Generic[T]):
    """Holds items up to a total weight. When it is full, `put` waits, and so in turn does the peer."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: list[T] = []
        self._error: Exception | None = None
        self._is_woken = False
        self._weight = 0
        self._closed = False
        self._changed = threading.Condition()

    def put(self, item: T, weight: int = 0) -> None:
        """Adds an item, waiting for room unless it has no weight. A closed inbox drops the item."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or not weight or self._weight < self._capacity)
            if not self._closed:
                self._items.append(item)
                self._weight += weight
                self._changed.notify_all()

    def take(self, timeout: float) -> list[T]:
        """Returns everything that has arrived, waiting up to `timeout` for the first item.

        If a thread from `start` has raised an error, this raises it.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._is_woken, max(0.0, timeout))
            if self._error:
                raise self._error
            items = self._items
            self._items = []
            self._weight = 0
            self._is_woken = False
            self._changed.notify_all()
            return items

    def wake(self) -> None:
        """Ends the loop's wait, even though there is nothing to take."""
        with self._changed:
            self._is_woken = True
            self._changed.notify_all()

    def start(self, job: Callable[[], None]) -> threading.Thread:
        """Runs a job on a new thread. If the job raises an error, the loop's next `take` raises it."""

        def report_errors() -> None:
            try:
                job()
            except Exception as error:
                self._error = error
                self.wake()

        thread = threading.Thread(target=report_errors, name="link", daemon=True)
        thread.start()
        return thread

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
