"""All that `method=streaming` and `method=diloco` do differently from `method=decoupled`.

Islands follow one timetable: each contributes to a round at a fixed step, and applies its update `overlap` steps
later. A round waits for all of them. Nothing may depend on timing, so a run repeats bit for bit, and a checkpoint is a
snapshot of every island at one step, from which a resume repeats too.
"""

import math
from collections import defaultdict
from collections.abc import Collection

import msgspec

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.protocol.coordinator.data.leases import DataLeases
from diloco_cli.protocol.coordinator.ending import Ending
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.coordinator.rounds import OpenRound, Rounds
from diloco_cli.protocol.coordinator.straggler_detection import Finding
from diloco_cli.protocol.coordinator.stragglers import Escalation
from diloco_cli.protocol.participant.participant import Participant
from diloco_cli.protocol.participant.tasks import Task
from diloco_cli.protocol.positions import RecentSteps
from diloco_cli.protocol.shard.messages import RowsMerged
from diloco_cli.protocol.state import IslandSnapshot, Snapshot, Work


class SynchronousRounds(Rounds):
    """Islands answer without being asked, so every round is open from the start, with an endless grace window."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rounds = defaultdict(lambda: OpenRound(opened=0, grace=math.inf))
        self.gather_seconds = math.inf

    def first_step(self, member: Member, is_late: bool) -> int:
        """A latecomer enters the timetable one step before the next round, which then waits least for it."""
        return self._settings.due_step(self.closed) - 1 if is_late else self._settings.due_step(self.closed - 1)

    def usage(self, members: Collection[Member]) -> dict[Member, m.Usage]:
        """Counts as if all islands were at one step, since the learning rate must not depend on when reports arrive."""
        step = max((member.step for member in members), default=0)
        tokens = self._ledger.tokens
        per_step = 0
        for member in self._membership.in_step:
            if member.first_step <= step:
                own = self._membership.tokens_per_step(member)
                tokens += (step - member.step) * own
                per_step += own
        return dict.fromkeys(members, m.Usage(step, max(0, tokens), per_step))

    def _schedule(self, now: float) -> float:
        return math.inf


class SynchronousLeases(DataLeases):
    """Its clock is the timetable, so that timing cannot change who gets a block."""

    def _candidates(self, members: list[Member]) -> list[Member]:
        """Returns everyone if anyone is short, since an island that is behind must not lose its turn."""
        return members if super()._candidates(members) else []

    def _step_time(self, member: Member) -> float:
        return 1

    def _time_after(self, member: Member, steps: float) -> float:
        return member.step + steps


class SynchronousEscalation(Escalation):
    _only_reports_by_default = True  # anything more would depend on timing

    def _microbatches_to_keep_pace(self, member: Member, finding: Finding) -> int | None:
        whole = member.hello.microbatches
        can_keep_pace = finding.cause != "network" and whole >= finding.slowdown - 0.1
        return max(1, int(whole / finding.slowdown)) if can_keep_pace else None

    def _shorten_lease(self, member: Member, is_short: bool) -> None:
        """Its leases follow the timetable like everyone's."""


def _can_snapshot(membership: Membership) -> bool:
    """A straggler that has left the timetable has no place in one."""
    return not any(member.excluded or member.microbatches for member in membership.training)


class SynchronousEnding(Ending):
    def _stop_delay(self) -> float:
        """The run goes on to its next round, to take its last snapshot there."""
        is_stepping = self._admission.started and self._membership.training and not self._rounds.settled
        is_snapshot_next = _can_snapshot(self._membership) and not self._checkpoints.was_spoiled
        if is_stepping and is_snapshot_next and not self._checkpoints.last_is_begun:
            return self._settings.failure.heartbeat_seconds
        return super()._stop_delay()

    def _save_last(self, now: float) -> None:
        if not self._rounds.settled:
            self._actions.record("warning", message="the last checkpoint is no snapshot, so a resume will not be exact")
        super()._save_last(now)


class SynchronousCoordinator(Coordinator):
    _rounds_class = SynchronousRounds
    _leases_class = SynchronousLeases
    _escalation_class = SynchronousEscalation
    _ending_class = SynchronousEnding

    @property
    def _takes_snapshots(self) -> bool:
        """Whether the next checkpoint is one. An island that cannot save must not leave the run without any."""
        return _can_snapshot(self.membership) and not self._checkpoints.was_spoiled

    def _checkpoint_if_due(self, now: float) -> None:
        if not self._takes_snapshots:
            super()._checkpoint_if_due(now)

    def _publish(self, results: list[RowsMerged], now: float, snapshot_name: str | None = None) -> None:
        """A snapshot is taken at the step where the islands apply this update."""
        islands = self.membership.training
        is_on_the_timetable = islands and not (self.rounds.is_merging_a_final_answer or self.leases.is_recalling)
        is_possible = self._takes_snapshots and self._checkpoints.idle and not self._ending.rollback
        is_wanted = self._ending.stops_at > now or self._is_checkpoint_due(now)
        if not (is_on_the_timetable and is_possible and is_wanted):
            return super()._publish(results, now)
        super()._publish(results, now, self._checkpoints.next_name)
        step = self._settings.due_step(self.rounds.completed - 1) + self._settings.method.overlap_steps
        snapshot = Snapshot(step, {member.name: self.ledger.holding_at(member, step) for member in islands})
        state = self._state(self.rounds.usage_of(islands[0]).at(step))
        state = msgspec.structs.replace(state, snapshot=snapshot)
        return self._checkpoints.begin(state, islands, now, bool(self._ending.stop))


class SynchronousParticipant(Participant):
    def restored(self, optimizer_state: m.SavedOptimizer, snapshot: IslandSnapshot | None = None) -> None:
        super().restored(optimizer_state)
        if snapshot:
            self._data.unmerged = RecentSteps(snapshot.unmerged)
            self._work_at_update = [self._work - since for since in snapshot.since_update]
            renumbered = (msgspec.structs.replace(each, transfer=next(self._transfers)) for each in snapshot.in_flight)
            self.in_flight = {header.round: header for header in renumbered}
            for header in snapshot.in_flight:
                fragment = self._settings.fragment(header.round)
                self._work_at_answer[fragment] = self._work_at_update[fragment] + Work.of(header)
            self._next_round += len(snapshot.in_flight)

    def obstacle(self) -> str | None:
        if not self._started:
            return "the syncer to start it"
        round = self._due_update()
        if round is not None and not self._has_ended:
            return f"the update of round {round}"
        # It has to know whether the run ends within the overlap of the next round.
        if not self._data.is_last and self._steps_left <= self._settings.method.overlap_steps:
            return "a lease on more data"
        return super().obstacle()

    @property
    def _steps_left(self) -> int:
        return self._data.steps_left(self._batch_size)

    def _take_lease(self, lease: m.Lease) -> None:
        if self._started and self._data.is_dry and lease.spans:  # rounds have gone on without steps
            self.step = max(self.step, self._settings.due_step(self._next_round - 1))
        super()._take_lease(lease)

    def _forget_connection(self) -> None:
        super()._forget_connection()
        self._held_back: dict[int, m.Update] = {}  # by round, until the step at which they apply

    def _start(self, start: m.Start) -> list[Task]:
        self._next_round = start.round
        return super()._start(start)

    def _apply(self, update: m.Update) -> list[Task]:
        if update.round in self.in_flight:
            self._held_back[update.round] = update
            return []
        if not self._started or update.round < self._next_round:
            return super()._apply(update)
        # The round has not waited for this island, which takes up the timetable from there.
        tasks = [task for each in (*self._held_back.values(), update) for task in Participant._apply(self, each)]
        self.in_flight = {}
        self._held_back = {}
        self._next_round = update.round + 1
        self.step = max(self.step, self._settings.due_step(update.round))
        return tasks

    def _contribute(self, unsent: int) -> list[Task]:
        """Contributes to and applies rounds at exactly their steps, or as they come once its data is used."""
        tasks: list[Task] = []
        while True:
            if len(self.in_flight) < self._settings.window and self._is_due(self._next_round):
                header = self.in_flight[self._next_round] = self._contribution(self._next_round)
                tasks.append(header)
                self._next_round += 1
            elif (round := self._due_update()) in self._held_back:
                del self.in_flight[round]
                update = self._held_back.pop(round)
                tasks += super()._apply(update)
                if update.save:
                    tasks.append(self._store(update.save, self._snapshot()))
            else:
                return tasks

    def _snapshot(self) -> IslandSnapshot:
        since_update = tuple(self._work - then for then in self._work_at_update)
        return IslandSnapshot(since_update, tuple(self.in_flight.values()), tuple(self._data.unmerged))

    def _is_due(self, round: int) -> bool:
        """A round whose update would land on or after the last step is left for the final cycle."""
        due = self._settings.due_step(round)
        lands_in_time = due + self._settings.method.overlap_steps < self.step + self._steps_left
        return self._has_ended or (self.step >= due and lands_in_time)

    def _due_update(self) -> int | None:
        round = next(iter(self.in_flight), None)
        if round is None:
            return None
        lands = self._settings.due_step(round) + self._settings.method.overlap_steps
        return round if self._has_ended or self.step >= lands else None
