"""Compression of outer gradients and of updates.

Decoding is exact: a small integer times a bf16 scale needs no rounding in float32, so every kind of device
gets the same bits. Roundings are done on the bits, where a compiler cannot trade them for precision.

A payload is the codes of all blocks, then their scales.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import bitcast_convert_type

from diloco_cli.algorithm.fragments import BLOCK

# Magnitudes below this are sent as zero: devices disagree about what to do with denormal results.
TINY = 2.0**-100


class Packed(NamedTuple):
    """Encoded blocks, one per row, as JAX or NumPy arrays."""

    codes: Any
    scales: Any  # bf16 bits; no columns if the codec has no scales

    def blocks(self, offset: int, size: int) -> "Packed":
        """The blocks that hold `size` values from `offset` on."""
        rows = slice(offset // BLOCK, (offset + size) // BLOCK)
        return Packed(self.codes[rows], self.scales[rows])

    def fill(self, source: "Packed") -> None:
        self.codes[:], self.scales[:] = source


@dataclass(frozen=True)
class Codec(ABC):
    bits: int
    _scales_per_block: ClassVar[int]

    @abstractmethod
    def encode(self, values: Array) -> Packed:
        """Encodes finite values of any shape, padding the last block with zeros."""

    @abstractmethod
    def decode(self, packed: Packed) -> Array:
        """Float32 values, [blocks, BLOCK]."""

    @abstractmethod
    def peak(self, packed: Packed) -> float:
        """A bound on the decoded magnitudes, read on the host without decoding. NaN if any is NaN."""

    def payload_size(self, values: int) -> int:
        return values // BLOCK * (BLOCK * self.bits // 8 + 2 * self._scales_per_block)

    def view(self, payload: memoryview) -> Packed:
        """A payload's arrays, sharing its memory."""
        blocks = len(payload) // self.payload_size(BLOCK)
        split = blocks * BLOCK * self.bits // 8
        return Packed(
            np.frombuffer(payload[:split], f"<u{max(1, self.bits // 8)}").reshape(blocks, -1),
            np.frombuffer(payload[split:], "<u2").reshape(blocks, self._scales_per_block),
        )

    def allocate(self, values: int) -> memoryview:
        return np.empty(self.payload_size(values), np.uint8).data


@dataclass(frozen=True)
class IntegerCodec(Codec):
    """Evenly spaced levels around zero, with one scale per block."""

    _scales_per_block = 1

    @property
    def _middle(self) -> float:
        """The code of zero. With only four levels none is spent on it: they are at ±0.5 and ±1.5."""
        return 1.5 if self.bits == 2 else 2 ** (self.bits - 1)

    def encode(self, values: Array) -> Packed:
        blocks = _as_blocks(values)
        top = 2**self.bits - 1
        if self.bits == 2:
            scale = jnp.sqrt(jnp.mean(blocks * blocks, axis=1, keepdims=True))
        else:
            scale = jnp.max(jnp.abs(blocks), axis=1, keepdims=True) / (top - self._middle)
        # Rounded up, so that the largest value still fits.
        scales = ((_bits(flush_tiny(scale)) + 0xFFFF) >> 16).astype(jnp.uint16)
        scale = _from_bf16(scales)
        levels = jnp.round(blocks / jnp.where(scale > 0, scale, 1) + self._middle)
        codes, *others = jnp.split(jnp.clip(levels, 0, top).astype(jnp.uint8), 8 // self.bits, axis=1)
        for position, part in enumerate(others, start=1):
            codes |= part << (position * self.bits)
        return Packed(codes, scales)

    def decode(self, packed: Packed) -> Array:
        shifts = jnp.arange(0, 8, self.bits, dtype=jnp.uint8)
        codes = (packed.codes[:, None, :] >> shifts[:, None]) & (2**self.bits - 1)
        return (codes.reshape(-1, BLOCK).astype(jnp.float32) - self._middle) * _from_bf16(packed.scales)

    def peak(self, packed: Packed) -> float:
        return _largest_magnitude(packed.scales) * self._middle


@dataclass(frozen=True)
class FloatCodec(Codec):
    """The upper 16 or all 32 bits of each float32."""

    _scales_per_block = 0

    def encode(self, values: Array) -> Packed:
        codes = _bits(flush_tiny(_as_blocks(values)))
        if self.bits == 16:
            codes = ((codes + 0x7FFF + ((codes >> 16) & 1)) >> 16).astype(jnp.uint16)  # to nearest, even
        return Packed(codes, jnp.zeros((len(codes), 0), jnp.uint16))

    def decode(self, packed: Packed) -> Array:
        return _from_bf16(packed.codes) if self.bits == 16 else bitcast_convert_type(packed.codes, jnp.float32)

    def peak(self, packed: Packed) -> float:
        return _largest_magnitude(packed.codes)


CODECS: dict[str, Codec] = {
    "int2": IntegerCodec(2),
    "int4": IntegerCodec(4),
    "int8": IntegerCodec(8),
    "bf16": FloatCodec(16),
    "none": FloatCodec(32),
}


def _as_blocks(values: Array) -> Array:
    flat = jnp.asarray(values, jnp.float32).reshape(-1)
    return jnp.pad(flat, (0, -flat.size % BLOCK)).reshape(-1, BLOCK)


def flush_tiny(values: Array) -> Array:
    return jnp.where(jnp.abs(values) < TINY, 0, values)


def _bits(values: Array) -> Array:
    return bitcast_convert_type(values, jnp.uint32)


def _from_bf16(bits: Array) -> Array:
    return bitcast_convert_type(jnp.asarray(bits, jnp.uint32) << 16, jnp.float32)


def _largest_magnitude(bits: np.ndarray) -> float:
    """Without their sign, floats sort as their bits do, with NaN above infinity."""
    width = 8 * bits.itemsize
    largest = int((bits & (2 ** (width - 1) - 1)).max(initial=0))
    return float(np.uint32(largest << (32 - width)).view(np.float32))
