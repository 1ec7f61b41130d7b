"""Under `decoupled`: when rounds open, how long they wait, and how early each island is asked."""

import math
from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import asdict

from diloco_cli.protocol.actions import ActionQueue
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.link_schedule import LinkSchedule, period_for
from diloco_cli.protocol.settings import ProtocolSettings

# Islands reach their step boundaries up to one step apart. The rest is room for jitter.
MAX_GRACE_STEPS = 1.5
_NOTABLE_CHANGE = 1.5  # the factor by which a schedule has to change before it is recorded again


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
    last_round: int = -1  # that it has answered, in time or not
    last_answer: float = -math.inf

    @property
    def answer_seconds(self) -> float:
        """A request can take a whole step, or longer on a slow link. The worst delay counts as an outlier."""
        return max([self.step_seconds.value, *sorted(self.delays)[-2:-1]])


class Pacing:
    """Rounds follow the step time of the K-th fastest island, not its steps, so its death leaves no gap."""

    def __init__(self, settings: ProtocolSettings, membership: Membership, actions: ActionQueue) -> None:
        self._settings = settings
        self._membership = membership
        self._actions = actions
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

    def answered(self, member: Member, round: int, asked: float, now: float) -> None:
        timing = self._timings[member]
        timing.delays.append(now - asked)
        timing.last_round = round
        timing.last_answer = now

    def expected(self, member: Member, round: int, asked: float) -> float:
        """Until when the grace window is put off for this island's answer."""
        return -math.inf

    def update(self) -> None:
        self.step_seconds = self._kth_smallest([timing.step_seconds.value for timing in self._timings.values()])

    def follows(self, member: Member) -> bool:
        """Whether rounds adapt to this island's link."""
        return False

    @property
    def period_seconds(self) -> float:
        return self.step_seconds * self._method.period

    @property
    def overlap_steps(self) -> int:
        return self._method.overlap_steps

    @property
    def longest_overlap_steps(self) -> int:
        """Of any island that rounds follow."""
        return self.overlap_steps

    @property
    def answer_seconds(self) -> float:
        """How long an island that is asked when a round opens may take to answer."""
        return self.step_seconds

    @property
    def interval(self) -> float:
        return self.period_seconds / self._method.fragments

    @property
    def next_opening(self) -> float:
        return self._last_opening + self.interval if self._last_opening is not None and self.interval else math.inf

    def opened(self, now: float) -> None:
        """A late round stretches the period: those after it do not hurry to catch up."""
        self._last_opening = min(now, max(self.next_opening, now - self.interval / 2))

    def grace(self) -> float:
        spare = self.overlap_steps * self.step_seconds - self.quorum_wait.value - self.sync_time.value
        return min(max(0, (self._method.grace or 0) * spare), MAX_GRACE_STEPS * self.step_seconds)

    def leads(self) -> dict[Member, float]:
        """How long before a round opens each island must be asked, to answer along with the quickest K."""
        step = self.step_seconds
        needs = {member: self._delay_of(member) for member in self._timings}
        in_time = self._kth_smallest(list(needs.values())) + step / 4
        # With an overlap under two steps, the grace window cannot span everyone's next boundary.
        head_start = step if self._method.overlap_steps < 2 else 0
        # Steps taken after an early answer are overwritten, so at least half a period is always kept.
        longest = self.period_seconds / 2
        return {member: min(max(0, need - in_time) + head_start, longest) for member, need in needs.items()}

    def _delay_of(self, member: Member) -> float:
        return self._timings[member].answer_seconds

    def _kth_smallest(self, seconds: list[float]) -> float:
        measured = sorted(each for each in seconds if each)[: self._quorum]
        return measured[-1] if measured else 0.0


class LinkPacing(Pacing):
    """Under `method.overlap=auto`: the overlap, the grace window and the period also follow the measured links."""

    _schedule = LinkSchedule(0, 0, 0, 0, 0)
    _recorded = 0.0, 0.0

    def update(self) -> None:
        super().update()
        # Standbys and joiners count too: they could never catch up with updates that their links cannot carry.
        links = [each.link for each in self._membership.members.values() if each.link.round_trip and not each.excluded]
        self._schedule = LinkSchedule.of(self._method, self._settings.failure, self.step_seconds, links)

    def follows(self, member: Member) -> bool:
        return period_for(self._method, member.link) <= self._schedule.longest_period

    @property
    def period_seconds(self) -> float:
        return self._schedule.period if self.step_seconds else 0.0

    @property
    def overlap_steps(self) -> int:
        """A merge that is slower than the schedule must not open ever more rounds."""
        waiting = self._schedule.quorum_link + self._method.overlap_steps * self._schedule.spread
        return self._in_steps(waiting + min(self.sync_time.value, self.interval))

    @property
    def answer_seconds(self) -> float:
        return self.step_seconds + self._schedule.quorum_link

    @property
    def longest_overlap_steps(self) -> int:
        return self._method.overlap_steps + self._in_steps(self._schedule.slowest_link)

    def opened(self, now: float) -> None:
        super().opened(now)
        if self.step_seconds:
            self._record_change()

    def grace(self) -> float:
        return min((self._method.grace or 0) * self._method.overlap_steps, MAX_GRACE_STEPS) * self._schedule.spread

    def expected(self, member: Member, round: int, asked: float) -> float:
        """Its link needs time, and more while it works through earlier answers. The period stretches by that."""
        timing = self._timings[member]
        link = member.link
        if not (self._method.grace and self.follows(member)) or timing.last_round > round:
            return -math.inf
        return max(asked + link.answer, timing.last_answer + link.upload)

    def _delay_of(self, member: Member) -> float:
        """A link's own times show a change sooner than late answers do."""
        return max(super()._delay_of(member), member.link.answer + self._timings[member].step_seconds.value)

    def _in_steps(self, seconds: float) -> int:
        return round(seconds / self.step_seconds) if self.step_seconds else 0

    def _record_change(self) -> None:
        steps = self.longest_overlap_steps, self.period_seconds / self.step_seconds
        if all(
            old / _NOTABLE_CHANGE < new < old * _NOTABLE_CHANGE for old, new in zip(self._recorded, steps, strict=True)
        ):
            return
        self._recorded = steps
        self._actions.record(
            "schedule",
            overlap=steps[0],
            period=round(steps[1]),
            grace_seconds=self.grace(),
            rounds_in_flight=self._settings.rounds_within(self.overlap_steps),
            links={member.name: asdict(member.link) for member in self._membership.members.values()},
        )
