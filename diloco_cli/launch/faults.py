"""Which faults strike when. The same seed gives the same schedule."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

from diloco_cli.spec.sections import Chaos, Fault, FaultKind


class Strike(NamedTuple):
    kind: FaultKind
    target: str  # an island's name, or "syncer"
    seconds: float
    planned: dict[str, Any] | None = None  # its entry in `chaos.faults`


class Moment(NamedTuple):
    seconds: float  # since the first step
    step: int  # of the island that is furthest on
    share: float  # of the budget


class Schedule:
    def __init__(self, chaos: Chaos, seed: int, islands: Sequence[str], struck: Sequence[dict[str, Any]] = ()) -> None:
        """Planned faults that `struck` before a resume do not strike again."""
        self._chaos, self._islands = chaos, islands
        self._random = random.Random(seed)
        self._pending = [(fault, self._strike(fault)) for fault in chaos.faults if fault.model_dump() not in struck]
        self._kinds: list[FaultKind] = []
        self._next_random = self._gap()

    @property
    def touches_connections(self) -> bool:
        return bool(self._chaos.every_seconds) or any(fault.kind in ("cut", "mute") for fault in self._chaos.faults)

    def due(self, moment: Moment) -> Iterator[Strike]:
        for fault, strike in list(self._pending):
            marks = zip((fault.at_seconds, fault.at_step, fault.at_share), moment, strict=True)
            if any(mark is not None and reached >= mark for mark, reached in marks):
                self._pending.remove((fault, strike))
                yield strike
        while moment.seconds >= self._next_random:
            # Dealt from a shuffled deck, so that a short storm already has every kind.
            self._kinds = self._kinds or self._random.sample(get_args(FaultKind), len(get_args(FaultKind)))
            yield Strike(self._kinds.pop(), self._random.choice([*self._islands, "syncer"]), self._chaos.seconds)
            self._next_random += self._gap()

    def _strike(self, fault: Fault) -> Strike:
        target = self._random.choice(self._islands) if fault.target == "island" else fault.target
        return Strike(fault.kind, target, fault.seconds or self._chaos.seconds, fault.model_dump())

    def _gap(self) -> float:
        mean = self._chaos.every_seconds
        return self._random.expovariate(1 / mean) if mean else float("inf")
