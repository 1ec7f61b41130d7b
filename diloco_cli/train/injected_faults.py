"""Chaos that makes a host's own devices or input slow, or its numbers wrong."""

import time

from diloco_cli.spec.faults import Corruption, Injection
from diloco_cli.spec.sections import Chaos


class InjectedFaults:
    """Holds the faults that have been imposed on this host, each until its time is up."""

    def __init__(self, chaos: Chaos) -> None:
        self._chaos = chaos
        self._faults: dict[str, tuple[Injection, float]] = {}  # by kind, each with its end

    @property
    def corruption(self) -> Corruption | None:
        """The corruption that is in force, if there is one."""
        corruptions = (injection.corruption for injection in self._in_force())
        return next(filter(None, corruptions), None)

    def impose(self, injection: Injection) -> None:
        self._faults = self._faults | {injection.kind: (injection, time.monotonic() + injection.seconds)}

    def delay(self, kind: str, usual_seconds: float) -> None:
        """Sleeps while a fault of this kind is in force, so that work of `usual_seconds` takes as long as it says."""
        for injection in self._in_force():
            if injection.kind == kind:
                time.sleep((injection.slowdown(self._chaos) - 1) * usual_seconds)

    def _in_force(self) -> list[Injection]:
        return [injection for injection, end in self._faults.values() if time.monotonic() < end]
