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
from diloco_cli.protocol.coordinator.departures import DISMISSAL, Departures
from diloco_cli.protocol.coordinator.ending import Ending
from diloco_cli.protocol.coordinator.evaluation import Evaluations
from diloco_cli.protocol.coordinator.global_model.replication import Replication
from diloco_cli.protocol.coordinator.global_model.shards import ConnectedShard, Shards
from diloco_cli.protocol.coordinator.health.faulty_islands import FaultyIslands
from diloco_cli.protocol.coordinator.health.loss_watch import DivergencePolicy
from diloco_cli.protocol.coordinator.journal_tape import JournalTape
from diloco_cli.protocol.coordinator.lost_work import LostWork
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.coordinator.outage import OutageWatch
from diloco_cli.protocol.coordinator.recovery_timing import RecoveryTimer
from diloco_cli.protocol.coordinator.rounds import Rounds
from diloco_cli.protocol.coordinator.stragglers import Escalation
from diloco_cli.protocol.settings import PayloadBounds, ProtocolSettings
from diloco_cli.protocol.shard import messages as sm
from diloco_cli.protocol.state import CoordinatorState, RestoredState


class Coordinator:
    """Runs one epoch. It routes each event to the part that it concerns, and collects the parts' actions.

    Call `handle` with whatever has happened, and with no events once `deadline` has come.
    """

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
        actions = act.ActionQueue()
        self._actions = actions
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
        self._admission = Admission(
            settings,
            epoch,
            self.membership,
            self.replication,
            self.ledger,
            self.leases,
            self.rounds,
            self._checkpoints,
            self.recoveries,
            actions,
            restored,
        )
        self._ending = self._ending_class(
            settings,
            epoch,
            self.membership,
            self.ledger,
            self.shards,
            self.replication,
            self.rounds,
            self._checkpoints,
            self._admission,
            self._state,
            actions,
        )
        self._evaluations = Evaluations(settings, self.membership, restored.evaluated_tokens, actions)
        interventions = restored.interventions
        self._divergence = DivergencePolicy(settings, settings.active_slots, restored.state, interventions.rollbacks)
        self._diverged_epoch = interventions.last_rollback.epoch if interventions.last_rollback else 0
        pacing = self.rounds.pacing
        self._escalation = self._escalation_class(settings, self.membership, self.leases, actions, pacing.follows)
        self._escalation.inherit(interventions.replacements, now)
        self._lost_work = LostWork(settings, self.membership, pacing, actions)
        self._departures = Departures(settings, self.membership, self.ledger, self.leases, self.rounds, actions)

        # Until then, islands that have outlived an earlier syncer may still be on their way.
        self._survivors_due = now + settings.failure.heartbeat_seconds if epoch > 1 else now
        self._journals = JournalTape(actions)
        self._outage = OutageWatch(settings, self.membership, self.shards, self.replication, self.rounds)
        self.deadline = self.membership.deadline

    def handle(self, events: Iterable[act.Event], now: float) -> list[act.Action]:
        """Takes the events, does whatever is due by `now`, and returns the actions for the driver to carry out."""
        if self._ending.is_over:
            return []
        self.shards.now = now
        for event in events:
            self._take(event, now)
        self._check_deadlines(now)

        deadline = math.inf
        if now < self._ending.trains_until:
            deadline = self._advance(now)
        # This is checked again, because advancing may have ended the training.
        if now < self._ending.trains_until:
            deadline = min(deadline, self._ending.trains_until)
        else:
            deadline = self._ending.advance(now)

        if self._ending.is_over:
            self.deadline = math.inf
        else:
            self.deadline = min(deadline, self.membership.deadline, self._checkpoints.deadline, self.shards.deadline)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _take(self, event: act.Event, now: float) -> None:
        """Routes one event. Apart from a hello, an event of an unknown connection is ignored."""
        members = self.membership.members
        shards = self.shards.connected
        match event:
            case act.Received(connection, m.Hello() as hello):
                self._greet(connection, hello, now)
            case act.Received(connection, sm.ShardHello() as hello):
                if self.shards.greet(connection, hello):
                    self.recoveries.shards_connected(now)
            case act.Received(connection, message) if connection in shards:
                shard = shards[connection]
                shard.heard = now
                self._hear_from_shard(shard, message, now)
            case act.Received(connection, message) if connection in members:
                member = members[connection]
                member.heard = now
                self._receive_all(member, self.shards.received(member, cast(m.ToSyncer, message)), now)
            case act.Closed(connection, reason) if connection in shards:
                self.shards.lose(shards[connection], reason)
            case act.Closed(connection, reason) if connection in members:
                self._lose(members[connection], reason, now)
            case act.LinkTimed(connection, times) if connection in members:
                member = members[connection]
                member.heard = now
                member.link = self.shards.link_of(member, times)
                self._escalation.link_timed(member, times.round_trip)
            case act.Checkpointed():
                self._checkpoints.finished(event, now)
                failure = self._checkpoints.failure
                if failure:
                    self._fail(failure)
            case act.Stop():
                self._ending.ask_to_stop(event, now)
            case act.Leave():
                self._departures.ask(event)

    def _hear_from_shard(self, shard: ConnectedShard, message: sm.ToCoordinator, now: float) -> None:
        """Takes a shard's message. A reply to an order takes effect once every shard has given its own."""
        members = self.membership.members
        match message:
            case sm.RowsArrived(connection) if connection in members:
                member = members[connection]
                self._receive_all(member, self.shards.arrived(member, shard, message), now)
            case sm.LinkReport(connection) if connection in members:
                self.shards.note_link(members[connection], shard, message)
            case sm.RowsMerged():
                results = self.shards.gather(shard, message)
                if results:
                    self._publish(results, now)
            case sm.RowsSaved():
                saves = self.shards.gather(shard, message)
                if saves:
                    self._checkpoints.part_saved(saves)
            case sm.RowsAdopted():
                adoptions = self.shards.gather(shard, message)
                if adoptions:
                    self._adopted(adoptions, now)

    def _adopted(self, replies: list[sm.RowsAdopted], now: float) -> None:
        """Checks a fragment that the shards have adopted. Bad rows end the epoch, or drop the island that sent them."""
        bad_source = self.replication.rebuilding.adopted(replies)
        if bad_source is None:
            return
        donor, problem = bad_source
        if donor is None:
            self.shards.end_epoch(act.NextEpoch(damage=problem))
        elif donor.connection in self.membership.members:
            self._lose(donor, f"it sent a copy in which {problem}", now)

    # Membership

    def _greet(self, connection: int, hello: m.Hello, now: float) -> None:
        """Admits an island, or turns it away."""
        if connection in self.membership.members:
            return
        objection = self.membership.objection(hello)
        holds_diverged_model = 0 < hello.epoch <= self._diverged_epoch
        knows_newer_syncer = hello.epoch > self._epoch
        if objection:
            self._actions.record("island_refused", island=hello.island, reason=objection)
            self._turn_away(connection, m.Exit(failed=True, reason=f"refused: {objection}"))
        elif hello.island in self._departures:
            self._actions.append(act.Send(connection, m.Welcome(self._epoch, m.PROTOCOL_VERSION)))
            self._turn_away(connection, DISMISSAL)
        elif holds_diverged_model:
            self._turn_away(connection, m.Exit(failed=False, reason="the run is rolled back", starts_over=True))
        elif self.membership.is_stale(hello) or knows_newer_syncer:
            self._actions.append(act.Disconnect(connection))
        else:
            self._admit(connection, hello, now)

    def _turn_away(self, connection: int, dismissal: m.Exit) -> None:
        self._actions.append(act.Send(connection, dismissal))
        self._actions.append(act.Disconnect(connection))

    def _admit(self, connection: int, hello: m.Hello, now: float) -> None:
        """Makes the island a member, in place of its earlier connection if it has one. It does not train yet."""
        earlier = self.membership.named(hello.island)
        if earlier:
            self._lose(earlier, "it connected again", now)
        member = Member(hello, connection, self._actions, admitted=now, heard=now, progressed=now, step=hello.step)
        self.membership.admit(member)
        self._escalation.admit(member)
        self._journals.admit(member)

        self.replication.join(member)
        member.send(m.Welcome(self._epoch, m.PROTOCOL_VERSION, has_begun=self._admission.started))
        if not self._admission.started:
            self.ledger.learn(hello.done)
        self.leases.join(member)
        self.shards.join(member)

    def _receive_all(self, member: Member, messages: list[tuple[m.ToSyncer, float]], now: float) -> None:
        """Takes an island's messages in order, and ignores the rest if one of them gets the island removed."""
        for message, peak in messages:
            if member.connection in self.membership.members:
                self._receive(member, message, peak, now)

    def _receive(self, member: Member, message: m.ToSyncer, peak: float, now: float) -> None:
        """Takes an island's message. `peak` is the largest magnitude that the shards found in its payload."""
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
                self._journals.add(member, message)
            case m.Returned():
                self.leases.returned(member, message)
            case m.Paused():
                member.paused = True
            case m.Evaluated():
                self._evaluated(member, message)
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
                self._contributed(member, message, peak, now)

    def _evaluated(self, member: Member, result: m.Evaluated) -> None:
        if not self._evaluations.accept(member, result):
            return
        self._checkpoints.evaluated(result.loss)
        finding = self._divergence.watch.evaluated(result.loss, self.ledger.tokens)
        if finding:
            self._diverge(finding)

    def _contributed(self, member: Member, contribution: m.Contribution, peak: float, now: float) -> None:
        """Adds a contribution to its round, or refuses the island if the values are too large to be sound."""
        # What the shards found in the payload counts, whatever the header claims.
        is_understated = math.isnan(peak) or peak > contribution.peak
        as_found = replace(contribution, peak=peak) if is_understated else contribution
        objection = self._faulty.objection_to_contribution(as_found, self.rounds.pacing.period_steps)
        if objection:
            self._refuse(member, objection, now, are_others_sound=False)
            return
        # The round compares the islands' latest steps, to which error feedback adds those of many earlier rounds.
        self.rounds.accept(member, contribution if self._settings.error_feedback else as_found, now)

    def _stepped(self, member: Member, report: m.Stepped, now: float) -> None:
        """Counts a step, even of an island that is still catching up. Only a training island's steps are judged."""
        self.membership.stepped(member, report.step)
        self.leases.stepped(member, report)
        if not member.training:
            return
        self._checkpoints.count_inherited_work(member, report.seconds, now)
        self.rounds.pacing.stepped(member, report.seconds)
        self._lost_work.stepped(member)
        self.recoveries.stepped(member, began=now - report.seconds)
        self._escalation.stepped(member, report, now)

        has_diverged = self._divergence.watch.stepped(report.loss, self.ledger.tokens)
        if has_diverged:
            self._diverge(str(self._divergence.watch.finding))
            return
        objection = self._faulty.objection_to_step(member, report)
        if objection:
            self._refuse(member, objection, now, are_others_sound=True)

    def _refuse(self, member: Member, objection: str, now: float, are_others_sound: bool) -> None:
        """Resets or replaces a faulty island. If the others are known to be sound, its hardware is to blame."""
        self._faulty.dismiss(member, objection, are_others_sound)
        self._lose(member, "it is faulty", now)
        if self._faulty.have_all_failed:
            self._diverge("every island kept computing wrong numbers")

    def _diverge(self, reason: str) -> None:
        """Rolls the run back, or fails it if no rollback is left. A run that is already ending is left to end."""
        if self._ending.stop or self._ending.rollback:
            return
        response = self._divergence.response(reason, self.ledger.frontier)
        if isinstance(response, act.RollBack):
            self._ending.rollback = response
        else:
            self._ending.stop_at_once(response)

    def _remove(self, member: Member) -> None:
        """Takes an island out of every part of the coordinator, and closes its connection."""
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
        """Removes an island because of a fault, and starts to time the recovery."""
        self._remove(member)
        self.recoveries.lost(member, now, fault=member.heard)
        self._report_loss(member.name, reason)

    def _report_loss(self, name: str, reason: str) -> None:
        """Records the loss of an island, and fails the run if `failure.on_fault` says so."""
        if self._ending.is_decided or name in self._departures:
            return
        training = len(self.membership.training)
        self._actions.record("island_lost", island=name, reason=reason, training=training)
        if self._settings.failure.on_fault == "stop":
            self._fail(f"{name} was lost ({reason}), and failure.on_fault is stop")

    def _check_deadlines(self, now: float) -> None:
        """Gives up on the islands, shards and saves that are overdue, and on a run that cannot go on."""
        for name, reason in self.membership.never_started(now):
            self._report_loss(name, reason)
        for member, reason in self.membership.overdue(now):
            self._lose(member, reason, now)
        self.shards.check_deadlines()
        self._checkpoints.check_deadline(now)
        failure = self._outage.check(now)
        if failure:
            self._fail(failure)

    # Training

    def _advance(self, now: float) -> float:
        """Moves the training on as far as it can, and returns the time at which there is more to do."""
        self._let_islands_go(now)
        if not self.shards.is_complete:
            return self._outage.deadline
        if not (self.rounds.draining or self._ending.stop):
            self._escalate_stragglers(now)

        had_started = self._admission.started
        self._admission.advance(now)
        deadline = min(self._admission.deadline, self._outage.deadline)
        if not self._admission.started:
            return deadline
        if not had_started:
            self._evaluations.begin(max(self.ledger.tokens, self._saved_tokens))

        self._advance_rounds(now)
        self.leases.advance()
        if self.ledger.is_recounted:
            self.ledger.is_recounted = False
            self._actions.record("recount", tokens=self.ledger.tokens)
        self._checkpoint_if_due(now)

        final_model = self.replication.revisions if self.rounds.settled else None
        self._evaluations.advance(self.ledger.tokens, final_model)
        if self._evaluations.final_loss is not None:
            self._ending.stop_at_once(act.FINISHED)

        # A checkpoint that is overdue is being held back, and only an event can change that.
        next_checkpoint = self._checkpoints.due if self._checkpoints.due > now else math.inf
        return min(deadline, self.rounds.deadline, next_checkpoint)

    def _let_islands_go(self, now: float) -> None:
        if self._admission.started or now >= self._survivors_due:
            self._departures.decide()
        for member in self._departures.dismiss_finished():
            self._remove(member)
        self._departures.answer_finished()

    def _escalate_stragglers(self, now: float) -> None:
        for member, is_replaced in self._escalation.advance(now):
            self._remove(member)
            self.recoveries.lost(member, now, fault=now)
            if is_replaced:
                self._report_loss(member.name, "it straggled")

    def _advance_rounds(self, now: float) -> None:
        """Opens and closes rounds, and refuses each island whose contribution a round has left out as too large."""
        self.rounds.advance(now)
        while self._faulty.left_out:
            member, objection = self._faulty.left_out.popitem()
            self._refuse(member, objection, now, are_others_sound=True)
            self.rounds.advance(now)

    def _publish(self, results: list[sm.RowsMerged], now: float, snapshot_name: str | None = None) -> None:
        """Ends the round that every shard has merged. With `snapshot_name`, the update tells islands to save too."""
        fragment = self._settings.fragment(self.rounds.completed)
        merged = self.rounds.publish(results, now, snapshot_name)
        self.recoveries.merged(merged, now)
        self._lost_work.merged(fragment, merged, now)

    def _checkpoint_if_due(self, now: float) -> None:
        if self._is_checkpoint_due(now):
            self._checkpoints.begin(self._state(), self.membership.training, now)

    def _is_checkpoint_due(self, now: float) -> bool:
        """Returns whether a checkpoint is due, and it is safe to take one.

        None is taken while the model may be going bad, since retention would push out the last good one.
        """
        all_suspect = self._faulty.suspects_all(member.name for member in self.membership.training)
        is_safe_to_save = not (self._ending.stop or self.rounds.draining or all_suspect)
        return self._checkpoints.is_due(now, self.ledger.tokens) and is_safe_to_save

    def _state(self, tokens: int | None = None) -> CoordinatorState:
        """Returns the coordinator's part of a checkpoint. `tokens` replaces the present count, for a snapshot."""
        tokens = tokens or self.ledger.tokens
        losses = self._divergence.watch.record(last_tokens=tokens if self._ending.stop else None)
        state = CoordinatorState(self.rounds.completed, tokens, dict(self.membership.steps), losses=losses)
        return self.ledger.saved_in(state)

    def _fail(self, reason: str) -> None:
        self._ending.stop_at_once(act.Stop("failed", reason))
