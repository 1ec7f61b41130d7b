"""Tells from the training and held-out losses when the global model has diverged, and decides what is then done."""

import math
import statistics

from msgspec.structs import replace

from diloco_cli.protocol.actions import RollBack, Stop
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import CoordinatorState, LossRecord

WINDOW_STEPS = 16  # a window holds this many steps for each island
_RECENT_LEVELS = 8


class LossWatch:
    """Watches the level of the training loss, and the held-out loss, for a rise.

    A level is the median over a window of steps. Neither one hard batch nor one bad island among several moves it.
    """

    def __init__(self, settings: ProtocolSettings, islands: int, state: CoordinatorState) -> None:
        self._max_rise = settings.failure.max_loss_rise
        self._epoch_tokens = settings.epoch_tokens
        self._starts_from_seed = settings.starts_from_seed
        self._window_size = WINDOW_STEPS * islands
        self._record = state.losses or LossRecord(state.tokens)
        self._window: list[float] = []
        self._window_began = state.tokens  # in the run's tokens
        self.finding: str | None = None  # the divergence that the last whole window showed, if any

    @property
    def good_tokens(self) -> int:
        return self._record.good_tokens

    def stepped(self, loss: float, tokens: int) -> bool:
        """Takes a step's loss, and returns whether that has just revealed a divergence, which `finding` describes."""
        self._window.append(loss if math.isfinite(loss) else math.inf)
        if len(self._window) < self._window_size:
            return False
        level = statistics.median_low(self._window)
        had_diverged = bool(self.finding)
        self.finding = self._objection(level)
        if not self.finding:
            self._note_good_window(level)
        self._window = []
        self._window_began = tokens
        return bool(self.finding) and not had_diverged

    def _note_good_window(self, level: float) -> None:
        record = self._record
        levels = (*record.recent_levels, level)[-_RECENT_LEVELS:]
        lowest = statistics.median(levels)
        if record.lowest is not None:
            lowest = min(lowest, record.lowest)
        # Only the window's start is vouched for, since its end may be the start of a rise.
        good_tokens = max(record.good_tokens, self._window_began)
        self._record = replace(record, good_tokens=good_tokens, recent_levels=levels, lowest=lowest)

    def record(self, last_tokens: int | None = None) -> LossRecord:
        """Returns the record to store in a checkpoint. `last_tokens` is given if that is the run's last one.

        No later window will vouch for the last checkpoint, so the steps of the unfinished window have to.
        """
        if not last_tokens or self.finding:
            return self._record
        if self._window and self._objection(statistics.median_low(self._window)):
            return self._record
        return replace(self._record, good_tokens=last_tokens)

    def evaluated(self, loss: float, tokens: int) -> str | None:
        """Returns the divergence that a held-out loss shows, if any."""
        best = self._record.best_held_out
        if not math.isfinite(loss):
            return f"the held-out loss is {loss}"
        if self._starts_from_seed and self._level is None:
            return None  # a random model's first steps swing its loss by nats, and it has nothing to lose yet
        if best is None or loss < best:
            self._record = replace(self._record, best_held_out=loss, level_at_best=self._level)
        elif self._max_rise and loss > best + self._max_rise and not self._is_overfitting(tokens):
            return f"the held-out loss rose from {best:.2f} to {loss:.2f}"
        return None

    @property
    def _level(self) -> float | None:
        """The level of the latest good window, if there has been one."""
        levels = self._record.recent_levels
        return levels[-1] if levels else None

    def _is_overfitting(self, tokens: int) -> bool:
        """Returns whether the data repeats while the training loss falls. A rollback would not help with that."""
        level_at_best = self._record.level_at_best
        has_fallen = level_at_best is None or (self._level or 0) < level_at_best
        return tokens > self._epoch_tokens and has_fallen

    def _objection(self, level: float) -> str | None:
        """Returns why a level of the training loss shows a divergence, or None if it does not."""
        lowest = self._record.lowest
        if level == math.inf:
            return "the training loss is not finite"
        if self._max_rise is None or lowest is None or level <= lowest + self._max_rise:
            return None
        return f"the training loss rose from {lowest:.2f} to {level:.2f}"


class DivergencePolicy:
    """Decides what a divergence leads to. `method=data_parallel` uses it too."""

    def __init__(self, settings: ProtocolSettings, islands: int, state: CoordinatorState, rollbacks: int) -> None:
        self.watch = LossWatch(settings, islands, state)
        self._limit = settings.failure.max_rollbacks
        self._may_roll_back = rollbacks < self._limit

    def response(self, reason: str, frontier: int) -> RollBack | Stop:
        """Returns a rollback that skips the data below block `frontier`, or a failure if no rollback is left."""
        if self._may_roll_back:
            return RollBack(reason, self.watch.good_tokens, frontier)
        reason = f"training diverged: {reason}, and failure.max_rollbacks={self._limit} allows no further rollback"
        return Stop("failed", reason, save=False, good_tokens=self.watch.good_tokens)
