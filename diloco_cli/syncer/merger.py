"""The outer optimizer: merges contributions into a fragment, tile by tile, on all cores."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from diloco_cli.algorithm.checksum import CHECKSUM_MODULUS
from diloco_cli.algorithm.codecs import Codec, Packed
from diloco_cli.algorithm.fragments import Layout, Values, rows_per_block
from diloco_cli.protocol.actions import Merge, Merged
from diloco_cli.spec.sections import Method
from diloco_cli.syncer import fused_kernel

TILE_VALUES = 2**19  # that one thread takes at a time
CACHED_VALUES = 2**12  # of a tile, that go through every stage together


class _Tile(NamedTuple):
    offset: int
    size: int
    width: int
    radial: bool

    def of(self, values: Values) -> Values:
        return values[self.offset : self.offset + self.size]

    def blocks(self, packed: Packed) -> Packed:
        return Packed(*(part.reshape(-1) for part in packed.blocks(self.offset, self.size)))


def as_values(payload: memoryview) -> Values:
    return np.frombuffer(payload, np.float32)


class _Spares:
    """Takes a merge's arrays back once nothing refers to them. Clearing new pages costs a third of a merge."""

    def __init__(self, size: int) -> None:
        self._size, self._free = size, deque[memoryview](maxlen=len(fused_kernel.State._fields))

    def take(self) -> Values:
        memory = self._free.pop() if self._free else np.empty(self._size, np.float32).data
        weakref.finalize(values := as_values(memory), self._free.append, memory)
        return values


class Merger:
    def __init__(self, layout: Layout, method: Method, codec: Codec, threads: int) -> None:
        self._layout, self._method, self._codec = layout, method, codec
        self._tiles = list(_tiles(layout, rda=method.merge == "rda"))
        # Handing a small fragment to other threads would take longer than merging it.
        self._map = ThreadPoolExecutor(threads, "merge").map if layout.size > TILE_VALUES else map
        self.momentum = [np.zeros(layout.size, np.float32) for _ in range(layout.count)]
        self.error = [np.zeros(layout.size, np.float32) for _ in range(layout.count)]
        self._before: tuple[memoryview, Values, Values] | None = None
        self._changing = threading.Lock()
        self._spares = _Spares(layout.size)

    def warm_up(self) -> None:
        """Compiles the kernels, by merging zeros into zeros."""
        zeros = np.zeros(self._layout.size, np.float32).data.cast("B")
        nothing = memoryview(bytes(self._codec.payload_size(self._layout.size)))
        self._merge(Merge(0, zeros, (nothing,), (1.0,)))

    def checksum(self, payload: memoryview) -> int:
        return _checksum(as_values(payload), 0)

    def step(self, job: Merge) -> Merged:
        self._before = None
        result, momentum, error = self._merge(job)
        with self._changing:
            self._before = job.values, self.momentum[job.fragment], self.error[job.fragment]
            self.momentum[job.fragment], self.error[job.fragment] = momentum, error
        return result

    def state_beside(self, fragment: int, values: memoryview) -> tuple[Values, Values]:
        """The momentum and the error that go with these values, whose successors may be merged but not published."""
        with self._changing:
            if self._before and self._before[0] is values:
                return self._before[1:]
            return self.momentum[fragment], self.error[fragment]

    def _merge(self, job: Merge) -> tuple[Merged, Values, Values]:
        """Writes only to new arrays: the old ones may be on their way to an island or a checkpoint."""
        codec, rate, decay = self._codec, np.float32(self._method.outer_lr), np.float32(self._method.outer_momentum)
        contributions, weights = list(map(codec.view, job.contributions)), np.array(job.weights, np.float32)
        held = as_values(job.values), self.momentum[job.fragment], self.error[job.fragment]
        values, momentum, error = fresh = [self._spares.take() for _ in held]
        update = codec.view(payload := codec.allocate(self._layout.size))

        def merge_tile(tile: _Tile) -> tuple[int, NDArray[np.float64]]:
            parts = Packed(*map(np.concatenate, zip(*map(tile.blocks, contributions), strict=True)))
            old, new = (
                fused_kernel.State(*map(_read_only, map(tile.of, held))),
                fused_kernel.State(*map(tile.of, fresh)),
            )
            scratch = fused_kernel.Scratch.of(_whole_rows(CACHED_VALUES, tile.width), tile.width)
            settings = codec.bits, tile.width, tile.radial, rate, decay
            fused_kernel.merge(*settings, weights, parts, old, new, tile.blocks(update), scratch)
            return _checksum(new.values, tile.offset), scratch.sums

        checksums, sums = zip(*self._map(merge_tile, self._tiles), strict=True)
        squares, agreeing, lengths = np.sum(sums, axis=0).tolist()
        checksum, agreement = sum(checksums) % CHECKSUM_MODULUS, agreeing / lengths if lengths else 1.0
        return Merged(values.data.cast("B"), checksum, payload, math.sqrt(squares), agreement), momentum, error


def _tiles(layout: Layout, rda: bool) -> Iterator[_Tile]:
    for group in layout.groups:
        size = _whole_rows(TILE_VALUES, group.width) * group.width
        for start in range(0, group.size, size):
            yield _Tile(
                group.offset + start, min(size, group.size - start), group.width, rda and not group.is_embedding
            )


def _whole_rows(values: int, width: int) -> int:
    """How many rows hold about that many values, in whole blocks."""
    unit = rows_per_block(width)
    return max(unit, values // width // unit * unit)


def _checksum(values: Values, offset: int) -> int:
    return fused_kernel.checksum(_read_only(values).view(np.uint32), offset)


def _read_only(values: Values) -> Values:
    """Numba would compile again for each mix of writable and read-only arrays."""
    return np.frombuffer(values.data.toreadonly(), np.float32)
