"""A fast path: decoding, `algorithm.merge`, `algorithm.outer` and the checksum as loops that Numba compiles.

They run without the GIL, on rows that stay in the cache. XLA takes several times as long (`just bench merging`), since
it leaves the unpacking of codes unvectorised. tests/syncer/test_merger.py holds this file to the definition.

Arrays are flat, and are indexed through `at`: views are slow to compile, and a signed index keeps a loop scalar.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import numba
import numpy as np
from numpy import float32, int32, uint32
from numpy import uint64 as at
from numpy.typing import NDArray

from diloco_cli.algorithm.checksum import CHECKSUM_MIXER
from diloco_cli.algorithm.codecs import TINY, Parts
from diloco_cli.algorithm.fragments import BLOCK, FragmentState, Values
from diloco_cli.algorithm.portions import CHECKSUM_MODULUS, Portion

Unsigned = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_SMALLEST_NORMAL = np.finfo(float32).tiny


class Scratch(NamedTuple):
    """Working memory for the few rows that go through every stage together."""

    decoded: Values
    total: Values  # the contributions' sum, then the outer gradient, then the step
    lengths: Values  # for each row: the weighted mean of its lengths in the contributions
    sums: NDArray[np.float64]  # so far: the gradient's squares, the lengths that averaging leaves, and all lengths

    @classmethod
    def of(cls, rows: int, width: int) -> Self:
        decoded, total = np.zeros((2, rows * width), float32)
        return cls(decoded, total, np.zeros(rows, float32), np.zeros(3))


def _compiled(**options: Any) -> Callable[[Function], Function]:
    """Returns a decorator that compiles a function with Numba, to run without the GIL."""
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return numba.njit(**options)


# Wrappers for calls from Python take time to compile, and so are left out where they are not needed.
_inner = functools.partial(_compiled, no_cpython_wrapper=True)


def _entry(function: Function) -> Function:
    """Compiles a function that Python calls, and caches the result on disk if it can."""
    try:
        return _compiled(cache=True)(function)
    except RuntimeError:  # Numba has found no folder for its cache
        return _compiled()(function)


@_inner()
def _flush(value: Any) -> Any:
    """Does what `codecs.flush_tiny` does, for one value."""
    return float32(0) if abs(value) < float32(TINY) else value


@_inner(fastmath={"reassoc"})
def _squares(values: Values, start: int, count: int) -> Any:
    """Returns the sum of the squares of `count` values, from `start` on."""
    total = float32(0)
    for i in range(count):
        total += values[at(start + i)] * values[at(start + i)]
    return total


@_inner()
def _decode(bits: int, packed: Parts, first: int, blocks: int, out: Values) -> None:
    """Decodes so many `blocks`, from block `first` on, into the start of `out`."""
    codes, scales = packed
    if codes.itemsize > 1:  # as `FloatCodec`
        for i in range(blocks * BLOCK):
            out[i] = uint32(codes[at(first * BLOCK + i)] << (32 - bits)).view(float32)
        return

    # As `IntegerCodec`: each byte of a block holds one code of each of the block's sections.
    block_bytes = BLOCK * bits // 8
    middle = float32(1.5 if bits == 2 else 1 << (bits - 1))
    for section in range(8 // bits):
        # A code is left in its place and scaled down, since bytes cannot be shifted many at once.
        mask = int32(((1 << bits) - 1) << (section * bits))
        unit = float32(1) / float32(1 << (section * bits))
        for block in range(blocks):
            scale = uint32(scales[at(first + block)] << 16).view(float32)
            for i in range(block_bytes):
                code = float32(int32(codes[at((first + block) * block_bytes + i)] & mask)) * unit
                out[at(block * BLOCK + section * block_bytes + i)] = (code - middle) * scale


@_inner()
def _encode(bits: int, values: Values, first: int, blocks: int, packed: Parts) -> None:
    """Encodes so many `blocks` from the start of `values`, and writes them to `packed` from block `first` on."""
    codes, scales = packed
    if codes.itemsize > 1:  # as `FloatCodec`, which rounds to the nearest bf16, and ties to even
        for i in range(blocks * BLOCK):
            exact = float32(_flush(values[i])).view(uint32)
            codes[at(first * BLOCK + i)] = (exact + 0x7FFF + ((exact >> 16) & 1)) >> 16 if bits == 16 else exact
        return

    # As `IntegerCodec`: each byte of a block holds one code of each of the block's sections.
    block_bytes = BLOCK * bits // 8
    middle = float32(1.5 if bits == 2 else 1 << (bits - 1))
    top_code = float32((1 << bits) - 1)
    for block in range(blocks):
        if bits == 2:
            scale = np.sqrt(_squares(values, block * BLOCK, 4 * block_bytes) / float32(BLOCK))
        else:
            largest = int32(0)  # without their sign, floats sort as their bits do
            for i in range(block_bytes * (8 // bits)):
                magnitude = int32(float32(values[at(block * BLOCK + i)]).view(int32) & 0x7FFFFFFF)
                largest = magnitude if magnitude > largest else largest
            scale = int32(largest).view(float32) / (top_code - middle)
        scale_bits = (float32(_flush(scale)).view(uint32) + 0xFFFF) >> 16  # rounded up to bf16
        scales[at(first + block)] = scale_bits
        divisor = uint32(scale_bits << 16).view(float32) if scale_bits else float32(1)

        for section in range(8 // bits):
            earlier_sections = int32((1 << (section * bits)) - 1)  # the bits of a byte that are already written
            place = float32(1 << (section * bits))  # multiplying by this shifts a code into its place
            for i in range(block_bytes):
                level = np.rint(values[at(block * BLOCK + section * block_bytes + i)] / divisor + middle)
                if level < 0:
                    level = float32(0)
                elif level > top_code:
                    level = top_code
                byte = at((first + block) * block_bytes + i)
                codes[byte] = (codes[byte] & earlier_sections) | int32(level * place)


@_entry
def checksum(bits: Unsigned, offset: int) -> int:
    """Does what `algorithm.checksum.checksum` does, given the bits of flat float32 values."""
    total = uint32(0)
    for i in range(len(bits)):
        mixed = uint32((bits[i] ^ (bits[i] >> 16)) * CHECKSUM_MIXER)
        total = uint32(total + uint32(mixed ^ (mixed >> 13)) * uint32(2 * (offset + i) + 1))
    return int(total)


def checksum_of(values: memoryview, offset: int = 0) -> int:
    """Returns the checksum of float32 values that start at value `offset` of their fragment."""
    return checksum(np.frombuffer(values.toreadonly(), np.uint32), offset)


def portion_checksum(values: Values, portion: Portion) -> int:
    """Returns the checksum of a portion's flat values, with each row group at its place in the whole fragment."""
    groups = zip(portion.groups, portion.origins, strict=True)
    return sum(checksum_of(group.of(values).data, origin) for group, origin in groups) % CHECKSUM_MODULUS


@_inner()
def _add(weight: Any, radial: bool, rows: int, width: int, scratch: Scratch) -> None:
    """Adds the decoded contribution to the weighted sums.

    Under RDA, its rows are added as unit vectors. A row of zeros has no direction, and adds nothing.
    """
    decoded, total, lengths, _ = scratch
    for row in range(rows):
        length = np.sqrt(_squares(decoded, row * width, width))
        lengths[row] += weight * length
        factor = weight / length if radial and length > 0 else weight
        for i in range(width):
            total[at(row * width + i)] += factor * decoded[at(row * width + i)]


@_inner()
def _to_gradient(radial: bool, rows: int, width: int, scratch: Scratch) -> None:
    """Turns the weighted sums into the outer gradient, and adds its statistics to `scratch.sums`.

    A weighted mean stays as it is. Under RDA, each row's mean direction is given the mean length.
    """
    _, total, lengths, sums = scratch
    for row in range(rows):
        length = np.sqrt(_squares(total, row * width, width))
        factor = lengths[row] / length if radial and length > 0 else float32(1)
        for i in range(width):
            total[at(row * width + i)] *= factor
        sums[0] += factor * length * factor * length
        sums[1] += length * lengths[row] if radial else length
        sums[2] += lengths[row]
        lengths[row] = 0  # ready for the next rows


@_entry
def merge(
    bits: int,
    width: int,
    radial: bool,
    outer_lr: float32,
    outer_momentum: float32,
    weights: Values,  # which add up to one
    contributions: Parts,
    old: FragmentState,
    new: FragmentState,
    update: Parts,
    scratch: Scratch,
) -> None:
    """Merges the contributions, takes the outer step from `old`, and fills `new` and `update`.

    All rows have the same `width`. In `contributions`, the islands' codes lie one after another, and so do their
    scales.
    """
    decoded = scratch.decoded
    total = scratch.total
    values = len(old.values)
    for start in range(0, values, len(total)):
        count = min(len(total), values - start)
        rows = count // width
        first = start // BLOCK
        blocks = count // BLOCK

        for island in range(len(weights)):
            _decode(bits, contributions, island * values // BLOCK + first, blocks, decoded)
            _add(weights[island], radial, rows, width, scratch)
        _to_gradient(radial, rows, width, scratch)

        # The step is Nesterov's, plus what rounding kept out of earlier updates.
        for i in range(count):
            momentum = _flush(outer_momentum * old.momentum[at(start + i)] + total[i])
            new.momentum[at(start + i)] = momentum
            total[i] = outer_lr * (total[i] + outer_momentum * momentum) + old.error[at(start + i)]

        # The values move by the update as the islands will decode it.
        _encode(bits, total, first, blocks, update)
        _decode(bits, update, first, blocks, decoded)
        for i in range(count):
            held = old.values[at(start + i)]
            held *= float32(abs(held) >= _SMALLEST_NORMAL)  # as `flush_denormal`
            value = held - decoded[i]
            error = _flush(total[i] - decoded[i])
            new.values[at(start + i)] = value
            new.error[at(start + i)] = error
            total[i] = 0  # ready for the next rows
