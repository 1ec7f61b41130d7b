"""The inner optimizer."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.algorithm import AdamW, Muon, Optimizer
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import Weight
from diloco_cli.train.muon import muon


class Hyperparameters(NamedTuple):
    """The optimizer's settings that are inputs of each step, so that one program serves runs of any length."""

    rate: Any
    weight_decay: Any
    momentum: Any

    @classmethod
    def of(cls, settings: Optimizer, rate: float) -> Self:
        """Returns those of a step at this rate. An optimizer that lacks one gets zero, and does not read it."""
        weight_decay = settings.weight_decay if isinstance(settings, AdamW | Muon) else 0
        momentum = settings.momentum if isinstance(settings, Muon) else 0
        return cls(np.float32(rate), np.float32(weight_decay), np.float32(momentum))


def build_optimizer(
    spec: RunSpec, weights: Sequence[Weight], mesh: Mesh, compute_dtype: str, inputs: Hyperparameters
) -> optax.GradientTransformation:
    """Returns the inner optimizer for one step. Its rate follows the run's tokens rather than a count of steps."""
    rate = inputs.rate
    settings = spec.optimizer
    if isinstance(settings, Muon):
        settings = settings.model_copy(update={"weight_decay": inputs.weight_decay, "momentum": inputs.momentum})
        unclipped = _at_rate(rate, muon(settings, weights, mesh, compute_dtype))
    elif isinstance(settings, AdamW):
        unclipped = _at_rate(rate, _adamw(settings, weights, inputs.weight_decay))
    else:
        plugin = spec.build("optimizer", learning_rate=lambda _count: rate)
        # This only counts steps, so that a checkpoint has something to hold even if the plug-in keeps no state.
        counter = optax.scale_by_schedule(lambda _: 1)
        unclipped = optax.chain(plugin, counter)
    clip = _clipping(settings.clip_norm) if settings.clip_norm else optax.identity()
    optimizer = optax.chain(clip, unclipped)
    return optimizer if settings.state_dtype == "float32" else _with_state_in(settings.state_dtype, optimizer)


def _clipping(largest_norm: float) -> optax.GradientTransformation:
    """Clips by the global norm. optax divides each gradient by it, for which a CPU makes a copy of them all."""

    def clipped(gradients: Params, _params: Params | None) -> Params:
        return optax.tree.scale(largest_norm / jnp.maximum(largest_norm, optax.tree.norm(gradients)), gradients)

    return optax.stateless(clipped)


def _at_rate(rate: Array | float, inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Scales the updates of an optimizer whose learning rate is one.

    Given a schedule instead, optax would count steps, and checkpoints hold no such count.
    """

    def update(gradients: Params, state: optax.OptState, params: Params) -> tuple[Params, optax.OptState]:
        updates, state = inner.update(gradients, state, params)
        return jax.tree.map(lambda change: rate * change, updates), state

    return optax.GradientTransformation(inner.init, update)


def _with_state_in(dtype: str, inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wraps an optimizer so that its state is kept in `dtype` between steps, apart from counts and vectors.

    The arithmetic stays float32.
    """

    def cast(state: optax.OptState, to: str) -> optax.OptState:
        return jax.tree.map(lambda leaf: leaf.astype(to) if leaf.ndim >= 2 else leaf, state)

    def update(gradients: Params, state: optax.OptState, params: Params) -> tuple[Params, optax.OptState]:
        updates, state = inner.update(gradients, cast(state, "float32"), params)
        return updates, cast(state, dtype)

    return optax.GradientTransformation(lambda params: cast(inner.init(params), dtype), update)


def _adamw(settings: AdamW, weights: Sequence[Weight], weight_decay: Array) -> optax.GradientTransformation:
    """Returns AdamW at a learning rate of one."""
    is_decayed = {weight.name: weight.is_matrix for weight in weights}
    return optax.adamw(1.0, settings.b1, settings.b2, settings.eps, weight_decay=weight_decay, mask=is_decayed)
