"""The inner optimizer."""

from collections.abc import Sequence

import optax
from optax.contrib import MuonDimensionNumbers

from diloco_cli.spec.abstract_model import Weight
from diloco_cli.spec.sections import Muon, Optimizer

_ADAMW_STEP_RMS = 0.2  # Muon's steps are scaled to this, so that one rate suits both


def build_optimizer(settings: Optimizer, weights: Sequence[Weight]) -> optax.GradientTransformation:
    """Takes steps for a rate of one. The rate follows the whole run's tokens, so the caller multiplies it in."""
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
