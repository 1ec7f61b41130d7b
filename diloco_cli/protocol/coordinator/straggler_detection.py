"""Tells a straggler from a healthy island, and says why it is slow.

An island is compared twice, and never with itself among the others: its step time with those of its own kind, and
its slowdown against its own baseline with everyone's. A pool that is steadily slower passes both.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from diloco_cli.protocol.messages import HostShare, Stepped
from diloco_cli.spec.sections import Stragglers

Cause = Literal["device", "input", "network", "contention"]
WINDOW = 12  # samples
_SAMPLE_SECONDS = 0.08  # shorter steps are pooled, since their times say more about the machine's scheduler
_SAMPLE_SECONDS_ON_SHARED_CORES = 0.5  # it favours one busy process over another for seconds on end
_SLOWDOWN_ON_SHARED_CORES = 2.25  # a healthy process takes twice as long once another is put on its core
_PAUSE_WINDOW = 60
_BASELINE_SAMPLES = 36
_ROUND_TRIPS = 6
_MAD_PER_DEVIATION = 0.6745  # of a normal distribution


class Cost(NamedTuple):
    """Of one whole batch, in seconds."""

    total: float
    input: float
    contention: float
    network: float = 0.0


class Finding(NamedTuple):
    slowdown: float
    is_outlier: bool
    cause: Cause
    host: int | None


class StepTimes:
    """The timings of one incarnation of one island."""

    def __init__(self, kind: str, shares_cores: bool) -> None:
        self.kind = kind
        self._sample_seconds = _SAMPLE_SECONDS_ON_SHARED_CORES if shares_cores else _SAMPLE_SECONDS
        self._pooled: list[Stepped] = []
        self._samples: deque[Cost] = deque(maxlen=_PAUSE_WINDOW)
        self._first: list[Cost] = []
        self._recent: deque[Stepped] = deque(maxlen=_PAUSE_WINDOW)
        self._round_trips: deque[float] = deque(maxlen=_ROUND_TRIPS)
        self._best_round_trip = float("inf")
        self.current: Cost | None = None
        self.baseline: Cost | None = None

    def link_timed(self, seconds: float) -> None:
        self._round_trips.append(seconds)
        self._best_round_trip = min(self._best_round_trip, seconds)

    def stepped(self, report: Stepped) -> bool:
        """Whether there is a new level."""
        if report.timing.is_disturbed:
            return False
        self._recent.append(report)
        self._pooled.append(report)
        if sum(each.seconds for each in self._pooled) < self._sample_seconds:
            return False
        pooled = self._pooled
        self._pooled = []
        costs = [Cost(each.seconds, each.timing.data.seconds, each.timing.stalled.seconds) for each in pooled]
        self._samples.append(_sum(costs, sum(each.share for each in pooled)))
        if len(self._first) < _BASELINE_SAMPLES:
            self._first.append(self._samples[-1])
            self.baseline = _median(self._first)
        if len(self._samples) >= WINDOW:
            self.current = self._current()
        return self.current is not None

    def host_behind(self, cause: Cause) -> int | None:
        """The one that has most often taken longest over that part, weighted by how long."""
        if cause == "network":
            return None
        seconds: dict[int, float] = {}
        for timing in (each.timing for each in self._recent):
            share: HostShare = {"device": timing.compute, "input": timing.data, "contention": timing.stalled}[cause]
            seconds[share.host] = seconds.get(share.host, 0) + share.seconds**2
        return max(seconds, key=seconds.__getitem__)

    def _current(self) -> Cost:
        """A lone long step is a pause. One is forgiven, and the rest are spread over a longer window."""
        samples = list(self._samples)
        calm = list[Cost]()
        pauses = list[Cost]()
        totals = [0.0, *(each.total for each in samples), 0.0]
        for before, sample, after in zip(totals, samples, totals[2:], strict=False):
            (pauses if sample.total > 2 * max(before, after) else calm).append(sample)
        usual = _sum(calm[-WINDOW:], len(calm[-WINDOW:]))
        current = _sum([usual, _sum(sorted(pauses)[:-1], _PAUSE_WINDOW)], 1)
        # The quickest of several, since any one may have queued behind a fragment.
        delay = min(self._round_trips) - self._best_round_trip if self._round_trips else 0.0
        return current._replace(total=current.total + delay, network=delay)


def policy_for(policy: Stragglers, shares_cores: bool) -> Stragglers:
    """Where islands compete for one machine, only a slowdown that its scheduler cannot explain is evidence."""
    least = _SLOWDOWN_ON_SHARED_CORES if shares_cores else 1
    return policy.model_copy(update={"slowdown": max(policy.slowdown, least)})


def examine(times: StepTimes, others: Sequence[StepTimes], policy: Stragglers) -> Finding:
    assert times.current and times.baseline
    current = times.current
    measured = [(each.kind, each.current, each.baseline) for each in others if each.current and each.baseline]
    # An island that has become faster does not make the rest slow.
    slowdowns = [max(1.0, now.total / usual.total) for _, now, usual in measured] or [1.0]
    comparisons = [(*_compare(current.total / times.baseline.total, slowdowns, policy), times.baseline)]
    alike = [now for kind, now, _ in measured if kind == times.kind]
    if alike:
        comparisons.append((*_compare(current.total, [each.total for each in alike], policy), _median(alike)))
    is_outlier, slowdown, reference = max(comparisons)
    excess: dict[Cause, float] = {
        "input": current.input - reference.input,
        "contention": current.contention - reference.contention,
        "network": current.network - reference.network,
    }
    excess["device"] = current.total * (1 - 1 / slowdown) - sum(max(0.0, each) for each in excess.values())
    cause = max(excess, key=excess.__getitem__)
    return Finding(slowdown, is_outlier, cause, times.host_behind(cause) if is_outlier else None)


def _compare(own: float, others: list[float], policy: Stragglers) -> tuple[bool, float]:
    if policy.rule == "sigma":
        center = statistics.fmean(others)
        deviation = statistics.pstdev(others)
    else:
        center = statistics.median(others)
        deviation = statistics.median(abs(each - center) for each in others) / _MAD_PER_DEVIATION
    return own >= policy.slowdown * center and own > center + policy.deviations * deviation, own / center


def _sum(costs: Sequence[Cost], divisor: float) -> Cost:
    return Cost(*(sum(parts) / divisor for parts in zip(Cost(0, 0, 0), *costs, strict=True)))


def _median(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))
