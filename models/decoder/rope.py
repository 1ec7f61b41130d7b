"""Rotary positions.

Shapes: B batch, L sequence, H heads, E head size.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .settings import YARN_TURNS, Rope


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
    if any(rope and rope.yarn for rope in ropes):
        magnitudes = jnp.array([rope.magnitude if rope else 1 for rope in ropes])[:, None, None]
        cos *= magnitudes
        sin *= magnitudes
    return Rotation(jnp.concatenate([cos, cos], axis=-1), jnp.concatenate([-sin, sin], axis=-1))


def _frequencies(rope: Rope, count: int) -> Array:
    """Returns the angle per position of each of a head's `count` pairs.

    Llama 3's ramp and YaRN spare the frequencies that turn often within the original context from the divisor.
    """
    frequencies = jnp.float32(rope.base) ** (-jnp.arange(count) / count)
    if rope.share < 1:
        is_turning = jnp.arange(count) < int(rope.share * count)
        frequencies *= is_turning
    if rope.yarn:
        spared = _spared_by_yarn(rope.base, rope.yarn, count)
    elif rope.ramp:
        context, low, high = rope.ramp
        turns_in_context = context * frequencies / (2 * jnp.pi)
        spared = jnp.clip((turns_in_context - low) / (high - low), 0, 1)
    else:
        return frequencies / rope.divisor
    return frequencies * (spared + (1 - spared) / rope.divisor)


def _spared_by_yarn(base: float, context: int, count: int) -> Array:
    """Returns how far each pair is spared. It falls evenly from pair to pair, between two that are rounded outwards."""

    def pair_that_turns(times: float) -> float:
        return count * math.log(context / (2 * math.pi * times), base)

    last_spared = max(0, math.floor(pair_that_turns(YARN_TURNS["beta_fast"])))
    first_divided = min(2 * count - 1, math.ceil(pair_that_turns(YARN_TURNS["beta_slow"])))
    return 1 - jnp.clip((jnp.arange(count) - last_spared) / ((first_divided - last_spared) or 1), 0, 1)


def rotate(x_BLHE: Array, rotation: Rotation) -> Array:
    """Rotates each head, pairing its two halves. Only distances matter, so documents need no reset of positions."""
    first, second = jnp.split(x_BLHE, 2, axis=-1)
    swapped_BLHE = jnp.concatenate([second, first], axis=-1)
    rotated_BLHE = x_BLHE * rotation.cos_LE[:, None] + swapped_BLHE * rotation.sin_LE[:, None]
    return rotated_BLHE.astype(x_BLHE.dtype)
