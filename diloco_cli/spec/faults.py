"""Which faults are injected when. The same seed gives the same schedule."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import Chaos, CorruptionKind, Fault, FaultKind

OF_LINKS = "cut", "mute", "slow_link"
OF_NUMBERS: tuple[CorruptionKind, ...] = get_args(CorruptionKind)
FROM_WITHIN = "slow_compute", "slow_input", *OF_NUMBERS  # which an island's host does to itself
_USUAL_FACTORS = {"scale": 10, "negate": 1, "scramble": 1, "noise": 10}


class Corruption(NamedTuple):
    kind: CorruptionKind
    factor: float


class Injection(NamedTuple):
    kind: FaultKind
    target: str  # an island's name, or "syncer"
    host: int
    seconds: float
    planned: dict[str, Any] | None = None  # its entry in `chaos.faults`

    def for_the_record(self, spec: RunSpec) -> dict[str, Any]:
        has_hosts = any(each.name == self.target and each.shape.hosts > 1 for each in spec.islands)
        return self._asdict() | {
            "host": self.host if has_hosts and self.kind not in (*OF_LINKS, *OF_NUMBERS) else None,
            "seconds": None if self.kind in ("kill", "preempt") else self.seconds,
        }

    def slowdown(self, chaos: Chaos) -> float:
        return (self.planned or {}).get("slowdown") or chaos.slowdown

    @property
    def corruption(self) -> Corruption | None:
        if self.kind not in OF_NUMBERS:
            return None
        return Corruption(self.kind, (self.planned or {}).get("factor") or _USUAL_FACTORS[self.kind])


def corrupts_steps(chaos: Chaos) -> bool:
    return any(fault.kind in OF_NUMBERS for fault in chaos.faults)


class RunPosition(NamedTuple):
    seconds: float  # of training
    step: int  # of the island that is furthest on
    share: float  # of the budget


class Schedule:
    def __init__(self, spec: RunSpec, injected: Sequence[dict[str, Any]] = (), since: float = 0.0) -> None:
        """Planned faults in `injected` are not injected again. Random ones begin `since` those seconds."""
        self._chaos = spec.chaos
        self._random = random.Random(spec.seed)
        self._hosts = {island.name: island.shape.hosts for island in spec.islands}
        self._islands = list(self._hosts)[: spec.active_slots]
        self._targets = [*self._islands, *spec.syncers]
        self._possible: list[FaultKind] = ["kill", "preempt", "freeze", "slow"]
        self._possible += ["cut", "mute"] if spec.method.has_syncer else []
        planned = [(fault, self._aimed(fault)) for fault in spec.chaos.faults]
        self._pending = [(fault, injection) for fault, injection in planned if not _is_among(injection, injected)]
        self._kinds: list[FaultKind] = []
        self._next_random = since + self._gap()

    @property
    def touches_connections(self) -> bool:
        at_random = self._possible if self._chaos.every_seconds else []
        return not set(OF_LINKS).isdisjoint([*at_random, *(fault.kind for fault in self._chaos.faults)])

    @property
    def pending(self) -> list[Injection]:
        """The planned faults that have yet to be injected."""
        return [injection for _, injection in self._pending]

    def due(self, position: RunPosition) -> Iterator[Injection]:
        for fault, injection in list(self._pending):
            marks = zip((fault.at_seconds, fault.at_step, fault.at_share), position, strict=True)
            if any(mark is not None and reached >= mark for mark, reached in marks):
                self._pending.remove((fault, injection))
                yield injection
        while position.seconds >= self._next_random:
            # Dealt from a shuffled deck, so that a short storm already has every kind.
            self._kinds = self._kinds or self._random.sample(self._possible, len(self._possible))
            kind = self._kinds.pop()
            target = self._random.choice(self._targets)
            yield Injection(kind, target, self._any_host(target), self._chaos.seconds)
            self._next_random += self._gap()

    def _aimed(self, fault: Fault) -> Injection:
        target = self._random.choice(self._islands) if fault.target == "island" else fault.target
        host = self._any_host(target) if fault.host is None else fault.host
        if fault.kind in OF_NUMBERS:  # the first host announces each step to the others
            host = 0
        return Injection(fault.kind, target, host, fault.seconds or self._chaos.seconds, fault.model_dump())

    def _any_host(self, target: str) -> int:
        hosts = self._hosts.get(target, 1)
        return self._random.randrange(hosts) if hosts > 1 else 0

    def _gap(self) -> float:
        mean = self._chaos.every_seconds
        return self._random.expovariate(1 / mean) if mean else float("inf")


def _is_among(injection: Injection, recorded: Sequence[dict[str, Any]]) -> bool:
    """What an earlier version recorded may lack keys."""
    return any(each.items() <= (injection.planned or {}).items() for each in recorded)
