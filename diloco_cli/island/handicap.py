"""Chaos from within: a host that makes its own devices or input slow."""

import time


class Handicap:
    def __init__(self) -> None:
        self._faults: dict[str, tuple[float, float]] = {}

    def impose(self, kind: str, slowdown: float, seconds: float) -> None:
        self._faults[kind] = slowdown, time.monotonic() + seconds

    def slowdown(self, kind: str) -> float:
        slowdown, until = self._faults.get(kind, (1.0, 0.0))
        return slowdown if time.monotonic() < until else 1.0
