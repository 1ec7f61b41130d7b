"""Which islands train, and from where each one starts. Those beyond the active slots stand by."""

import math
from dataclasses import InitVar, dataclass

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import ActionQueue
from diloco_cli.protocol.coordinator.checkpointing import Checkpointing
from diloco_cli.protocol.coordinator.data.leases import DataLeases
from diloco_cli.protocol.coordinator.data.ledger import DataLedger
from diloco_cli.protocol.coordinator.global_model.replication import Replication
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.coordinator.recovery_timing import RecoveryTimer
from diloco_cli.protocol.coordinator.rounds import Rounds
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import RestoredState, Snapshot


@dataclass
class Admission:
    _settings: ProtocolSettings
    _epoch: int
    _membership: Membership
    _replication: Replication
    _ledger: DataLedger
    _leases: DataLeases
    _rounds: Rounds
    _checkpoints: Checkpointing
    _recoveries: RecoveryTimer
    _actions: ActionQueue
    restored: InitVar[RestoredState]

    def __post_init__(self, restored: RestoredState) -> None:
        self._checkpoint = restored.checkpoint
        self._state = restored.state
        self._was_rolled_back = restored.interventions.rollbacks > 0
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
        """A syncer's first islands begin together."""
        if self._gathering and self._membership.members:
            briefly = min(self._settings.failure.gather_seconds, self._settings.failure.claim_seconds / 2)
            self.deadline = min(self.deadline, now + (briefly if self.has_survivors else self._rounds.gather_seconds))
        if now >= self.deadline:
            self._gathering = False
            self.deadline = math.inf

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
                self._ledger.release(member)
                member.send(m.StandBy(self._ledger.done))
                self._actions.record("island_standby", island=member.name)
        return activated

    def _begin(self, activated: list[Member], now: float) -> Snapshot | None:
        """Sets the run going from the newest state there is. Returns the snapshot, if it goes on from one."""
        state = self._state
        snapshot = self._state.snapshot
        fleet = {member.name: member.hello.batch_size for member in activated}
        saved_fleet = snapshot and {name: each.batch_size for name, each in snapshot.holdings.items()}
        snapshot = snapshot if fleet == saved_fleet and not self.has_survivors else None
        first_round = max(state.rounds, *(revision.version.round + 1 for revision in self._replication.revisions))
        self._rounds.begin(first_round)
        momentum = self._replication.rebuilding.momentum
        self._actions.tape("epoch", epoch=self._epoch, momenta=momentum, model=self._replication.revisions)
        self._checkpoints.schedule(now)
        self._recoveries.rounds_resumed(now, self.has_survivors)
        saved = "cut" if snapshot else "checkpoint" if self._checkpoint else "seed"
        self._actions.record(
            "training_began",
            epoch=self._epoch,
            source="islands" if self.has_survivors else saved,
            checkpoint=self._checkpoint,
            round=first_round,
            tokens=self._ledger.tokens if self.has_survivors else state.tokens,
        )
        # The checkpoint's count includes steps that only the islands held.
        self._ledger.is_recounted |= snapshot is None and self._ledger.tokens != state.tokens
        return snapshot

    def _activate(self, activated: list[Member], snapshot: Snapshot | None, now: float) -> None:
        is_late = bool(self._membership.training)
        for member in activated:
            member.step = snapshot.step if snapshot else max(member.step, self._rounds.first_step(member, is_late))
            member.first_step = member.step if is_late else 0
            self._membership.start(member)
            self._rounds.pacing.join(member, now)
            if snapshot:
                self._ledger.restore(member, snapshot.holdings[member.name])
        for member, usage in self._rounds.usage(activated).items() if activated else ():
            optimizer_state = None if member.hello.tokens else self._checkpoints.optimizer_state_for(member.name)
            if snapshot and self._checkpoint:
                optimizer_state = m.SavedOptimizer(self._checkpoint, member.name, is_snapshot=True)
            done = self._ledger.done
            member.send(m.Start(self._rounds.closed, member.step, usage, done, optimizer_state, self._was_rolled_back))
            if snapshot:
                self._leases.repeat_lease(member)
            self._actions.record(
                "island_joined",
                island=member.name,
                devices=member.hello.devices,
                extra=member.hello.extra,
                replaces=self._recoveries.activated(member),
                training=len(self._membership.training),
                fetched=self._replication.sources_of(member),
            )
        if activated:
            self.started = True
            self._gathering = False
            self.deadline = math.inf
