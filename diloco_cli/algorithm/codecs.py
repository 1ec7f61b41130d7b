"""Compression of outer gradients and of updates. Each of these is a `plugins.Codec`.

Decoding is exact: a small integer times a bf16 scale needs no rounding in float32, so every kind of device
gets the same bits. Roundings are done on the bits, where a compiler cannot trade them for precision.

`peak` is a bound on the decoded magnitudes, read on the host without decoding. It is NaN if any of them is.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import bitcast_convert_type

from diloco_cli.algorithm.fragments import BLOCK
from diloco_cli.plugins import Codec

# Magnitudes below this are sent as zero: devices disagree about what to do with denormal results.
TINY = 2.0**-100

Parts = tuple[Any, ...]  # of encoded blocks, one to a row, as JAX or NumPy arrays


@dataclass(frozen=True)
class IntegerCodec:
    """Evenly spaced levels around zero. The parts are the codes, and the bits of a bf16 scale for each block."""

    bits: int
    block: int = BLOCK

    @property
    def _middle(self) -> float:
        """The code of zero. With only four levels none is spent on it: they are at ±0.5 and ±1.5."""
        return 1.5 if self.bits == 2 else 2 ** (self.bits - 1)

    def encode(self, values_BK: Array) -> Parts:
        top = 2**self.bits - 1
        if self.bits == 2:
            scale = jnp.sqrt(jnp.mean(values_BK * values_BK, axis=1, keepdims=True))
        else:
            scale = jnp.max(jnp.abs(values_BK), axis=1, keepdims=True) / (top - self._middle)
        # Rounded up, so that the largest value still fits.
        scales = ((_bits(flush_tiny(scale)) + 0xFFFF) >> 16).astype(jnp.uint16)
        scale = _from_bf16(scales)
        levels = jnp.round(values_BK / jnp.where(scale > 0, scale, 1) + self._middle)
        codes, *others = jnp.split(jnp.clip(levels, 0, top).astype(jnp.uint8), 8 // self.bits, axis=1)
        for position, part in enumerate(others, start=1):
            codes |= part << (position * self.bits)
        return codes, scales

    def decode(self, parts: Parts) -> Array:
        (codes, scales) = parts
        shifts = jnp.arange(0, 8, self.bits, dtype=jnp.uint8)
        codes = (codes[:, None, :] >> shifts[:, None]) & (2**self.bits - 1)
        return (codes.reshape(-1, self.block).astype(jnp.float32) - self._middle) * _from_bf16(scales)

    def peak(self, parts: Parts) -> float:
        return largest_magnitude(parts[1]) * self._middle


@dataclass(frozen=True)
class FloatCodec:
    """The upper 16 or all 32 bits of each float32. Its scales have no columns."""

    bits: int
    block: int = BLOCK

    def encode(self, values_BK: Array) -> Parts:
        codes = _bits(flush_tiny(values_BK))
        if self.bits == 16:
            codes = ((codes + 0x7FFF + ((codes >> 16) & 1)) >> 16).astype(jnp.uint16)  # to nearest, even
        return codes, jnp.zeros((len(codes), 0), jnp.uint16)

    def decode(self, parts: Parts) -> Array:
        return _from_bf16(parts[0]) if self.bits == 16 else bitcast_convert_type(parts[0], jnp.float32)

    def peak(self, parts: Parts) -> float:
        return largest_magnitude(parts[0])


@dataclass(frozen=True)
class SparseCodec:
    """The `keep` largest magnitudes of each block, as int4, and then their places."""

    block: int
    keep: int

    @property
    def _of_kept(self) -> IntegerCodec:
        return IntegerCodec(4, self.keep)

    def encode(self, values_BK: Array) -> Parts:
        _, places = jax.lax.top_k(jnp.abs(values_BK), self.keep)
        kept = self._of_kept.encode(jnp.take_along_axis(values_BK, places, axis=1))
        return *kept, places.astype(jnp.uint8 if self.block <= 256 else jnp.uint16)

    def decode(self, parts: Parts) -> Array:
        zeros_BK = jnp.zeros((len(parts[0]), self.block))
        places = parts[2].astype(jnp.int32)
        return jnp.put_along_axis(zeros_BK, places, self._of_kept.decode(parts[:2]), axis=1, inplace=False)

    def peak(self, parts: Parts) -> float:
        return self._of_kept.peak(parts)


DENSE_CODECS: dict[str, IntegerCodec | FloatCodec] = {
    "int2": IntegerCodec(2),
    "int4": IntegerCodec(4),
    "int8": IntegerCodec(8),
    "bf16": FloatCodec(16),
    "none": FloatCodec(32),
}


def encode(codec: Codec, values: Array) -> Parts:
    """Finite values of any shape. The last block is filled with zeros."""
    flat = jnp.asarray(values, jnp.float32).reshape(-1)
    return tuple(codec.encode(jnp.pad(flat, (0, -flat.size % codec.block)).reshape(-1, codec.block)))


def decode_like(values: Array | jax.ShapeDtypeStruct, codec: Codec, parts: Parts) -> Array:
    """In the shape of those values."""
    return codec.decode(parts).reshape(-1)[: values.size].reshape(values.shape)


def flush_tiny(values: Array) -> Array:
    return jnp.where(jnp.abs(values) < TINY, 0, values)


def flush_denormal(values: Array) -> Array:
    """A CPU or a TPU reads a denormal as a zero of its sign, and a GPU does not."""
    bits = _bits(values)
    return bitcast_convert_type(jnp.where(bits & 0x7F800000, bits, bits & jnp.uint32(2**31)), jnp.float32)


def largest_magnitude(bits: np.ndarray) -> float:
    """Of bf16 or float32 values. Without their sign, floats sort as their bits do, with NaN above infinity."""
    width = 8 * bits.itemsize
    largest = int((bits & (2 ** (width - 1) - 1)).max(initial=0))
    return float(np.uint32(largest << (32 - width)).view(np.float32))


def _bits(values: Array) -> Array:
    return bitcast_convert_type(values, jnp.uint32)


def _from_bf16(bits: Array) -> Array:
    return bitcast_convert_type(jnp.asarray(bits, jnp.uint32) << 16, jnp.float32)
