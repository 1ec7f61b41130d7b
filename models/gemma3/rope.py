"""Rotary positions.

Shapes: B batch, L sequence, H heads, E head size.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .config import Gemma3Config


class Rotation(NamedTuple):
    cos_LE: Array
    sin_LE: Array


def rotations(config: Gemma3Config, positions_L: Array) -> Rotation:
    """A local layer's and a global one's, stacked in that order, so that one scanned layer serves both."""
    half = config.head_size // 2
    bases = jnp.array([config.rope_local_base, config.rope_global_base], jnp.float32)
    divisors = jnp.array([1, config.rope_global_divisor], jnp.float32)
    frequencies = bases[:, None] ** (-jnp.arange(half) / half) / divisors[:, None]
    angles = positions_L[:, None] * frequencies[:, None, :]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return Rotation(jnp.concatenate([cos, cos], axis=-1), jnp.concatenate([-sin, sin], axis=-1))


def rotate(x_BLHE: Array, rotation: Rotation) -> Array:
    """Pairs the two halves of each head. Only distances matter, so documents need no reset."""
    first, second = jnp.split(x_BLHE, 2, axis=-1)
    swapped_BLHE = jnp.concatenate([second, first], axis=-1)
    rotated_BLHE = x_BLHE * rotation.cos_LE[:, None] + swapped_BLHE * rotation.sin_LE[:, None]
    return rotated_BLHE.astype(x_BLHE.dtype)
