"""Which islands train, and from where each one starts. Those beyond the active slots stand by."""

import math

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import ActionQueue
from diloco_cli.protocol.coordinator.checkpointing import Checkpointing
from diloco_cli.protocol.coordinator.data_leases import DataLeases
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.coordinator.recovery_timing import RecoveryTimer
from diloco_cli.protocol.coordinator.replication import Replication
from diloco_cli.protocol.coordinator.rounds import Rounds
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import RestoredState, Snapshot


class Admission:
    def __init__(
        self,
        settings: ProtocolSettings,
        epoch: int,
        restored: RestoredState,
        membership: Membership,
        replication: Replication,
        leases: DataLeases,
        rounds: Rounds,
        checkpoints: Checkpointing,
        recoveries: RecoveryTimer,
        actions: ActionQueue,
    ) -> None:
        self._settings, self._epoch, self._actions = settings, epoch, actions
        self._checkpoint, self._state = restored.checkpoint, restored.state
        self._membership, self._replication, self._leases = membership, replication, leases
        self._rounds, self._checkpoints, self._recoveries = rounds, checkpoints, recoveries
        self._momentum = {index: copy.revision.version for index, copy in restored.fragments.items()}
        self._gathering = True
        self.deadline = math.inf
        self.started = False

    def advance(self, now: float) -> None:
        self._check_gathering(now)
        if self._gathering and self._membership.awaited:
            return
        self._replication.advance()
        waiting = [member for member in self._membership.members.values() if not member.training]
        # During a merge an anchor is about to be outdated, and the timetable could ask for it first.
        ready = [member for member in waiting if self._replication.is_current(member) and self._rounds.idle]
        if self._gathering and ready != waiting:
            return
        activated = self._choose(ready, waiting)
        snapshot = self._begin(activated, now) if activated and not self.started else None
        self._activate(activated, snapshot, now)

    def _check_gathering(self, now: float) -> None:
        """A syncer's first islands begin together. A synchronous method insists, or it would not be repeatable."""
        if self._gathering and self._membership.members:
            failure = self._settings.failure
            if self.has_survivors:
                self.deadline = min(self.deadline, now + min(failure.gather_seconds, failure.claim_seconds / 2))
            elif not self._settings.method.is_synchronous:
                self.deadline = min(self.deadline, now + failure.gather_seconds)
        if now >= self.deadline:
            self._gathering, self.deadline = False, math.inf

    @property
    def has_survivors(self) -> bool:
        return any(member.hello.tokens for member in self._membership.members.values())

    def _choose(self, ready: list[Member], waiting: list[Member]) -> list[Member]:
        free = self._settings.active_slots - sum(not member.hello.extra for member in self._membership.training)
        # An island that was training keeps its active slot while it catches up.
        candidates = [each for each in waiting if not each.hello.extra and (each in ready or each.hello.training)]
        chosen = sorted(
            candidates, key=lambda each: (not each.hello.training, each.name in self._membership.demoted, each.rank)
        )[:free]
        activated = [member for member in ready if member.hello.extra or member in chosen]
        for member in ready:
            if member not in activated and not member.standing_by:
                member.standing_by = True
                member.send(m.StandBy())
                self._actions.record("island_standby", island=member.name)
        return activated

    def _begin(self, activated: list[Member], now: float) -> Snapshot | None:
        """Sets the run going from the newest state there is. Returns the snapshot, if it goes on from one."""
        state, snapshot = self._state, self._state.snapshot
        fleet = {member.name: member.hello.batch_size for member in activated}
        if snapshot and (
            self.has_survivors or fleet != {name: each.batch_size for name, each in snapshot.holdings.items()}
        ):
            snapshot = None
        first_round = max(state.rounds, *(revision.version.round + 1 for revision in self._replication.revisions))
        self._rounds.begin(first_round, snapshot.timetable if snapshot else None)
        self._actions.tape("epoch", epoch=self._epoch, momentum=self._momentum, model=self._replication.revisions)
        self._checkpoints.schedule(now)
        self._recoveries.rounds_resumed(now, self.has_survivors)
        source = (
            "islands" if self.has_survivors else "cut" if snapshot else "checkpoint" if self._checkpoint else "seed"
        )
        self._actions.record(
            "training_began",
            epoch=self._epoch,
            source=source,
            checkpoint=self._checkpoint,
            round=first_round,
            tokens=self._membership.tokens,
        )
        return snapshot

    def _activate(self, activated: list[Member], snapshot: Snapshot | None, now: float) -> None:
        for member in activated:
            member.step = snapshot.step if snapshot else max(member.step, self._first_step(member))
            self._membership.start(member)
            self._rounds.pacing.join(member, now)
            self._leases.open(member, snapshot.holdings[member.name] if snapshot else None)
        dealt = self._leases.deal()
        is_over = not self._settings.method.is_synchronous and self._membership.tokens >= self._settings.budget
        for member, usage in self._rounds.usage(activated).items() if activated else ():
            dealt.pop(member, None)
            if snapshot and self._checkpoint:
                optimizer_state: m.SavedOptimizer | None = m.SavedOptimizer(
                    self._checkpoint, member.name, is_snapshot=True
                )
            else:
                optimizer_state = None if member.hello.tokens else self._checkpoints.optimizer_state_for(member.name)
            lease = self._leases.held_by(member)
            member.send(m.Start(self._rounds.closed, member.step, usage, lease, optimizer_state, is_over))
            self._actions.record(
                "island_joined",
                island=member.name,
                devices=member.hello.devices,
                extra=member.hello.extra,
                replaces=self._recoveries.activated(member),
                training=len(self._membership.training),
            )
        for member, lease in dealt.items():
            member.send(lease)
        if activated:
            self.started, self._gathering, self.deadline = True, False, math.inf

    def _first_step(self, member: Member) -> int:
        if not self._settings.method.is_synchronous:
            return self._membership.steps.get(member.name, 0)
        # A latecomer enters the timetable one step before the next round, which then waits least for it.
        closed = self._rounds.closed
        return self._settings.due_step(closed) - 1 if self.started else self._settings.due_step(closed - 1)
