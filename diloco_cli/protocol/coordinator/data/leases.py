"""Who trains on the free sequences.

Islands get whole blocks, long before they need them. The last sequences go out a step at a time, and are recalled from
any island that would finish late, so that all run out together.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.data.ledger import DataLedger
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.coordinator.pacing import Average
from diloco_cli.protocol.positions import Span, Spans, without
from diloco_cli.protocol.settings import ProtocolSettings

_FEWEST_LEASED_STEPS = 4  # enough to train on while the next lease is on its way


@dataclass
class _Lessee:
    """One island's step time, and the state of the leases and recalls that it has been sent."""

    step_seconds: Average = field(default_factory=Average)
    serial: int = 0  # the number of the last lease or recall that it was sent
    open_recall: m.Recall | None = None  # a recall that it has yet to answer
    knows_the_end: bool = False  # its last lease said that there is no more data


class DataLeases:
    """Decides which island gets how much data, and sends the leases and recalls. `DataLedger` keeps the account."""

    def __init__(
        self,
        settings: ProtocolSettings,
        membership: Membership,
        ledger: DataLedger,
        usage_of: Callable[[Member], m.Usage],
    ) -> None:
        self._settings = settings
        self._membership = membership
        self._ledger = ledger
        self._usage_of = usage_of
        self._lessees: dict[Member, _Lessee] = {}
        self._short_lease = max(settings.method.period, _FEWEST_LEASED_STEPS)  # in steps
        self._latest_step_seconds = 1.0  # the step time that is assumed for an island that has not stepped yet

    @property
    def is_recalling(self) -> bool:
        return any(lessee.open_recall for lessee in self._lessees.values())

    def join(self, member: Member) -> None:
        """Lets an island keep its earlier lease, and revokes the part that has since been done or leased to another."""
        self._lessees[member] = _Lessee()
        self._ledger.join(member)
        forfeited = without(member.hello.leased, self._ledger.leased_to(member).spans)
        self._revoke(member, forfeited)

    def leave(self, member: Member) -> None:
        del self._lessees[member]
        self._ledger.leave(member)

    def stepped(self, member: Member, report: m.Stepped) -> None:
        self._lessees[member].step_seconds.add(report.seconds)
        self._latest_step_seconds = report.seconds or self._latest_step_seconds
        self._ledger.stepped(member, report)

    def returned(self, member: Member, reply: m.Returned) -> None:
        """Frees what was recalled, except for the steps that the island has reported in the meantime."""
        lessee = self._lessees[member]
        if lessee.open_recall and reply.serial == lessee.open_recall.serial:
            self._ledger.take_back(member, lessee.open_recall.spans)
            lessee.open_recall = None

    def shorten(self, member: Member) -> None:
        """Recalls whatever a straggler holds beyond its short lease."""
        self._recall(member, kept_steps=self._wanted_steps(member))

    def recall_all(self, member: Member) -> None:
        """Recalls all that an island holds, unless it has yet to answer an earlier recall."""
        self._recall(member, kept_steps=0)

    def repeat_lease(self, member: Member) -> None:
        """Sends an island a lease on all that it holds, after a snapshot has restored its holding."""
        self._send_lease(member, self._ledger.leased_to(member).spans, is_last=False)

    def advance(self) -> None:
        """Leases data to the islands that are short of it. Near the end, moves data between islands."""
        dealt: defaultdict[Member, list[Span]] = defaultdict(list)
        self._deal(dealt)
        if not self._ledger.free and any(self._is_running_out(member) for member in self._membership.stepping):
            self._take_from_those_that_catch_up()
            self._deal(dealt)
            self._even_out()

        is_last = not self._ledger.free and not self.is_recalling
        for member in self._membership.stepping:
            must_hear_of_the_end = is_last and not self._lessees[member].knows_the_end
            if member in dealt or must_hear_of_the_end:
                self._send_lease(member, tuple(dealt[member]), is_last)

    def _deal(self, dealt: defaultdict[Member, list[Span]]) -> None:
        """Leases free data piece by piece to the island that would run out first, and adds the pieces to `dealt`."""
        members = [member for member in self._membership.stepping if not self._lessees[member].open_recall]
        while self._ledger.free:
            candidates = self._candidates(members)
            if not candidates:
                return
            member = min(candidates, key=lambda candidate: self._time_after(candidate, self._steps_left(candidate) + 1))
            dealt[member] += self._ledger.lease(member, self._piece_size(member))

    def _candidates(self, members: list[Member]) -> list[Member]:
        """Returns those of the `members` that may be leased more, because they hold less than they should."""
        return [member for member in members if self._steps_left(member) < self._wanted_steps(member)]

    def _piece_size(self, member: Member) -> int:
        """Returns how many sequences to lease to an island at once.

        That is enough whole blocks for a step, unless too little would be left to keep the others as busy. In that case
        it is only what completes the island's next batch.
        """
        batch_size = member.batch_size
        block_size = self._settings.block_size
        in_whole_blocks = math.ceil(batch_size / block_size) * block_size
        duration = (math.ceil(in_whole_blocks / batch_size) + 1) * self._step_time(member)
        if self._ledger.free >= duration * self._total_rate():
            return in_whole_blocks
        return batch_size - len(self._ledger.leased_to(member)) % batch_size

    def _take_from_those_that_catch_up(self) -> None:
        """Frees the leases of the islands that are not training.

        It does not wait for their answers, since their steps may never be merged anyway.
        """
        for member in self._lessees:
            if not member.training:
                spans = self._ledger.leased_to(member).spans
                self._ledger.take_back(member, spans)
                self._revoke(member, spans)

    def _even_out(self) -> None:
        """Recalls what islands hold beyond a common finish, if one of them would be idle for a step before then."""
        if self._ledger.free or self.is_recalling:
            return
        members = self._membership.stepping
        finishes = {
            member: self._time_after(member, len(self._ledger.leased_to(member)) / member.batch_size)
            for member in members
        }
        # All would finish at this time if the data were shared out in proportion to their rates.
        common_finish = sum(finishes[member] * self._rate(member) for member in members) / self._total_rate()

        running_out = [member for member in members if self._is_running_out(member)]
        if any(finishes[member] + self._step_time(member) <= common_finish for member in running_out):
            for member in members:
                steps = (common_finish - self._time_after(member, 0)) / self._step_time(member)
                self._recall(member, kept_steps=math.ceil(steps))

    def _recall(self, member: Member, kept_steps: int) -> None:
        """Asks an island to give back what it holds beyond `kept_steps`. The data is free once the island answers."""
        leased = self._ledger.leased_to(member)
        excess = without(leased.spans, leased.lowest(kept_steps * member.batch_size))
        lessee = self._lessees[member]
        if excess and not lessee.open_recall:
            lessee.open_recall = m.Recall(self._next_serial(member), excess)
            member.send(lessee.open_recall)

    def _revoke(self, member: Member, spans: Spans) -> None:
        """Tells an island to drop data that the ledger has already taken from it. The answer is not waited for."""
        if spans:
            member.send(m.Recall(self._next_serial(member), spans))

    def _send_lease(self, member: Member, spans: Spans, is_last: bool) -> None:
        self._lessees[member].knows_the_end = is_last
        padding_from = self._padding_for(member) if is_last else None
        member.send(m.Lease(self._next_serial(member), spans, self._usage_of(member), padding_from))

    def _padding_for(self, member: Member) -> int:
        """Returns a position beyond the budget that no other island pads its last batch from."""
        members = self._membership.stepping
        earlier_members = members[: members.index(member)]
        return self._ledger.end + sum(earlier.hello.batch_size for earlier in earlier_members)

    def _next_serial(self, member: Member) -> int:
        self._lessees[member].serial += 1
        return self._lessees[member].serial

    def _wanted_steps(self, member: Member) -> int:
        """Returns how many steps' worth of data an island should hold.

        That is a short lease more than it may take without an update, so that no step ever waits for a lease. A
        straggler may get only the short lease.
        """
        return self._short_lease if member.on_short_lease else self._short_lease + self._settings.max_unsynced_steps

    def _steps_left(self, member: Member) -> int:
        return len(self._ledger.leased_to(member)) // member.batch_size

    def _is_running_out(self, member: Member) -> bool:
        return self._steps_left(member) < self._short_lease / 2

    def _rate(self, member: Member) -> float:
        """Returns the sequences that an island uses in a unit of time."""
        return member.batch_size / self._step_time(member)

    def _total_rate(self) -> float:
        return sum(self._rate(member) for member in self._membership.stepping)

    # The clock by which islands run out of data. Here it counts seconds from now; `SynchronousLeases` counts steps.

    def _step_time(self, member: Member) -> float:
        return self._lessees[member].step_seconds.value or self._latest_step_seconds

    def _time_after(self, member: Member, steps: float) -> float:
        """Returns the time at which an island will have taken that many more steps."""
        return steps * self._step_time(member)
