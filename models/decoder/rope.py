"""Rotary positions.

Shapes: B batch, L sequence, H heads, E head size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .settings import Rope


class Rotation(NamedTuple):
    cos_LE: Array
    sin_LE: Array


def rotations(ropes: Sequence[Rope | None], head_size: int, positions_L: Array) -> Rotation:
    """One for each kind of layer, stacked, so that one scanned layer serves all. Without RoPE, nothing turns."""
    half = head_size // 2
    frequencies = jnp.stack([_frequencies(rope, half) if rope else jnp.zeros(half) for rope in ropes])
    angles = positions_L[:, None] * frequencies[:, None, :]
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    return Rotation(jnp.concatenate([cos, cos], axis=-1), jnp.concatenate([-sin, sin], axis=-1))


def _frequencies(rope: Rope, count: int) -> Array:
    """Llama 3's ramp spares the frequencies that turn often within the original context."""
    frequencies = jnp.float32(rope.base) ** (-jnp.arange(count) / count)
    if rope.share < 1:
        frequencies *= jnp.arange(count) < int(rope.share * count)
    if rope.ramp is None:
        return frequencies / rope.divisor
    context, low, high = rope.ramp
    spared = jnp.clip((context * frequencies / (2 * jnp.pi) - low) / (high - low), 0, 1)
    return frequencies * (spared + (1 - spared) / rope.divisor)


def rotate(x_BLHE: Array, rotation: Rotation) -> Array:
    """Pairs the two halves of each head. Only distances matter, so documents need no reset."""
    first, second = jnp.split(x_BLHE, 2, axis=-1)
    swapped_BLHE = jnp.concatenate([second, first], axis=-1)
    rotated_BLHE = x_BLHE * rotation.cos_LE[:, None] + swapped_BLHE * rotation.sin_LE[:, None]
    return rotated_BLHE.astype(x_BLHE.dtype)
