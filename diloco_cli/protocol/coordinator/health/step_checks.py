"""Tells from an island's steps that it computes wrong numbers.

A figure is out of line if it breaks with the island's own past, and also with most of the other islands. So whatever
happens to all of them, such as harder data, names nobody. The island is faulty once that has held for several steps.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from diloco_cli.protocol.messages import Stepped

_MEMORY_STEPS = 16  # over which an island's own level is averaged
_LONGEST_STRIDE = 2.5
_SHORTEST_STRIDE = 1 / 4
_LEAST_DESCENT = 1 / 3  # as multiples of the usual one
_LOSS_DEVIATIONS = 5


@dataclass
class _History:
    """One figure of one island."""

    level: float  # the mean of its sound steps
    deviation: float = 0.0  # their mean distance from that
    samples: int = 0
    latest: float = 0.0
    reported_at: int = 0  # in the order of all reports
    streak: int = 0  # of steps that were out of line
    sound_at: int = 0  # when it last was sound

    def learn(self, value: float) -> None:
        self.samples += 1
        weight = 1 / min(self.samples, _MEMORY_STEPS)
        if self.samples == 1:
            self.level = value
        self.deviation += weight * (abs(value - self.level) - self.deviation)
        self.level += weight * (value - self.level)


class _Check:
    name: str
    patience = 5  # steps in a row
    first_level: float  # which is assumed until the island has had a sound step
    needs_fresh_witnesses = False

    def __init__(self) -> None:
        self._histories = defaultdict[str, _History](lambda: _History(self.first_level))
        self._reports = 0

    def objection(self, island: str, value: float, age: int, others: Sequence[str]) -> str | None:
        """Takes the figure of one step. `age` counts the island's steps since its optimizer may have been fresh."""
        own = self._histories[island]
        self._reports += 1
        own.latest = value
        own.reported_at = self._reports
        if self._breaks_with(own.level, value, own, age):
            since = own.sound_at if self.needs_fresh_witnesses else 0
            witnesses = [self._histories[name] for name in others if self._histories[name].reported_at > since]
            if not witnesses:
                return None
            accusers = [other for other in witnesses if self._breaks_with(other.latest, value, own, age)]
            if 2 * len(accusers) > len(witnesses):
                own.streak += 1
                return self._verdict(own, accusers[0]) if own.streak >= self.patience else None
        own.streak = 0
        own.sound_at = self._reports
        if math.isfinite(value):
            own.learn(value)
        return None

    def _verdict(self, own: _History, accuser: _History) -> str:
        own.streak = 0
        return (
            f"its {self.name} was out of line for {self.patience} steps, "
            f"at last {own.latest:.3g} against another island's {accuser.latest:.3g}"
        )

    def _breaks_with(self, usual: float, value: float, own: _History, age: int) -> bool:
        raise NotImplementedError


class _Stride(_Check):
    name = "stride"
    first_level = 0.0

    def _breaks_with(self, usual: float, value: float, own: _History, age: int) -> bool:
        # Adam's first step has a stride of one, and its next ones shorten only as its average fills up.
        longest = _LONGEST_STRIDE * max(usual, 1 / math.sqrt(age))
        return not _SHORTEST_STRIDE * usual <= value <= longest


class _Descent(_Check):
    name = "descent"
    first_level = 0.1

    def _breaks_with(self, usual: float, value: float, own: _History, age: int) -> bool:
        return usual > 0 and not value >= _LEAST_DESCENT * usual


class _Loss(_Check):
    name = "loss"
    patience = 12  # since a few hard batches are no fault
    first_level = math.inf
    needs_fresh_witnesses = True  # a bad update raises the loss of all, and one of them reports that first

    def __init__(self, max_rise: float) -> None:
        super().__init__()
        self._max_rise = max_rise

    def _breaks_with(self, usual: float, value: float, own: _History, age: int) -> bool:
        margin = max(self._max_rise, _LOSS_DEVIATIONS * own.deviation)
        return math.isfinite(usual) and not value <= usual + margin


class StepChecks:
    def __init__(self, max_loss_rise: float | None) -> None:
        self._stride = _Stride()
        self._descent = _Descent()
        self._loss = _Loss(max_loss_rise or math.inf)

    def objection(self, island: str, report: Stepped, age: int, others: Sequence[str]) -> str | None:
        figures: list[tuple[_Check, float]] = [(self._loss, report.loss)]
        if report.movement:
            figures += [(self._stride, report.movement.stride), (self._descent, report.movement.descent)]
        objections = [check.objection(island, value, age, others) for check, value in figures]
        return next(filter(None, objections), None)
