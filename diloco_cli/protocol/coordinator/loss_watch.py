"""Tells from the training loss when the global model has diverged, and decides what is then done."""

import math
import statistics

from diloco_cli.protocol.actions import Record, RollBack, Stop
from diloco_cli.protocol.state import CoordinatorState, LossRecord
from diloco_cli.spec.sections import Failure

WINDOW_STEPS = 16  # of each island
_RECENT_LEVELS = 8


class LossWatch:
    """A level is the median of a window, which neither one hard batch nor one bad island among several moves."""

    def __init__(self, max_rise: float | None, islands: int, state: CoordinatorState) -> None:
        self._max_rise, self._size = max_rise, WINDOW_STEPS * islands
        self._record = state.losses or LossRecord(state.tokens)
        self._window: list[float] = []
        self._window_began = state.tokens
        self.finding: str | None = None  # of the last whole window

    @property
    def good_tokens(self) -> int:
        return self._record.good_tokens

    def stepped(self, loss: float, tokens: int) -> bool:
        """Returns whether it has just found a divergence."""
        self._window.append(loss if math.isfinite(loss) else math.inf)
        if len(self._window) < self._size:
            return False
        level, record, earlier = statistics.median_low(self._window), self._record, self.finding
        self.finding = self._objection(level)
        if not self.finding:
            levels = (*record.recent_levels, level)[-_RECENT_LEVELS:]
            lowest = min(statistics.median(levels), math.inf if record.lowest is None else record.lowest)
            # The end of a good window may be the start of a rise.
            self._record = LossRecord(max(record.good_tokens, self._window_began), levels, lowest)
        self._window, self._window_began = [], tokens
        return bool(self.finding and not earlier)

    def record(self, last_tokens: int | None = None) -> LossRecord:
        """No later window will vouch for a run's last checkpoint, so the steps that there are have to."""
        is_level = not (self.finding or (self._window and self._objection(statistics.median_low(self._window))))
        record = self._record
        return LossRecord(last_tokens, record.recent_levels, record.lowest) if last_tokens and is_level else record

    def _objection(self, level: float) -> str | None:
        lowest = self._record.lowest
        if level == math.inf:
            return "the training loss is not finite"
        if self._max_rise is None or lowest is None or level <= lowest + self._max_rise:
            return None
        return f"the training loss rose from {lowest:.2f} to {level:.2f}"


class DivergencePolicy:
    """What a divergence leads to. `method=data_parallel` follows it too."""

    def __init__(self, failure: Failure, islands: int, state: CoordinatorState, rollbacks: int) -> None:
        self.watch = LossWatch(failure.max_loss_rise, islands, state)
        self._may_roll_back, self._limit = rollbacks < failure.max_rollbacks, failure.max_rollbacks

    def response(self, reason: str, frontier: int, is_fatal: bool) -> RollBack | Stop | Record:
        """A loss that is only high may yet recover, and the last good checkpoint is kept meanwhile."""
        if self._may_roll_back:
            return RollBack(reason, self.watch.good_tokens, frontier)
        if is_fatal:
            return Stop("failed", f"training diverged: {reason}", save=False)
        message = f"{reason}. Training goes on, since failure.max_rollbacks={self._limit} allows no further rollback"
        return Record("warning", {"message": message, "has_diverged": True})
