"""The global model, and getting its exact bits to every island."""

from dataclasses import dataclass, field

from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.protocol.messages import Copy, Fetch, Revision


@dataclass
class _IslandCopy:
    revisions: list[Revision | None]  # what the island holds once everything sent to it has arrived
    unchecked: set[int]
    in_transit: set[int] = field(default_factory=set)


class Replication:
    """A syncer takes each fragment from its checkpoint or an island, whichever is newer, and corrects the rest."""

    def __init__(self, count: int, checkpointed: dict[int, Copy], in_transit: int) -> None:
        """Few copies may be `in_transit` on a link, since each pins a version in memory."""
        self._in_transit = in_transit
        self._count = count
        self._checkpointed = checkpointed
        self._replicas: dict[Member, _IslandCopy] = {}
        self._fetching: dict[int, Member] = {}
        self._last_updates: dict[int, Copy] = {}
        self.fragments: dict[int, Copy] = {}

    @property
    def complete(self) -> bool:
        return len(self.fragments) == self._count

    @property
    def is_stranded(self) -> bool:
        """Some fragment is held neither here nor, intact, by any of the islands that are connected."""
        missing = (i for i in range(self._count) if i not in self.fragments and i not in self._checkpointed)
        replicas = self._replicas.values()
        return (
            bool(replicas)
            and not self.complete
            and any(not any(each.revisions[i] for each in replicas) for i in missing)
        )

    @property
    def revisions(self) -> tuple[Revision, ...]:
        return tuple(copy.revision for copy in self.copies())

    def copies(self) -> tuple[Copy, ...]:
        return tuple(self.fragments[index] for index in range(self._count))

    def join(self, member: Member) -> None:
        self._replicas[member] = _IslandCopy(list(member.hello.anchors), unchecked=set(range(self._count)))

    def leave(self, member: Member) -> None:
        del self._replicas[member]
        self._fetching = {index: donor for index, donor in self._fetching.items() if donor is not member}

    def is_current(self, member: Member) -> bool:
        replica = self._replicas[member]
        return not replica.unchecked and not replica.in_transit

    def fetched(self, member: Member, copy: Copy) -> None:
        if self._fetching.get(copy.fragment) is member and copy.base is None:
            del self._fetching[copy.fragment]
            self._checkpointed.pop(copy.fragment, None)
            self.fragments[copy.fragment] = copy

    def delivered(self, member: Member, fragment: int) -> None:
        self._replicas[member].in_transit.discard(fragment)

    def invalidate(self, member: Member, fragment: int) -> None:
        self._replicas[member].revisions[fragment] = None
        self._replicas[member].unchecked.add(fragment)
        if self._fetching.get(fragment) is member:
            del self._fetching[fragment]

    def replace(self, copy: Copy, update: memoryview) -> set[Member]:
        """Installs a merged fragment. Returns the islands that can apply its update; the rest await a copy."""
        base = self.fragments[copy.fragment].revision
        self.fragments[copy.fragment] = copy
        # Kept for islands that miss up to one cycle, where that is much cheaper than the copy.
        if 3 * len(update) <= len(copy.payload):
            self._last_updates[copy.fragment] = Copy(copy.fragment, copy.revision, base, update)
        followers = {m for m, replica in self._replicas.items() if replica.revisions[copy.fragment] == base}
        for member in followers:
            self._replicas[member].revisions[copy.fragment] = copy.revision
        return followers

    def advance(self) -> None:
        if not self.complete:
            self._gather()
        for member, replica in self._replicas.items():
            for index in sorted(index for index in replica.unchecked if index in self.fragments):
                copy, update = self.fragments[index], self._last_updates.get(index)
                if replica.revisions[index] != copy.revision:
                    if len(replica.in_transit) >= self._in_transit:
                        continue
                    member.send(update if update and update.base == replica.revisions[index] else copy)
                    replica.revisions[index] = copy.revision
                    replica.in_transit.add(index)
                replica.unchecked.remove(index)

    def _gather(self) -> None:
        # Of islands at one version, one that has trained holds the run's bits and not its own seeded ones.
        islands = sorted(self._replicas, key=lambda member: (not member.hello.tokens, member.rank))
        for index in range(self._count):
            if index in self.fragments or index in self._fetching or not islands:
                continue
            versions = {
                member: revision.version for member in islands if (revision := self._replicas[member].revisions[index])
            }
            saved = self._checkpointed.get(index)
            if saved and all(version <= saved.revision.version for version in versions.values()):
                self.fragments[index] = self._checkpointed.pop(index)
            elif versions and len(self._fetching) < self._in_transit:
                self._fetching[index] = self._best_source(index, newest=max(versions, key=versions.__getitem__))
                self._fetching[index].send(Fetch(index))

    def _best_source(self, fragment: int, newest: Member) -> Member:
        """The best connected of the islands that hold the same bits as this one, so timing never decides the bits."""
        revision = self._replicas[newest].revisions[fragment]
        holders = (member for member, replica in self._replicas.items() if replica.revisions[fragment] == revision)
        return min(holders, key=lambda member: (_fetch_seconds(member), member.rank))


def _fetch_seconds(member: Member) -> float:
    """At the start of a run, no upload has been timed yet."""
    return member.link.round_trip + (member.link.upload or member.hello.declared_upload)
