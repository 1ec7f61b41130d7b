"""The global model, and getting its exact bits to every island."""

from dataclasses import dataclass, field

from diloco_cli.sync.messages import Copy, Fetch, Stamp
from diloco_cli.sync.roster import Member

# Enough to keep a link busy. Updates wait behind copies, and each copy pins a version in memory.
IN_TRANSIT = 2


@dataclass
class _Replica:
    stamps: list[Stamp | None]  # what the island holds once everything sent to it has arrived
    unchecked: set[int]
    in_transit: set[int] = field(default_factory=set)


class Copies:
    """The syncer starts with no model. It takes the first island's, and corrects any island that differs."""

    def __init__(self, fragments: int) -> None:
        self._count = fragments
        self._replicas: dict[Member, _Replica] = {}
        self._fetching: dict[int, Member] = {}
        self.fragments: dict[int, Copy] = {}

    @property
    def complete(self) -> bool:
        return len(self.fragments) == self._count

    @property
    def stamps(self) -> tuple[Stamp, ...]:
        return tuple(self.fragments[index].stamp for index in range(self._count))

    def join(self, member: Member) -> None:
        self._replicas[member] = _Replica(list(member.hello.anchors), unchecked=set(range(self._count)))

    def leave(self, member: Member) -> None:
        del self._replicas[member]
        self._fetching = {index: donor for index, donor in self._fetching.items() if donor is not member}

    def is_current(self, member: Member) -> bool:
        replica = self._replicas[member]
        return not replica.unchecked and not replica.in_transit

    def fetched(self, member: Member, copy: Copy) -> None:
        if self._fetching.get(copy.fragment) is member:
            del self._fetching[copy.fragment]
            self.fragments[copy.fragment] = copy

    def delivered(self, member: Member, fragment: int) -> None:
        self._replicas[member].in_transit.discard(fragment)

    def distrust(self, member: Member, fragment: int) -> None:
        self._replicas[member].stamps[fragment] = None
        self._replicas[member].unchecked.add(fragment)

    def replace(self, copy: Copy) -> set[Member]:
        """Installs a merged fragment. Returns the islands that an update takes there; the rest await a copy."""
        base = self.fragments[copy.fragment].stamp
        self.fragments[copy.fragment] = copy
        followers = {m for m, replica in self._replicas.items() if replica.stamps[copy.fragment] == base}
        for member in followers:
            self._replicas[member].stamps[copy.fragment] = copy.stamp
        return followers

    def advance(self) -> None:
        if not self.complete:
            self._fetch()
        for member, replica in self._replicas.items():
            for index in sorted(index for index in replica.unchecked if index in self.fragments):
                copy = self.fragments[index]
                if replica.stamps[index] != copy.stamp:
                    if len(replica.in_transit) >= IN_TRANSIT:
                        continue
                    member.send(copy)
                    replica.stamps[index] = copy.stamp
                    replica.in_transit.add(index)
                replica.unchecked.remove(index)

    def _fetch(self) -> None:
        for index in range(self._count):
            if index in self.fragments or index in self._fetching or len(self._fetching) >= IN_TRANSIT:
                continue
            if donors := [member for member, replica in self._replicas.items() if replica.stamps[index]]:
                self._fetching[index] = min(donors, key=lambda donor: donor.rank)
                self._fetching[index].send(Fetch(index))
