"""Runs the merge and the outer step over a fragment, tile by tile on all cores, and keeps the outer momentum."""

import functools
import math
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from diloco_cli.algorithm.checksum import CHECKSUM_MODULUS
from diloco_cli.algorithm.codecs import Codec, Packed
from diloco_cli.algorithm.fragments import FragmentState, Layout, Values, rows_per_block
from diloco_cli.algorithm.merge import agreement, mean, radial_directional_average
from diloco_cli.algorithm.outer import outer_step
from diloco_cli.protocol.actions import Merge, Merged
from diloco_cli.spec.sections import Method
from diloco_cli.syncer import fused_kernel

TILE_VALUES = 2**19  # that one thread takes at a time
CACHED_VALUES = 2**12  # that the fused kernel takes through all its stages while they are in the CPU's cache


class _Tile(NamedTuple):
    offset: int
    size: int
    width: int
    radial: bool

    def of(self, state: Iterable[Values]) -> FragmentState:
        return FragmentState(*(each[self.offset : self.offset + self.size] for each in state))

    def blocks(self, packed: Packed) -> Packed:
        return packed.blocks(self.offset, self.size)


def as_values(payload: memoryview) -> Values:
    return np.frombuffer(payload, np.float32)


class _Spares:
    """Takes a merge's arrays back once nothing refers to them. Clearing new pages costs a third of a merge."""

    def __init__(self, size: int) -> None:
        self._size, self._free = size, deque[memoryview](maxlen=len(FragmentState._fields))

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
        self._before: tuple[memoryview, FragmentState] | None = None
        self._changing = threading.Lock()
        self._spares = _Spares(layout.size)

    def warm_up(self) -> None:
        """Compiles, by merging zeros into zeros."""
        nothing = memoryview(bytes(self._codec.payload_size(self._layout.size)))
        self.merge(FragmentState(*[np.zeros(self._layout.size, np.float32)] * 3), [nothing], [1.0])

    def step(self, job: Merge) -> Merged:
        self._before = None
        old = self.state_of(job.fragment, job.values)
        new, result = self.merge(old, job.contributions, job.weights)
        with self._changing:
            self._before = job.values, old
            _, self.momentum[job.fragment], self.error[job.fragment] = new
        return result

    def state_of(self, fragment: int, values: memoryview) -> FragmentState:
        """With the momentum that belongs to these values, even if a newer merge is done but not yet published."""
        with self._changing:
            if self._before and self._before[0] is values:
                return self._before[1]
            return FragmentState(as_values(values), self.momentum[fragment], self.error[fragment])

    def merge(
        self, old: FragmentState, payloads: Sequence[memoryview], weights: Sequence[float]
    ) -> tuple[FragmentState, Merged]:
        """Writes only to new arrays: the old ones may be on their way to an island or a checkpoint."""
        codec, method, weights_N = self._codec, self._method, np.array(weights, np.float32)
        contributions, new = list(map(codec.view, payloads)), FragmentState(*(self._spares.take() for _ in old))
        update = codec.view(payload := codec.allocate(self._layout.size))
        merge = _merge_fused if method.fused_merge else _merge_in_jax

        def merge_tile(tile: _Tile) -> tuple[int, Any]:
            parts = Packed(*map(np.concatenate, zip(*map(tile.blocks, contributions), strict=True)))
            sums = merge(method, codec, tile, weights_N, parts, tile.of(old), tile.of(new), tile.blocks(update))
            return checksum_of(tile.of(new).values.data, tile.offset), sums

        checksums, sums = zip(*self._map(merge_tile, self._tiles), strict=True)
        squares, agreeing, lengths = np.sum(sums, axis=0).tolist()
        checksum, share = sum(checksums) % CHECKSUM_MODULUS, agreeing / lengths if lengths else 1.0
        return new, Merged(new.values.data.cast("B"), checksum, payload, math.sqrt(squares), share)


def _merge_in_jax(
    method: Method, codec: Codec, tile: _Tile, weights_N: Values, parts: Packed, old: Any, new: Any, update: Packed
) -> Any:
    state, encoded, sums = _round(method, codec, tile.width, tile.radial, weights_N, parts, old)
    for target, result in zip((*new, *update), (*state, *encoded), strict=True):
        target[:] = result
    return sums


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _round(
    method: Method, codec: Codec, width: int, radial: bool, weights_N: Array, parts: Packed, old: FragmentState
) -> tuple[FragmentState, Packed, tuple[Array, ...]]:
    gradients_NRW = codec.decode(parts).reshape(len(weights_N), -1, width)
    gradient = (radial_directional_average if radial else mean)(gradients_NRW, weights_N).ravel()
    new, update = outer_step(old, gradient, codec, method.outer_lr, method.outer_momentum)
    return new, update, (gradient @ gradient, *agreement(gradients_NRW, weights_N, radial))


def _merge_fused(
    method: Method, codec: Codec, tile: _Tile, weights_N: Values, parts: Packed, old: Any, new: Any, update: Packed
) -> Any:
    settings = codec.bits, tile.width, tile.radial, np.float32(method.outer_lr), np.float32(method.outer_momentum)
    parts, update = (Packed(*map(np.ravel, each)) for each in (parts, update))
    # Numba would compile again for each mix of writable and read-only arrays.
    old = FragmentState(*(as_values(each.data.toreadonly()) for each in old))
    scratch = fused_kernel.Scratch.of(_whole_rows(CACHED_VALUES, tile.width), tile.width)
    fused_kernel.merge(*settings, weights_N, parts, old, new, update, scratch)
    return scratch.sums


def checksum_of(values: memoryview, offset: int = 0) -> int:
    return fused_kernel.checksum(np.frombuffer(values.toreadonly(), np.uint32), offset)


def _tiles(layout: Layout, rda: bool) -> Iterator[_Tile]:
    for group in layout.groups:
        size, radial = _whole_rows(TILE_VALUES, group.width) * group.width, rda and not group.is_embedding
        for start in range(0, group.size, size):
            yield _Tile(group.offset + start, min(size, group.size - start), group.width, radial)


def _whole_rows(values: int, width: int) -> int:
    """How many rows hold about that many values, in whole blocks."""
    unit = rows_per_block(width)
    return max(unit, values // width // unit * unit)
