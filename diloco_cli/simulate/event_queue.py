"""Virtual time."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any


class EventQueue:
    """Holds calls that are due at virtual times, and moves `now` forward as it makes them."""

    def __init__(self) -> None:
        self.now = 0.0
        self._entries: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._serial = itertools.count()

    @property
    def next_time(self) -> float:
        return self._entries[0][0] if self._entries else math.inf

    def at(self, time: float, function: Callable[..., object], *arguments: Any) -> None:
        """Schedules a call for a virtual time. Calls for the same time are made in the order of their scheduling."""
        heapq.heappush(self._entries, (time, next(self._serial), function, arguments))

    def after(self, delay: float, function: Callable[..., object], *arguments: Any) -> None:
        self.at(self.now + delay, function, *arguments)

    def run_next(self) -> None:
        time, _, function, arguments = heapq.heappop(self._entries)
        self.now = max(self.now, time)
        function(*arguments)
