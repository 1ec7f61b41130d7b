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
_AVERAGED_SAMPLES = 20
_KEPT_DELAYS = 12


@dataclass
class Average:
    """A moving average over roughly the last `_AVERAGED_SAMPLES` samples. It is zero before the first."""

    value: float = 0.0
    _samples: int = 0

    def add(self, sample: float) -> None:
        self._samples += 1
        self.value += (sample - self.value) / min(self._samples, _AVERAGED_SAMPLES)


@dataclass
class _IslandPace:
    """How quickly one island steps, and answers requests."""

    steps: int = 0
    step_seconds: Average = field(default_factory=Average)
    delays: deque[float] = field(default_factory=lambda: deque(maxlen=_KEPT_DELAYS))  # from a request to its answer
    last_round: int = -1  # the last that it has answered, in time or not
    last_round_in_time: int = -1
    last_answer: float = -math.inf  # when that answer arrived
    _long_delay: float = 0.0

    def add_delay(self, seconds: float) -> None:
        self.delays.append(seconds)
        if len(self.delays) >= 2:
            self._long_delay = sorted(self.delays)[-2]  # the worst counts as an outlier

    @property
    def answer_seconds(self) -> float:
        """How long the island may take to answer a request: a whole step, or longer on a slow link."""
        return max(self.step_seconds.value, self._long_delay)


class Pacing:
    """Times the rounds for a fixed overlap.

    Rounds follow the step time of the K-th fastest island, where K is the quorum. They do not follow that island's
    actual steps, so its death leaves no gap.
    """

    def __init__(self, settings: ProtocolSettings, membership: Membership, actions: ActionQueue) -> None:
        self._settings = settings
        self._membership = membership
        self._actions = actions
        self._method = settings.method
        self._quorum = settings.failure.quorum
        self._timings: dict[Member, _IslandPace] = {}
        self._last_opening: float | None = None
        self.step_seconds = 0.0  # the step time that rounds follow; zero until one is measured
        self.quorum_wait = Average()  # from a round's opening to its quorum
        self.sync_time = Average()  # from a round's closing to its update

    def join(self, member: Member, now: float) -> None:
        self._timings[member] = _IslandPace()
        if self._last_opening is None:
            self._last_opening = now

    def leave(self, member: Member) -> None:
        self._timings.pop(member, None)

    def stepped(self, member: Member, seconds: float) -> None:
        timing = self._timings[member]
        timing.steps += 1
        if timing.steps == 2:  # the first step also warms up, and would stretch the period for a long time
            timing.step_seconds = Average()
        timing.step_seconds.add(seconds)

    def answered(self, member: Member, round: int, asked: float, now: float, is_in_time: bool) -> None:
        """Notes how long an island took to answer the request that it was sent at the time `asked`."""
        timing = self._timings[member]
        timing.add_delay(now - asked)
        timing.last_round = round
        timing.last_answer = now
        if is_in_time:
            timing.last_round_in_time = round

    def expected(self, member: Member, round: int, asked: float) -> float:
        """Returns the time until which the grace window is put off for an island's answer.

        With a fixed overlap, it is never put off.
        """
        return -math.inf

    def update(self) -> None:
        """Works out the schedule again from the latest measurements."""
        self.step_seconds = self._kth_smallest([timing.step_seconds.value for timing in self._timings.values()])

    def follows(self, member: Member) -> bool:
        """Returns whether rounds adapt to this island's link."""
        return False

    @property
    def period_seconds(self) -> float:
        return self.step_seconds * self._method.period

    @property
    def period_steps(self) -> float:
        """The period, as far as links and slow islands have stretched it."""
        return self.period_seconds / self.step_seconds if self.step_seconds else self._method.period

    @property
    def overlap_steps(self) -> int:
        return self._method.overlap_steps

    @property
    def longest_overlap_steps(self) -> int:
        """The longest overlap of any island that rounds follow."""
        return self.overlap_steps

    @property
    def answer_seconds(self) -> float:
        """How long an island that is asked when a round opens may take to answer."""
        return self.step_seconds

    @property
    def interval(self) -> float:
        """The seconds from the opening of one round to that of the next."""
        return self.period_seconds / self._method.fragments

    @property
    def next_opening(self) -> float:
        """When the next round is to open. That is never, until an island has joined and a step has been timed."""
        if self._last_opening is None or not self.interval:
            return math.inf
        return self._last_opening + self.interval

    def opened(self, now: float) -> None:
        """Notes that a round has opened.

        A late round stretches the period: those after it make up at most half an interval, and do not hurry to catch
        up.
        """
        self._last_opening = min(now, max(self.next_opening, now - self.interval / 2))

    def grace(self) -> float:
        """Returns the seconds for which a round that has its quorum waits for more islands."""
        spare_seconds = self.overlap_steps * self.step_seconds - self.quorum_wait.value - self.sync_time.value
        grace_seconds = max(0, (self._method.grace or 0) * spare_seconds)
        return min(grace_seconds, MAX_GRACE_STEPS * self.step_seconds)

    def leads(self) -> dict[Member, float]:
        """Returns how long before a round opens each island must be asked, to answer along with the quickest K."""
        delays = {member: self._delay_of(member) for member in self._timings}
        tolerated_delay = self._kth_smallest(list(delays.values())) + self.step_seconds / 4
        # With an overlap under two steps, the grace window cannot span everyone's next boundary.
        head_start = self.step_seconds if self._method.overlap_steps < 2 else 0
        # Steps taken after an early answer are overwritten, so at least half a period is always kept.
        longest_lead = self.period_seconds / 2
        return {
            member: min(max(0, delay - tolerated_delay) + head_start, longest_lead) for member, delay in delays.items()
        }

    def _delay_of(self, member: Member) -> float:
        """Returns how long an island is expected to take from a request to its answer."""
        return self._timings[member].answer_seconds

    def _kth_smallest(self, durations: list[float]) -> float:
        """Returns the K-th smallest duration, or the largest if there are fewer. A zero is unmeasured, and left out."""
        smallest = sorted(seconds for seconds in durations if seconds)[: self._quorum]
        return smallest[-1] if smallest else 0.0


class LinkPacing(Pacing):
    """Times the rounds under `method.overlap=auto`, where overlap, grace window and period follow the links too."""

    _schedule = LinkSchedule(0, 0, 0, 0, 0)
    _recorded = 0.0, 0.0  # the overlap and the period in the last `schedule` event, in steps

    def update(self) -> None:
        super().update()
        # Standbys and joiners count too: they could never catch up with updates that their links cannot carry.
        members = self._membership.members.values()
        links = [member.link for member in members if member.link.round_trip and not member.excluded]
        step_times = [pace.step_seconds.value for member, pace in self._timings.items() if not member.excluded]
        self._schedule = LinkSchedule.of(self._method, self._settings.failure, self.step_seconds, links, step_times)

    def follows(self, member: Member) -> bool:
        return period_for(self._method, member.link) <= self._schedule.longest_period

    @property
    def period_seconds(self) -> float:
        return self._schedule.period if self.step_seconds else 0.0

    @property
    def overlap_steps(self) -> int:
        """The steps that a round takes on the quorum's links, from its requests to the end of its merge."""
        waiting_seconds = self._schedule.quorum_link + self._method.overlap_steps * self._schedule.spread
        # The cap keeps a merge that is slower than the schedule from opening ever more rounds.
        merge_seconds = min(self.sync_time.value, self.interval)
        return self._in_steps(waiting_seconds + merge_seconds)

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
        """Returns the earliest time at which an island's link can deliver its answer, if the round waits for that.

        The link needs time, and more while it works through earlier answers. The period stretches by that much.
        """
        timing = self._timings[member]
        is_waited_for = self._method.grace and self.follows(member)
        has_skipped_the_round = timing.last_round > round
        if not is_waited_for or has_skipped_the_round:
            return -math.inf
        answer = asked + member.link.answer + self._slow_step_seconds(timing, round)
        return max(answer, timing.last_answer + member.link.upload)

    def _slow_step_seconds(self, timing: _IslandPace, round: int) -> float:
        """Returns how much later than the others a slow island can answer, or 0 if the period does not follow it.

        If it has missed this fragment's last round, that update overwrites its steps, and it needs a second step
        before it can answer. Without time for that, it would miss every later round too.
        """
        lag = timing.step_seconds.value - self.step_seconds
        if not 0 < 2 * lag <= self.period_seconds:
            return 0.0
        has_missed = timing.last_round_in_time < round - self._method.fragments
        return 2 * lag if has_missed else lag

    def _delay_of(self, member: Member) -> float:
        """Returns an island's expected delay, counting its link's times too.

        Those show a change sooner than late answers do.
        """
        return max(super()._delay_of(member), member.link.answer + self._timings[member].step_seconds.value)

    def _in_steps(self, seconds: float) -> int:
        return round(seconds / self.step_seconds) if self.step_seconds else 0

    def _record_change(self) -> None:
        """Records the schedule, if its overlap or its period has changed notably since it was last recorded."""
        overlap = self.longest_overlap_steps
        period = self.period_steps
        recorded_overlap, recorded_period = self._recorded
        if _is_similar(recorded_overlap, overlap) and _is_similar(recorded_period, period):
            return
        self._recorded = overlap, period
        self._actions.record(
            "schedule",
            overlap=overlap,
            period=round(period),
            grace_seconds=self.grace(),
            rounds_in_flight=self._settings.rounds_within(self.overlap_steps),
            links={member.name: asdict(member.link) for member in self._membership.members.values()},
        )


def _is_similar(old: float, new: float) -> bool:
    return old / _NOTABLE_CHANGE < new < old * _NOTABLE_CHANGE
