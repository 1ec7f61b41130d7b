"""Which faults are injected when. The same seed gives the same schedule."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import Chaos, CorruptionKind, Fault, FaultKind

# Kinds of fault, by what they affect.
OF_LINKS = "cut", "mute", "slow_link"
OF_NUMBERS: tuple[CorruptionKind, ...] = get_args(CorruptionKind)
FROM_WITHIN = "slow_compute", "slow_input", *OF_NUMBERS  # an island's host injects these into itself
_USUAL_FACTORS = {"scale": 10, "negate": 1, "scramble": 1, "noise": 10}


class Corruption(NamedTuple):
    """A fault that makes the numbers of an island's steps wrong."""

    kind: CorruptionKind
    factor: float


class Injection(NamedTuple):
    """A fault whose target and host have been chosen."""

    kind: FaultKind
    target: str  # an island's name, or "syncer"
    host: int
    seconds: float
    planned: dict[str, Any] | None = None  # its entry in `chaos.faults`; None for a random fault

    def for_the_record(self, spec: RunSpec) -> dict[str, Any]:
        """Returns the fields of the fault's event. The host and the seconds are None where they mean nothing."""
        has_several_hosts = any(island.name == self.target and island.shape.hosts > 1 for island in spec.islands)
        affects_whole_island = self.kind in (*OF_LINKS, *OF_NUMBERS)
        return self._asdict() | {
            "host": self.host if has_several_hosts and not affects_whole_island else None,
            "seconds": None if self.kind in ("kill", "preempt") else self.seconds,
        }

    def slowdown(self, chaos: Chaos) -> float:
        """Returns how many times slower the fault makes its target: its own figure, or else `chaos.slowdown`."""
        return (self.planned or {}).get("slowdown") or chaos.slowdown

    @property
    def corruption(self) -> Corruption | None:
        if self.kind not in OF_NUMBERS:
            return None
        planned_factor = (self.planned or {}).get("factor")
        return Corruption(self.kind, planned_factor or _USUAL_FACTORS[self.kind])


def corrupts_steps(chaos: Chaos) -> bool:
    return any(fault.kind in OF_NUMBERS for fault in chaos.faults)


class RunPosition(NamedTuple):
    """A run's progress, in each of the units that a fault can be planned in."""

    seconds: float  # of training
    step: int  # of the island that is furthest on
    share: float  # of the budget


class Schedule:
    """Says when the planned faults and the random ones are due."""

    def __init__(self, spec: RunSpec, injected: Sequence[dict[str, Any]] = (), since: float = 0.0) -> None:
        """Leaves out the planned faults that are already `injected`, and starts random ones at the time `since`."""
        self._chaos = spec.chaos
        self._random = random.Random(spec.seed)
        self._hosts = {island.name: island.shape.hosts for island in spec.islands}
        self._islands = list(self._hosts)[: spec.active_slots]
        self._targets = [*self._islands, *spec.syncers]
        self._random_kinds: list[FaultKind] = ["kill", "preempt", "freeze", "slow"]
        if spec.method.has_syncer:
            self._random_kinds += ["cut", "mute"]
        planned = [(fault, self._aimed(fault)) for fault in spec.chaos.faults]
        self._pending = [(fault, injection) for fault, injection in planned if not _is_among(injection, injected)]
        self._deck: list[FaultKind] = []
        self._next_random = since + self._gap()

    @property
    def touches_connections(self) -> bool:
        """Whether any fault, planned or random, may affect a link."""
        kinds = {fault.kind for fault in self._chaos.faults}
        if self._chaos.every_seconds:
            kinds.update(self._random_kinds)
        return not kinds.isdisjoint(OF_LINKS)

    @property
    def pending(self) -> list[Injection]:
        """The planned faults that have yet to be injected."""
        return [injection for _, injection in self._pending]

    def due(self, position: RunPosition) -> Iterator[Injection]:
        """Yields the faults that have become due by this position, each of them once."""
        for fault, injection in list(self._pending):
            marks = zip((fault.at_seconds, fault.at_step, fault.at_share), position, strict=True)
            if any(mark is not None and reached >= mark for mark, reached in marks):
                self._pending.remove((fault, injection))
                yield injection
        while position.seconds >= self._next_random:
            # Kinds are dealt from a shuffled deck, so that a short storm already has every kind.
            if not self._deck:
                self._deck = self._random.sample(self._random_kinds, len(self._random_kinds))
            kind = self._deck.pop()
            target = self._random.choice(self._targets)
            yield Injection(kind, target, self._any_host(target), self._chaos.seconds)
            self._next_random += self._gap()

    def _aimed(self, fault: Fault) -> Injection:
        """Returns a planned fault with its target and host, which are drawn at random where it leaves them open."""
        target = self._random.choice(self._islands) if fault.target == "island" else fault.target
        host = self._any_host(target) if fault.host is None else fault.host
        if fault.kind in OF_NUMBERS:  # the first host announces each step to the others
            host = 0
        return Injection(fault.kind, target, host, fault.seconds or self._chaos.seconds, fault.model_dump())

    def _any_host(self, target: str) -> int:
        hosts = self._hosts.get(target, 1)
        return self._random.randrange(hosts) if hosts > 1 else 0

    def _gap(self) -> float:
        """Draws the seconds until the next random fault."""
        mean = self._chaos.every_seconds
        return self._random.expovariate(1 / mean) if mean else float("inf")


def _is_among(injection: Injection, recorded: Sequence[dict[str, Any]]) -> bool:
    """Returns whether a planned fault is one of the recorded entries. Those of an earlier version may lack keys."""
    planned = injection.planned or {}
    return any(entry.items() <= planned.items() for entry in recorded)
