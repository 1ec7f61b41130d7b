"""The inner optimizer."""

from collections.abc import Sequence

import jax
import optax
from optax.contrib import MuonDimensionNumbers

from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.sections import Muon, Optimizer
from diloco_cli.spec.weights import Weight

_ADAMW_STEP_RMS = 0.2  # Muon's steps are scaled to this, so that one rate suits both


def build_optimizer(settings: Optimizer, weights: Sequence[Weight]) -> optax.GradientTransformation:
    """Takes steps for a rate of one. The rate follows the whole run's tokens, so the caller multiplies it in."""
    return _with_state_in(settings.state_dtype, _in_float32(settings, weights))


def _with_state_in(dtype: str, inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """The arithmetic stays float32. Only what is kept between steps is rounded, but for counts and vectors."""

    def cast(state: optax.OptState, to: str) -> optax.OptState:
        return jax.tree.map(lambda leaf: leaf.astype(to) if leaf.ndim >= 2 else leaf, state)

    def update(gradients: Params, state: optax.OptState, params: Params) -> tuple[Params, optax.OptState]:
        updates, state = inner.update(gradients, cast(state, "float32"), params)
        return updates, cast(state, dtype)

    return optax.GradientTransformation(lambda params: cast(inner.init(params), dtype), update)


def _in_float32(settings: Optimizer, weights: Sequence[Weight]) -> optax.GradientTransformation:
    decays = {weight.name: weight.is_matrix for weight in weights}
    adamw = optax.adamw(1.0, settings.b1, settings.b2, settings.eps, weight_decay=settings.weight_decay, mask=decays)
    clip = optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()
    if not isinstance(settings, Muon):
        return optax.chain(clip, adamw)
    last_two_axes = {
        weight.name: MuonDimensionNumbers(-2, -1) if weight.is_matrix and not weight.is_embedding else None
        for weight in weights
    }
    muon = optax.contrib.muon(
        1.0,
        beta=settings.momentum,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        adam_b1=settings.b1,
        adam_b2=settings.b2,
        muon_weight_dimension_numbers=last_two_axes,
        consistent_rms=_ADAMW_STEP_RMS,
    )
    return optax.chain(clip, muon)
