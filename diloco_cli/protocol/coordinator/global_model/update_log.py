"""The recent updates that the shards keep, with which an island catches up for far less than an exact copy."""

from collections import defaultdict, deque

from diloco_cli.algorithm.integers import ceil_div
from diloco_cli.protocol.messages import Copy, Revision
from diloco_cli.protocol.settings import PayloadBounds, ProtocolSettings


class UpdateLog:
    """Decides how many updates of each fragment are kept: a usual number, or more while an island is behind."""

    def __init__(self, settings: ProtocolSettings, bounds: PayloadBounds) -> None:
        self._fragments = settings.method.fragments
        self._longest = bounds.updates_worth_replaying
        self._usual = min(self._longest, int(settings.checkpoint.update_log / bounds.update_share))
        self._updates = defaultdict[int, deque[Copy]](deque)  # their headers, by fragment
        self._count = 0  # of all the updates so far
        self._awaited: dict[str, int] = {}  # by island that is away or catching up: the count at which it fell behind

    def hold_for(self, island: str) -> None:
        """Keeps the updates from here on for an island, until it is released or has fallen too far behind."""
        self._awaited.setdefault(island, self._count)

    def release(self, island: str) -> None:
        self._awaited.pop(island, None)

    def add(self, update: Copy) -> int:
        """Logs an update's header, and returns how many of that fragment's updates are to be kept."""
        self._count += 1
        most_missed_cycles = 0
        for island, since in list(self._awaited.items()):
            missed_cycles = ceil_div(self._count - since, self._fragments)
            if missed_cycles > self._longest:
                self.release(island)  # an exact copy is cheaper for it by now
            else:
                most_missed_cycles = max(most_missed_cycles, missed_cycles)

        length = min(self._longest, self._usual + most_missed_cycles)
        self._updates[update.fragment] = deque([*self._updates[update.fragment], update], maxlen=length)
        return length

    def between(self, fragment: int, held: Revision | None, current: Revision) -> list[Copy] | None:
        """Returns the updates that lead from `held` to `current`, or None if they are not all kept."""
        if held == current:
            return []
        updates = list(self._updates[fragment])
        for index, update in enumerate(updates):
            if update.base == held:
                return updates[index:]
        return None
