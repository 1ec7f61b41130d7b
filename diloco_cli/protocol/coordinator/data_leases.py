"""Leases on the blocks of the run's one order of sequences."""

import copy
import heapq
from collections import defaultdict
from collections.abc import Iterable

from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.protocol.messages import Lease, Recall
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import CoordinatorState, Holding

_MAX_GAP = 2**20  # blocks that can have been leased since the checkpoint that a syncer starts from


class DataLeases:
    """Every block below the frontier is finished, held by one island, waiting to be leased again, or rolled back."""

    def __init__(self, settings: ProtocolSettings, state: CoordinatorState) -> None:
        self._settings = settings
        self._holdings: dict[Member, Holding] = {}
        self._recalled: set[Member] = set()  # and not yet answered
        self._frontier, self.skipped_blocks = state.frontier, state.skipped_blocks
        self._returned = sorted(state.unfinished)  # a heap

    def open(self, member: Member, restored: Holding | None) -> None:
        self._holdings[member] = copy.deepcopy(restored) or Holding(member.step, member.hello.batch_size)
        if restored:
            self.retire(restored.blocks)

    def use(self, member: Member, cursor: int) -> None:
        holding, size = self._holdings[member], self._settings.block_size
        holding.cursor = max(holding.cursor, min(cursor, holding.leased * size))
        del holding.blocks[: holding.cursor // size - (holding.leased - len(holding.blocks))]
        holding.first_step = member.step - holding.cursor // holding.batch_size  # a straggler's falls behind

    def recall(self, member: Member) -> None:
        """Asks for what lies beyond a straggler's short lease."""
        holding = self._holdings[member]
        needed = holding.cursor + self._wanted_steps(member) * holding.batch_size
        self._recalled.add(member)
        member.send(Recall(-(-needed // self._settings.block_size)))

    def take_back(self, member: Member, leased: int) -> None:
        if member in self._recalled:
            self._recalled.remove(member)
            holding = self._holdings[member]
            while holding.leased > leased and holding.blocks:
                heapq.heappush(self._returned, holding.blocks.pop())
                holding.leased -= 1

    def leave(self, member: Member) -> None:
        """Unfinished blocks go back whole, to be leased before any new one."""
        self._recalled.discard(member)
        if holding := self._holdings.pop(member, None):
            self._returned = sorted(self._returned + holding.blocks)

    def retire(self, blocks: Iterable[int]) -> None:
        """These need no lease: an island finished them while it was away, perhaps under an earlier syncer."""
        done = {block for block in blocks if block < self._frontier + _MAX_GAP}
        skipped = range(self._frontier, max(done, default=0))
        self._returned = sorted({*self._returned, *skipped} - done)
        self._frontier = max(self._frontier, max(done, default=-1) + 1)

    def deal(self) -> dict[Member, Lease]:
        dealt: defaultdict[Member, list[int]] = defaultdict(list)
        short = list(self._holdings)
        while short := [each for each in short if self._is_short(each)]:
            member = self._neediest(short)
            block = self._next_block()
            self._holdings[member].blocks.append(block)
            self._holdings[member].leased += 1
            dealt[member].append(block)
        return {m: Lease(self._holdings[m].leased - len(blocks), tuple(blocks)) for m, blocks in dealt.items()}

    def held_by(self, member: Member) -> Lease:
        holding = self._holdings[member]
        return Lease(holding.leased - len(holding.blocks), tuple(holding.blocks))

    def holdings(self) -> dict[str, Holding]:
        return {member.name: copy.deepcopy(holding) for member, holding in self._holdings.items()}

    def remainder(self) -> tuple[int, tuple[int, ...]]:
        """The frontier, and the blocks below it that are not finished."""
        held = [block for holding in self._holdings.values() for block in holding.blocks]
        return self._frontier, tuple(sorted(self._returned + held))

    @property
    def begun_blocks(self) -> float:
        size = self._settings.block_size
        return sum(holding.cursor % size for holding in self._holdings.values()) / size

    @property
    def distinct_sequences(self) -> int:
        """Sequences used and not up for lease again. Any others that were trained on are repeats."""
        frontier, unfinished = self.remainder()
        return round((frontier - len(unfinished) + self.begun_blocks - self.skipped_blocks) * self._settings.block_size)

    def _wanted_steps(self, member: Member) -> int:
        """A period beyond the bound on unsynced steps, so that no step waits for a lease."""
        return self._settings.method.period + (0 if member.on_short_lease else self._settings.max_unsynced_steps)

    def _is_short(self, member: Member) -> bool:
        return member not in self._recalled and self._steps_left(self._holdings[member]) < self._wanted_steps(member)

    def _steps_left(self, holding: Holding) -> int:
        return (holding.leased * self._settings.block_size - holding.cursor) // holding.batch_size

    def _neediest(self, short: list[Member]) -> Member:
        return min(short, key=lambda each: (self._steps_left(self._holdings[each]), each.rank))

    def _next_block(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self._frontier += 1
        return self._frontier - 1
