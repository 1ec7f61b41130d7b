"""What `auto` stands for in the keys that follow from a run's length: the period, the outer step and the rates.

The rules were fitted on small models, and are an extrapolation at real sizes.
"""

import math
from typing import Any

from diloco_cli.plan.period import chosen_fragments, chosen_period
from diloco_cli.spec.algorithm import AdamW, Muon, usual_unsynced_periods
from diloco_cli.spec.keys import is_auto
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import parameters_in, trained

RECIPE_KEYS = (
    *("method.period", "method.fragments", "method.keep_progress", "method.outer_lr", "method.outer_momentum"),
    *("optimizer.lr", "optimizer.momentum", "optimizer.weight_decay", "failure.max_unsynced_periods"),
)
_FEWEST_STEPS = 400  # the rules were not fitted on shorter runs, which therefore get the rates for this length
_RATE_SCALES = {"muon": 1.6, "adamw": 0.9}  # the rate at a width of one, for one step
_MOST_DECAY_IN_A_STEP = 0.01  # of a weight


def with_recipe(spec: RunSpec) -> RunSpec:
    """Returns the spec with a number for each of the `RECIPE_KEYS` that is `auto`. Its budget has to be known.

    Every step of a launch that may be the first to know the budget calls it, so it returns a decided spec at once.
    """
    if not _has_open_keys(spec):
        return spec
    if is_auto(spec.method.period):
        spec = _decided(spec, "method", period=chosen_period(spec, spec.weights()).steps)
    period = spec.method.period
    if is_auto(spec.method.fragments):
        spec = _decided(spec, "method", fragments=chosen_fragments(period, spec.weights()))
    spec = _decided(spec, "failure", max_unsynced_periods=usual_unsynced_periods(period))
    spec = _decided(spec, "method", keep_progress=_kept_progress(period, spec.declared_islands))
    spec = _decided(spec, "method", outer_momentum=_outer_momentum(period, cycles=spec.steps / period))
    spec = _decided(spec, "method", outer_lr=_outer_lr(spec.method.outer_momentum))

    steps = max(_FEWEST_STEPS, spec.steps)
    spec = _decided(spec, "optimizer", lr=_learning_rate(spec, steps))
    if isinstance(spec.optimizer, Muon):
        spec = _decided(spec, "optimizer", momentum=_momentum(steps))
    if isinstance(spec.optimizer, AdamW | Muon):
        spec = _decided(spec, "optimizer", weight_decay=_weight_decay(spec, steps))
    return spec


def with_trial_recipe(spec: RunSpec) -> RunSpec:
    """Returns the spec with its recipe, for the checks and estimates that cannot wait until the data is measured.

    A budget that is still unknown is taken to be that of a long run.
    """
    if not spec.is_budget_known:
        spec = spec.with_values("train", steps=10**6)
    return with_recipe(spec)


def _has_open_keys(spec: RunSpec) -> bool:
    """Returns whether any of the `RECIPE_KEYS` is `auto`. Not every optimizer has all of them."""
    paths = (key.split(".") for key in RECIPE_KEYS)
    return any(is_auto(getattr(getattr(spec, section), name, None)) for section, name in paths)


def _decided(spec: RunSpec, section: str, **values: Any) -> RunSpec:
    """Returns the spec with those of the values whose keys are `auto`."""
    settings = getattr(spec, section)
    open_values = {key: value for key, value in values.items() if is_auto(getattr(settings, key))}
    return spec.with_values(section, **open_values)


def _kept_progress(period: int, islands: int) -> float:
    """A short period is nearly all overlap, so its steps are all kept. Other islands make a long overlap's stale."""
    return 1.0 if islands == 1 else _rounded(min(1, max(0.5, 4 / period)))


def _outer_momentum(period: int, cycles: float) -> float:
    """A momentum makes up for a long period, but it needs many cycles to settle."""
    remembered_cycles = period * cycles ** (1 / 3) / 32
    return round(1 - 1 / min(10, max(1, remembered_cycles)), 2)


def _outer_lr(momentum: float) -> float:
    return _rounded(1 - momentum / 3)


def _learning_rate(spec: RunSpec, steps: int) -> float:
    """The rate falls with the root of the width, and with the cube root of the steps.

    Islands' steps are noisier than those of the whole batch, and make up for it by their length or by a momentum.
    """
    width = spec.model.architecture().axis_sizes().get("embed", 1)
    scale = _RATE_SCALES.get(spec.optimizer.name, _RATE_SCALES["adamw"])
    if spec.method.has_syncer:
        scale *= spec.declared_islands ** ((1 - spec.method.outer_momentum) / 4)
    return _rounded(scale / math.sqrt(width) / steps ** (1 / 3))


def _momentum(steps: int) -> float:
    return round(min(0.95, 1 - 1.3 / steps ** (1 / 3)), 2)


def _weight_decay(spec: RunSpec, steps: int) -> float:
    """Over the whole run, rate x decay x steps comes to the root of the tokens per parameter (arXiv 2505.13738).

    That is at the rate of `auto`, so that a sweep of the rate changes nothing else. The outer step amplifies the decay:
    by its own gain, and under RDA because all islands agree on it.
    """
    parameters = parameters_in(trained(spec.weights()))
    total_decay = math.sqrt(spec.budget / parameters)
    method = spec.method
    if method.has_syncer:
        total_decay /= method.outer_lr / (1 - method.outer_momentum)
        total_decay /= spec.declared_islands**0.4
    return _rounded(min(_MOST_DECAY_IN_A_STEP, total_decay / steps) / _learning_rate(spec, steps))


def _rounded(value: float) -> float:
    """Returns the value with two significant digits, which is as far as the rules can be trusted."""
    return float(f"{value:.2g}")
