"""Settles the keys that are `auto`. In `train`, each pool gets the fastest values under which its islands fit."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from diloco_cli.plan import memory
from diloco_cli.plan.recipe import with_recipe, with_trial_recipe
from diloco_cli.spec.adapter import Lora
from diloco_cli.spec.keys import AUTO
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import OWN_TRAIN_KEYS, Shape, divisors
from diloco_cli.spec.weights import Weight

USUAL_LOGITS = 2**27
# Every chunk of the loss reads and writes the whole table's gradient. With a large vocabulary and few tokens in a
# chunk, that takes an accelerator longer than the products do.
_MANY_LOGITS = 2**29
# The share of a device's memory that an estimate may fill.
# The estimate for a GPU is never under the compiler's figure, but that for a TPU may be a fifth under.
_SHARE_TO_PLAN_WITH = {"tpu": 0.8, "gpu": 1.0, "cpu": 1.0}


def settled(spec: RunSpec) -> RunSpec:
    """Returns the spec with a value in place of each `auto`, so that a resume or a replay never decides again.

    The recipe stays open if a launch first has to measure the data or the links.
    """
    if not spec.needs_measuring:
        spec = with_recipe(spec)
    return _with_fastest_steps(spec)


def _with_fastest_steps(spec: RunSpec) -> RunSpec:
    """Settles `train` with the first pool's values. Any other pool holds those in which it differs."""
    shapes = {name: spec.shape_of(pool) for name, pool in spec.pools.items()}
    if not any(_open_keys(values) for values in (spec.train, *shapes.values())):
        return spec
    weights = spec.weights()
    # Without a syncer, all pools are one island, whose shape stands for each of them.
    running = {island.pool: spec.computing(island.shape) for island in spec.islands}
    first_running = running[spec.islands[0].pool]
    trial = with_trial_recipe(spec)
    chosen = {name: _fastest(trial, running.get(name, first_running), weights) for name in shapes}

    first = next(iter(chosen.values()))
    spec = spec.with_values("train", **{key: getattr(first, key) for key in _open_keys(spec.train)})
    for name, declared in shapes.items():
        inherited = spec.shape_of(spec.pools[name])
        values = {key: getattr(chosen[name], key) for key in _open_keys(declared)}
        differing = {key: value for key, value in values.items() if value != getattr(inherited, key)}
        if differing:
            spec = spec.with_pool_values(name, **differing)
    return spec


def options(spec: RunSpec, shape: Shape) -> dict[str, Sequence[Any]]:
    """Returns what `auto` may choose for each key, from the fastest value on. Earlier keys matter more to speed."""
    is_accelerator = shape.chip.platform != "cpu"
    # A scan copies all that a layer keeps into a stack and out again. On an accelerator, that takes longer than it
    # does to repeat everything but the projections.
    is_keeping_slow = is_accelerator and spec.model.settings.get("scan", False)
    is_quantized = isinstance(spec.adapter, Lora) and spec.adapter.is_quantized  # a layer would keep it expanded
    return {
        "microbatches": divisors(shape.batch_size // shape.mesh.batch_shards) if is_accelerator else [1],
        "compute_dtype": ["bfloat16" if shape.chip.has_bfloat16 else "float32"],
        "remat": ["projections", "full"] if is_keeping_slow or is_quantized else ["none", "projections", "full"],
        "max_logits": [_MANY_LOGITS, USUAL_LOGITS] if is_accelerator else [USUAL_LOGITS],
        "offload_anchors": [False, True] if is_accelerator and spec.method.has_syncer else [False],
    }


def _open_keys(values: object) -> list[str]:
    """Returns the keys that are still `auto` in the `train` section or in a shape."""
    return [key for key in OWN_TRAIN_KEYS if getattr(values, key) == AUTO]


def _fastest(spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> Shape:
    """Returns the shape with the fastest values for its open keys under which it fits.

    If nothing fits, it returns the smallest. The plan then says what else to change.
    """
    choices = {key: values for key, values in options(spec, shape).items() if key in _open_keys(shape)}
    combinations = (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))
    candidates = [dataclasses.replace(shape, **combination) for combination in combinations]
    syncer_bytes = memory.uncompressed_syncer_bytes(spec, weights)
    room = _SHARE_TO_PLAN_WITH[shape.chip.platform] * memory.capacity(spec, shape, syncer_bytes)
    room /= memory.islands_on_a_device(spec)
    fitting = (candidate for candidate in candidates if sum(memory.estimate(spec, candidate, weights)) <= room)
    return next(fitting, candidates[-1])
