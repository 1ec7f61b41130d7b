"""Rounds: opening them, collecting contributions, and publishing the result.

Round r merges fragment r mod P. Rounds close in order, and one is merged at a time. A round closes when every
island has answered or its grace window ends. Once every sequence is stepped on, it waits for every island.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from diloco_cli.algorithm.portions import CHECKSUM_MODULUS
from diloco_cli.protocol.actions import ActionQueue
from diloco_cli.protocol.coordinator.data.ledger import DataLedger
from diloco_cli.protocol.coordinator.global_model.replication import Replication
from diloco_cli.protocol.coordinator.global_model.shards import Shards
from diloco_cli.protocol.coordinator.health.faulty_islands import FaultyIslands
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.coordinator.pacing import LinkPacing, Pacing
from diloco_cli.protocol.messages import Contribution, Request, Revision, Update, Usage, Version
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.shard.messages import MergeRound, MergeSums, RowsMerged

_NEVER = math.inf, ""  # the closing time and the reason of a round that cannot close yet
_SPARE_STEPS = 2  # beyond the overlap, that have to be left of the budget for a round to open


def merge_weights(contributions: list[Contribution]) -> tuple[float, ...]:
    """Returns a weight for each contribution. They add up to one.

    Each is in proportion to the trained tokens times the trained tokens per step, so larger batches count for more.
    """
    weights = []
    for contribution in contributions:
        trained_tokens = contribution.tokens - contribution.untrained_tokens
        weights.append(trained_tokens**2 / contribution.steps)
    total = sum(weights)
    return tuple(weight / total for weight in weights)


def _merge_figures(sums: MergeSums) -> dict[str, float]:
    """Returns the statistics in a round's event.

    The agreement is 1 if n contributions are parallel, and about 1 / sqrt(n) if they are unrelated.
    """
    figures = {
        "gradient_norm": math.sqrt(sums.gradient_squares),
        "agreement": sums.agreeing_length / sums.parallel_length if sums.parallel_length else 1.0,
    }
    if sums.router_squares:
        figures["router_drift"] = math.sqrt(sums.router_spread / sums.router_squares)
    return figures


@dataclass
class OpenRound:
    """A round that still takes contributions. Slow islands are asked, and may answer, before it has opened."""

    opened: float | None = None  # when it opened
    grace: float = 0.0  # the length of its grace window, in seconds
    asked: dict[Member, float] = field(default_factory=dict)  # when each island was sent its request
    answers: dict[Member, Contribution] = field(default_factory=dict)
    arrivals: dict[Member, float] = field(default_factory=dict)  # when each answer arrived


@dataclass(frozen=True)
class _Closed:
    """The round that the shards are merging."""

    time: float
    reason: str
    merged: dict[Member, Contribution]
    weights: tuple[float, ...]
    has_final_answer: bool


@dataclass
class Rounds:
    """Takes each round from its opening to its update."""

    _settings: ProtocolSettings
    _epoch: int
    _membership: Membership
    _ledger: DataLedger
    _faulty: FaultyIslands
    _replication: Replication
    _shards: Shards
    _actions: ActionQueue

    def __post_init__(self) -> None:
        self._rounds: defaultdict[int, OpenRound] = defaultdict(OpenRound)
        # By fragment: when the islands that missed its last round were asked, so that their late answers can be timed.
        self._asked_late: dict[int, dict[Member, float]] = {}
        self._merging: _Closed | None = None
        self._opened = 0  # the number of the next round to open
        self._final_streak = 0  # rounds in a row in which every answer came after its island's last step
        pacing_class = LinkPacing if self._settings.method.follows_links else Pacing
        self.pacing = pacing_class(self._settings, self._membership, self._actions)
        self.gather_seconds = self._settings.failure.gather_seconds  # how long the first round waits for more islands
        self.completed = 0  # the number of the first round that is not over
        self.settled = False  # the global model has all of the budget, and will not change again
        self.deadline = math.inf

    @property
    def closed(self) -> int:
        """The number of the first round that still takes contributions."""
        return self.completed + (self._merging is not None)

    @property
    def idle(self) -> bool:
        """Whether no merge is under way."""
        return self._merging is None

    @property
    def draining(self) -> bool:
        """Whether every sequence has been stepped on. This turns false again if an island's unmerged steps are lost."""
        return not (self._ledger.free or self._ledger.remaining)  # the first is quicker to count

    @property
    def is_merging_a_final_answer(self) -> bool:
        return self._merging is not None and self._merging.has_final_answer

    def begin(self, first_round: int) -> None:
        self.completed = first_round
        self._opened = first_round

    def first_step(self, member: Member, is_late: bool) -> int:
        """Returns the step from which an island counts on: the last that any of its incarnations has reported."""
        return self._membership.steps.get(member.name, 0)

    def usage(self, members: Collection[Member]) -> dict[Member, Usage]:
        """Returns the `Usage` to send to each of the `members`."""
        tokens = self._ledger.tokens
        per_step = sum(map(self._membership.tokens_per_step, self._membership.stepping))
        return {member: Usage(member.step, tokens, per_step) for member in members}

    def usage_of(self, member: Member) -> Usage:
        return self.usage([member])[member]

    def leave(self, member: Member) -> None:
        self._final_streak = 0  # the island may come back with steps that the last rounds lacked
        self.pacing.leave(member)
        for round in self._rounds.values():
            for by_member in (round.asked, round.answers, round.arrivals):
                by_member.pop(member, None)

    def accept(self, member: Member, contribution: Contribution, now: float) -> None:
        """Adds a contribution to its round, unless it is late, too early, repeated or computed from other bits."""
        number = contribution.round
        if number < self.closed:
            self._time_late_answer(member, number, now)
            return
        if number >= self.completed + self._settings.method.fragments:
            return
        round = self._rounds[number]
        if member in round.answers:
            return
        if contribution.steps and contribution.base != self._base(number):
            return

        round.answers[member] = contribution
        round.arrivals[member] = now
        if member in round.asked:
            self.pacing.answered(member, number, round.asked[member], now, is_in_time=True)

    def _time_late_answer(self, member: Member, number: int, now: float) -> None:
        fragment = self._settings.fragment(number)
        asked = self._asked_late.get(fragment, {}).pop(member, None)
        if asked is not None:
            self.pacing.answered(member, number, asked, now, is_in_time=False)

    def advance(self, now: float) -> None:
        """Opens rounds, sends requests and closes rounds as far as they are due, and sets `deadline`."""
        self.pacing.update()
        while not self._settle():
            scheduled = self._schedule(now)
            closing, reason = self._closing_time()
            if closing > now:
                self.deadline = min(scheduled, closing)
                return
            self._close(reason, now)
        self.deadline = math.inf

    def _settle(self) -> bool:
        """Ends the rounds once every fragment has had one since the last step. Returns whether they have ended."""
        if self._final_streak >= self._settings.method.fragments and self.idle and self.draining:
            self._ledger.settle_all()
            self.settled = self.draining  # false if the ledger has just found lost steps, which must be taken again
        if not self.draining:
            self._final_streak = 0
        return self.settled

    def publish(self, results: list[RowsMerged], now: float, save: str | None) -> list[Member]:
        """Ends the round that the shards have merged, sends its update, and returns the islands that were merged.

        `save` names the snapshot that the islands are to take once they have applied the update.
        """
        assert self._merging is not None, "a merge that nobody asked for"
        closed = self._merging
        number = self.completed
        base = self._base(number)
        checksum = sum(result.checksum for result in results) % CHECKSUM_MODULUS
        revision = Revision(Version(self._epoch, number), checksum)
        for member, contribution in closed.merged.items():
            self._ledger.merged(member, contribution)

        # The round goes on the tape before anyone is sent its result.
        self._actions.tape(
            "round",
            fragment=self._settings.fragment(number),
            base=base.version,
            stamp=revision,
            parts=[(member.name, contribution.origin) for member, contribution in closed.merged.items()],
            weights=closed.weights,
            tokens=self._ledger.tokens,
        )
        self._send_update(closed, base, revision, save)
        self.pacing.sync_time.add(now - closed.time)
        self._record(closed, revision, results, now)

        self._merging = None
        self.completed += 1
        return list(closed.merged)

    def _send_update(self, closed: _Closed, base: Revision, revision: Revision, save: str | None) -> None:
        """Sends the update to the islands that hold its base, and only tells the others that the round is over."""
        number = revision.version.round
        followers = self._replication.replace(self._settings.fragment(number), revision)
        done = self._ledger.take_news()
        for member, usage in self.usage(self._membership.members.values()).items():
            if member in followers:
                update = Update(number, base, usage, save, revision, merged=member in closed.merged, done=done)
                self._shards.send(member, update)
            else:
                member.send(Update(number, base, usage, save))

    def _record(self, closed: _Closed, revision: Revision, results: list[RowsMerged], now: float) -> None:
        number = revision.version.round
        contributions = closed.merged.values()
        sums = sum((result.sums for result in results), MergeSums())
        self._actions.record(
            "round",
            round=number,
            fragment=self._settings.fragment(number),
            islands=[member.name for member in closed.merged],
            weights=closed.weights,
            steps=[contribution.steps for contribution in contributions],
            kept_seconds=[contribution.seconds / self._settings.method.fragments for contribution in contributions],
            reason=closed.reason,
            merge_seconds=now - closed.time,
            checksum=revision.checksum,
            **_merge_figures(sums),
        )

    def _base(self, number: int) -> Revision:
        """Returns the current revision of the fragment that round `number` merges."""
        return self._replication.fragments[self._settings.fragment(number)]

    def _is_too_near_the_budget(self) -> bool:
        """Returns whether so little data is left that no more rounds should open before the final cycle.

        An update that lands after the last step would overwrite steps that no later round can bring back.
        """
        steps_needed = self.pacing.longest_overlap_steps + _SPARE_STEPS
        islands = self._membership.training
        if self._ledger.remaining > steps_needed * sum(member.batch_size for member in islands):
            return False
        # An island that pauses with data in hand may be waiting for an update.
        return not any(member.paused and self._ledger.leased_to(member) for member in islands)

    def _schedule(self, now: float) -> float:
        """Opens the rounds and sends the requests that are due, and returns when the next of either is."""
        return min(self._open(now), self._ask(now))

    def _open(self, now: float) -> float:
        """Opens the rounds that are due, and returns when the next one is."""
        while self._opened < self.completed + self._settings.rounds_within(self.pacing.overlap_steps):
            if self.draining:
                # The final cycle does not wait for the schedule, and opens only the rounds that it still needs.
                needed_rounds = self._settings.method.fragments - self._final_streak
                if self._opened - self.closed >= needed_rounds:
                    break
            elif self._is_too_near_the_budget():
                break
            elif self.pacing.next_opening > now:
                return self.pacing.next_opening
            round = self._rounds[self._opened]
            round.opened = now
            round.grace = self.pacing.grace()
            self.pacing.opened(now)
            self._opened += 1
        return math.inf

    def _ask(self, now: float) -> float:
        """Sends the requests that are due, and returns when the next one is."""
        is_schedule_over = self.draining or self._is_too_near_the_budget()
        next_opening = math.inf if is_schedule_over else max(now, self.pacing.next_opening)
        next_request = math.inf
        for member, lead in self.pacing.leads().items():
            next_request = min(next_request, self._ask_island(member, lead, next_opening, now))
        # While a round is overdue the schedule stands still, and only an event can move it.
        return next_request if next_opening > now else math.inf

    def _ask_island(self, member: Member, lead: float, next_opening: float, now: float) -> float:
        """Asks an island for the open rounds, and for those that will open within `lead` seconds.

        Returns the time at which the island next has to be asked ahead of an opening.
        """
        for number in range(self.closed, self.completed + self._settings.method.fragments):
            if number >= self._opened:
                if not lead:
                    return math.inf
                opening = next_opening + (number - self._opened) * self.pacing.interval
                if opening - lead > now:
                    return opening - lead
            round = self._rounds[number]
            if member not in round.asked:
                round.asked[member] = now
                member.send(Request(number, self._base(number)))
        return math.inf

    def _closing_time(self) -> tuple[float, str]:
        """Returns when the oldest open round can close, given the answers so far, and the reason."""
        round = self._rounds[self.closed]
        islands = len(self._membership.training)
        quorum = 1 if self.draining else self._settings.failure.quorum
        if not self.idle or islands < quorum or round.opened is None:
            return _NEVER
        if len(round.answers) == islands:
            return -math.inf, "every island answered"
        if self.draining:
            return _NEVER

        awaited = [member for member in self._membership.in_step if member not in round.answers]
        if not awaited:
            return -math.inf, "every island but the stragglers answered"
        if len(round.answers) < quorum:
            return _NEVER

        grace_begins = self._quorum_time(round)
        for member in awaited:
            if member in round.asked:
                grace_begins = max(grace_begins, self.pacing.expected(member, self.closed, round.asked[member]))
        return grace_begins + round.grace, "the grace window ended"

    def _quorum_time(self, round: OpenRound) -> float:
        """Returns when the round had its quorum.

        An island that was asked early counts as having answered no sooner than the others could. Otherwise it would
        start the grace window before they can answer.
        """
        assert round.opened is not None
        on_time = round.opened + self.pacing.answer_seconds
        times = []
        for member, arrival in round.arrivals.items():
            was_asked_early = round.asked.get(member, arrival) < round.opened
            times.append(max(arrival, on_time) if was_asked_early else arrival)
        return sorted(times)[self._settings.failure.quorum - 1]

    def _close(self, reason: str, now: float) -> None:
        """Closes the oldest open round, and has the shards merge it. With nothing to merge, it is over at once."""
        number = self.closed
        fragment = self._settings.fragment(number)
        round = self._rounds.pop(number)
        answers = round.answers
        self._asked_late[fragment] = {member: time for member, time in round.asked.items() if member not in answers}
        final = [member for member, answer in answers.items() if answer.final and answer.step >= member.step]
        self._final_streak = self._final_streak + 1 if len(final) == len(answers) else 0
        for member in final:
            if member.is_leaving:
                member.final_fragments.add(fragment)
        if round.opened is not None and not self.draining:
            self.pacing.quorum_wait.add(min(now, self._quorum_time(round)) - round.opened)

        answered = [member for member in self._membership.training if member in answers]  # in merge order
        offered = {member: answers[member] for member in answered if answers[member].steps}
        merged = self._faulty.within_bounds(offered)
        if merged:
            weights = merge_weights(list(merged.values()))
            has_final_answer = any(answer.final for answer in answers.values())
            self._merging = _Closed(now, reason, merged, weights, has_final_answer)
            transfers = tuple((member.connection, contribution.transfer) for member, contribution in merged.items())
            self._shards.order(MergeRound(Version(self._epoch, number), transfers, weights))
        else:
            for member, usage in self.usage(self._membership.training).items():
                member.send(Update(number, self._base(number), usage))
            self.completed += 1
