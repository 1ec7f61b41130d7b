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
    """What has been sent to an island for one fragment, and not yet confirmed."""

    version: m.Version  # the version that the last message leads to
    size: float  # in exact copies


@dataclass
class _Replica:
    """What the coordinator knows of one island's anchors. Everything but `sources` is by fragment."""

    revisions: list[m.Revision | None]  # what the island holds once everything sent to it has arrived
    saved: dict[int, m.Revision]  # what it has on its own disk, and has not yet tried
    unchecked: set[int]  # the fragments that may still have to be brought up to date
    in_transit: dict[int, _InTransit] = field(default_factory=dict)
    reading: dict[int, m.Revision] = field(default_factory=dict)  # what it is reading from the checkpoint
    has_read: set[int] = field(default_factory=set)  # the fragments that it has ever been told to read
    sources: Counter[str] = field(default_factory=Counter)  # as `Replication.sources_of` reports them


class Replication:
    """Tracks the current revision of every fragment, and brings each island's anchors up to those."""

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
        self.fragments = self.rebuilding.revisions  # the current revision of each fragment

    @property
    def complete(self) -> bool:
        """Whether every fragment has been rebuilt for this epoch."""
        return self.rebuilding.is_done

    @property
    def is_stranded(self) -> bool:
        """Whether the model cannot be rebuilt from the checkpoint and the connected islands."""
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
        """Returns whether the island has confirmed all that it needed to catch up."""
        replica = self._replicas[member]
        return not replica.unchecked and not replica.in_transit

    def sources_of(self, member: Member) -> dict[str, int]:
        """Returns how many fragments an island has taken from each source, and how many updates it has replayed."""
        counts = self._replicas[member].sources
        return {source: counts[source] for source in ("disk", "checkpoint", "copies", "updates")}

    def checkpointed(self, name: str, revisions: tuple[m.Revision, ...]) -> None:
        """Notes the newest checkpoint, from which islands may read fragments."""
        self._checkpoint = name
        self._checkpointed = revisions

    def delivered(self, member: Member, copied: m.Copied) -> None:
        """Takes an island's confirmation of a fragment that it was sent, or that it has read from the checkpoint."""
        replica = self._replicas[member]
        index = copied.fragment
        if index in replica.in_transit and copied.version >= replica.in_transit[index].version:
            del replica.in_transit[index]
        if index in replica.reading and copied.version == replica.reading[index].version:
            read = replica.reading.pop(index)
            if index in replica.unchecked:  # otherwise the link has already supplied the fragment
                replica.revisions[index] = read
                replica.sources["checkpoint"] += 1

    def invalidate(self, member: Member, fragment: int) -> None:
        """Notes that an island's anchor is wrong, so that it is sent again."""
        replica = self._replicas[member]
        replica.revisions[fragment] = None
        replica.unchecked.add(fragment)
        self.rebuilding.give_up_on(member, fragment)

    def replace(self, fragment: int, revision: m.Revision) -> set[Member]:
        """Installs a merged fragment. Returns the islands that can apply its update; the rest have to catch up."""
        base = self.fragments[fragment]
        self.fragments[fragment] = revision
        logged = self._log.add(m.Copy(fragment, revision, base))
        self._shards.order(Publish(logged))
        followers = {member for member, replica in self._replicas.items() if replica.revisions[fragment] == base}
        for member in followers:
            self._replicas[member].revisions[fragment] = revision
        return followers

    def advance(self) -> None:
        """Goes on rebuilding the model, and sends the islands that are behind what their links have room for."""
        if not self.complete:
            self.rebuilding.advance(self._anchors)
        # A new island gets nothing from a checkpoint until all of it has been loaded. The rest may yet prove damaged,
        # and the island would then hand this part to the next epoch.
        is_settled = self.complete or not self._checkpoint
        for member, replica in self._replicas.items():
            if replica.unchecked and (is_settled or member.hello.tokens):
                self._catch_up(member, replica)

    def _catch_up(self, member: Member, replica: _Replica) -> None:
        """Sends an island the fragments that it lacks, and has it read others from the checkpoint meanwhile.

        Only a few copies may be in transit on a link, since each pins a version in memory.
        """
        behind = replica.unchecked & self.fragments.keys()
        # A fragment that is being read from the checkpoint takes the link only once nothing else needs it.
        for index in sorted(behind, key=lambda index: (index in replica.reading, index)):
            is_link_full = sum(sent.size for sent in replica.in_transit.values()) >= self._bounds.copies_in_transit
            yields_the_link = index in replica.reading and bool(replica.in_transit)
            if replica.revisions[index] == self.fragments[index]:
                replica.unchecked.remove(index)
            elif not is_link_full and not yields_the_link:
                self._send(member, replica, index)
            elif self._is_worth_reading(member, replica, index):
                self._order_read(member, replica, index)
        if not replica.unchecked:
            self._log.release(member.name)

    def _order_read(self, member: Member, replica: _Replica, index: int) -> None:
        """Tells an island to read a fragment from the newest checkpoint."""
        assert self._checkpoint is not None
        revision = self._checkpointed[index]
        replica.reading[index] = revision
        replica.has_read.add(index)
        member.send(m.ReadCheckpoint(index, revision, self._checkpoint, member.next_transfer()))

    def _send(self, member: Member, replica: _Replica, index: int) -> None:
        """Sends an island the updates that lead to a fragment's current revision, or else an exact copy.

        The updates start from what the island holds, or from what it has on its disk if that takes less.
        """
        current = self.fragments[index]
        start = replica.revisions[index]
        saved = replica.saved.pop(index, None)
        if saved and self._size(index, saved) < self._size(index, start):
            start = saved
            member.send(m.Reload(index, saved))
            replica.sources["disk"] += 1

        updates = self._log.between(index, start, current)
        if updates is None:
            self._shards.send(member, m.Copy(index, current))
            replica.sources["copies"] += 1
        else:
            for update in updates:
                self._shards.send(member, update)
                replica.sources["updates"] += 1

        earlier_size = replica.in_transit[index].size if index in replica.in_transit else 0
        replica.in_transit[index] = _InTransit(current.version, earlier_size + self._size(index, start))
        replica.revisions[index] = current
        replica.unchecked.remove(index)

    def _is_worth_reading(self, member: Member, replica: _Replica, index: int) -> bool:
        """Returns whether reading a fragment from the checkpoint would spare the link an exact copy.

        Each fragment is tried once. A read that fails still counts towards the limit on reads under way, so storage
        that is down is not tried for long.
        """
        can_read = member.hello.reads_checkpoints and self._checkpoint and not member.training
        if not can_read or index in replica.has_read or len(replica.reading) >= self._bounds.copies_in_transit:
            return False
        from_memory = self._size(index, replica.revisions[index])
        from_disk = self._size(index, replica.saved.get(index))
        needs_exact_copy = min(from_memory, from_disk) == 1
        return needs_exact_copy and self._size(index, self._checkpointed[index]) < 1

    def _size(self, index: int, start: m.Revision | None) -> float:
        """Returns how much the link has to carry to bring a fragment up to date from `start`, in exact copies."""
        updates = self._log.between(index, start, self.fragments[index])
        return 1 if updates is None else len(updates) * self._bounds.update_share
