"""Bounded queues between a process's main loop and its network threads."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from diloco_cli.sync.messages import Heartbeat
from diloco_cli.transport.wire import Message, Sizes, to_chunks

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


class Outbox:
    """What waits to be sent on one connection. `send` never waits: a peer that falls too far behind is cut off."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._items: deque[tuple[Message, Callable[[], Message] | None]] = deque()
        self._weight = 0
        self._closed = False
        self._changed = threading.Condition()
        self.overflowed = False
        self.payloads = 0  # queued or on their way out

    def send(self, message: Message, complete: Callable[[], Message] | None = None) -> None:
        """If given, `complete` makes the message to send. It runs on the network thread, and may wait for a device."""
        with self._changed:
            if self._closed:
                return
            if self._weight + self._sizes.weight(message) > self._sizes.backlog:
                self.overflowed = self._closed = True
                self._items.clear()
            else:
                self._items.append((message, complete))
                self._count(message, +1)
            self._changed.notify()

    def close(self) -> None:
        """Ends the stream after what is already queued."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def chunks(self, heartbeat_seconds: float | None = None) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._items or self._closed, heartbeat_seconds)
                if self._closed and not self._items:
                    return
                is_idle = not self._items
            yield from to_chunks([Heartbeat()] if is_idle else self._drain())

    def _drain(self) -> Iterator[Message]:
        while True:
            with self._changed:
                if not self._items:
                    return
                message, complete = self._items.popleft()
            yield complete() if complete else message
            with self._changed:
                self._count(message, -1)

    def _count(self, message: Message, sign: int) -> None:
        self._weight += sign * self._sizes.weight(message)
        self.payloads += sign * bool(self._sizes.payload(message))
