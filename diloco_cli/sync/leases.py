"""Leases on the blocks of the run's one order of sequences."""

import heapq
from collections import defaultdict, deque
from dataclasses import dataclass, field

from diloco_cli.sync.messages import Lease
from diloco_cli.sync.roster import Member
from diloco_cli.sync.rules import Rules


@dataclass
class _Holding:
    first_step: int
    blocks: deque[int] = field(default_factory=deque)  # not yet finished
    leased: int = 0  # blocks, finished ones included
    cursor: int = 0  # sequences used


class Ledger:
    """Every block below the frontier is finished, held by one island, or waiting to be leased again."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._holdings: dict[Member, _Holding] = {}
        self._frontier = 0
        self._returned: list[int] = []
        self._finished = 0

    def open(self, member: Member, step: int) -> None:
        self._holdings[member] = _Holding(first_step=step)

    def use(self, member: Member, cursor: int) -> None:
        holding, size = self._holdings[member], self._rules.block_size
        holding.cursor = max(holding.cursor, min(cursor, holding.leased * size))
        while holding.leased - len(holding.blocks) < holding.cursor // size:
            holding.blocks.popleft()
            self._finished += 1

    def release(self, member: Member) -> None:
        """Unfinished blocks go back whole, to be leased before any new one."""
        if holding := self._holdings.pop(member, None):
            for block in holding.blocks:
                heapq.heappush(self._returned, block)

    def deal(self) -> dict[Member, Lease]:
        """Tops everyone up to a period beyond the bound on unsynced steps."""
        enough = self._rules.max_unsynced_steps + self._rules.method.period
        dealt: defaultdict[Member, list[int]] = defaultdict(list)
        while any(self._steps_left(member) < enough for member in self._holdings):
            member = min(self._holdings, key=lambda each: (self._runs_dry(each), each.rank))
            block = self._next_block()
            self._holdings[member].blocks.append(block)
            self._holdings[member].leased += 1
            dealt[member].append(block)
        return {m: Lease(self._holdings[m].leased - len(blocks), tuple(blocks)) for m, blocks in dealt.items()}

    @property
    def distinct_sequences(self) -> int:
        """Sequences used and not up for lease again. Any others that were trained on are repeats."""
        size = self._rules.block_size
        return self._finished * size + sum(holding.cursor % size for holding in self._holdings.values())

    def _steps_left(self, member: Member) -> int:
        holding = self._holdings[member]
        return (holding.leased * self._rules.block_size - holding.cursor) // member.hello.batch_size

    def _runs_dry(self, member: Member) -> int:
        """Blocking methods count in the shared timetable, so that timing cannot change who gets a block."""
        if not self._rules.method.blocking:
            return self._steps_left(member)
        holding = self._holdings[member]
        return holding.first_step + holding.leased * self._rules.block_size // member.hello.batch_size

    def _next_block(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self._frontier += 1
        return self._frontier - 1


class Cursor:
    """An island's place in its leases."""

    def __init__(self, block_size: int, blocks: tuple[int, ...] = ()) -> None:
        self._block_size = block_size
        self._blocks = deque(blocks)
        self._leased = len(blocks)
        self.used = 0

    def extend(self, lease: Lease) -> None:
        if lease.position == self._leased:
            self._blocks.extend(lease.blocks)
            self._leased += len(lease.blocks)

    @property
    def available(self) -> int:
        return self._leased * self._block_size - self.used

    def take(self, count: int) -> list[int]:
        """The next positions in the run's order of sequences."""
        positions = []
        for _ in range(count):
            positions.append(self._blocks[0] * self._block_size + self.used % self._block_size)
            self.used += 1
            if self.used % self._block_size == 0:
                self._blocks.popleft()
        return positions
