"""The syncer's side of the protocol: the one controller of a run. `protocol.synchronous` has a variant."""

import math
from collections.abc import Iterable
from typing import cast

from msgspec.structs import replace

from diloco_cli.protocol import actions as act
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.admission import Admission
from diloco_cli.protocol.coordinator.checkpointing import Checkpointing
from diloco_cli.protocol.coordinator.data.leases import DataLeases
from diloco_cli.protocol.coordinator.data.ledger import DataLedger
from diloco_cli.protocol.coordinator.ending import Ending
from diloco_cli.protocol.coordinator.evaluation import Evaluations
from diloco_cli.protocol.coordinator.global_model.replication import Replication
from diloco_cli.protocol.coordinator.global_model.shards import ConnectedShard, Shards
from diloco_cli.protocol.coordinator.health.faulty_islands import FaultyIslands
from diloco_cli.protocol.coordinator.health.loss_watch import DivergencePolicy
from diloco_cli.protocol.coordinator.lost_work import LostWork
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.coordinator.recovery_timing import RecoveryTimer
from diloco_cli.protocol.coordinator.rounds import Rounds
from diloco_cli.protocol.coordinator.stragglers import Escalation
from diloco_cli.protocol.settings import PayloadBounds, ProtocolSettings
from diloco_cli.protocol.shard import messages as sm
from diloco_cli.protocol.state import CoordinatorState, RestoredState


class Coordinator:
    """Call `handle` with whatever has happened, and with nothing once `deadline` has come."""

    _rounds_class = Rounds
    _leases_class = DataLeases
    _escalation_class = Escalation
    _ending_class = Ending

    def __init__(
        self,
        settings: ProtocolSettings,
        epoch: int,
        restored: RestoredState,
        now: float,
        bounds: PayloadBounds,
        shards: int = 1,
    ) -> None:
        self._settings = settings
        self._epoch = epoch
        self._actions = actions = act.ActionQueue()
        self.membership = Membership(settings, restored.state, now)
        self.shards = Shards(settings, epoch, shards, actions, now, self._fail)
        self.replication = Replication(settings, bounds, restored, self.shards)
        self.ledger = DataLedger(settings, restored.state)
        self._faulty = FaultyIslands(settings, self.membership, actions)
        self.rounds = self._rounds_class(
            settings, epoch, self.membership, self.ledger, self._faulty, self.replication, self.shards, actions
        )
        self.leases = self._leases_class(settings, self.membership, self.ledger, self.rounds.usage_of)
        self._saved_tokens = restored.state.tokens
        self.recoveries = RecoveryTimer(actions)
        self._checkpoints = Checkpointing(
            settings,
            epoch,
            restored,
            self.replication,
            self.shards,
            bounds.fragments_per_part,
            actions,
        )
        parts = self.membership, self.replication, self.ledger, self.leases, self.rounds, self._checkpoints
        self._admission = Admission(settings, epoch, *parts, self.recoveries, actions, restored)
        ending_parts = self.membership, self.ledger, self.shards, self.replication, self.rounds, self._checkpoints
        self._ending = self._ending_class(settings, epoch, *ending_parts, self._admission, self._state, actions)
        self._evaluations = Evaluations(settings, self.membership, restored.evaluated_tokens, actions)
        interventions = restored.interventions
        self._policy = DivergencePolicy(settings, settings.active_slots, restored.state, interventions.rollbacks)
        self._diverged_epoch = interventions.last_rollback.epoch if interventions.last_rollback else 0
        pacing = self.rounds.pacing
        self._escalation = self._escalation_class(settings, self.membership, self.leases, actions, pacing.follows)
        self._escalation.inherit(interventions.replacements, now)
        self._lost_work = LostWork(settings, self.membership, pacing, actions)
        self._taped: dict[str, m.Origin] = {}  # how far each island's journal is
        self._outage_deadline = math.inf
        self.deadline = self.membership.deadline

    def handle(self, events: Iterable[act.Event], now: float) -> list[act.Action]:
        if self._ending.is_over:
            return []
        self.shards.now = now
        for event in events:
            self._take(event, now)
        self._check_deadlines(now)
        deadline = self._advance(now) if now < self._ending.trains_until else math.inf
        until = self._ending.trains_until  # which that may have changed
        deadline = min(deadline, until) if now < until else self._ending.advance(now)
        others = self.membership.deadline, self._checkpoints.deadline, self.shards.deadline
        self.deadline = math.inf if self._ending.is_over else min(deadline, *others)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _take(self, event: act.Event, now: float) -> None:
        match event:
            case act.Received(connection, m.Hello() as hello):
                self._greet(connection, hello, now)
            case act.Received(connection, sm.ShardHello() as hello):
                if self.shards.greet(connection, hello):
                    self.recoveries.shards_connected(now)
            case act.Received(connection, message) if shard := self.shards.connected.get(connection):
                shard.heard = now
                self._hear_from_shard(shard, message, now)
            case act.Received(connection, message) if member := self.membership.members.get(connection):
                member.heard = now
                self._receive_all(member, self.shards.received(member, cast(m.ToSyncer, message)), now)
            case act.Closed(connection, reason) if shard := self.shards.connected.get(connection):
                self.shards.lose(shard, reason)
            case act.Closed(connection, reason) if member := self.membership.members.get(connection):
                self._lose(member, reason, now)
            case act.LinkTimed(connection, times) if member := self.membership.members.get(connection):
                member.heard, member.link = now, self.shards.link_of(member, times)
                self._escalation.link_timed(member, times.round_trip)
            case act.Checkpointed():
                self._checkpoints.finished(event, now)
                failure = self._checkpoints.failure
                if failure:
                    self._fail(failure)
            case act.Stop():
                self._ending.ask_to_stop(event, now)

    def _hear_from_shard(self, shard: ConnectedShard, message: sm.ToCoordinator, now: float) -> None:
        members = self.membership.members
        match message:
            case sm.RowsArrived(connection) if member := members.get(connection):
                self._receive_all(member, self.shards.arrived(member, shard, message), now)
            case sm.LinkReport(connection) if member := members.get(connection):
                self.shards.note_link(member, shard, message)
            case sm.RowsMerged() if results := self.shards.gather(shard, message):
                self._publish(results, now)
            case sm.RowsSaved() if saves := self.shards.gather(shard, message):
                self._checkpoints.part_saved(saves)
            case sm.RowsAdopted() if adoptions := self.shards.gather(shard, message):
                match self.replication.rebuilding.adopted(adoptions):
                    case None, problem:
                        self.shards.end_epoch(act.NextEpoch(damage=problem))
                    case Member() as donor, problem if donor.connection in members:
                        self._lose(donor, f"it sent a copy in which {problem}", now)

    # Membership

    def _greet(self, connection: int, hello: m.Hello, now: float) -> None:
        if connection in self.membership.members:
            return
        is_diverged = 0 < hello.epoch <= self._diverged_epoch
        objection = self.membership.objection(hello)
        if objection:
            self._actions.record("island_refused", island=hello.island, reason=objection)
            self._actions.append(act.Send(connection, m.Exit(failed=True, reason=f"refused: {objection}")))
        elif is_diverged:
            self._actions.append(act.Send(connection, m.Exit(False, "the run is rolled back", starts_over=True)))
        if objection or is_diverged or self.membership.is_stale(hello) or hello.epoch > self._epoch:
            self._actions.append(act.Disconnect(connection))
            return
        earlier = self.membership.named(hello.island)
        if earlier:
            self._lose(earlier, "it connected again", now)
        member = Member(hello, connection, self._actions, admitted=now, heard=now, progressed=now, step=hello.step)
        self.membership.admit(member)
        self._escalation.admit(member)
        if self._taped.get(member.name, m.Origin(-1)).incarnation != hello.incarnation:
            self._taped[member.name] = m.Origin(hello.incarnation)
            self._actions.tape("life", island=member.name, life=hello.incarnation, setup=hello.setup)
        self.replication.join(member)
        member.send(m.Welcome(self._epoch, m.PROTOCOL_VERSION, self._admission.started))
        if not self._admission.started:
            self.ledger.learn(hello.done)
        self.leases.join(member)
        self.shards.join(member)

    def _receive_all(self, member: Member, messages: list[tuple[m.ToSyncer, float]], now: float) -> None:
        for message, peak in messages:
            if member.connection in self.membership.members:
                self._receive(member, message, peak, now)

    def _receive(self, member: Member, message: m.ToSyncer, peak: float, now: float) -> None:
        """`peak` is what the shards found in the payload, whatever its header claims."""
        if not isinstance(message, m.Heartbeat):
            member.progressed = now
        match message:
            case m.Copy(fragment) if not math.isfinite(peak):
                self._lose(member, f"it sent a copy of fragment {fragment} that is not finite", now)
            case m.Copy():
                self.replication.rebuilding.fetched(member, message)
            case m.Copied():
                self.replication.delivered(member, message)
            case m.Mismatch(fragment):
                self._actions.record("anchor_mismatch", island=member.name, fragment=fragment)
                self.replication.invalidate(member, fragment)
            case m.Journal():
                self._tape(member, message)
            case m.Returned():
                self.leases.returned(member, message)
            case m.Paused():
                member.paused = True
            case m.Evaluated(loss=loss) if self._evaluations.accept(member, message):
                self._checkpoints.evaluated(loss)
                finding = self._policy.watch.evaluated(loss, self.ledger.tokens)
                if finding:
                    self._diverge(finding)
            case m.Saved():
                self._checkpoints.saved(member, message)
            case m.Goodbye() if member.hello.extra:
                self._remove(member)
                self._actions.record("island_left", island=member.name, training=len(self.membership.training))
            case m.Goodbye():
                self._lose(member, "it was preempted", now)
            case m.Stepped() if message.step > member.step:
                self._stepped(member, message, now)
            case m.Contribution() if member.training:
                checked = replace(message, peak=peak) if math.isnan(peak) or peak > message.peak else message
                objection = self._faulty.objection_to_contribution(checked)
                if objection:
                    self._refuse(member, objection, now, is_alone_in_it=False)
                else:
                    self.rounds.accept(member, checked, now)

    def _stepped(self, member: Member, report: m.Stepped, now: float) -> None:
        """Notes a step, also of an island that trains on while it catches up."""
        self.membership.stepped(member, report.step)
        self.leases.stepped(member, report)
        if not member.training:
            return
        self._checkpoints.count_inherited_work(member, report.seconds, now)
        self.rounds.pacing.stepped(member, report.seconds)
        self._lost_work.stepped(member)
        self.recoveries.stepped(member, began=now - report.seconds)
        self._escalation.stepped(member, report, now)
        if self._policy.watch.stepped(report.loss, self.ledger.tokens):
            self._diverge(str(self._policy.watch.finding))
        elif objection := self._faulty.objection_to_step(member, report):
            self._refuse(member, objection, now, is_alone_in_it=True)

    def _tape(self, member: Member, journal: m.Journal) -> None:
        incarnation = member.hello.incarnation
        first = max(journal.first, self._taped[member.name].entries)
        news = journal.entries[first - journal.first :]
        if news:
            self._taped[member.name] = m.Origin(incarnation, first + len(news))
            self._actions.tape("journal", island=member.name, life=incarnation, first=first, entries=news)

    def _refuse(self, member: Member, objection: str, now: float, is_alone_in_it: bool) -> None:
        """`is_alone_in_it` says that other islands are known to be sound, so that its hardware is to blame."""
        self._faulty.dismiss(member, objection, is_alone_in_it)
        self._lose(member, "it is faulty", now)
        if self._faulty.have_all_failed:
            self._diverge("every island kept computing wrong numbers")

    def _diverge(self, reason: str) -> None:
        if self._ending.stop or self._ending.rollback:
            return
        response = self._policy.response(reason, self.ledger.frontier)
        if isinstance(response, act.RollBack):
            self._ending.rollback = response
        else:
            self._ending.stop_at_once(response)

    def _remove(self, member: Member) -> None:
        for part in (
            self.membership,
            self.replication,
            self.shards,
            self.rounds,
            self.leases,
            self._evaluations,
            self._checkpoints,
            self._lost_work,
            self._faulty,
        ):
            part.leave(member)
        self._actions.append(act.Disconnect(member.connection))

    def _lose(self, member: Member, reason: str, now: float) -> None:
        self._remove(member)
        self.recoveries.lost(member, now, fault=member.heard)
        self._report_loss(member.name, reason)

    def _report_loss(self, name: str, reason: str) -> None:
        if self._ending.is_decided:
            return
        training = len(self.membership.training)
        self._actions.record("island_lost", island=name, reason=reason, training=training)
        if self._settings.failure.on_fault == "stop":
            self._fail(f"{name} was lost ({reason}), and failure.on_fault is stop")

    def _check_deadlines(self, now: float) -> None:
        failure = self._settings.failure
        for name in self.membership.never_started(now):
            self._report_loss(
                name, f"it did not start within {self._settings.queue_seconds + failure.startup_seconds:g} s"
            )
        for member, reason in self.membership.overdue(now):
            self._lose(member, reason, now)
        self.shards.check_deadlines()
        self._checkpoints.check_deadline(now)
        needed = 1 if self.rounds.draining else failure.quorum
        lack = None
        timeout = failure.outage_seconds
        if not self.shards.is_complete:
            lack = f"{', '.join(self.shards.missing)} did not connect"
            timeout = max(timeout, failure.startup_seconds) + self._settings.queue_seconds
        elif self.replication.is_stranded:
            lack = "no island had an intact model"
        elif len(self.membership.members) + len(self.membership.awaited) < needed:
            # Islands that a scheduler has taken back may all be in its queue again.
            lack = f"fewer than {needed} islands were connected"
            timeout = timeout + self._settings.queue_seconds
        self._outage_deadline = min(self._outage_deadline, now + timeout) if lack else math.inf
        if now >= self._outage_deadline:
            self._fail(f"{lack} for {timeout:g} s")
            self._outage_deadline = math.inf

    # Training

    def _advance(self, now: float) -> float:
        """Returns when it next has something to do."""
        if not self.shards.is_complete:
            return self._outage_deadline
        for member, is_replaced in () if self.rounds.draining or self._ending.stop else self._escalation.advance(now):
            self._remove(member)
            self.recoveries.lost(member, now, fault=now)
            if is_replaced:
                self._report_loss(member.name, "it straggled")
        had_started = self._admission.started
        self._admission.advance(now)
        deadline = min(self._admission.deadline, self._outage_deadline)
        if not self._admission.started:
            return deadline
        if not had_started:
            self._evaluations.begin(max(self.ledger.tokens, self._saved_tokens))
        self.rounds.advance(now)
        while self._faulty.left_out:
            self._refuse(*self._faulty.left_out.popitem(), now, is_alone_in_it=True)
            self.rounds.advance(now)
        self.leases.advance()
        if self.ledger.is_recounted:
            self.ledger.is_recounted = False
            self._actions.record("recount", tokens=self.ledger.tokens)
        self._checkpoint_if_due(now)
        self._evaluations.advance(self.ledger.tokens, self.replication.revisions if self.rounds.settled else None)
        if self._evaluations.final_loss is not None:
            self._ending.stop_at_once(act.FINISHED)
        return min(deadline, self.rounds.deadline, self._checkpoints.due if self._checkpoints.due > now else math.inf)

    def _publish(self, results: list[sm.RowsMerged], now: float, snapshot_name: str | None = None) -> None:
        fragment = self._settings.fragment(self.rounds.completed)
        merged = self.rounds.publish(results, now, snapshot_name)
        self.recoveries.merged(merged, now)
        self._lost_work.merged(fragment, merged, now)

    def _checkpoint_if_due(self, now: float) -> None:
        if self._is_checkpoint_due(now):
            self._checkpoints.begin(self._state(), self.membership.training, now)

    def _is_checkpoint_due(self, now: float) -> bool:
        """Not while the model may be going bad: retention would push out the last good one."""
        all_suspect = self._faulty.suspects_all(member.name for member in self.membership.training)
        is_safe_to_save = not (self._ending.stop or self.rounds.draining or all_suspect)
        return self._checkpoints.is_due(now, self.ledger.tokens) and is_safe_to_save

    def _state(self, tokens: int | None = None) -> CoordinatorState:
        tokens = tokens or self.ledger.tokens
        losses = self._policy.watch.record(tokens if self._ending.stop else None)
        state = CoordinatorState(self.rounds.completed, tokens, dict(self.membership.steps), losses=losses)
        return self.ledger.saved_in(state)

    def _fail(self, reason: str) -> None:
        self._ending.stop_at_once(act.Stop("failed", reason))
