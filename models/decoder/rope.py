"""Rotary positions.

Shapes: B batch, L sequence, H heads, E head size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .settings import Rope


class Rotation(NamedTuple):
    """The factors for a head's values and for its swapped halves. The sines of the first half are negated."""

    cos_LE: Array
    sin_LE: Array


def rotations(ropes: Sequence[Rope | None], head_size: int, positions_L: Array) -> Rotation:
    """Returns a rotation for each kind of layer, stacked, so that one scanned layer serves all.

    The rotation of a kind that has no RoPE turns nothing.
    """
    half = head_size // 2
    frequencies = jnp.stack([_frequencies(rope, half) if rope else jnp.zeros(half) for rope in ropes])
    angles = positions_L[:, None] * frequencies[:, None, :]
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    return Rotation(jnp.concatenate([cos, cos], axis=-1), jnp.concatenate([-sin, sin], axis=-1))


def _frequencies(rope: Rope, count: int) -> Array:
    """Returns the angle per position of each of a head's `count` pairs.

    Llama 3's ramp spares the frequencies that turn often within the original context from the divisor.
    """
    frequencies = jnp.float32(rope.base) ** (-jnp.arange(count) / count)
    if rope.share < 1:
        is_turning = jnp.arange(count) < int(rope.share * count)
        frequencies *= is_turning
    if rope.ramp is None:
        return frequencies / rope.divisor
    context, low, high = rope.ramp
    turns_in_context = context * frequencies / (2 * jnp.pi)
    spared = jnp.clip((turns_in_context - low) / (high - low), 0, 1)
    return frequencies * (spared + (1 - spared) / rope.divisor)


def rotate(x_BLHE: Array, rotation: Rotation) -> Array:
    """Rotates each head, pairing its two halves. Only distances matter, so documents need no reset of positions."""
    first, second = jnp.split(x_BLHE, 2, axis=-1)
    swapped_BLHE = jnp.concatenate([second, first], axis=-1)
    rotated_BLHE = x_BLHE * rotation.cos_LE[:, None] + swapped_BLHE * rotation.sin_LE[:, None]
    return rotated_BLHE.astype(x_BLHE.dtype)
