"""The outer optimizer: merges contributions into a fragment, tile by tile, on all cores."""

import functools
import math
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from diloco_cli.spec.sections import Method
from diloco_cli.sync import anchor, merge
from diloco_cli.sync.codecs import Codec, Packed
from diloco_cli.sync.effects import Merge, Merged
from diloco_cli.sync.layout import Layout, Values, rows_per_block

TILE_VALUES = 2**17  # a tile's running sum stays in a core's cache


class _Tile(NamedTuple):
    offset: int
    rows: int
    width: int
    radial: bool

    def of(self, values: Values) -> Values:
        return values[self.offset : self.offset + self.rows * self.width].reshape(self.rows, self.width)

    def blocks(self, packed: Packed) -> Packed:
        return packed.blocks(self.offset, self.rows * self.width)


def as_values(payload: memoryview) -> Values:
    return np.frombuffer(payload, np.float32)


class OuterOptimizer:
    def __init__(self, layout: Layout, method: Method, codec: Codec, threads: int) -> None:
        self._layout, self._method, self._codec = layout, method, codec
        self._tiles = list(_tiles(layout, rda=method.merge == "rda"))
        # Handing a small fragment to other threads would take longer than merging it.
        self._map = ThreadPoolExecutor(threads, "merge").map if layout.size > TILE_VALUES else map
        self.momentum = [np.zeros(layout.size, np.float32) for _ in range(layout.count)]
        self.error = [np.zeros(layout.size, np.float32) for _ in range(layout.count)]
        self._before: tuple[memoryview, Values, Values] | None = None
        self._changing = threading.Lock()

    def warm_up(self) -> None:
        """Compiles everything, by merging zeros into zeros."""
        zeros = np.zeros(self._layout.size, np.float32).data.cast("B")
        nothing = memoryview(bytes(self._codec.payload_size(self._layout.size)))
        self._merge(Merge(0, zeros, (nothing,), (1.0,)))
        self.checksum(zeros)

    def checksum(self, payload: memoryview) -> int:
        values = as_values(payload)
        parts = (int(_checksum(tile.of(values), _wrapped(tile.offset))) for tile in self._tiles)
        return sum(parts) % anchor.CHECKSUM_MODULUS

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
        codec, method = self._codec, self._method
        contributions = [codec.view(payload) for payload in job.contributions]
        old_values, old_momentum, old_error = (
            as_values(job.values),
            self.momentum[job.fragment],
            self.error[job.fragment],
        )
        values, momentum, error = (np.empty(self._layout.size, np.float32) for _ in range(3))
        payload = codec.allocate(self._layout.size)
        update = codec.view(payload)

        def merge_tile(tile: _Tile) -> tuple[int, Values]:
            total = _empty_sum(tile.rows, tile.width)
            for packed, weight in zip(contributions, job.weights, strict=True):
                total = _add(total, tile.blocks(packed), weight, codec, tile.radial)
            packed, wanted, new_momentum, sums = _step(
                total, tile.of(old_momentum), tile.of(old_error), method, codec, tile.radial
            )
            # A program of its own, fed the very bytes that islands get: a fused one could round differently.
            moved, left_over, checksum = _apply(tile.of(old_values), packed, wanted, _wrapped(tile.offset), codec)
            tile.of(values)[:], tile.of(momentum)[:], tile.of(error)[:] = moved, new_momentum, left_over
            tile.blocks(update).fill(packed)
            return int(checksum), np.asarray(sums)

        checksums, sums = zip(*self._map(merge_tile, self._tiles), strict=True)
        checksum = sum(checksums) % anchor.CHECKSUM_MODULUS
        squares, agreeing, lengths = np.sum(sums, axis=0, dtype=float).tolist()
        agreement = agreeing / lengths if lengths else 1.0
        return Merged(values.data.cast("B"), checksum, payload, math.sqrt(squares), agreement), momentum, error


def _tiles(layout: Layout, rda: bool) -> Iterator[_Tile]:
    for slab in layout.slabs:
        unit = rows_per_block(slab.width)
        rows = max(unit, TILE_VALUES // slab.width // unit * unit)
        for first in range(0, slab.rows, rows):
            radial = rda and not slab.is_embedding
            yield _Tile(slab.offset + first * slab.width, min(rows, slab.rows - first), slab.width, radial)


def _wrapped(offset: int) -> np.uint32:
    return np.uint32(offset % anchor.CHECKSUM_MODULUS)


_checksum = jax.jit(anchor.checksum)
_empty_sum = jax.jit(merge.empty_sum, static_argnums=(0, 1))


@functools.partial(jax.jit, static_argnames=("codec", "radial"), donate_argnames="total")
def _add(total: merge.Sum, packed: Packed, weight: Array, codec: Codec, radial: bool) -> merge.Sum:
    return merge.add(total, codec.decode(packed).reshape(total.vectors_RW.shape), weight, radial=radial)


@functools.partial(jax.jit, static_argnames=("method", "codec", "radial"))
def _step(
    total: merge.Sum, momentum: Array, error: Array, method: Method, codec: Codec, radial: bool
) -> tuple[Packed, Array, Array, Array]:
    gradient = merge.outer_gradient(total, radial=radial)
    step, momentum = merge.nesterov(gradient, momentum, method.outer_lr, method.outer_momentum)
    wanted = step + error
    sums = jnp.sum(gradient * gradient), merge.agreeing_length(total, radial=radial), jnp.sum(total.lengths_R1)
    return codec.encode(wanted), wanted, momentum, jnp.stack(sums)


@functools.partial(jax.jit, static_argnames="codec")
def _apply(values: Array, update: Packed, wanted: Array, offset: Array, codec: Codec) -> tuple[Array, Array, Array]:
    moved = anchor.move(values, update, codec)
    return moved, wanted - codec.decode(update).reshape(wanted.shape), anchor.checksum(moved, offset)
