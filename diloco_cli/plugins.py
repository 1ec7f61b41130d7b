"""What a plug-in has to be. docs/plug-ins.md shows how a config names one, and has an example of each.

An inner or outer optimizer is any `optax.GradientTransformation`, and so needs no protocol here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from jax import Array


class RateSchedule(Protocol):
    def __call__(self, progress: float, /) -> float:
        """Returns the learning rate, as a multiple of `optimizer.lr`, when `progress` of the budget is used."""


class MergeRule(Protocol):
    def __call__(self, gradients_NRW: Array, weights_N: Array, is_embedding: bool, /) -> Array:
        """Merges N islands' outer gradients into one, [R, W]. It is traced, and the weights add up to one."""


class Codec(Protocol):
    """Compresses B blocks of values, each by itself. Both methods are traced."""

    @property
    def block(self) -> int:
        """The number of values in a block."""

    def encode(self, values_BK: Array, /) -> tuple[Array, ...]:
        """Returns arrays of two axes and any type, with one row for each block. Their bytes are what is sent."""

    def decode(self, parts: tuple[Array, ...], /) -> Array:
        """Returns the float32 values, [B, K], of what `encode` returned.

        No arithmetic in it may round, so that every kind of device gets the same bits.
        """
