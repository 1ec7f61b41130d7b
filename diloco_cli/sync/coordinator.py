"""The syncer's side of the protocol: the one controller of a run."""

import math
from collections import Counter
from collections.abc import Iterable

from diloco_cli.sync import messages as m
from diloco_cli.sync.copies import Copies
from diloco_cli.sync.effects import Action, Closed, Disconnect, Effects, End, Event, Merged, Received, Send, Stop
from diloco_cli.sync.evaluations import Evaluations
from diloco_cli.sync.leases import Ledger
from diloco_cli.sync.roster import Member, Roster
from diloco_cli.sync.rounds import Rounds
from diloco_cli.sync.rules import Rules


class Coordinator:
    """Call `handle` with whatever has happened, and with nothing once `deadline` has come."""

    def __init__(self, rules: Rules, epoch: int, now: float) -> None:
        self._rules, self._epoch = rules, epoch
        self._effects = Effects()
        self.roster = Roster(rules, now)
        self.copies = Copies(rules.method.fragments)
        self.ledger = Ledger(rules)
        self.rounds = Rounds(rules, epoch, self.roster, self.copies, self._effects)
        self._evaluations = Evaluations(rules, self.roster, self._effects)
        self._refusals: Counter[str] = Counter()
        self._clean_streak: Counter[str] = Counter()
        self._started = False
        self._gathering = True
        self._gather_deadline = math.inf
        self._outage_deadline = math.inf
        self._stop: Stop | None = None
        self._ended = False

    @property
    def deadline(self) -> float:
        if self._stop:
            return math.inf
        return min(self.roster.deadline, self.rounds.deadline, self._gather_deadline, self._outage_deadline)

    @property
    def repeated_tokens(self) -> int:
        """Tokens of blocks that were leased again after a fault."""
        return self.roster.tokens - self.ledger.distinct_sequences * self._rules.seq_len

    def handle(self, events: Iterable[Event], now: float) -> list[Action]:
        if self._ended:
            return []
        for event in events:
            match event:
                case Received(connection, m.Hello() as hello):
                    self._greet(connection, hello, now)
                case Received(connection, message) if member := self.roster.members.get(connection):
                    self._receive(member, message, now)
                case Closed(connection, reason) if member := self.roster.members.get(connection):
                    self._lose(member, reason)
                case Merged():
                    self.rounds.publish(event, now)
                case Stop():
                    self._stop = self._stop or event
        self._check_deadlines(now)
        if not self._stop:
            self._advance(now)
        if self._stop and self.rounds.idle:
            self._end(self._stop)
        return self._effects.take()

    def _greet(self, connection: int, hello: m.Hello, now: float) -> None:
        if connection in self.roster.members:
            return
        if objection := self.roster.objection(hello):
            self._effects.record("island_refused", island=hello.island, reason=objection)
            self._effects.add(Send(connection, m.Exit(failed=True, reason=f"refused: {objection}")))
        if objection or self.roster.is_stale(hello):
            self._effects.add(Disconnect(connection))
            return
        if earlier := self.roster.named(hello.island):
            self._lose(earlier, "it connected again")
        member = Member(hello, connection, self._effects, heard=now, progressed=now, step=hello.step)
        self.roster.admit(member)
        self.copies.join(member)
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
            case m.Mismatch(fragment) if fragment < self._rules.method.fragments:
                self._effects.record("anchor_mismatch", island=member.name, fragment=fragment)
                self.copies.distrust(member, fragment)
            case m.Paused():
                member.paused = True
            case m.Evaluated():
                self._evaluations.accept(member, message)
            case m.Stepped() if member.training and message.step > member.step:
                self.rounds.pace.stepped(member, message.seconds)
                self.roster.count_tokens(member, message.tokens)
                self.ledger.use(member, message.cursor)
                member.step, member.paused = message.step, False
            case m.Contribution() if member.training:
                self._screen(member, message, now)

    def _screen(self, member: Member, contribution: m.Contribution, now: float) -> None:
        """Optimizers move a value by a small multiple of the rate per step. Far more than that is a fault."""
        failure, name = self._rules.failure, member.name
        limit = failure.max_update_ratio * self._rules.peak_lr * contribution.steps
        if contribution.peak <= limit and (contribution.tokens or not contribution.steps):
            self.rounds.accept(member, contribution, now)
            self._clean_streak[name] += 1
            if self._clean_streak[name] >= 2 * self._rules.method.fragments:
                del self._refusals[name]
            return
        self._refusals[name] += 1
        del self._clean_streak[name]
        reason = f"its contribution held a change of {contribution.peak:.3g}, where the limit is {limit:.3g}"
        if self._refusals[name] <= failure.max_resets:
            member.send(m.Reset())
        else:
            member.send(m.Exit(failed=True, reason=f"diverged: {reason}"))
        self._lose(member, reason)
        diverged = sum(count > failure.max_resets for count in self._refusals.values())
        if len(self._rules.islands) - diverged < failure.quorum:
            self._fail("training diverged: islands kept sending non-finite or huge contributions")

    def _lose(self, member: Member, reason: str) -> None:
        self.roster.remove(member)
        self.copies.leave(member)
        self.rounds.leave(member)
        self.ledger.release(member)
        self._evaluations.leave(member)
        self._effects.add(Disconnect(member.connection))
        self._report_loss(member.name, reason)

    def _report_loss(self, name: str, reason: str) -> None:
        if self._stop:
            return
        self._effects.record("island_lost", island=name, reason=reason, training=len(self.roster.training))
        if self._rules.failure.on_fault == "stop":
            self._fail(f"{name} was lost ({reason}), and failure.on_fault is stop")

    def _fail(self, reason: str) -> None:
        self._stop = self._stop or Stop("failed", reason)

    def _check_deadlines(self, now: float) -> None:
        failure = self._rules.failure
        for name in self.roster.never_started(now):
            self._report_loss(name, f"it did not start within {failure.startup_seconds:g} s")
        for member, reason in self.roster.overdue(now):
            self._lose(member, reason)
        needed = 1 if self.rounds.draining else failure.quorum
        if len(self.roster.members) + len(self.roster.awaited) >= needed:
            self._outage_deadline = math.inf
        elif now >= self._outage_deadline:
            self._fail(f"fewer than {needed} islands were connected for {failure.outage_seconds:g} s")
        else:
            self._outage_deadline = min(self._outage_deadline, now + failure.outage_seconds)

    def _advance(self, now: float) -> None:
        # The starting islands begin together. A blocking method insists on it, or it would not be repeatable.
        if self.roster.members and not (self._started or self._rules.method.blocking):
            self._gather_deadline = min(self._gather_deadline, now + self._rules.failure.gather_seconds)
        if now >= self._gather_deadline or self._started:
            self._gathering, self._gather_deadline = False, math.inf
        if self._gathering and self.roster.awaited:
            return
        self.copies.advance()
        joining = [member for member in self.roster.members.values() if not member.training]
        # During a merge an anchor is about to be outdated, and the timetable could ask for it first.
        ready = [member for member in joining if self.copies.is_current(member) and self.rounds.idle]
        self._lease_and_start([] if self._gathering and ready != joining else ready, now)
        if not self._started:
            return
        if not (self._rules.method.blocking or self.rounds.draining) and self.roster.tokens >= self._rules.budget:
            self.rounds.draining = True
            for member in self.roster.training:
                member.send(m.Drain())
        self.rounds.advance(now)
        self._evaluations.advance(self.copies.stamps if self.rounds.settled else None)
        if (loss := self._evaluations.final_loss) is not None:
            if not math.isfinite(loss):
                self._fail(f"training diverged: the held-out loss is {loss}")
            self._stop = self._stop or Stop("finished", "the budget is used")

    def _lease_and_start(self, ready: list[Member], now: float) -> None:
        blocking = self._rules.method.blocking
        # A latecomer enters the timetable one step before the next round, which then waits least for it.
        step = self._rules.due_step(self.rounds.closed) - 1 if blocking and self._started else 0
        for member in ready:
            self.roster.start(member)
            self.rounds.pace.join(member, now)
            self.ledger.open(member, step)
            self._started = True
        leases = self.ledger.deal()
        for member in ready:
            member.send(m.Start(self.rounds.closed, step, self.rounds.usage(member), leases.pop(member).blocks))
            if self.rounds.draining and not blocking:
                member.send(m.Drain())
            training = len(self.roster.training)
            self._effects.record("island_joined", island=member.name, devices=member.hello.devices, training=training)
        for member, lease in leases.items():
            member.send(lease)

    def _end(self, stop: Stop) -> None:
        self._ended = True
        for member in self.roster.members.values():
            member.send(m.Exit(failed=False, reason=f"the run {stop.state}: {stop.reason}"))
            self._effects.add(Disconnect(member.connection))
        self._effects.add(End(stop.state, stop.reason))
