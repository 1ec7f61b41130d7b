"""Compression of outer gradients and of updates. Each class here is a `plugins.Codec`.

Decoding is exact: a small integer times a bf16 scale needs no rounding in float32, so every kind of device
gets the same bits. Roundings are done on the bits, where a compiler cannot trade them for precision.

`peak` is a bound on the decoded magnitudes, read on the host without decoding. It is NaN if any of them is.

Shapes: B blocks, K values in a block.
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

_EXPONENT_BITS = 0x7F800000  # of a float32
_SIGN_BIT = 2**31

Parts = tuple[Any, ...]  # the JAX or NumPy arrays that blocks are encoded to, each with one row for each block


@dataclass(frozen=True)
class IntegerCodec:
    """Rounds to evenly spaced levels around zero. The parts are the codes, and the bits of each block's bf16 scale."""

    bits: int
    block: int = BLOCK

    @property
    def _middle(self) -> float:
        """The code that stands for zero. With only four levels, no code is spent on zero: they are at ±0.5 and ±1.5."""
        return 1.5 if self.bits == 2 else 2 ** (self.bits - 1)

    def encode(self, values_BK: Array) -> Parts:
        top_code = 2**self.bits - 1
        if self.bits == 2:
            scale_B1 = jnp.sqrt(jnp.mean(values_BK * values_BK, axis=1, keepdims=True))
        else:
            scale_B1 = jnp.max(jnp.abs(values_BK), axis=1, keepdims=True) / (top_code - self._middle)
        # The scale is rounded up to bf16, so that the largest value still fits.
        scale_bits_B1 = ((_bits(flush_tiny(scale_B1)) + 0xFFFF) >> 16).astype(jnp.uint16)
        scale_B1 = _from_bf16(scale_bits_B1)

        levels_BK = jnp.round(values_BK / jnp.where(scale_B1 > 0, scale_B1, 1) + self._middle)
        codes_BK = jnp.clip(levels_BK, 0, top_code).astype(jnp.uint8)
        return self._packed(codes_BK), scale_bits_B1

    def _packed(self, codes_BK: Array) -> Array:
        """Packs codes into bytes. The first section of a block takes the lowest bits of each byte, and so on."""
        codes_per_byte = 8 // self.bits
        packed, *later_sections = jnp.split(codes_BK, codes_per_byte, axis=1)
        for position, section in enumerate(later_sections, start=1):
            packed |= section << (position * self.bits)
        return packed

    def decode(self, parts: Parts) -> Array:
        packed, scale_bits_B1 = parts
        shifts = jnp.arange(0, 8, self.bits, dtype=jnp.uint8)
        sections = (packed[:, None, :] >> shifts[:, None]) & (2**self.bits - 1)
        codes_BK = sections.reshape(-1, self.block).astype(jnp.float32)
        return (codes_BK - self._middle) * _from_bf16(scale_bits_B1)

    def peak(self, parts: Parts) -> float:
        scale_bits_B1 = parts[1]
        return largest_magnitude(scale_bits_B1) * self._middle


@dataclass(frozen=True)
class FloatCodec:
    """Keeps the upper 16 or all 32 bits of each float32. It needs no scales, so its second part has no columns."""

    bits: int
    block: int = BLOCK

    def encode(self, values_BK: Array) -> Parts:
        codes = _bits(flush_tiny(values_BK))
        if self.bits == 16:
            # Rounds to nearest, and ties to even.
            codes = ((codes + 0x7FFF + ((codes >> 16) & 1)) >> 16).astype(jnp.uint16)
        return codes, jnp.zeros((len(codes), 0), jnp.uint16)

    def decode(self, parts: Parts) -> Array:
        return _from_bf16(parts[0]) if self.bits == 16 else bitcast_convert_type(parts[0], jnp.float32)

    def peak(self, parts: Parts) -> float:
        return largest_magnitude(parts[0])


@dataclass(frozen=True)
class SparseCodec:
    """Keeps the `keep` largest magnitudes of each block. The parts are their int4 codes, scales and places."""

    block: int
    keep: int

    @property
    def _kept_codec(self) -> IntegerCodec:
        return IntegerCodec(4, self.keep)

    def encode(self, values_BK: Array) -> Parts:
        _, places = jax.lax.top_k(jnp.abs(values_BK), self.keep)
        codes, scales = self._kept_codec.encode(jnp.take_along_axis(values_BK, places, axis=1))
        return codes, scales, places.astype(jnp.uint8 if self.block <= 256 else jnp.uint16)

    def decode(self, parts: Parts) -> Array:
        codes, scales, places = parts
        zeros_BK = jnp.zeros((len(codes), self.block))
        places = places.astype(jnp.int32)
        kept_values = self._kept_codec.decode((codes, scales))
        return jnp.put_along_axis(zeros_BK, places, kept_values, axis=1, inplace=False)

    def peak(self, parts: Parts) -> float:
        return self._kept_codec.peak(parts)


DENSE_CODECS: dict[str, IntegerCodec | FloatCodec] = {
    "int2": IntegerCodec(2),
    "int4": IntegerCodec(4),
    "int8": IntegerCodec(8),
    "bf16": FloatCodec(16),
    "none": FloatCodec(32),
}


def encode(codec: Codec, values: Array) -> Parts:
    """Encodes finite values of any shape. The last block is filled up with zeros."""
    flat = jnp.asarray(values, jnp.float32).reshape(-1)
    padding = -flat.size % codec.block
    values_BK = jnp.pad(flat, (0, padding)).reshape(-1, codec.block)
    return tuple(codec.encode(values_BK))


def decode_like(values: Array | jax.ShapeDtypeStruct, codec: Codec, parts: Parts) -> Array:
    """Decodes `parts` to an array of the same shape as `values`, which is used only for its shape."""
    return codec.decode(parts).reshape(-1)[: values.size].reshape(values.shape)


def flush_tiny(values: Array) -> Array:
    return jnp.where(jnp.abs(values) < TINY, 0, values)


def flush_denormal(values: Array) -> Array:
    """Replaces each denormal by a zero of its sign. A CPU or a TPU reads denormals that way, but a GPU does not."""
    bits = _bits(values)
    exponent = bits & _EXPONENT_BITS
    return bitcast_convert_type(jnp.where(exponent, bits, bits & jnp.uint32(_SIGN_BIT)), jnp.float32)


def largest_magnitude(bits: np.ndarray) -> float:
    """Returns the largest magnitude among bf16 or float32 values, given their bits.

    Without their sign, floats sort as their bits do, with NaN above infinity.
    """
    width = 8 * bits.itemsize
    without_sign = bits & (2 ** (width - 1) - 1)
    largest = int(without_sign.max(initial=0))
    return float(np.uint32(largest << (32 - width)).view(np.float32))


def _bits(values: Array) -> Array:
    return bitcast_convert_type(values, jnp.uint32)


def _from_bf16(bits: Array) -> Array:
    return bitcast_convert_type(jnp.asarray(bits, jnp.uint32) << 16, jnp.float32)
