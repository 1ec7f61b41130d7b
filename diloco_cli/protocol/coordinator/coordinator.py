"""The syncer's side of the protocol: the one controller of a run."""

import math
from collections.abc import Iterable

from diloco_cli.protocol import actions as fx
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.admission import Seating
from diloco_cli.protocol.coordinator.checkpointing import Saves
from diloco_cli.protocol.coordinator.data_leases import Ledger
from diloco_cli.protocol.coordinator.divergence import Screening
from diloco_cli.protocol.coordinator.evaluation import Evaluations
from diloco_cli.protocol.coordinator.membership import Member, Roster
from diloco_cli.protocol.coordinator.recovery_timing import Recoveries
from diloco_cli.protocol.coordinator.replication import Copies
from diloco_cli.protocol.coordinator.rounds import Rounds
from diloco_cli.protocol.coordinator.stragglers import Ladder
from diloco_cli.protocol.settings import Rules
from diloco_cli.protocol.state import Cut, Inheritance, Memory

MAX_FAILED_CHECKPOINTS = 3  # in a row; one alone may be a passing fault of the storage


class Coordinator:
    """Call `handle` with whatever has happened, and with nothing once `deadline` has come."""

    def __init__(
        self, rules: Rules, epoch: int, inherited: Inheritance, now: float, copies_in_transit: int = 2
    ) -> None:
        self._rules, self._epoch = rules, epoch
        self._effects = effects = fx.Effects()
        self.roster = Roster(rules, inherited.memory, now)
        self.copies = Copies(rules.method.fragments, inherited.fragments, copies_in_transit)
        self.ledger = Ledger(rules, inherited.memory)
        self.rounds = Rounds(rules, epoch, self.roster, self.copies, effects)
        self.recoveries = Recoveries(effects)
        self._saves = Saves(rules, epoch, inherited.moments, effects)
        parts = self.roster, self.copies, self.ledger, self.rounds, self._saves, self.recoveries
        self._seating = Seating(rules, epoch, inherited, *parts, effects)
        self._evaluations = Evaluations(rules, self.roster, effects)
        self._screening = Screening(rules)
        self._ladder = Ladder(rules, self.roster, self.ledger, effects)
        self._taped: dict[str, m.Origin] = {}  # how far each island's journal is
        self._outage_deadline = math.inf
        self._stop: fx.Stop | None = None
        self._asked_to_stop = -math.inf
        self._ended = False
        self.deadline = self.roster.deadline

    @property
    def repeated_tokens(self) -> int:
        """Tokens of blocks that were leased again after a fault."""
        return max(0, self.roster.tokens - self.ledger.distinct_sequences * self._rules.seq_len)

    def handle(self, events: Iterable[fx.Event], now: float) -> list[fx.Action]:
        if self._ended:
            return []
        for event in events:
            self._take(event, now)
        self._check_deadlines(now)
        deadline = self._advance(now) if now < self._runs_until() else math.inf
        if now < self._runs_until():
            deadline = min(deadline, self._runs_until())
        elif self._stop:
            self._wind_down(self._stop, now)
        self.deadline = math.inf if self._ended else min(deadline, self.roster.deadline, self._saves.deadline)
        return self._effects.take()

    def _take(self, event: fx.Event, now: float) -> None:
        match event:
            case fx.Received(connection, m.Hello() as hello):
                self._greet(connection, hello, now)
            case fx.Received(connection, message) if member := self.roster.members.get(connection):
                self._receive(member, message, now)
            case fx.Closed(connection, reason) if member := self.roster.members.get(connection):
                self._lose(member, reason, now)
            case fx.LinkTimed(connection, seconds) if member := self.roster.members.get(connection):
                member.heard = now
                self._ladder.link_timed(member, seconds)
            case fx.Merged():
                self._publish(event, now)
            case fx.Checkpointed():
                self._saves.finished(event, now)
                if len(self._saves.errors) >= MAX_FAILED_CHECKPOINTS:
                    self._fail(f"checkpoints cannot be saved: {event.error}")
            case fx.Stop() if not self._stop:
                self._stop, self._asked_to_stop = event, now

    # Membership

    def _greet(self, connection: int, hello: m.Hello, now: float) -> None:
        if connection in self.roster.members:
            return
        if objection := self.roster.objection(hello):
            self._effects.record("island_refused", island=hello.island, reason=objection)
            self._effects.add(fx.Send(connection, m.Exit(failed=True, reason=f"refused: {objection}")))
        if objection or self.roster.is_stale(hello) or hello.epoch > self._epoch:
            self._effects.add(fx.Disconnect(connection))
            return
        if earlier := self.roster.named(hello.island):
            self._lose(earlier, "it connected again", now)
        member = Member(hello, connection, self._effects, admitted=now, heard=now, progressed=now, step=hello.step)
        self.roster.admit(member)
        self._ladder.admit(member)
        if self._taped.get(member.name, m.Origin(-1)).life != hello.life:
            self._taped[member.name] = m.Origin(hello.life)
            self._effects.tape("life", island=member.name, life=hello.life, setup=hello.setup)
        self.copies.join(member)
        self.ledger.retire(hello.finished_blocks)
        member.send(m.Welcome(self._epoch))

    def _receive(self, member: Member, message: m.ToSyncer, now: float) -> None:
        member.heard = now
        if not isinstance(message, m.Heartbeat):
            member.progressed = now
        match message:
            case m.Copy():
                self.copies.fetched(member, message)
            case m.Copied(fragment):
                self.copies.delivered(member, fragment)
            case m.Mismatch(fragment):
                self._effects.record("anchor_mismatch", island=member.name, fragment=fragment)
                self.copies.distrust(member, fragment)
            case m.Journal():
                self._tape(member, message)
            case m.Returned(leased):
                self.ledger.take_back(member, leased)
            case m.Paused():
                member.paused = True
            case m.Evaluated():
                self._evaluations.accept(member, message)
            case m.Saved():
                self._saves.saved(member, message)
            case m.Goodbye() if member.hello.extra:
                self._remove(member)
                self._effects.record("island_left", island=member.name, training=len(self.roster.training))
            case m.Goodbye():
                self._lose(member, "it was preempted", now)
            case m.Stepped() if member.training and message.step > member.step:
                self.roster.stepped(member, message)
                self.rounds.pace.stepped(member, message.seconds)
                self.ledger.use(member, message.cursor)
                self.recoveries.stepped(member, began=now - message.seconds)
                self._ladder.stepped(member, message, now)
            case m.Contribution() if member.training:
                if objection := self._screening.objection(member.name, message):
                    self._refuse(member, objection, now)
                else:
                    self.rounds.accept(member, message, now)

    def _tape(self, member: Member, journal: m.Journal) -> None:
        life, first = member.hello.life, max(journal.first, self._taped[member.name].entries)
        if news := journal.entries[first - journal.first :]:
            self._taped[member.name] = m.Origin(life, first + len(news))
            self._effects.tape("journal", island=member.name, life=life, first=first, entries=news)

    def _refuse(self, member: Member, objection: str, now: float) -> None:
        is_hopeless = self._screening.is_hopeless(member.name)
        member.send(m.Exit(failed=True, reason=f"diverged: {objection}") if is_hopeless else m.Reset())
        self._lose(member, objection, now)
        if self._screening.diverged:
            self._fail("training diverged: islands kept sending non-finite or huge contributions", save=False)

    def _remove(self, member: Member) -> None:
        for part in (self.roster, self.copies, self.rounds, self.ledger, self._evaluations, self._saves):
            part.leave(member)
        self._effects.add(fx.Disconnect(member.connection))

    def _lose(self, member: Member, reason: str, now: float) -> None:
        self._remove(member)
        self.recoveries.lost(member, now, fault=member.heard)
        self._report_loss(member.name, reason)

    def _report_loss(self, name: str, reason: str) -> None:
        if self._stop:
            return
        training = len(self.roster.training)
        self._effects.record("island_lost", island=name, reason=reason, training=training)
        if self._rules.failure.on_fault == "stop":
            self._fail(f"{name} was lost ({reason}), and failure.on_fault is stop")

    def _check_deadlines(self, now: float) -> None:
        failure = self._rules.failure
        for name in self.roster.never_started(now):
            self._report_loss(
                name, f"it did not start within {self._rules.queue_seconds + failure.startup_seconds:g} s"
            )
        for member, reason in self.roster.overdue(now):
            self._lose(member, reason, now)
        self._saves.check_deadline(now)
        needed = 1 if self.rounds.draining else failure.quorum
        lack, patience = None, failure.outage_seconds
        if self.copies.is_stranded:
            lack = "no island had an intact model"
        elif len(self.roster.members) + len(self.roster.awaited) < needed:
            # Islands that a scheduler has taken back may all be in its queue again.
            lack, patience = f"fewer than {needed} islands were connected", patience + self._rules.queue_seconds
        self._outage_deadline = min(self._outage_deadline, now + patience) if lack else math.inf
        if now >= self._outage_deadline:
            self._fail(f"{lack} for {patience:g} s")
            self._outage_deadline = math.inf

    # Training

    def _advance(self, now: float) -> float:
        """Returns when it next has something to do."""
        for member, is_replaced in () if self.rounds.draining or self._stop else self._ladder.advance(now):
            self._remove(member)
            self.recoveries.lost(member, now, fault=now)
            if is_replaced:
                self._report_loss(member.name, "it straggled")
        self._seating.advance(now)
        deadline = min(self._seating.deadline, self._outage_deadline)
        if not self._seating.started:
            return deadline
        blocking = self._rules.method.blocking
        if not (blocking or self.rounds.draining) and self.roster.tokens >= self._rules.budget:
            self.rounds.draining = True
            self._halt_islands()
        self.rounds.advance(now)
        if not self._can_cut and self._is_checkpoint_due(now):
            self._saves.begin(self._memory(), self.roster.training, now)
        self._evaluations.advance(self.copies.stamps if self.rounds.settled else None)
        if (loss := self._evaluations.final_loss) is not None:
            if not math.isfinite(loss):
                self._fail(f"training diverged: the held-out loss is {loss}", save=False)
            self._stop = self._stop or fx.Stop("finished", "the budget is used")
        return min(deadline, self.rounds.deadline, self._saves.due if self._saves.due > now else math.inf)

    def _publish(self, result: fx.Merged, now: float) -> None:
        """Under a blocking method, a checkpoint is cut at the step where islands apply this update."""
        cuts = self._can_cut and (self._is_checkpoint_due(now) or self._asked_to_stop + self._patience() > now)
        cuts = cuts and self._saves.idle and not self.rounds.draining and bool(self.roster.training)
        merged = self.rounds.publish(result, now, save=self._saves.next_name if cuts else None)
        self.recoveries.merged(merged, now)
        if cuts:
            step = self._rules.due_step(self.rounds.completed - 1) + self._rules.method.overlap
            (timetable,) = self.rounds.usage(self.roster.training[:1]).values()
            cut = Cut(step, timetable, self.ledger.holdings())
            self._saves.begin(self._memory(cut), self.roster.training, now, bool(self._stop), self.copies.snapshot())

    @property
    def _can_cut(self) -> bool:
        """A straggler that has left the timetable has no place in a cut."""
        return self._rules.method.blocking and not self._ladder.has_intervened

    def _is_checkpoint_due(self, now: float) -> bool:
        """Not while the model may be going bad: retention would push out the last good one."""
        all_suspect = self._screening.suspects_all(member.name for member in self.roster.training)
        is_calm = not (self._stop or self.rounds.draining or all_suspect)
        return now >= self._saves.due and is_calm

    def _memory(self, cut: Cut | None = None) -> Memory:
        tokens = cut.timetable.at(cut.step) if cut else self.roster.tokens
        return Memory(self.rounds.completed, tokens, dict(self.roster.steps), *self.ledger.remainder(), cut)

    def _halt_islands(self) -> None:
        for member in self.roster.training:
            member.send(m.Drain())

    # Ending

    def _fail(self, reason: str, save: bool = True) -> None:
        self._stop = self._stop or fx.Stop("failed", reason, save)

    def _runs_until(self) -> float:
        return self._asked_to_stop + self._patience() if self._stop else math.inf

    def _patience(self) -> float:
        """How long the run goes on after a request to stop, for the sake of a better last checkpoint."""
        failure = self._rules.failure
        if not self._seating.started:
            # Islands that outlived the last syncer hold more than any checkpoint does.
            if self._seating.has_survivors:
                return failure.outage_seconds
            return failure.claim_seconds if self._epoch > 1 else 0
        # A blocking run goes on to its next round, to be cut there and resumed bit for bit.
        can_cut = self._can_cut and bool(self.roster.training) and not self.rounds.settled
        return failure.heartbeat_seconds if can_cut and not self._saves.last_is_begun else 0

    def _wind_down(self, stop: fx.Stop, now: float) -> None:
        if not (self.rounds.idle and self._saves.idle):
            return
        if stop.save and self._seating.started and not self._saves.last_is_done:
            if self._rules.method.blocking and not self.rounds.settled:
                self._effects.record("warning", message="the last checkpoint is no cut, so a resume will not be exact")
            self._halt_islands()
            self._saves.begin(self._memory(), self.roster.training, now, is_last=True)
            return
        if self._saves.errors and stop.state != "failed":
            stop = fx.Stop("failed", f"the last checkpoint could not be saved: {self._saves.errors[-1]}")
        self._ended = True
        if self.copies.complete:
            self._effects.tape("end", model=self.copies.stamps, tokens=self.roster.tokens)
        for member in self.roster.members.values():
            member.send(m.Exit(failed=False, reason=f"the run {stop.state}: {stop.reason}"))
            self._effects.add(fx.Disconnect(member.connection))
        self._effects.add(fx.End(stop.state, stop.reason))
