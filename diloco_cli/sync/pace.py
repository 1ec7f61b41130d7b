"""Under `decoupled`: when rounds open, how long they wait, and how early each island is asked."""

import math
from collections import deque
from dataclasses import dataclass, field

from diloco_cli.sync.roster import Member
from diloco_cli.sync.rules import Rules

# Islands reach their step boundaries up to one step apart. The rest is room for jitter.
MAX_GRACE_STEPS = 1.5


@dataclass
class Average:
    """An exponential moving average, zero before its first sample."""

    value: float = 0.0
    _samples: int = 0

    def add(self, sample: float) -> None:
        self._samples += 1
        self.value += (sample - self.value) / min(self._samples, 10)


@dataclass
class _Runner:
    position: int
    step_seconds: Average = field(default_factory=Average)
    delays: deque[float] = field(default_factory=lambda: deque(maxlen=12))

    @property
    def answer_seconds(self) -> float:
        """A request can take a whole step, or longer on a slow link. The worst delay counts as an outlier."""
        return max([self.step_seconds.value, *sorted(self.delays)[-2:-1]])


class Pace:
    """A clock that ticks once per step of the K-th fastest island. A tick earns P credits; a round costs H."""

    def __init__(self, rules: Rules) -> None:
        self._method = rules.method
        self._quorum = rules.failure.quorum
        self._runners: dict[Member, _Runner] = {}
        self._clock = 0
        self._credit = 0
        self.step_seconds = 0.0
        self.quorum_wait = Average()
        self.sync_time = Average()

    def join(self, member: Member) -> None:
        self._runners[member] = _Runner(self._clock)

    def leave(self, member: Member) -> None:
        self._runners.pop(member, None)

    def stepped(self, member: Member, steps: int, seconds: float) -> None:
        runner = self._runners[member]
        # Islands are kept near the clock, so that when the pace-setter goes the next takes over at once.
        runner.position = min(max(runner.position, self._clock - 2), self._clock + 2) + steps
        runner.step_seconds.add(seconds)

    def answered(self, member: Member, delay: float) -> None:
        self._runners[member].delays.append(delay)

    def tick(self) -> None:
        runners = self._runners.values()
        self.step_seconds = self._kth_smallest([runner.step_seconds.value for runner in runners])
        if len(runners) >= self._quorum:
            position = sorted(runner.position for runner in runners)[-self._quorum]
            self._credit += max(0, position - self._clock) * self._method.fragments
            self._clock = max(self._clock, position)

    def steps_until(self, rounds_ahead: int) -> int:
        """Until a round is due: 0 rounds ahead is the next to open."""
        missing = (rounds_ahead + 1) * self._method.period - self._credit
        return max(0, -(-missing // self._method.fragments))

    def spend(self) -> None:
        self._credit = max(0, self._credit - self._method.period)

    def forgive(self) -> None:
        """Late rounds stretch the period and never queue: only one step's worth stays due."""
        self._credit = min(self._credit, self._method.period + self._method.fragments - 1)

    def grace(self) -> float:
        spare = self._method.overlap * self.step_seconds - self.quorum_wait.value - self.sync_time.value
        return min(max(0, (self._method.grace or 0) * spare), MAX_GRACE_STEPS * self.step_seconds)

    def leads(self) -> dict[Member, int]:
        """How many steps before a round each island must be asked, to answer with the quickest K."""
        if not self.step_seconds:
            return dict.fromkeys(self._runners, 0)
        needs = {member: runner.answer_seconds for member, runner in self._runners.items()}
        usual = self._kth_smallest(list(needs.values()))
        # With an overlap under two steps, the grace window cannot span everyone's next boundary.
        head_start = int(self._method.overlap < 2)
        behind = {m: max(0, math.ceil((need - usual) / self.step_seconds - 0.25)) for m, need in needs.items()}
        # Steps taken after an early answer are overwritten, so at least half a period is always kept.
        return {member: min(steps + head_start, self._method.period // 2) for member, steps in behind.items()}

    def _kth_smallest(self, seconds: list[float]) -> float:
        measured = sorted(each for each in seconds if each)[: self._quorum]
        return measured[-1] if measured else 0.0
