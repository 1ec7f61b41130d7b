"""Tells a straggler from a healthy island, and says why it is slow.

An island is compared with the other islands in two ways. Its step time is compared with those of islands of its own
kind. Its slowdown since its own first steps is compared with the slowdowns of all the others. A pool that is steadily
slower than the rest passes both tests.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from diloco_cli.protocol.messages import HostShare, Stepped
from diloco_cli.spec.sections import Stragglers

Cause = Literal["device", "input", "network", "contention"]
WINDOW = 12  # the samples over which the current step time is averaged
_SAMPLE_SECONDS = 0.08  # shorter steps are pooled, since their times say more about the machine's scheduler
_SAMPLE_SECONDS_ON_SHARED_CORES = 0.5  # a scheduler favours one busy process over another for seconds on end
_SLOWDOWN_ON_SHARED_CORES = 2.25  # a healthy process takes twice as long once another is put on its core
_PAUSE_WINDOW = 60  # the samples over which pauses are spread
_BASELINE_SAMPLES = 36
_ROUND_TRIPS = 6
_MAD_PER_DEVIATION = 0.6745  # a normal distribution's median absolute deviation, in standard deviations


class Cost(NamedTuple):
    """The seconds that one whole batch takes in total, and how many of them each cause accounts for."""

    total: float
    input: float
    contention: float
    network: float = 0.0


class Finding(NamedTuple):
    """How an island's speed compares with the others'."""

    slowdown: float  # how many times slower it is
    is_outlier: bool
    cause: Cause
    host: int | None  # the one that is most to blame


class _Comparison(NamedTuple):
    """One test of an island. The fields are ordered so that the worst outcome is the greatest."""

    is_outlier: bool
    slowdown: float
    reference: Cost  # what its steps would be expected to cost


class StepTimes:
    """The timings of one incarnation of one island."""

    def __init__(self, kind: str, shares_cores: bool) -> None:
        self.kind = kind
        self._sample_seconds = _SAMPLE_SECONDS_ON_SHARED_CORES if shares_cores else _SAMPLE_SECONDS
        self._pooled: list[Stepped] = []  # the steps of the next sample
        self._samples: deque[Cost] = deque(maxlen=_PAUSE_WINDOW)
        self._first: list[Cost] = []  # the samples of the baseline
        self._recent: deque[Stepped] = deque(maxlen=_PAUSE_WINDOW)
        self._round_trips: deque[float] = deque(maxlen=_ROUND_TRIPS)
        self._best_round_trip = float("inf")
        self.current: Cost | None = None
        self.baseline: Cost | None = None

    def link_timed(self, seconds: float) -> None:
        self._round_trips.append(seconds)
        self._best_round_trip = min(self._best_round_trip, seconds)

    def stepped(self, report: Stepped) -> bool:
        """Takes a step's timing, and returns whether that has updated `current`."""
        if report.timing.is_disturbed:
            return False
        self._recent.append(report)
        self._pooled.append(report)
        if sum(step.seconds for step in self._pooled) < self._sample_seconds:
            return False

        costs = [Cost(step.seconds, step.timing.data.seconds, step.timing.stalled.seconds) for step in self._pooled]
        batches = sum(step.share for step in self._pooled)
        sample = _sum(costs, divisor=batches)
        self._pooled = []
        self._samples.append(sample)
        if len(self._first) < _BASELINE_SAMPLES:
            self._first.append(sample)
            self.baseline = _median(self._first)
        if len(self._samples) >= WINDOW:
            self.current = self._current()
        return self.current is not None

    def host_behind(self, cause: Cause) -> int | None:
        """Returns the host that was most often the slowest in that part of a step, weighted by how long it took."""
        if cause == "network":
            return None
        scores: dict[int, float] = {}
        for step in self._recent:
            timing = step.timing
            slowest: HostShare = {"device": timing.compute, "input": timing.data, "contention": timing.stalled}[cause]
            scores[slowest.host] = scores.get(slowest.host, 0) + slowest.seconds**2
        return max(scores, key=lambda host: scores[host])

    def _current(self) -> Cost:
        """Returns the present cost of a batch: the mean of the recent samples, plus pauses and the link's delay."""
        calm, pauses = self._calm_samples_and_pauses()
        recent = calm[-WINDOW:]
        usual = _sum(recent, divisor=len(recent))
        # The longest pause is forgiven, and the rest are spread over a longer window.
        paused = _sum(sorted(pauses)[:-1], divisor=_PAUSE_WINDOW)
        current = _sum([usual, paused], divisor=1)
        # The quickest of several round trips counts, since any one may have queued behind a fragment.
        delay = min(self._round_trips) - self._best_round_trip if self._round_trips else 0.0
        return current._replace(total=current.total + delay, network=delay)

    def _calm_samples_and_pauses(self) -> tuple[list[Cost], list[Cost]]:
        """Splits the samples in two. A pause is a sample that took over twice as long as both of its neighbours."""
        calm = []
        pauses = []
        totals = [0.0, *(sample.total for sample in self._samples), 0.0]
        for before, sample, after in zip(totals, self._samples, totals[2:], strict=False):
            if sample.total > 2 * max(before, after):
                pauses.append(sample)
            else:
                calm.append(sample)
        return calm, pauses


def policy_for(policy: Stragglers, shares_cores: bool) -> Stragglers:
    """Returns the policy, with a higher threshold if the islands compete for one machine's cores.

    There, only a slowdown that the machine's scheduler cannot explain is evidence.
    """
    least = _SLOWDOWN_ON_SHARED_CORES if shares_cores else 1
    return policy.model_copy(update={"slowdown": max(policy.slowdown, least)})


def examine(times: StepTimes, others: Sequence[StepTimes], policy: Stragglers) -> Finding:
    """Compares an island with the others in both ways, and returns the worse outcome with its likely cause."""
    assert times.current and times.baseline
    slowdowns = []
    costs_of_same_kind = []
    for peer in others:
        if peer.current and peer.baseline:
            # An island that has become faster does not make the rest slow.
            slowdowns.append(max(1.0, peer.current.total / peer.baseline.total))
            if peer.kind == times.kind:
                costs_of_same_kind.append(peer.current)

    slowdown = times.current.total / times.baseline.total
    worst = _compare(slowdown, slowdowns or [1.0], policy, reference=times.baseline)
    if costs_of_same_kind:
        totals = [cost.total for cost in costs_of_same_kind]
        worst = max(worst, _compare(times.current.total, totals, policy, reference=_median(costs_of_same_kind)))

    cause = _main_cause(times.current, worst)
    host = times.host_behind(cause) if worst.is_outlier else None
    return Finding(worst.slowdown, worst.is_outlier, cause, host)


def _main_cause(current: Cost, comparison: _Comparison) -> Cause:
    """Returns the cause that accounts for most of the lost time. The device is blamed for what no other explains."""
    reference = comparison.reference
    excess: dict[Cause, float] = {
        "input": current.input - reference.input,
        "contention": current.contention - reference.contention,
        "network": current.network - reference.network,
    }
    lost_seconds = current.total * (1 - 1 / comparison.slowdown)
    excess["device"] = lost_seconds - sum(max(0.0, seconds) for seconds in excess.values())
    return max(excess, key=lambda cause: excess[cause])


def _compare(figure: float, peer_figures: list[float], policy: Stragglers, reference: Cost) -> _Comparison:
    """Compares an island's figure with its peers'. An outlier is both much slower and far outside their spread."""
    if policy.rule == "sigma":
        center = statistics.fmean(peer_figures)
        deviation = statistics.pstdev(peer_figures)
    else:
        center = statistics.median(peer_figures)
        deviation = statistics.median(abs(peer - center) for peer in peer_figures) / _MAD_PER_DEVIATION
    is_much_slower = figure >= policy.slowdown * center
    is_outside_the_spread = figure > center + policy.deviations * deviation
    return _Comparison(is_much_slower and is_outside_the_spread, figure / center, reference)


def _sum(costs: Sequence[Cost], divisor: float) -> Cost:
    """Adds up the costs field by field, and divides the sums. No costs give zeros."""
    by_field = zip(Cost(0, 0, 0), *costs, strict=True)
    return Cost(*(sum(seconds) / divisor for seconds in by_field))


def _median(costs: Sequence[Cost]) -> Cost:
    """Returns the median of each field."""
    by_field = zip(*costs, strict=True)
    return Cost(*(statistics.median(seconds) for seconds in by_field))
