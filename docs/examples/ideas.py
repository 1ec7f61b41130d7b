"""One plug-in of each kind. The YAML files beside this one name them."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jax import Array

from diloco_cli.plugins import Batch, Terms


def signum(learning_rate: optax.Schedule, momentum: float) -> optax.GradientTransformation:
    """An inner optimizer: steps by the sign of the momentum."""
    return optax.chain(optax.trace(momentum), optax.scale_by_sign(), optax.scale_by_learning_rate(learning_rate))


def clipped_nesterov(rate: float, momentum: float, clip_norm: float) -> optax.GradientTransformation:
    """An outer optimizer."""
    return optax.chain(optax.clip_by_global_norm(clip_norm), optax.sgd(rate, momentum, nesterov=True))


@dataclass(frozen=True)
class SquareRootDecay:
    """A schedule."""

    warmup: float

    def __call__(self, progress: float) -> float:
        return min(progress / self.warmup, math.sqrt(1 - progress))


def median(gradients_NRW: Array, weights_N: Array, is_embedding: bool) -> Array:
    """A merge in which no single island can move a value far."""
    return jnp.median(gradients_NRW, axis=0)


@dataclass(frozen=True)
class SignCodec:
    """A codec: one bit for each value, and the block's mean magnitude."""

    block: int

    def encode(self, values_BK: Array) -> tuple[Array, Array]:
        scales_B1 = jnp.mean(jnp.abs(values_BK), axis=1, keepdims=True)
        return jnp.packbits(values_BK > 0, axis=1), scales_B1.astype(jnp.bfloat16)

    def decode(self, parts: tuple[Array, ...]) -> Array:
        signs_BK, scales_B1 = jnp.unpackbits(parts[0], axis=1), parts[1].astype(jnp.float32)
        return jnp.where(signs_BK, scales_B1, -scales_B1)


@dataclass(frozen=True)
class SimPO:
    """Prefers the chosen answer by a margin, in the mean log-probability of its tokens."""

    beta: float
    margin: float

    def __call__(self, batch: Batch, log_probs_BL: Array, reference_BL: Array | None) -> Terms:
        chosen_BP, rejected_BP = batch.sums_by_side(log_probs_BL)
        chosen_lengths_BP, rejected_lengths_BP = batch.sums_by_side(jnp.ones_like(log_probs_BL))
        # An empty place has no tokens, and a division by zero would spoil the gradient of the others.
        means_BP = chosen_BP / jnp.maximum(chosen_lengths_BP, 1) - rejected_BP / jnp.maximum(rejected_lengths_BP, 1)
        margins_BP = self.beta * means_BP
        metrics = {"reward_margin": margins_BP, "reward_accuracy": margins_BP > 0}
        return Terms(jnp.logaddexp(0, self.margin - margins_BP), batch.is_pair_BP, metrics)
