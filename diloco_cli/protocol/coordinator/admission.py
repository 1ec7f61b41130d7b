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
    """Starts each island once its anchors are current, and begins the epoch's training with the first of them."""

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
        self._gathering = True  # the first islands wait for each other, so that they begin together
        self._gathers_until = math.inf
        self.deadline = math.inf  # when the gathering ends, unless an event comes first
        self.started = False  # some island has been started in this epoch

    def advance(self, now: float) -> None:
        """Brings the waiting islands up to date, and starts those that are ready or tells them to stand by."""
        self._check_gathering(now)
        if self._gathering and self._membership.awaited:
            return
        self._replication.advance()

        waiting = [member for member in self._membership.members.values() if not member.training]
        # Nobody is ready during a merge: an anchor is about to be outdated, and the timetable could ask for it first.
        ready = [member for member in waiting if self._replication.is_current(member) and self._rounds.idle]
        if self._gathering and ready != waiting:
            return

        activated = self._choose(ready, waiting)
        for member in ready:
            if member not in activated and not member.standing_by:
                self._put_on_standby(member)
        if activated:
            snapshot = None if self.started else self._begin(activated, now)
            self._activate(activated, snapshot, now)

    def _check_gathering(self, now: float) -> None:
        """Sets the gathering's deadline once an island has connected, and ends the gathering after that deadline."""
        if not (self._gathering and self._membership.members):
            self.deadline = math.inf
            return
        failure = self._settings.failure
        if self.has_survivors:
            seconds = min(failure.gather_seconds, failure.claim_seconds / 2)
        else:
            seconds = self._rounds.gather_seconds
        if seconds == math.inf:  # the islands that are there hold their accelerators meanwhile
            self._membership.limit_start_up(now)
        self._gathers_until = min(self._gathers_until, now + seconds)

        # Islands below the quorum would spend the budget on steps that no round can merge.
        lacks_quorum = len(self._membership.members) < failure.quorum and not self.has_survivors
        self.deadline = math.inf if lacks_quorum else self._gathers_until
        if now >= self.deadline:
            self._stop_gathering()

    def _stop_gathering(self) -> None:
        self._gathering = False
        self.deadline = math.inf

    @property
    def has_survivors(self) -> bool:
        """Whether any connected island had already trained when it connected, as under an earlier syncer."""
        return any(member.hello.tokens for member in self._membership.members.values())

    def _choose(self, ready: list[Member], waiting: list[Member]) -> list[Member]:
        """Returns the ready islands that get an active slot, and the extra islands, which need none."""

        def priority(member: Member) -> tuple[bool, bool, tuple[int, str]]:
            return not member.hello.training, member.name in self._membership.demoted, member.rank

        free_slots = self._settings.active_slots - sum(not member.hello.extra for member in self._membership.training)
        # An island that was training keeps its active slot while it catches up.
        candidates = [
            member for member in waiting if not member.hello.extra and (member in ready or member.hello.training)
        ]
        chosen = sorted(candidates, key=priority)[:free_slots]
        return [member for member in ready if member.hello.extra or member in chosen]

    def _put_on_standby(self, member: Member) -> None:
        member.standing_by = True
        self._ledger.release(member)
        member.send(m.StandBy(self._ledger.done))
        self._actions.record("island_standby", island=member.name)

    def _begin(self, activated: list[Member], now: float) -> Snapshot | None:
        """Sets the run going from the newest state there is. Returns the snapshot, if it goes on from one."""
        revisions = self._replication.revisions
        first_round = max(self._state.rounds, *(revision.version.round + 1 for revision in revisions))
        # An earlier epoch may have merged the rounds that the snapshot has in flight, before any island stepped.
        snapshot = self._usable_snapshot(activated) if first_round == self._state.rounds else None
        self._rounds.begin(first_round)
        momentum = self._replication.rebuilding.momentum
        self._actions.tape("epoch", epoch=self._epoch, momenta=momentum, model=revisions)
        self._checkpoints.schedule(now)
        self._recoveries.rounds_resumed(now, self.has_survivors)
        self._actions.record(
            "training_began",
            epoch=self._epoch,
            source=self._source(snapshot),
            checkpoint=self._checkpoint,
            round=first_round,
            tokens=self._ledger.tokens if self.has_survivors else self._state.tokens,
            connected=sorted(member.name for member in self._membership.members.values()),
        )
        # The checkpoint's count of tokens includes steps that only the islands held.
        if snapshot is None and self._ledger.tokens != self._state.tokens:
            self._ledger.is_recounted = True
        return snapshot

    def _usable_snapshot(self, activated: list[Member]) -> Snapshot | None:
        """Returns the checkpoint's snapshot, if the same islands start afresh with the same batch sizes."""
        snapshot = self._state.snapshot
        if snapshot is None or self.has_survivors:
            return None
        batch_sizes = {member.name: member.hello.batch_size for member in activated}
        saved_batch_sizes = {name: holding.batch_size for name, holding in snapshot.holdings.items()}
        return snapshot if batch_sizes == saved_batch_sizes else None

    def _source(self, snapshot: Snapshot | None) -> str:
        """Returns the word by which the run's events say where the epoch's model comes from."""
        if self.has_survivors:
            return "islands"
        if snapshot:
            return "cut"
        return "checkpoint" if self._checkpoint else "seed"

    def _activate(self, activated: list[Member], snapshot: Snapshot | None, now: float) -> None:
        """Starts these islands. All join the run before any is told, since the usage that each gets counts them all."""
        is_late = bool(self._membership.training)
        for member in activated:
            member.step = snapshot.step if snapshot else max(member.step, self._rounds.first_step(member, is_late))
            member.first_step = member.step if is_late else 0
            self._membership.start(member)
            self._rounds.pacing.join(member, now)
            if snapshot:
                self._ledger.restore(member, snapshot.holdings[member.name])

        for member, usage in self._rounds.usage(activated).items():
            self._send_start(member, usage, snapshot)
            self._actions.record(
                "island_joined",
                island=member.name,
                devices=member.hello.devices,
                extra=member.hello.extra,
                replaces=self._recoveries.activated(member),
                training=len(self._membership.training),
                fetched=self._replication.sources_of(member),
            )
        self.started = True
        self._stop_gathering()

    def _send_start(self, member: Member, usage: m.Usage, snapshot: Snapshot | None) -> None:
        optimizer_state: m.SavedOptimizer | None
        if snapshot and self._checkpoint:
            optimizer_state = m.SavedOptimizer(self._checkpoint, member.name, is_snapshot=True)
        elif member.hello.tokens:
            optimizer_state = None  # it has trained, and keeps the state that it has
        else:
            optimizer_state = self._checkpoints.optimizer_state_for(member.name)
        done = self._ledger.done
        member.send(m.Start(self._rounds.closed, member.step, usage, done, optimizer_state, self._was_rolled_back))
        if snapshot:
            self._leases.repeat_lease(member)
