"""The inner optimizer."""

from collections.abc import Sequence

import jax
import optax
from jax import Array
from optax.contrib import MuonDimensionNumbers

from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.algorithm import AdamW, Muon, OptimizerPlugIn
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import Weight

_ADAMW_STEP_RMS = 0.2  # Muon's steps are scaled to this, so that one rate suits both


def build_optimizer(
    spec: RunSpec, weights: Sequence[Weight], rate: Array | float = 0.0
) -> optax.GradientTransformation:
    """For one step. The rate follows the whole run's tokens and no count of steps, so it is an input of that step."""
    settings = spec.optimizer
    if isinstance(settings, OptimizerPlugIn):
        # With a count beside it, so that a checkpoint has something to hold even if it keeps no state.
        steps = optax.chain(
            spec.build("optimizer", learning_rate=lambda _count: rate), optax.scale_by_schedule(lambda _: 1)
        )
    else:
        steps = _at_rate(rate, _built_in(settings, weights))
    clip = optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()
    whole = optax.chain(clip, steps)
    return whole if settings.state_dtype == "float32" else _with_state_in(settings.state_dtype, whole)


def _at_rate(rate: Array | float, at_one: optax.GradientTransformation) -> optax.GradientTransformation:
    """optax would count steps for a schedule, and checkpoints hold no such count."""

    def update(gradients: Params, state: optax.OptState, params: Params) -> tuple[Params, optax.OptState]:
        updates, state = at_one.update(gradients, state, params)
        return jax.tree.map(lambda each: rate * each, updates), state

    return optax.GradientTransformation(at_one.init, update)


def _with_state_in(dtype: str, inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """The arithmetic stays float32. Only what is kept between steps is rounded, but for counts and vectors."""

    def cast(state: optax.OptState, to: str) -> optax.OptState:
        return jax.tree.map(lambda leaf: leaf.astype(to) if leaf.ndim >= 2 else leaf, state)

    def update(gradients: Params, state: optax.OptState, params: Params) -> tuple[Params, optax.OptState]:
        updates, state = inner.update(gradients, cast(state, "float32"), params)
        return updates, cast(state, dtype)

    return optax.GradientTransformation(lambda params: cast(inner.init(params), dtype), update)


def _built_in(settings: AdamW | Muon, weights: Sequence[Weight]) -> optax.GradientTransformation:
    decays = {weight.name: weight.is_matrix for weight in weights}
    adamw = optax.adamw(1.0, settings.b1, settings.b2, settings.eps, weight_decay=settings.weight_decay, mask=decays)
    if not isinstance(settings, Muon):
        return adamw
    last_two_axes = {
        weight.name: MuonDimensionNumbers(-2, -1) if weight.is_matrix and not weight.is_embedding else None
        for weight in weights
    }
    return optax.contrib.muon(
        1.0,
        beta=settings.momentum,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        adam_b1=settings.b1,
        adam_b2=settings.b2,
        muon_weight_dimension_numbers=last_two_axes,
        consistent_rms=_ADAMW_STEP_RMS,
    )
