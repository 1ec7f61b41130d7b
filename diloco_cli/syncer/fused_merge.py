"""Runs the fused kernel over a shard's rows of a fragment, tile by tile on all cores."""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from diloco_cli.algorithm.codecs import DENSE_CODECS, Parts
from diloco_cli.algorithm.fragments import BLOCK, FragmentState, Values, rows_per_block
from diloco_cli.algorithm.merge import is_radial
from diloco_cli.algorithm.payloads import PayloadFormat
from diloco_cli.algorithm.portions import CHECKSUM_MODULUS, Portion
from diloco_cli.protocol.shard.messages import MergeSums
from diloco_cli.spec.algorithm import Method
from diloco_cli.spec.run import RunSpec
from diloco_cli.syncer import fused_kernel
from diloco_cli.syncer.fused_kernel import checksum_of
from diloco_cli.syncer.jax_merge import MergeOutput

TILE_VALUES = 2**19  # that one thread takes at a time
CACHED_VALUES = 2**12  # that the fused kernel takes through all its stages while they are in the CPU's cache


class _Tile(NamedTuple):
    offset: int
    origin: int  # the offset in the whole fragment
    size: int
    width: int
    radial: bool

    def of(self, state: FragmentState) -> FragmentState:
        return FragmentState(*(each[self.offset : self.offset + self.size] for each in state))

    def blocks(self, parts: Parts) -> Parts:
        return tuple(each[self.offset // BLOCK : (self.offset + self.size) // BLOCK].ravel() for each in parts)


class _Spares:
    """Takes a merge's arrays back once nothing refers to them. Clearing new pages costs a third of a merge."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._free = deque[memoryview](maxlen=len(FragmentState._fields))

    def take(self) -> Values:
        memory = self._free.pop() if self._free else np.empty(self._size, np.float32).data
        values = np.frombuffer(memory, np.float32)
        weakref.finalize(values, self._free.append, memory)
        return values


def can_fuse(spec: RunSpec) -> bool:
    is_dense = spec.compression.codec in DENSE_CODECS and spec.compression.download in (None, spec.compression.codec)
    return spec.method.fused_merge and is_dense and not spec.plugins.keys() & {"outer", "method.merge"}


class FusedMerge:
    def __init__(self, payloads: PayloadFormat, spec: RunSpec, threads: int) -> None:
        portion = payloads.portion
        self._payloads = payloads
        self._bits = DENSE_CODECS[spec.compression.codec].bits
        self._rates = np.float32(spec.method.outer_lr), np.float32(spec.method.outer_momentum)
        self._tiles = list(_tiles(portion, spec.method))
        self._spares = _Spares(portion.size)
        # Handing a small fragment to other threads would take longer than merging it.
        self._map = ThreadPoolExecutor(threads, "merge").map if portion.size > TILE_VALUES else map

    def __call__(self, old: FragmentState, payloads: Sequence[memoryview], weights_N: Values) -> MergeOutput:
        contributions = list(map(self._payloads.view, payloads))
        new = FragmentState(*(self._spares.take() for _ in old))
        payload = self._payloads.allocate()
        update = self._payloads.view(payload)
        # Numba would compile again for each mix of writable and read-only arrays.
        old = FragmentState(*(np.frombuffer(each.data.toreadonly(), np.float32) for each in old))

        def merge_tile(tile: _Tile) -> tuple[int, Any]:
            parts = tuple(map(np.concatenate, zip(*map(tile.blocks, contributions), strict=True)))
            settings = (self._bits, tile.width, tile.radial, *self._rates)
            written = tile.of(new)
            scratch = fused_kernel.Scratch.of(_whole_rows(CACHED_VALUES, tile.width), tile.width)
            fused_kernel.merge(*settings, weights_N, parts, tile.of(old), written, tile.blocks(update), scratch)
            return checksum_of(written.values.data, tile.origin), scratch.sums

        checksums, sums = zip(*self._map(merge_tile, self._tiles), strict=True)
        return MergeOutput(new, payload, sum(checksums) % CHECKSUM_MODULUS, MergeSums(*np.sum(sums, axis=0).tolist()))


def _tiles(portion: Portion, method: Method) -> Iterator[_Tile]:
    for group, origin in zip(portion.groups, portion.origins, strict=True):
        size = _whole_rows(TILE_VALUES, group.width) * group.width
        radial = is_radial(method, group)
        for start in range(0, group.size, size):
            yield _Tile(group.offset + start, origin + start, min(size, group.size - start), group.width, radial)


def _whole_rows(values: int, width: int) -> int:
    """How many rows hold about that many values, in whole blocks."""
    unit = rows_per_block(width)
    return max(unit, values // width // unit * unit)
