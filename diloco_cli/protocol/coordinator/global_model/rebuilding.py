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
    revision: m.Revision
    donor: Member | None
    relies_on_shards: bool  # some of them hold it


class BadSource(NamedTuple):
    """The rows that the shards were given are not those of the revision."""

    donor: Member | None  # None: the checkpoint
    problem: str


class Rebuilding:
    def __init__(self, count: int, restored: RestoredState, shards: Shards, in_transit: int) -> None:
        self._count = count
        self._restored = restored
        self._shards = shards
        self._in_transit = in_transit
        self._fetching: dict[int, Member] = {}
        self._adopting: dict[int, _Adoption] = {}
        self._distrusted: set[int] = set()  # fragments that the shards hold other bits of than they should
        self.revisions: dict[int, m.Revision] = {}  # of those that are done
        self.momentum: list[dict[int, m.Version]] = [{} for _ in range(shards.count)]  # by shard and fragment

    @property
    def is_done(self) -> bool:
        return len(self.revisions) == self._count

    def is_stranded(self, islands: AnchorsByIsland) -> bool:
        """Some fragment is neither in a checkpoint nor, intact, with any of the islands that are connected."""
        if self._restored.revisions or not islands:
            return False
        missing = (index for index in range(self._count) if index not in self.revisions)
        return any(not any(anchors[index] for anchors in islands.values()) for index in missing)

    def give_up_on(self, member: Member, fragment: int | None = None) -> None:
        """As the source of that fragment, or of any."""
        self._fetching = {
            i: donor for i, donor in self._fetching.items() if donor is not member or fragment not in (i, None)
        }

    def advance(self, islands: AnchorsByIsland) -> None:
        # Of islands at one version, one that has trained holds the run's bits and not its own seeded ones.
        members = sorted(islands, key=lambda member: (not member.hello.tokens, member.rank))
        for index in range(self._count) if members else ():
            if index in self.revisions or index in self._fetching or index in self._adopting:
                continue
            offers = [revision for member in members if (revision := islands[member][index])]
            saved = self._restored.revisions[index : index + 1]
            newest = max([*saved, *offers], key=lambda revision: revision.version, default=None)
            if not newest:
                continue
            if newest in saved or not (lacking := self._lacking(index, newest)):
                self._adopt(index, newest)
            elif len(self._fetching) < self._in_transit:
                # The best connected of the islands that hold these very bits, so that timing never decides the bits.
                holders = (member for member in members if islands[member][index] == newest)
                self._fetching[index] = min(holders, key=lambda member: (_fetch_seconds(member), member.rank))
                self._fetching[index].send(m.Fetch(index, lacking))

    def fetched(self, member: Member, copy: m.Copy) -> None:
        if self._fetching.get(copy.fragment) is member and copy.base is None:
            del self._fetching[copy.fragment]
            if set(self._lacking(copy.fragment, copy.revision)) <= set(copy.shards):
                self._adopt(copy.fragment, copy.revision, member, copy.transfer)

    def adopted(self, replies: list[sm.RowsAdopted]) -> BadSource | None:
        index = replies[0].fragment
        adoption = self._adopting.pop(index)
        damage = next((each.damage for each in replies if each.damage), None)
        if damage:
            return BadSource(None, damage)
        if sum(each.checksum for each in replies) % CHECKSUM_MODULUS != adoption.revision.checksum:
            self._distrusted.add(index)
            problem = f"fragment {index} does not match its checksum"
            return None if adoption.relies_on_shards else BadSource(adoption.donor, problem)
        self.revisions[index] = adoption.revision
        for momentum, reply in zip(self.momentum, replies, strict=True):
            momentum |= {index: reply.momentum} if reply.momentum else {}
        return None

    def _lacking(self, index: int, revision: m.Revision) -> tuple[int, ...]:
        hellos = (each.hello for each in self._shards.in_order)
        is_trusted = index not in self._distrusted
        return tuple(hello.shard for hello in hellos if not (is_trusted and (index, revision.version) in hello.held))

    def _adopt(self, index: int, revision: m.Revision, donor: Member | None = None, transfer: int = 0) -> None:
        lacking = self._lacking(index, revision)
        checkpoint = self._restored.checkpoint
        saved = sm.SavedFragment(checkpoint, self._restored.revisions[index].version) if checkpoint else None
        source = (donor.connection, transfer) if donor else None
        self._adopting[index] = _Adoption(revision, donor, len(lacking) < self._shards.count)
        for shard in self._shards.in_order:
            self._shards.order(
                sm.Adopt(index, revision.version, shard.hello.shard not in lacking, saved, source), shard
            )


def _fetch_seconds(member: Member) -> float:
    """At the start of a run, no upload has been timed yet."""
    return member.link.round_trip + (member.link.upload or member.hello.declared_upload)
