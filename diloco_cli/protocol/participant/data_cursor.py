"""An island's position in the blocks of data that it has leased."""

from collections import deque

from diloco_cli.protocol.messages import MAX_FINISHED_BLOCKS, Lease


class DataCursor:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._blocks: deque[int] = deque()
        self._leased = 0
        self.used = 0
        # For a syncer that missed them. Any that are forgotten are repeated, never skipped.
        self.finished: deque[int] = deque(maxlen=MAX_FINISHED_BLOCKS)

    def restart(self, lease: Lease) -> None:
        self._blocks = deque(lease.blocks)
        self._leased = lease.position + len(lease.blocks)
        self.used = lease.position * self._block_size

    def extend(self, lease: Lease) -> None:
        if lease.position == self._leased:
            self._blocks.extend(lease.blocks)
            self._leased += len(lease.blocks)

    def give_back(self, leased: int) -> int:
        """Returns how many blocks have then been leased."""
        while self._leased > leased and self.available >= self._block_size:
            self._blocks.pop()
            self._leased -= 1
        return self._leased

    @property
    def available(self) -> int:
        return self._leased * self._block_size - self.used

    def peek(self, count: int) -> list[int]:
        """What `take` will give, if that much is leased."""
        size, first = self._block_size, self.used % self._block_size
        places = range(first, first + count) if count <= self.available else ()
        return [self._blocks[place // size] * size + place % size for place in places]

    def take(self, count: int) -> list[int]:
        """The next positions in the run's order of sequences."""
        positions = []
        for _ in range(count):
            positions.append(self._blocks[0] * self._block_size + self.used % self._block_size)
            self.used += 1
            if self.used % self._block_size == 0:
                self.finished.append(self._blocks.popleft())
        return positions
