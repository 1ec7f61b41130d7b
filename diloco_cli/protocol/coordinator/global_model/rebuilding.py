"""The global model at the start of an epoch.

Each fragment takes the newest version that an island or the checkpoint has. A shard that still holds that version
keeps it, with its momentum. The others take the checkpoint's momentum, and their rows of the values from there or from
an island.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from diloco_cli.algorithm.portions import CHECKSUM_MODULUS
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.global_model.shards import Shards
from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.protocol.shard import messages as sm
from diloco_cli.protocol.state import RestoredState

AnchorsByIsland = Mapping[Member, Sequence[m.Revision | None]]


class _Adoption(NamedTuple):
    """A fragment that the shards have been told to adopt, and have yet to confirm."""

    revision: m.Revision
    donor: Member | None
    relies_on_shards: bool  # at least one shard keeps the rows that it already held


class BadSource(NamedTuple):
    """The rows that the shards were given are not those of the revision."""

    donor: Member | None  # None: the checkpoint
    problem: str


class Rebuilding:
    """Finds the newest version of each of `count` fragments, and has the shards adopt it."""

    def __init__(self, count: int, restored: RestoredState, shards: Shards, in_transit: int) -> None:
        self._count = count
        self._restored = restored
        self._shards = shards
        self._max_fetches = in_transit  # at one time
        self._fetching: dict[int, Member] = {}  # by fragment: the island that has been asked for it
        self._adopting: dict[int, _Adoption] = {}  # by fragment
        self._distrusted: set[int] = set()  # fragments whose rows at the shards have failed their checksum
        self.revisions: dict[int, m.Revision] = {}  # by fragment, for those that are rebuilt
        self.momentum: list[dict[int, m.Version]] = [{} for _ in range(shards.count)]  # by shard and fragment

    @property
    def is_done(self) -> bool:
        return len(self.revisions) == self._count

    def is_stranded(self, islands: AnchorsByIsland) -> bool:
        """Returns whether some fragment is neither in a checkpoint nor, intact, with any connected island."""
        if self._restored.revisions or not islands:
            return False
        for index in range(self._count):
            if index not in self.revisions and not any(anchors[index] for anchors in islands.values()):
                return True
        return False

    def give_up_on(self, member: Member, fragment: int | None = None) -> None:
        """Stops waiting for an island to send that fragment, or any fragment if none is given."""
        for index, donor in list(self._fetching.items()):
            if donor is member and fragment in (None, index):
                del self._fetching[index]

    def advance(self, islands: AnchorsByIsland) -> None:
        """Starts to adopt or to fetch each fragment that is not under way yet, once any island has connected."""
        if not islands:
            return
        # Islands that have trained go first. At an equal version, they hold the run's bits and not their seeded ones.
        members = sorted(islands, key=lambda member: (not member.hello.tokens, member.rank))
        for index in range(self._count):
            if not (index in self.revisions or index in self._fetching or index in self._adopting):
                self._rebuild(index, {member: islands[member][index] for member in members})

    def _rebuild(self, index: int, anchors: dict[Member, m.Revision | None]) -> None:
        """Has the shards adopt a fragment's newest version, or first fetches it if they have no other source."""
        saved = self._restored.revisions[index : index + 1]  # empty if there is no checkpoint
        offered = [revision for revision in anchors.values() if revision]
        newest = max([*saved, *offered], key=lambda revision: revision.version, default=None)
        if newest is None:
            return
        lacking = self._lacking(index, newest)
        if newest in saved or not lacking:
            self._adopt(index, newest)
        elif len(self._fetching) < self._max_fetches:
            # The speed of a link decides only among islands that hold these very bits, so it never decides the bits.
            holders = [member for member, revision in anchors.items() if revision == newest]
            donor = min(holders, key=lambda member: (_fetch_seconds(member), member.rank))
            self._fetching[index] = donor
            donor.send(m.Fetch(index, lacking))

    def fetched(self, member: Member, copy: m.Copy) -> None:
        """Has the shards adopt a copy that an island was asked for, if it has reached all the shards that need it."""
        if self._fetching.get(copy.fragment) is member and copy.base is None:
            del self._fetching[copy.fragment]
            if set(self._lacking(copy.fragment, copy.revision)) <= set(copy.shards):
                self._adopt(copy.fragment, copy.revision, member, copy.transfer)

    def adopted(self, replies: list[sm.RowsAdopted]) -> BadSource | None:
        """Takes every shard's reply for one fragment, and counts the fragment as rebuilt if its checksum is right.

        Otherwise it returns the source that is to blame. If a shard's own rows may be at fault, it blames none, and the
        fragment is rebuilt again without them.
        """
        index = replies[0].fragment
        adoption = self._adopting.pop(index)
        for reply in replies:
            if reply.damage:
                return BadSource(donor=None, problem=reply.damage)

        checksum = sum(reply.checksum for reply in replies) % CHECKSUM_MODULUS
        if checksum != adoption.revision.checksum:
            self._distrusted.add(index)
            if adoption.relies_on_shards:
                return None
            return BadSource(adoption.donor, f"fragment {index} does not match its checksum")

        self.revisions[index] = adoption.revision
        for shard_momentum, reply in zip(self.momentum, replies, strict=True):
            if reply.momentum:
                shard_momentum[index] = reply.momentum
        return None

    def _lacking(self, index: int, revision: m.Revision) -> tuple[int, ...]:
        """Returns the numbers of the shards that do not hold this revision of a fragment, or are not trusted to."""
        hellos = [shard.hello for shard in self._shards.in_order]
        if index in self._distrusted:
            return tuple(hello.shard for hello in hellos)
        return tuple(hello.shard for hello in hellos if (index, revision.version) not in hello.held)

    def _adopt(self, index: int, revision: m.Revision, donor: Member | None = None, transfer: int = 0) -> None:
        """Orders every shard to adopt a revision. `donor` and `transfer` identify an island's copy, if one is used."""
        lacking = self._lacking(index, revision)
        checkpoint = self._restored.checkpoint
        saved = sm.SavedFragment(checkpoint, self._restored.revisions[index].version) if checkpoint else None
        source = (donor.connection, transfer) if donor else None
        self._adopting[index] = _Adoption(revision, donor, relies_on_shards=len(lacking) < self._shards.count)
        for shard in self._shards.in_order:
            is_held = shard.hello.shard not in lacking
            self._shards.order(sm.Adopt(index, revision.version, is_held, saved, source), only=shard)


def _fetch_seconds(member: Member) -> float:
    """Estimates how long a fetch from an island takes, by its declared rate until an upload has been timed."""
    return member.link.round_trip + (member.link.upload or member.hello.declared_upload)
