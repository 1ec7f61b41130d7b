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
from diloco_cli.protocol.coordinator.checkpointing import Checkpointing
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

_SLOWDOWN_TOLERANCE = 0.1  # by which a slowdown may exceed what stepping on a single microbatch makes up for


class SynchronousRounds(Rounds):
    """Islands answer without being asked, so every round is open from the start, with an endless grace window."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rounds = defaultdict(lambda: OpenRound(opened=0, grace=math.inf))
        self.gather_seconds = math.inf

    def first_step(self, member: Member, is_late: bool) -> int:
        """Returns the step of the timetable at which an island starts.

        A latecomer enters one step before the next round, so that the round waits for it as little as possible.
        """
        if is_late:
            return self._settings.due_step(self.closed) - 1
        return self._settings.due_step(self.closed - 1)

    def usage(self, members: Collection[Member]) -> dict[Member, m.Usage]:
        """Returns the usage as if all islands were at the same step.

        The learning rate follows from it, and must not depend on when the islands' reports arrive.
        """
        step = max((member.step for member in members), default=0)
        tokens = self._ledger.tokens
        per_step = 0
        for member in self._membership.in_step:
            if member.first_step <= step and not member.is_leaving:
                island_per_step = self._membership.tokens_per_step(member)
                tokens += (step - member.step) * island_per_step
                per_step += island_per_step
        return dict.fromkeys(members, m.Usage(step, max(0, tokens), per_step))

    def _schedule(self, now: float) -> float:
        """Opens nothing and asks nobody, since the islands follow the timetable."""
        return math.inf


class SynchronousLeases(DataLeases):
    """Measures time in steps of the timetable, so that real timing cannot change who gets a block."""

    def _candidates(self, members: list[Member]) -> list[Member]:
        """Returns every island if any is short of data, since an island that is behind must not lose its turn."""
        return members if super()._candidates(members) else []

    def _step_time(self, member: Member) -> float:
        return 1

    def _time_after(self, member: Member, steps: float) -> float:
        return member.step + steps


class SynchronousEscalation(Escalation):
    """Can give a straggler smaller steps, since every round waits for it."""

    _only_reports_by_default = True  # anything more would depend on timing

    def _microbatches_to_keep_pace(self, member: Member, finding: Finding) -> int | None:
        microbatches = member.hello.microbatches
        can_keep_pace = finding.cause != "network" and microbatches >= finding.slowdown - _SLOWDOWN_TOLERANCE
        return max(1, int(microbatches / finding.slowdown)) if can_keep_pace else None

    def _shorten_lease(self, member: Member, is_short: bool) -> None:
        """Does nothing, because a straggler's leases follow the timetable like everyone's."""


def _is_snapshot_next(membership: Membership, checkpoints: Checkpointing) -> bool:
    """Returns whether the next checkpoint is to be a snapshot.

    That takes every island on the timetable, and an excluded, throttled or leaving one is not. No snapshot follows a
    spoiled one, since an island that cannot save must not leave the run without checkpoints.
    """
    is_any_off_the_timetable = any(
        member.excluded or member.microbatches or member.is_leaving for member in membership.training
    )
    return not is_any_off_the_timetable and not checkpoints.was_spoiled


class SynchronousEnding(Ending):
    """Ends a run with a snapshot if it can, so that a resume is exact."""

    def _stop_delay(self) -> float:
        """Lets the run go on to its next round, if it can take its last snapshot there."""
        is_stepping = self._admission.started and self._membership.training and not self._rounds.settled
        is_snapshot_next = _is_snapshot_next(self._membership, self._checkpoints)
        if is_stepping and is_snapshot_next and not self._checkpoints.last_is_begun:
            return self._settings.failure.heartbeat_seconds
        return super()._stop_delay()

    def _save_last(self, now: float) -> None:
        if not self._rounds.settled:
            self._actions.record("warning", message="the last checkpoint is no snapshot, so a resume will not be exact")
        super()._save_last(now)


class SynchronousCoordinator(Coordinator):
    """A coordinator whose checkpoints are snapshots, which it takes along with a round."""

    _rounds_class = SynchronousRounds
    _leases_class = SynchronousLeases
    _escalation_class = SynchronousEscalation
    _ending_class = SynchronousEnding

    def _checkpoint_if_due(self, now: float) -> None:
        if not _is_snapshot_next(self.membership, self._checkpoints):
            super()._checkpoint_if_due(now)

    def _publish(self, results: list[RowsMerged], now: float, snapshot_name: str | None = None) -> None:
        """Publishes a round. If it is time for a snapshot, takes one at the step where islands apply the update."""
        islands = self.membership.training
        is_on_the_timetable = islands and not (self.rounds.is_merging_a_final_answer or self.leases.is_recalling)
        is_snapshot_next = _is_snapshot_next(self.membership, self._checkpoints)
        is_possible = is_snapshot_next and self._checkpoints.idle and not self._ending.rollback
        is_wanted = self._ending.stops_at > now or self._is_checkpoint_due(now)
        if is_on_the_timetable and is_possible and is_wanted:
            super()._publish(results, now, self._checkpoints.next_name)
            self._begin_snapshot(islands, now)
        else:
            super()._publish(results, now)

    def _begin_snapshot(self, islands: list[Member], now: float) -> None:
        """Begins to save the state that the run will have when the islands apply the round just published."""
        step = self._settings.landing_step(self.rounds.completed - 1)
        snapshot = Snapshot(step, {member.name: self.ledger.holding_at(member, step) for member in islands})
        tokens = self.rounds.usage_of(islands[0]).at(step)
        state = msgspec.structs.replace(self._state(tokens), snapshot=snapshot)
        self._checkpoints.begin(state, islands, now, is_last=bool(self._ending.stop))


class SynchronousParticipant(Participant):
    """A participant that contributes and applies updates at the steps of the timetable, without being asked."""

    def restored(self, optimizer_state: m.SavedOptimizer, snapshot: IslandSnapshot | None = None) -> None:
        """Notes that an optimizer state was loaded, and takes up a snapshot's work and contributions in flight."""
        super().restored(optimizer_state)
        if not snapshot:
            return
        self._data.unmerged = RecentSteps(snapshot.unmerged)
        self._work_at_update = [self._work - since_update for since_update in snapshot.since_update]
        self.in_flight = {}
        for header in snapshot.in_flight:
            self.in_flight[header.round] = msgspec.structs.replace(header, transfer=next(self._transfers))
            fragment = self._settings.fragment(header.round)
            self._work_at_answer[fragment] = self._work_at_update[fragment] + Work.of(header)
        self._next_round += len(snapshot.in_flight)

    def obstacle(self) -> str | None:
        if not self._started:
            return "the syncer to start it"
        round = self._due_update()
        if round is not None and not self._has_ended:
            return f"the update of round {round}"
        # The island has to know whether the run ends within the overlap of the next round.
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
        """Holds back the update of a round that the island contributed to, and applies any other at once."""
        if update.round in self.in_flight:
            self._held_back[update.round] = update
            return []
        if not self._started or update.round < self._next_round:
            return super()._apply(update)
        # The round has not waited for this island, which takes up the timetable from there.
        tasks: list[Task] = []
        for pending in (*self._held_back.values(), update):
            tasks += super()._apply(pending)
        self.in_flight = {}
        self._held_back = {}
        self._next_round = update.round + 1
        self.step = max(self.step, self._settings.due_step(update.round))
        return tasks

    def _contribute(self, unsent: int) -> list[Task]:
        """Contributes to rounds and applies their updates at exactly their steps.

        Once the island's data is used up, it does both as soon as it can.
        """
        tasks: list[Task] = []
        while True:
            if len(self.in_flight) < self._settings.window and self._is_due(self._next_round):
                header = self._contribution(self._next_round)
                self.in_flight[self._next_round] = header
                tasks.append(header)
                self._next_round += 1
                continue

            round = self._due_update()
            if round not in self._held_back:
                return tasks
            del self.in_flight[round]
            update = self._held_back.pop(round)
            tasks += super()._apply(update)
            if update.save:
                tasks.append(self._store(update.save, self._snapshot()))

    def _snapshot(self) -> IslandSnapshot:
        since_update = tuple(self._work - at_update for at_update in self._work_at_update)
        return IslandSnapshot(since_update, tuple(self.in_flight.values()), tuple(self._data.unmerged))

    def _is_due(self, round: int) -> bool:
        """Returns whether it is time to contribute to a round.

        A round whose update would land on or after the last step is left for the final cycle.
        """
        lands_in_time = self._settings.landing_step(round) < self.step + self._steps_left
        return self._has_ended or (self.step >= self._settings.due_step(round) and lands_in_time)

    def _due_update(self) -> int | None:
        """Returns the oldest round in flight if it is time to apply its update, and else None."""
        round = next(iter(self.in_flight), None)
        if round is None:
            return None
        return round if self._has_ended or self.step >= self._settings.landing_step(round) else None
