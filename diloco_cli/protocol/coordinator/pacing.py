"""Under `decoupled`: when rounds open, how long they wait, and how early each island is asked."""

import math
from collections import deque
from dataclasses import dataclass, field

from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.protocol.settings import ProtocolSettings

# Islands reach their step boundaries up to one step apart. The rest is room for jitter.
MAX_GRACE_STEPS = 1.5


@dataclass
class Average:
    """A moving average over about 20 samples, and zero before the first."""

    value: float = 0.0
    _samples: int = 0

    def add(self, sample: float) -> None:
        self._samples += 1
        self.value += (sample - self.value) / min(self._samples, 20)


@dataclass
class _IslandPace:
    step_seconds: Average = field(default_factory=Average)
    delays: deque[float] = field(default_factory=lambda: deque(maxlen=12))

    @property
    def answer_seconds(self) -> float:
        """A request can take a whole step, or longer on a slow link. The worst delay counts as an outlier."""
        return max([self.step_seconds.value, *sorted(self.delays)[-2:-1]])


class Pacing:
    """Rounds follow the step time of the K-th fastest island, not its steps, so its death leaves no gap."""

    def __init__(self, settings: ProtocolSettings) -> None:
        self._method = settings.method
        self._quorum = settings.failure.quorum
        self._timings: dict[Member, _IslandPace] = {}
        self._last_opening: float | None = None
        self.step_seconds = 0.0
        self.quorum_wait = Average()
        self.sync_time = Average()

    def join(self, member: Member, now: float) -> None:
        self._timings[member] = _IslandPace()
        if self._last_opening is None:
            self._last_opening = now

    def leave(self, member: Member) -> None:
        self._timings.pop(member, None)

    def stepped(self, member: Member, seconds: float) -> None:
        self._timings[member].step_seconds.add(seconds)

    def answered(self, member: Member, delay: float) -> None:
        self._timings[member].delays.append(delay)

    def update(self) -> None:
        self.step_seconds = self._kth_smallest([timing.step_seconds.value for timing in self._timings.values()])

    @property
    def interval(self) -> float:
        return self.step_seconds * self._method.period / self._method.fragments

    @property
    def next_opening(self) -> float:
        return self._last_opening + self.interval if self._last_opening is not None and self.interval else math.inf

    def opened(self, now: float) -> None:
        """A late round stretches the period: those after it do not hurry to catch up."""
        self._last_opening = min(now, max(self.next_opening, now - self.interval / 2))

    def grace(self) -> float:
        spare = self._method.overlap * self.step_seconds - self.quorum_wait.value - self.sync_time.value
        return min(max(0, (self._method.grace or 0) * spare), MAX_GRACE_STEPS * self.step_seconds)

    def leads(self) -> dict[Member, float]:
        """How long before a round opens each island must be asked, to answer along with the quickest K."""
        step = self.step_seconds
        needs = {member: timing.answer_seconds for member, timing in self._timings.items()}
        in_time = self._kth_smallest(list(needs.values())) + step / 4
        # With an overlap under two steps, the grace window cannot span everyone's next boundary.
        head_start = step if self._method.overlap < 2 else 0
        # Steps taken after an early answer are overwritten, so at least half a period is always kept.
        longest = step * self._method.period / 2
        return {member: min(max(0, need - in_time) + head_start, longest) for member, need in needs.items()}

    def _kth_smallest(self, seconds: list[float]) -> float:
        measured = sorted(each for each in seconds if each)[: self._quorum]
        return measured[-1] if measured else 0.0
