"""What a plug-in has to be. docs/plug-ins.md shows how a config names one, and has an example of each.

An inner or outer optimizer is any `optax.GradientTransformation`, and so needs no protocol here.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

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


class Batch(Protocol):
    """B sequences of L positions. With data=preferences, each has P places for pairs, of which most are empty."""

    @property
    def targets_BL(self) -> Array:
        """The token that each position predicts."""

    @property
    def is_trained_BL(self) -> Array:
        """Whether that token counts, which prompts and padding do not."""

    @property
    def is_pair_BP(self) -> Array:
        """Whether a place holds a pair."""

    def sums_by_side(self, values_BL: Array, /) -> tuple[Array, Array]:
        """Returns the sums over the trained tokens of each pair's chosen side and of its rejected one, both [B, P]."""


class Terms(NamedTuple):
    """The terms of a loss, such as one for each pair. A step minimizes their mean over its whole batch."""

    losses_BN: Array
    is_counted_BN: Array  # which of the N places of a sequence hold a term; it must depend on the batch alone
    metrics: Mapping[str, Array] = {}  # each is [B, N] too, and its mean is recorded under its name


class Objective(Protocol):
    def __call__(self, batch: Batch, log_probs_BL: Array, reference_BL: Array | None, /) -> Terms:
        """Returns the terms, from the log-probability of each target. It is traced and differentiated.

        `reference_BL` has those of the model that the run started from, if the config says `reference: true`.
        """
