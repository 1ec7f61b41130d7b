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
    """For the rows that go through every stage together."""

    decoded: Values
    total: Values  # the contributions' sum, then the outer gradient, then the step
    lengths: Values  # of each row: the contributions' weighted mean
    sums: NDArray[np.float64]  # so far: the gradient's squares, the lengths that averaging leaves, and all lengths

    @classmethod
    def of(cls, rows: int, width: int) -> Self:
        decoded, total = np.zeros((2, rows * width), float32)
        return cls(decoded, total, np.zeros(rows, float32), np.zeros(3))


def _compiled(**options: Any) -> Callable[[Function], Function]:
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return numba.njit(**options)


_inner = functools.partial(_compiled, no_cpython_wrapper=True)  # the wrappers take time to compile


def _entry(function: Function) -> Function:
    try:
        return _compiled(cache=True)(function)
    except RuntimeError:  # there is no folder to keep it in
        return _compiled()(function)


@_inner()
def _flush(value: Any) -> Any:
    return float32(0) if abs(value) < float32(TINY) else value


@_inner(fastmath={"reassoc"})
def _squares(values: Values, start: int, count: int) -> Any:
    total = float32(0)
    for i in range(count):
        total += values[at(start + i)] * values[at(start + i)]
    return total


@_inner()
def _decode(bits: int, packed: Parts, first: int, blocks: int, out: Values) -> None:
    """Of so many blocks, from the `first` on."""
    codes, scales = packed
    if codes.itemsize > 1:
        for i in range(blocks * BLOCK):
            out[i] = uint32(codes[at(first * BLOCK + i)] << (32 - bits)).view(float32)
        return
    size = BLOCK * bits // 8
    middle = float32(1.5 if bits == 2 else 1 << (bits - 1))
    for part in range(8 // bits):
        # A code is left in its place and scaled down, since bytes cannot be shifted many at once.
        mask = int32((1 << bits) - 1 << part * bits)
        unit = float32(1) / float32(1 << part * bits)
        for block in range(blocks):
            scale = uint32(scales[at(first + block)] << 16).view(float32)
            for i in range(size):
                code = float32(int32(codes[at((first + block) * size + i)] & mask)) * unit
                out[at(block * BLOCK + part * size + i)] = (code - middle) * scale


@_inner()
def _encode(bits: int, values: Values, first: int, blocks: int, packed: Parts) -> None:
    codes, scales = packed
    if codes.itemsize > 1:
        for i in range(blocks * BLOCK):
            exact = float32(_flush(values[i])).view(uint32)
            codes[at(first * BLOCK + i)] = (exact + 0x7FFF + (exact >> 16 & 1)) >> 16 if bits == 16 else exact
        return
    size = BLOCK * bits // 8
    middle = float32(1.5 if bits == 2 else 1 << (bits - 1))
    top = float32((1 << bits) - 1)
    for block in range(blocks):
        if bits == 2:
            scale = np.sqrt(_squares(values, block * BLOCK, 4 * size) / float32(BLOCK))
        else:
            largest = int32(0)  # without their sign, floats sort as their bits do
            for i in range(size * (8 // bits)):
                magnitude = int32(float32(values[at(block * BLOCK + i)]).view(int32) & 0x7FFFFFFF)
                largest = magnitude if magnitude > largest else largest
            scale = int32(largest).view(float32) / (top - middle)
        scales[at(first + block)] = rounded_up = (float32(_flush(scale)).view(uint32) + 0xFFFF) >> 16
        divisor = uint32(rounded_up << 16).view(float32) if rounded_up else float32(1)
        for part in range(8 // bits):
            earlier = int32((1 << part * bits) - 1)
            place = float32(1 << part * bits)
            for i in range(size):
                level = np.rint(values[at(block * BLOCK + part * size + i)] / divisor + middle)
                level = float32(0) if level < 0 else top if level > top else level
                byte = at((first + block) * size + i)
                codes[byte] = codes[byte] & earlier | int32(level * place)


@_entry
def checksum(bits: Unsigned, offset: int) -> int:
    total = uint32(0)
    for i in range(len(bits)):
        mixed = uint32((bits[i] ^ bits[i] >> 16) * CHECKSUM_MIXER)
        total = uint32(total + uint32(mixed ^ mixed >> 13) * uint32(2 * (offset + i) + 1))
    return int(total)


def checksum_of(values: memoryview, offset: int = 0) -> int:
    return checksum(np.frombuffer(values.toreadonly(), np.uint32), offset)


def portion_checksum(values: Values, portion: Portion) -> int:
    groups = zip(portion.groups, portion.origins, strict=True)
    return sum(checksum_of(group.of(values).data, origin) for group, origin in groups) % CHECKSUM_MODULUS


@_inner()
def _add(weight: Any, radial: bool, rows: int, width: int, scratch: Scratch) -> None:
    """Adds the decoded contribution, under RDA as unit vectors. A zero row has no direction."""
    decoded, total, lengths, _ = scratch
    for row in range(rows):
        length = np.sqrt(_squares(decoded, row * width, width))
        lengths[row] += weight * length
        factor = weight / length if radial and length > 0 else weight
        for i in range(width):
            total[at(row * width + i)] += factor * decoded[at(row * width + i)]


@_inner()
def _to_gradient(radial: bool, rows: int, width: int, scratch: Scratch) -> None:
    """The weighted mean stays as it is. Under RDA, the mean direction gets the mean length."""
    _, total, lengths, sums = scratch
    for row in range(rows):
        length = np.sqrt(_squares(total, row * width, width))
        factor = lengths[row] / length if radial and length > 0 else float32(1)
        for i in range(width):
            total[at(row * width + i)] *= factor
        sums[0] += factor * length * factor * length
        sums[1] += length * lengths[row] if radial else length
        sums[2] += lengths[row]
        lengths[row] = 0


@_entry
def merge(
    bits: int,
    width: int,
    radial: bool,
    outer_lr: float32,
    outer_momentum: float32,
    weights: Values,  # that add up to one
    contributions: Parts,
    old: FragmentState,
    new: FragmentState,
    update: Parts,
    scratch: Scratch,
) -> None:
    """Fills `new` and `update`. The contributions' codes, and their scales, lie one after another."""
    decoded = scratch.decoded
    total = scratch.total
    values = len(old.values)
    for start in range(0, values, len(total)):
        count = min(len(total), values - start)
        rows = count // width
        first = start // BLOCK
        blocks = count // BLOCK
        for each in range(len(weights)):
            _decode(bits, contributions, each * values // BLOCK + first, blocks, decoded)
            _add(weights[each], radial, rows, width, scratch)
        _to_gradient(radial, rows, width, scratch)
        for i in range(count):  # Nesterov's step, plus what rounding kept from the last
            momentum = _flush(outer_momentum * old.momentum[at(start + i)] + total[i])
            new.momentum[at(start + i)] = momentum
            total[i] = outer_lr * (total[i] + outer_momentum * momentum) + old.error[at(start + i)]
        _encode(bits, total, first, blocks, update)
        _decode(bits, update, first, blocks, decoded)
        for i in range(count):
            held = old.values[at(start + i)]
            held *= float32(abs(held) >= _SMALLEST_NORMAL)  # as `flush_denormal`
            new.values[at(start + i)], new.error[at(start + i)] = held - decoded[i], _flush(total[i] - decoded[i])
            total[i] = 0
