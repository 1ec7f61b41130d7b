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


def merge_weights(contributions: list[Contribution]) -> tuple[float, ...]:
    """Trained tokens times those per step, so that larger batches count for more. They add up to one."""
    weights = [(each.tokens - each.untrained_tokens) ** 2 / each.steps for each in contributions]
    total = sum(weights)
    return tuple(weight / total for weight in weights)


def _merge_figures(sums: MergeSums) -> dict[str, float]:
    """For a round's event. The agreement is 1 if n contributions are parallel, and about 1 / sqrt(n) if unrelated."""
    agreement = sums.agreeing_length / sums.parallel_length if sums.parallel_length else 1.0
    drift = {"router_drift": math.sqrt(sums.router_spread / sums.router_squares)} if sums.router_squares else {}
    return {"gradient_norm": math.sqrt(sums.gradient_squares), "agreement": agreement, **drift}


@dataclass
class OpenRound:
    opened: float | None = None
    grace: float = 0.0
    asked: dict[Member, float] = field(default_factory=dict)
    answers: dict[Member, Contribution] = field(default_factory=dict)
    arrivals: dict[Member, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Closed:
    time: float
    reason: str
    merged: dict[Member, Contribution]
    weights: tuple[float, ...]
    has_final_answer: bool


@dataclass
class Rounds:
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
        self._asked_late: dict[int, dict[Member, float]] = {}  # by fragment, to time answers that missed
        self._merging: _Closed | None = None
        self._opened = 0
        self._final_streak = 0
        pacing = LinkPacing if self._settings.method.follows_links else Pacing
        self.pacing = pacing(self._settings, self._membership, self._actions)
        self.gather_seconds = self._settings.failure.gather_seconds  # that the first round waits for more islands
        self.completed = 0
        self.settled = False  # the global model has all of the budget, and will not change again
        self.deadline = math.inf

    @property
    def closed(self) -> int:
        """The number of the first round that still takes contributions."""
        return self.completed + (self._merging is not None)

    @property
    def idle(self) -> bool:
        return self._merging is None

    @property
    def draining(self) -> bool:
        """Whether every sequence is stepped on. That stops being so if an island is lost with unmerged steps."""
        return not self._ledger.remaining

    @property
    def is_merging_a_final_answer(self) -> bool:
        return self._merging is not None and self._merging.has_final_answer

    def begin(self, first_round: int) -> None:
        self.completed = self._opened = first_round

    def first_step(self, member: Member, is_late: bool) -> int:
        return self._membership.steps.get(member.name, 0)

    def usage(self, members: Collection[Member]) -> dict[Member, Usage]:
        tokens = self._ledger.tokens
        per_step = sum(map(self._membership.tokens_per_step, self._membership.training))
        return {member: Usage(member.step, tokens, per_step) for member in members}

    def usage_of(self, member: Member) -> Usage:
        return self.usage([member])[member]

    def leave(self, member: Member) -> None:
        self._final_streak = 0  # it may come back with steps that the last rounds lacked
        self.pacing.leave(member)
        for round in self._rounds.values():
            for by_member in (round.asked, round.answers, round.arrivals):
                by_member.pop(member, None)

    def accept(self, member: Member, contribution: Contribution, now: float) -> None:
        number = contribution.round
        fragment = self._settings.fragment(contribution.round)
        if number < self.closed:
            asked = self._asked_late.get(fragment, {}).pop(member, None)
            if asked is not None:
                self.pacing.answered(member, number, asked, now)
            return
        if number >= self.completed + self._settings.method.fragments or member in self._rounds[number].answers:
            return
        if contribution.steps and contribution.base != self._base(number):
            return
        round = self._rounds[number]
        round.answers[member] = contribution
        round.arrivals[member] = now
        if member in round.asked:
            self.pacing.answered(member, number, round.asked[member], now)

    def advance(self, now: float) -> None:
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
            self.settled = self.draining
        if not self.draining:
            self._final_streak = 0
        return self.settled

    def publish(self, results: list[RowsMerged], now: float, save: str | None) -> list[Member]:
        """Sends the update to everyone, and returns the islands that were merged."""
        assert self._merging is not None, "a merge that nobody asked for"
        closed = self._merging
        number = self.completed
        base = self._base(self.completed)
        fragment = self._settings.fragment(number)
        revision = Revision(Version(self._epoch, number), sum(each.checksum for each in results) % CHECKSUM_MODULUS)
        contributions = list(closed.merged.values())
        for member, contribution in closed.merged.items():
            self._ledger.merged(member, contribution)
        self._actions.tape(  # before anyone is sent the result
            "round",
            fragment=fragment,
            base=base.version,
            stamp=revision,
            parts=[(member.name, each.origin) for member, each in closed.merged.items()],
            weights=closed.weights,
            tokens=self._ledger.tokens,
        )
        followers = self._replication.replace(fragment, revision)
        done = self._ledger.take_news()
        for member, usage in self.usage(self._membership.members.values()).items():
            if member in followers:
                update = Update(number, base, usage, save, revision, member in closed.merged, done=done)
                self._shards.send(member, update)
            else:
                member.send(Update(number, base, usage, save))
        self.pacing.sync_time.add(now - closed.time)
        self._actions.record(
            "round",
            round=number,
            fragment=fragment,
            islands=[member.name for member in closed.merged],
            weights=closed.weights,
            steps=[each.steps for each in contributions],
            kept_seconds=[each.seconds / self._settings.method.fragments for each in contributions],
            reason=closed.reason,
            merge_seconds=now - closed.time,
            checksum=revision.checksum,
            **_merge_figures(sum((each.sums for each in results), MergeSums())),
        )
        self._merging = None
        self.completed += 1
        return list(closed.merged)

    def _base(self, number: int) -> Revision:
        return self._replication.fragments[self._settings.fragment(number)]

    def _is_too_near_the_budget(self) -> bool:
        """An update that lands after the last step would overwrite steps that no later round can bring back."""
        steps_needed = self.pacing.longest_overlap_steps + 2
        islands = self._membership.training
        if self._ledger.remaining > steps_needed * sum(member.batch_size for member in islands):
            return False
        # An island that pauses with data in hand may be waiting for an update.
        return not any(member.paused and self._ledger.leased_to(member) for member in islands)

    def _schedule(self, now: float) -> float:
        return min(self._open(now), self._ask(now))

    def _open(self, now: float) -> float:
        """Opens the rounds that are due, and returns when the next one is."""
        while self._opened < self.completed + self._settings.rounds_within(self.pacing.overlap_steps):
            if self.draining:
                if self._opened - self.closed >= self._settings.method.fragments - self._final_streak:
                    break
            elif self._is_too_near_the_budget():
                break
            elif self.pacing.next_opening > now:
                return self.pacing.next_opening
            round = self._rounds[self._opened]
            round.opened, round.grace = now, self.pacing.grace()
            self.pacing.opened(now)
            self._opened += 1
        return math.inf

    def _ask(self, now: float) -> float:
        """Sends the requests that are due, and returns when the next one is."""
        next_time = math.inf
        opening = math.inf if self.draining or self._is_too_near_the_budget() else max(now, self.pacing.next_opening)
        for member, lead in self.pacing.leads().items():
            for number in range(self.closed, self.completed + self._settings.method.fragments):
                ahead = number - self._opened
                if ahead >= 0:
                    time = opening + ahead * self.pacing.interval - lead if lead else math.inf
                    if time > now:
                        next_time = min(next_time, time)
                        break
                if member not in self._rounds[number].asked:
                    self._rounds[number].asked[member] = now
                    member.send(Request(number, self._base(number)))
        # While a round is overdue the schedule stands still, and only an event can move it.
        return next_time if opening > now else math.inf

    def _closing_time(self) -> tuple[float, str]:
        """When the oldest open round can close, given the answers so far, and why."""
        never = math.inf, ""
        round = self._rounds[self.closed]
        live = len(self._membership.training)
        quorum = 1 if self.draining else self._settings.failure.quorum
        if not self.idle or live < quorum or round.opened is None:
            return never
        if len(round.answers) == live:
            return -math.inf, "every island answered"
        if not self.draining and all(member in round.answers for member in self._membership.in_step):
            return -math.inf, "every island but the stragglers answered"
        if self.draining or len(round.answers) < quorum:
            return never
        awaited = (each for each in self._membership.in_step if each in round.asked and each not in round.answers)
        expected = (self.pacing.expected(each, self.closed, round.asked[each]) for each in awaited)
        return max([self._quorum_time(round), *expected]) + round.grace, "the grace window ended"

    def _quorum_time(self, round: OpenRound) -> float:
        """An island that was asked early must not start the grace window before the others can answer."""
        assert round.opened is not None
        on_time = round.opened + self.pacing.answer_seconds
        times = (max(t, on_time) if round.asked.get(m, t) < round.opened else t for m, t in round.arrivals.items())
        return sorted(times)[self._settings.failure.quorum - 1]

    def _close(self, reason: str, now: float) -> None:
        number = self.closed
        fragment = self._settings.fragment(self.closed)
        round = self._rounds.pop(number)
        answers = round.answers
        self._asked_late[fragment] = {m: time for m, time in round.asked.items() if m not in answers}
        is_final = all(answer.final and answer.step >= member.step for member, answer in answers.items())
        self._final_streak = self._final_streak + 1 if is_final else 0
        if round.opened is not None and not self.draining:
            self.pacing.quorum_wait.add(min(now, self._quorum_time(round)) - round.opened)

        offered = {m: answers[m] for m in self._membership.training if m in answers and answers[m].steps}
        merged = self._faulty.within_bounds(offered)
        if merged:
            has_final_answer = any(answer.final for answer in answers.values())
            self._merging = _Closed(now, reason, merged, merge_weights([*merged.values()]), has_final_answer)
            transfers = tuple((member.connection, each.transfer) for member, each in merged.items())
            self._shards.order(MergeRound(Version(self._epoch, number), transfers, self._merging.weights))
        else:
            for member, usage in self.usage(self._membership.training).items():
                member.send(Update(number, self._base(number), usage))
            self.completed += 1
