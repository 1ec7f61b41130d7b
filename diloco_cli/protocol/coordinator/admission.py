"""Which islands train, and from where each one starts. Those beyond the seats stand by."""

import math

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import Effects
from diloco_cli.protocol.coordinator.checkpointing import Saves
from diloco_cli.protocol.coordinator.data_leases import Ledger
from diloco_cli.protocol.coordinator.membership import Member, Roster
from diloco_cli.protocol.coordinator.recovery_timing import Recoveries
from diloco_cli.protocol.coordinator.replication import Copies
from diloco_cli.protocol.coordinator.rounds import Rounds
from diloco_cli.protocol.settings import Rules
from diloco_cli.protocol.state import Cut, Inheritance


class Seating:
    def __init__(
        self,
        rules: Rules,
        epoch: int,
        inherited: Inheritance,
        roster: Roster,
        copies: Copies,
        ledger: Ledger,
        rounds: Rounds,
        saves: Saves,
        recoveries: Recoveries,
        effects: Effects,
    ) -> None:
        self._rules, self._epoch, self._effects = rules, epoch, effects
        self._checkpoint, self._memory = inherited.checkpoint, inherited.memory
        self._roster, self._copies, self._ledger = roster, copies, ledger
        self._rounds, self._saves, self._recoveries = rounds, saves, recoveries
        self._momentum = {index: copy.stamp.version for index, copy in inherited.fragments.items()}
        self._gathering = True
        self.deadline = math.inf
        self.started = False

    def advance(self, now: float) -> None:
        self._check_gathering(now)
        if self._gathering and self._roster.awaited:
            return
        self._copies.advance()
        waiting = [member for member in self._roster.members.values() if not member.training]
        # During a merge an anchor is about to be outdated, and the timetable could ask for it first.
        ready = [member for member in waiting if self._copies.is_current(member) and self._rounds.idle]
        if self._gathering and ready != waiting:
            return
        seated = self._choose(ready, waiting)
        cut = self._begin(seated, now) if seated and not self.started else None
        self._seat(seated, cut, now)

    def _check_gathering(self, now: float) -> None:
        """A syncer's first islands begin together. A blocking method insists, or it would not be repeatable."""
        if self._gathering and self._roster.members:
            failure = self._rules.failure
            if self.has_survivors:
                self.deadline = min(self.deadline, now + min(failure.gather_seconds, failure.claim_seconds / 2))
            elif not self._rules.method.blocking:
                self.deadline = min(self.deadline, now + failure.gather_seconds)
        if now >= self.deadline:
            self._gathering, self.deadline = False, math.inf

    @property
    def has_survivors(self) -> bool:
        return any(member.hello.tokens for member in self._roster.members.values())

    def _choose(self, ready: list[Member], waiting: list[Member]) -> list[Member]:
        free = self._rules.seats - sum(not member.hello.extra for member in self._roster.training)
        # An island that was training keeps its seat while it catches up.
        candidates = [each for each in waiting if not each.hello.extra and (each in ready or each.hello.training)]
        chosen = sorted(
            candidates, key=lambda each: (not each.hello.training, each.name in self._roster.benched, each.rank)
        )[:free]
        seated = [member for member in ready if member.hello.extra or member in chosen]
        for member in ready:
            if member not in seated and not member.standing_by:
                member.standing_by = True
                member.send(m.StandBy())
                self._effects.record("island_standby", island=member.name)
        return seated

    def _begin(self, seated: list[Member], now: float) -> Cut | None:
        """Sets the run going from the newest state there is. Returns the cut, if it goes on from one."""
        memory, cut = self._memory, self._memory.cut
        fleet = {member.name: member.hello.batch_size for member in seated}
        if cut and (self.has_survivors or fleet != {name: each.batch_size for name, each in cut.holdings.items()}):
            cut = None
        first_round = max(memory.rounds, *(stamp.version.round + 1 for stamp in self._copies.stamps))
        self._rounds.begin(first_round, cut.timetable if cut else None)
        self._effects.tape("epoch", epoch=self._epoch, momentum=self._momentum, model=self._copies.stamps)
        self._saves.schedule(now)
        self._recoveries.rounds_resumed(now, self.has_survivors)
        source = "islands" if self.has_survivors else "cut" if cut else "checkpoint" if self._checkpoint else "seed"
        self._effects.record(
            "training_began",
            epoch=self._epoch,
            source=source,
            checkpoint=self._checkpoint,
            round=first_round,
            tokens=self._roster.tokens,
        )
        return cut

    def _seat(self, seated: list[Member], cut: Cut | None, now: float) -> None:
        for member in seated:
            member.step = cut.step if cut else max(member.step, self._first_step(member))
            self._roster.start(member)
            self._rounds.pace.join(member, now)
            self._ledger.open(member, cut.holdings[member.name] if cut else None)
        leases = self._ledger.deal()
        is_over = not self._rules.method.blocking and self._roster.tokens >= self._rules.budget
        for member, usage in self._rounds.usage(seated).items() if seated else ():
            leases.pop(member, None)
            if cut and self._checkpoint:
                moments: m.Moments | None = m.Moments(self._checkpoint, member.name, is_cut=True)
            else:
                moments = None if member.hello.tokens else self._saves.moments_for(member.name)
            lease = self._ledger.held_by(member)
            member.send(m.Start(self._rounds.closed, member.step, usage, lease, moments, is_over))
            self._effects.record(
                "island_joined",
                island=member.name,
                devices=member.hello.devices,
                extra=member.hello.extra,
                replaces=self._recoveries.seated(member),
                training=len(self._roster.training),
            )
        for member, lease in leases.items():
            member.send(lease)
        if seated:
            self.started, self._gathering, self.deadline = True, False, math.inf

    def _first_step(self, member: Member) -> int:
        if not self._rules.method.blocking:
            return self._roster.steps.get(member.name, 0)
        # A latecomer enters the timetable one step before the next round, which then waits least for it.
        closed = self._rounds.closed
        return self._rules.due_step(closed) - 1 if self.started else self._rules.due_step(closed - 1)
