"""Times each recovery, phase by phase, from the fault to the first merge after it."""

import itertools
from dataclasses import dataclass

from diloco_cli.protocol.actions import ActionQueue
from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.spec.topology import SYNCER

PHASES = ("detect", "schedule", "start", "restore", "first_merge")


@dataclass
class _Recovery:
    lost: str  # the name of the island, syncer or shard
    marks: list[float]  # the time of the fault, then the end of each phase so far
    by: Member | None = None  # the island that takes the lost one's place


class RecoveryTimer:
    """Is told when each of the `PHASES` ends, and records a `recovery` event after the last."""

    def __init__(self, actions: ActionQueue) -> None:
        self._actions = actions
        self._islands: dict[str, _Recovery] = {}  # by the name of the lost island
        self._syncer: _Recovery | None = None

    def syncer_replaced(self, last_seen: float, launched: float, now: float, lost: str = SYNCER) -> None:
        """Begins to time the recovery of the syncer, or of the shard that `lost` names."""
        # A successor is launched as soon as the fault is noticed, so `detect` and `schedule` end together.
        self._syncer = _Recovery(lost, [last_seen, launched, launched, now])

    def shards_connected(self, now: float) -> None:
        """Extends the syncer's `start` phase to now, since a shard has only just connected."""
        if self._syncer:
            self._syncer.marks[-1] = now

    def rounds_resumed(self, now: float, has_survivors: bool) -> None:
        """Ends the syncer's `restore` phase."""
        if not has_survivors:
            self._syncer = None  # the whole run was resumed, maybe days after it stopped
        elif self._syncer:
            self._syncer.marks.append(now)

    def lost(self, member: Member, now: float, fault: float) -> None:
        """Begins to time the recovery from an island's loss. `fault` is when the island is thought to have failed."""
        recovery = self._awaiting(member)
        if recovery:
            # The island was itself a replacement, so that recovery goes back to the end of `detect`.
            recovery.by = None
            recovery.marks = recovery.marks[:2]
        elif member.training:
            self._islands[member.name] = _Recovery(member.name, [fault, now])

    def activated(self, member: Member) -> str | None:
        """Returns the lost island whose place this one takes, if any, and ends the `schedule` and `start` phases.

        An island replaces its own earlier incarnation if it can. Otherwise it fills the longest vacancy, unless it is
        an extra island.
        """
        vacancies = [recovery for recovery in self._islands.values() if recovery.by is None]
        candidates = [recovery for recovery in vacancies if recovery.lost == member.name]
        if not member.hello.extra:
            candidates += vacancies
        if not candidates:
            return None
        recovery = candidates[0]
        recovery.by = member
        launched = member.admitted - member.hello.age
        recovery.marks += [launched, member.admitted]
        return recovery.lost

    def stepped(self, member: Member, began: float) -> None:
        """Ends the `restore` phase, if this is a replacement's first step."""
        recovery = self._awaiting(member)
        if recovery and len(recovery.marks) < len(PHASES):
            recovery.marks.append(began)

    def merged(self, members: list[Member], now: float) -> None:
        """Finishes the recoveries that a round of the `members` completes."""
        if self._syncer:
            self._finish(self._syncer, self._syncer.lost, now)
            self._syncer = None
        for recovery in list(self._islands.values()):
            if recovery.by and recovery.by in members and len(recovery.marks) == len(PHASES):
                self._finish(self._islands.pop(recovery.lost), recovery.by.name, now)

    def _awaiting(self, member: Member) -> _Recovery | None:
        """Returns the unfinished recovery in which this island is the replacement, if there is one."""
        return next((recovery for recovery in self._islands.values() if recovery.by is member), None)

    def _finish(self, recovery: _Recovery, by: str, now: float) -> None:
        # A phase that ended before its predecessor did, such as a standby's `start`, counts as taking no time.
        marks = list(itertools.accumulate([*recovery.marks, now], max))
        phases = {phase: end - start for phase, (start, end) in zip(PHASES, itertools.pairwise(marks), strict=True)}
        self._actions.record("recovery", lost=recovery.lost, by=by, seconds=now - marks[0], phases=phases)
