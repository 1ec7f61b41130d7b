"""Tells from an island's steps that it computes wrong numbers.

A figure is out of line if it breaks with the island's own past, and also with most of the other islands. So whatever
happens to all of them, such as harder data, names nobody. The island is faulty once that has held for several steps.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from diloco_cli.protocol.messages import Stepped

_MEMORY_STEPS = 16  # the steps over which an island's own level is averaged
_LOSS_DEVIATIONS = 5  # how many of its usual deviations a loss may rise by

# These bounds are multiples of the usual figure.
_LONGEST_STRIDE = 2.5
_SHORTEST_STRIDE = 1 / 4
_LEAST_DESCENT = 1 / 3
_COLLAPSED_GRADIENT = 1 / 5

_STALE_STEPS = 64  # in these, a momentum of 0.95 forgets all but 4% of a gradient


@dataclass
class _History:
    """One figure of one island."""

    level: float  # the mean of its sound steps
    deviation: float = 0.0  # their mean distance from that
    samples: int = 0
    latest: float = 0.0
    reported_at: int = 0  # the number of its latest report, among those of all islands
    streak: int = 0  # steps in a row that were out of line
    sound_at: int = 0  # the number of its latest sound report

    def learn(self, value: float) -> None:
        """Moves the level and the deviation towards the figure of a sound step."""
        self.samples += 1
        weight = 1 / min(self.samples, _MEMORY_STEPS)
        if self.samples == 1:
            self.level = value
        self.deviation += weight * (abs(value - self.level) - self.deviation)
        self.level += weight * (value - self.level)


class _Check:
    """Watches one figure of every island's steps. A subclass says when that figure is out of line."""

    name: str
    patience = 5  # steps in a row that have to be out of line
    first_level: float  # the level that is assumed until the island has had a sound step
    needs_fresh_witnesses = False  # other islands count only if they have reported since this one was last sound

    def __init__(self) -> None:
        self._histories = defaultdict[str, _History](lambda: _History(self.first_level))
        self._reports = 0

    def objection(self, island: str, value: float, age: int, others: Sequence[str]) -> str | None:
        """Takes the figure of one step, and returns why the island is faulty, if it is.

        `age` counts the island's steps since its optimizer may have been fresh.
        """
        history = self._histories[island]
        self._reports += 1
        history.latest = value
        history.reported_at = self._reports

        if self._breaks_with(history.level, value, history, age):
            since = history.sound_at if self.needs_fresh_witnesses else 0
            witnesses = [self._histories[name] for name in others if self._histories[name].reported_at > since]
            if not witnesses:
                return None
            accusers = [witness for witness in witnesses if self._breaks_with(witness.latest, value, history, age)]
            if 2 * len(accusers) > len(witnesses):
                return self._count_against(history, accusers[0])

        history.streak = 0
        history.sound_at = self._reports
        if math.isfinite(value):
            history.learn(value)
        return None

    def _count_against(self, history: _History, accuser: _History) -> str | None:
        """Counts a step that is out of line, and returns the objection once there have been enough in a row."""
        history.streak += 1
        if history.streak < self.patience:
            return None
        history.streak = 0
        return (
            f"its {self.name} was out of line for {self.patience} steps, "
            f"at last {history.latest:.3g} against another island's {accuser.latest:.3g}"
        )

    def _breaks_with(self, usual: float, value: float, history: _History, age: int) -> bool:
        """Returns whether `value` is too far from `usual`, which is the island's own level or a witness's figure.

        Subclasses negate the sound condition, so that a NaN is out of line.
        """
        raise NotImplementedError


class _Stride(_Check):
    """Watches the root mean square of a step's change to the parameters, in learning rates."""

    name = "stride"
    first_level = 0.0

    def _breaks_with(self, usual: float, value: float, history: _History, age: int) -> bool:
        # Adam's first step has a stride of one, and its next ones shorten only as its average fills up.
        longest = _LONGEST_STRIDE * max(usual, 1 / math.sqrt(age))
        return not _SHORTEST_STRIDE * usual <= value <= longest


class _Descent(_Check):
    """Watches the share of the parameters that move against their gradient, less the share that move with it."""

    name = "descent"
    first_level = 0.1

    def _breaks_with(self, usual: float, value: float, history: _History, age: int) -> bool:
        return usual > 0 and not value >= _LEAST_DESCENT * usual


class _Loss(_Check):
    name = "loss"
    patience = 12  # since a few hard batches are no fault
    first_level = math.inf
    needs_fresh_witnesses = True  # a bad update raises the loss of all, and one of them reports that first

    def __init__(self, max_rise: float) -> None:
        super().__init__()
        self._max_rise = max_rise

    def _breaks_with(self, usual: float, value: float, history: _History, age: int) -> bool:
        margin = max(self._max_rise, _LOSS_DEVIATIONS * history.deviation)
        return math.isfinite(usual) and not value <= usual + margin


class _StaleMomentum:
    """Knows the islands whose momentum is still that of far larger gradients.

    An island that stalls early in a run wakes up to a much better model. It is sound, but for dozens of steps it moves
    as its old gradients say, and so has no descent.
    """

    def __init__(self) -> None:
        self._norms = defaultdict[str, _History](lambda: _History(level=0.0))
        self._steps_left = defaultdict[str, int](int)

    def __contains__(self, island: str) -> bool:
        return self._steps_left[island] > 0

    def stepped(self, island: str, gradient_norm: float) -> None:
        norms = self._norms[island]
        self._steps_left[island] -= 1
        if 0 < gradient_norm < _COLLAPSED_GRADIENT * norms.level:
            self._steps_left[island] = _STALE_STEPS
        if math.isfinite(gradient_norm):
            norms.learn(gradient_norm)


class StepChecks:
    def __init__(self, max_loss_rise: float | None) -> None:
        self._stride = _Stride()
        self._descent = _Descent()
        self._loss = _Loss(max_loss_rise or math.inf)
        self._stale = _StaleMomentum()

    def objection(self, island: str, report: Stepped, age: int, others: Sequence[str]) -> str | None:
        """Gives a step's figures to every check, and returns the first objection, if there is one."""
        self._stale.stepped(island, report.gradient_norm)
        objections = [self._loss.objection(island, report.loss, age, others)]
        if report.movement:
            objections.append(self._stride.objection(island, report.movement.stride, age, others))
        if report.movement and island not in self._stale:
            witnesses = [name for name in others if name not in self._stale]
            objections.append(self._descent.objection(island, report.movement.descent, age, witnesses))
        return next((objection for objection in objections if objection), None)
