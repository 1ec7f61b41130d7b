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

TILE_VALUES = 2**19  # how many values one thread takes at a time
CACHED_VALUES = 2**12  # how many values the kernel takes through all its stages while they are in the CPU's cache


class _Tile(NamedTuple):
    """A run of whole rows in one row group, which one thread merges. Offsets and sizes count values."""

    offset: int  # within the shard's portion
    origin: int  # the offset in the whole fragment
    size: int
    width: int
    radial: bool

    def of(self, state: FragmentState) -> FragmentState:
        """Returns views of the tile's part of each array."""
        return FragmentState(*(array[self.offset : self.offset + self.size] for array in state))

    def blocks(self, parts: Parts) -> Parts:
        """Returns flat views of the tile's blocks in each part of a payload."""
        first = self.offset // BLOCK
        stop = (self.offset + self.size) // BLOCK
        return tuple(part[first:stop].ravel() for part in parts)


class _Spares:
    """Reuses a merge's arrays once nothing refers to them, since clearing new pages costs a third of a merge."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._free = deque[memoryview](maxlen=len(FragmentState._fields))

    def take(self) -> Values:
        """Returns an uninitialised array, whose memory comes back here when the array is garbage collected."""
        memory = self._free.pop() if self._free else np.empty(self._size, np.float32).data
        values = np.frombuffer(memory, np.float32)
        weakref.finalize(values, self._free.append, memory)
        return values


def can_fuse(spec: RunSpec) -> bool:
    """Returns whether the kernel is wanted, and can do the run's merges."""
    codec = spec.compression.codec
    has_one_dense_codec = codec in DENSE_CODECS and spec.compression.download in (None, codec)
    has_plug_in = "outer" in spec.plugins or "method.merge" in spec.plugins
    return spec.method.fused_merge and has_one_dense_codec and not has_plug_in


class FusedMerge:
    """Merges a round and takes the outer step with the fused kernel. It is called as `JaxMerge` is."""

    def __init__(self, payloads: PayloadFormat, spec: RunSpec, threads: int) -> None:
        portion = payloads.portion
        self._payloads = payloads
        self._bits = DENSE_CODECS[spec.compression.codec].bits
        self._outer_lr = np.float32(spec.method.outer_lr)
        self._outer_momentum = np.float32(spec.method.outer_momentum)
        self._tiles = list(_tiles(portion, spec.method))
        self._spares = _Spares(portion.size)
        # Handing a small fragment to other threads would take longer than merging it.
        self._map = ThreadPoolExecutor(threads, "merge").map if portion.size > TILE_VALUES else map

    def __call__(self, old: FragmentState, payloads: Sequence[memoryview], weights_N: Values) -> MergeOutput:
        contributions = [self._payloads.view(contribution) for contribution in payloads]
        new = FragmentState(*(self._spares.take() for _ in old))
        payload = self._payloads.allocate()
        update = self._payloads.view(payload)
        # The inputs are always read-only, since Numba would compile again for each mix of writable and read-only ones.
        old = FragmentState(*(np.frombuffer(array.data.toreadonly(), np.float32) for array in old))

        def merge_tile(tile: _Tile) -> tuple[int, Any]:
            """Fills the tile's part of `new` and of `update`, and returns its checksum and statistics."""
            by_island = [tile.blocks(contribution) for contribution in contributions]
            joined = tuple(np.concatenate(arrays) for arrays in zip(*by_island, strict=True))
            written = tile.of(new)
            scratch = fused_kernel.Scratch.of(_whole_rows(CACHED_VALUES, tile.width), tile.width)
            fused_kernel.merge(
                self._bits,
                tile.width,
                tile.radial,
                self._outer_lr,
                self._outer_momentum,
                weights_N,
                joined,
                tile.of(old),
                written,
                tile.blocks(update),
                scratch,
            )
            return checksum_of(written.values.data, tile.origin), scratch.sums

        checksums, sums = zip(*self._map(merge_tile, self._tiles), strict=True)
        total_sums = MergeSums(*np.sum(sums, axis=0).tolist())
        return MergeOutput(new, payload, sum(checksums) % CHECKSUM_MODULUS, total_sums)


def _tiles(portion: Portion, method: Method) -> Iterator[_Tile]:
    """Cuts each row group of a portion into tiles of about `TILE_VALUES`."""
    for group, origin in zip(portion.groups, portion.origins, strict=True):
        size = _whole_rows(TILE_VALUES, group.width) * group.width
        radial = is_radial(method, group)
        for start in range(0, group.size, size):
            yield _Tile(group.offset + start, origin + start, min(size, group.size - start), group.width, radial)


def _whole_rows(values: int, width: int) -> int:
    """Returns a number of rows that holds about that many values, and is a whole number of blocks."""
    unit = rows_per_block(width)
    rounded_down = values // width // unit * unit
    return max(unit, rounded_down)
