"""Times each recovery, phase by phase, from the fault to the first merge after it."""

import itertools
from dataclasses import dataclass

from diloco_cli.protocol.actions import ActionQueue
from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.spec.topology import SYNCER

PHASES = ("detect", "schedule", "start", "restore", "first_merge")


@dataclass
class _Recovery:
    lost: str
    marks: list[float]  # the fault, then the end of each phase so far
    by: Member | None = None


class RecoveryTimer:
    def __init__(self, actions: ActionQueue) -> None:
        self._actions = actions
        self._islands: dict[str, _Recovery] = {}
        self._syncer: _Recovery | None = None

    def syncer_replaced(self, last_seen: float, launched: float, now: float, lost: str = SYNCER) -> None:
        """Or one of its shards. A successor is launched as soon as the fault is noticed."""
        self._syncer = _Recovery(lost, [last_seen, launched, launched, now])

    def shards_connected(self, now: float) -> None:
        if self._syncer:
            self._syncer.marks[-1] = now

    def rounds_resumed(self, now: float, has_survivors: bool) -> None:
        if not has_survivors:
            self._syncer = None  # the whole run was resumed, maybe days after it stopped
        elif self._syncer:
            self._syncer.marks.append(now)

    def lost(self, member: Member, now: float, fault: float) -> None:
        recovery = self._awaiting(member)
        if recovery:
            recovery.by, recovery.marks = None, recovery.marks[:2]
        elif member.training:
            self._islands[member.name] = _Recovery(member.name, [fault, now])

    def activated(self, member: Member) -> str | None:
        """The island whose place this one takes: its own earlier incarnation if it can, or the longest vacancy."""
        vacant = [recovery for recovery in self._islands.values() if recovery.by is None]
        own = [recovery for recovery in vacant if recovery.lost == member.name]
        recovery = next(iter(own if member.hello.extra else own + vacant), None)
        if recovery is None:
            return None
        recovery.by = member
        recovery.marks += [member.admitted - member.hello.age, member.admitted]
        return recovery.lost

    def stepped(self, member: Member, began: float) -> None:
        recovery = self._awaiting(member)
        if recovery and len(recovery.marks) < len(PHASES):
            recovery.marks.append(began)

    def merged(self, members: list[Member], now: float) -> None:
        if self._syncer:
            self._finish(self._syncer, self._syncer.lost, now)
            self._syncer = None
        for recovery in list(self._islands.values()):
            if recovery.by and recovery.by in members and len(recovery.marks) == len(PHASES):
                self._finish(self._islands.pop(recovery.lost), recovery.by.name, now)

    def _awaiting(self, member: Member) -> _Recovery | None:
        return next((recovery for recovery in self._islands.values() if recovery.by is member), None)

    def _finish(self, recovery: _Recovery, by: str, now: float) -> None:
        # A phase that was over before the one before it, as a standby's start is, took no time.
        marks = list(itertools.accumulate([*recovery.marks, now], max))
        phases = {phase: end - start for phase, (start, end) in zip(PHASES, itertools.pairwise(marks), strict=True)}
        self._actions.record("recovery", lost=recovery.lost, by=by, seconds=now - marks[0], phases=phases)
