"""What a plug-in has to be. docs/plug-ins.md shows how a config names one, and has an example of each.

An inner or outer optimizer is any `optax.GradientTransformation`, and so needs no protocol here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from jax import Array


class RateSchedule(Protocol):
    def __call__(self, progress: float, /) -> float:
        """The learning rate, as a multiple of `optimizer.lr`, once that share of the budget is used."""


class MergeRule(Protocol):
    def __call__(self, gradients_NRW: Array, weights_N: Array, is_embedding: bool, /) -> Array:
        """Makes one outer gradient, [R, W], of those of N islands. It is traced, and the weights add up to one."""


class Codec(Protocol):
    """Compresses B blocks of values, each by itself. Both methods are traced."""

    @property
    def block(self) -> int:
        """How many values a block has."""

    def encode(self, values_BK: Array, /) -> tuple[Array, ...]:
        """Arrays of two axes and any type, with one row for each block. Their bytes are what is sent."""

    def decode(self, parts: tuple[Array, ...], /) -> Array:
        """Float32 values, [B, K]. No arithmetic in it may round, so that every kind of device gets the same bits."""
