"""Merging contributions, and the outer step. Rows are independent, so any tile of R rows can go alone.

Shapes: R rows, W width.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Sum(NamedTuple):
    """A running weighted sum of contributions. Weights add up to one."""

    vectors_RW: Array  # under RDA, of unit vectors
    lengths_R1: Array


def empty_sum(rows: int, width: int) -> Sum:
    return Sum(jnp.zeros((rows, width)), jnp.zeros((rows, 1)))


def add(total: Sum, contribution_RW: Array, weight: Array, *, radial: bool) -> Sum:
    length_R1 = _lengths(contribution_RW)
    scale = _over(weight, length_R1) if radial else weight
    return Sum(total.vectors_RW + contribution_RW * scale, total.lengths_R1 + weight * length_R1)


def outer_gradient(total: Sum, *, radial: bool) -> Array:
    """The weighted mean, or with `radial` RDA: the mean length along the mean direction."""
    if not radial:
        return total.vectors_RW
    return total.vectors_RW * _over(total.lengths_R1, _lengths(total.vectors_RW))


def agreeing_length(total: Sum, *, radial: bool) -> Array:
    """What is left of the rows' lengths once they are averaged: all if they are parallel, none if they cancel."""
    return jnp.sum(_lengths(total.vectors_RW) * (total.lengths_R1 if radial else 1))


def nesterov(gradient_RW: Array, momentum_RW: Array, rate: float, decay: float) -> tuple[Array, Array]:
    """The step to subtract from the parameters, and the new momentum."""
    momentum_RW = decay * momentum_RW + gradient_RW
    return rate * (gradient_RW + decay * momentum_RW), momentum_RW


def _lengths(x_RW: Array) -> Array:
    return jnp.sqrt(jnp.sum(x_RW * x_RW, axis=1, keepdims=True))


def _over(numerator: Array, length_R1: Array) -> Array:
    """A zero row has no direction."""
    return jnp.where(length_R1 > 0, numerator / length_R1, 0)
