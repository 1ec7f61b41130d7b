"""The recent updates that the shards keep, with which an island catches up for far less than an exact copy."""

from collections import defaultdict, deque

from diloco_cli.protocol.messages import Copy, Revision
from diloco_cli.protocol.settings import PayloadBounds, ProtocolSettings


class UpdateLog:
    """It has a usual length, and grows while an island is away or catching up."""

    def __init__(self, settings: ProtocolSettings, bounds: PayloadBounds) -> None:
        self._fragments = settings.method.fragments
        self._longest = bounds.updates_worth_replaying
        self._usual = min(self._longest, int(settings.checkpoint.update_log / bounds.update_share))
        self._updates = defaultdict[int, deque[Copy]](deque)  # their headers, by fragment
        self._count = 0
        self._awaited: dict[str, int] = {}  # islands, each with the count at which it fell behind

    def hold_for(self, island: str) -> None:
        self._awaited.setdefault(island, self._count)

    def release(self, island: str) -> None:
        self._awaited.pop(island, None)

    def add(self, update: Copy) -> int:
        """Returns how many of that fragment's updates are kept."""
        self._count += 1
        missed = {name: -(-(self._count - since) // self._fragments) for name, since in self._awaited.items()}
        self._awaited = {name: self._awaited[name] for name, cycles in missed.items() if cycles <= self._longest}
        length = min(self._longest, self._usual + max((missed[name] for name in self._awaited), default=0))
        self._updates[update.fragment] = deque([*self._updates[update.fragment], update], maxlen=length)
        return length

    def between(self, fragment: int, held: Revision | None, current: Revision) -> list[Copy] | None:
        """The updates that lead from one revision to the other, or None if they are not all kept."""
        if held == current:
            return []
        updates = list(self._updates[fragment])
        return next((updates[start:] for start, update in enumerate(updates) if update.base == held), None)
