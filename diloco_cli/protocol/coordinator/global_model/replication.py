"""Getting the global model's exact bits to every island.

An island that is behind takes each fragment from the cheapest start that the update log leads on from: what it holds,
or what it saved on its own disk. Failing that, it takes an exact copy. While its link is busy with those, it reads
other fragments from the newest checkpoint, so the faster of the two sources supplies more.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.global_model.rebuilding import AnchorsByIsland, Rebuilding
from diloco_cli.protocol.coordinator.global_model.shards import Shards
from diloco_cli.protocol.coordinator.global_model.update_log import UpdateLog
from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.protocol.settings import PayloadBounds, ProtocolSettings
from diloco_cli.protocol.shard.messages import Publish
from diloco_cli.protocol.state import RestoredState


class _InTransit(NamedTuple):
    version: m.Version  # of the last message
    size: float  # in exact copies


@dataclass
class _Replica:
    revisions: list[m.Revision | None]  # what the island holds once everything sent to it has arrived
    saved: dict[int, m.Revision]  # on its own disk, and not yet tried
    unchecked: set[int]
    in_transit: dict[int, _InTransit] = field(default_factory=dict)
    reading: dict[int, m.Revision] = field(default_factory=dict)  # from the checkpoint
    has_read: set[int] = field(default_factory=set)
    sources: Counter[str] = field(default_factory=Counter)


class Replication:
    def __init__(
        self, settings: ProtocolSettings, bounds: PayloadBounds, restored: RestoredState, shards: Shards
    ) -> None:
        self._count = settings.method.fragments
        self._bounds = bounds
        self._shards = shards
        self._checkpoint = restored.checkpoint
        self._checkpointed = restored.revisions
        self._log = UpdateLog(settings, bounds)
        self._replicas: dict[Member, _Replica] = {}
        self.rebuilding = Rebuilding(self._count, restored, shards, bounds.copies_in_transit)
        self.fragments = self.rebuilding.revisions  # the current revision of each

    @property
    def complete(self) -> bool:
        return self.rebuilding.is_done

    @property
    def is_stranded(self) -> bool:
        return not self.complete and self.rebuilding.is_stranded(self._anchors)

    @property
    def revisions(self) -> tuple[m.Revision, ...]:
        return tuple(self.fragments[index] for index in range(self._count))

    @property
    def _anchors(self) -> AnchorsByIsland:
        return {member: replica.revisions for member, replica in self._replicas.items()}

    def join(self, member: Member) -> None:
        saved = {index: revision for index, revision in enumerate(member.hello.saved_anchors) if revision}
        self._replicas[member] = _Replica(list(member.hello.anchors), saved, unchecked=set(range(self._count)))
        self._log.hold_for(member.name)

    def leave(self, member: Member) -> None:
        del self._replicas[member]
        self.rebuilding.give_up_on(member)
        self._log.hold_for(member.name)

    def is_current(self, member: Member) -> bool:
        replica = self._replicas[member]
        return not replica.unchecked and not replica.in_transit

    def sources_of(self, member: Member) -> dict[str, int]:
        """How many fragments it has taken from its own disk, the checkpoint and exact copies, and how many updates."""
        return {
            source: self._replicas[member].sources[source] for source in ("disk", "checkpoint", "copies", "updates")
        }

    def checkpointed(self, name: str, revisions: tuple[m.Revision, ...]) -> None:
        self._checkpoint = name
        self._checkpointed = revisions

    def delivered(self, member: Member, copied: m.Copied) -> None:
        replica = self._replicas[member]
        index = copied.fragment
        if index in replica.in_transit and copied.version >= replica.in_transit[index].version:
            del replica.in_transit[index]
        if index in replica.reading and copied.version == replica.reading[index].version:
            read = replica.reading.pop(index)
            if index in replica.unchecked:  # or else the link was quicker
                replica.revisions[index] = read
                replica.sources["checkpoint"] += 1

    def invalidate(self, member: Member, fragment: int) -> None:
        replica = self._replicas[member]
        replica.revisions[fragment] = None
        replica.unchecked.add(fragment)
        self.rebuilding.give_up_on(member, fragment)

    def replace(self, fragment: int, revision: m.Revision) -> set[Member]:
        """Installs a merged fragment. Returns the islands that can apply its update; the rest have to catch up."""
        base = self.fragments[fragment]
        self.fragments[fragment] = revision
        self._shards.order(Publish(self._log.add(m.Copy(fragment, revision, base))))
        followers = {member for member, replica in self._replicas.items() if replica.revisions[fragment] == base}
        for member in followers:
            self._replicas[member].revisions[fragment] = revision
        return followers

    def advance(self) -> None:
        if not self.complete:
            self.rebuilding.advance(self._anchors)
        # The rest of the checkpoint may prove damaged, and a new island would then hand this part to the next epoch.
        is_settled = self.complete or not self._checkpoint
        for member, replica in self._replicas.items():
            if replica.unchecked and (is_settled or member.hello.tokens):
                self._catch_up(member, replica)

    def _catch_up(self, member: Member, replica: _Replica) -> None:
        """Few copies may be in transit on a link, since each pins a version in memory."""
        behind = replica.unchecked & self.fragments.keys()
        # A fragment that is being read from the checkpoint takes the link only once nothing else needs it.
        for index in sorted(behind, key=lambda index: (index in replica.reading, index)):
            is_link_full = sum(each.size for each in replica.in_transit.values()) >= self._bounds.copies_in_transit
            if replica.revisions[index] == self.fragments[index]:
                replica.unchecked.remove(index)
            elif not is_link_full and not (index in replica.reading and replica.in_transit):
                self._send(member, replica, index)
            elif self._is_worth_reading(member, replica, index):
                assert self._checkpoint is not None
                replica.reading[index] = self._checkpointed[index]
                replica.has_read.add(index)
                member.send(m.ReadCheckpoint(index, replica.reading[index], self._checkpoint, member.next_transfer()))
        if not replica.unchecked:
            self._log.release(member.name)

    def _send(self, member: Member, replica: _Replica, index: int) -> None:
        current = self.fragments[index]
        held = replica.revisions[index]
        saved = replica.saved.pop(index, None)
        if saved and self._size(index, saved) < self._size(index, held):
            held = saved
            member.send(m.Reload(index, held))
            replica.sources["disk"] += 1
        updates = self._log.between(index, held, current)
        for header in [m.Copy(index, current)] if updates is None else updates:
            self._shards.send(member, header)
            replica.sources["updates" if header.base else "copies"] += 1
        earlier = replica.in_transit[index].size if index in replica.in_transit else 0
        replica.in_transit[index] = _InTransit(current.version, earlier + self._size(index, held))
        replica.revisions[index] = current
        replica.unchecked.remove(index)

    def _is_worth_reading(self, member: Member, replica: _Replica, index: int) -> bool:
        """Each fragment is tried once. A read that fails keeps its place, so storage that is down is not tried long."""
        can_read = member.hello.reads_checkpoints and self._checkpoint and not member.training
        if not can_read or index in replica.has_read or len(replica.reading) >= self._bounds.copies_in_transit:
            return False
        otherwise = min(self._size(index, each) for each in (replica.revisions[index], replica.saved.get(index)))
        return otherwise == 1 and self._size(index, self._checkpointed[index]) < 1

    def _size(self, index: int, start: m.Revision | None) -> float:
        """Of what the link has to carry from that start, in exact copies."""
        updates = self._log.between(index, start, self.fragments[index])
        return 1 if updates is None else len(updates) * self._bounds.update_share
