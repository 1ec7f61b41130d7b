"""The least change of settings that makes a pool fit in its devices' memory."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from diloco_cli.plan import choices, memory
from diloco_cli.spec.adapter import Lora
from diloco_cli.spec.checks import general, methods, pools
from diloco_cli.spec.hardware import GIB
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import OWN_TRAIN_KEYS, Fleet, Shape, divisors
from diloco_cli.wording import one_of

Changes = dict[str, Any]  # by a pool's own key, such as mesh.fsdp or remat, or by a key of the whole run
# A lever is one way to save memory. It lists its positions, from the present one, which changes nothing, to the one
# that saves most.
Lever = Sequence[Changes]

_REMAT_FROM_LARGEST = "none", "projections", "full"
_BASE_DTYPES_FROM_LARGEST = "float32", "bfloat16", "int8", "nf4"


def remedy(spec: RunSpec, pool: str, budget: float) -> str:
    """Returns advice under which the pool's estimate is within `budget` bytes.

    Settings that leave the results alone come before those that round, and few changes before many.
    """
    for rounding in _by_fewest(_rounding_levers(spec, pool)):
        for changes in _exact_changes(spec, pool, rounding, budget):
            overrides, changed = _applied(spec, pool, changes | rounding)
            needed = _needed(changed, pool)
            if needed <= budget and _is_valid(changed):
                return f"Use {' '.join(overrides)}, which needs about {needed / GIB:.1f} GiB."

    is_on_cpu = spec.pools[pool].slice.chip.platform == "cpu"
    ways = ["fewer islands", "a smaller model"] if is_on_cpu else ["more or larger devices in each island"]
    ways.append("a lower train.seq_len")
    if spec.init.source and not spec.has_adapter:
        ways.append("adapter=lora")
    return f"No mesh, train.remat, train.microbatches or lower precision is enough. Use {one_of(ways)}."


def _rounding_levers(spec: RunSpec, pool: str) -> list[Lever]:
    """Returns a lever for each setting that can still go from float32 to bfloat16, or for a base to fewer bits."""
    shape = _shape(spec, pool)
    can_round = {
        "compute_dtype": shape.compute_dtype == "float32" and shape.chip.has_bfloat16,
        "optimizer.state_dtype": spec.optimizer.state_dtype == "float32",
    }
    levers = [_lever(key, ["bfloat16"]) for key, is_possible in can_round.items() if is_possible]
    if isinstance(spec.adapter, Lora):
        smaller = _BASE_DTYPES_FROM_LARGEST[_BASE_DTYPES_FROM_LARGEST.index(spec.adapter.base_dtype) + 1 :]
        levers.append(_lever("adapter.base_dtype", smaller))
    return levers


def _exact_changes(spec: RunSpec, pool: str, rounding: Changes, budget: float) -> Iterator[Changes]:
    """Yields the changes that leave the gradients alone, on those meshes on which anything could fit."""
    shape = _shape(spec, pool)
    options = choices.options(spec, shape)
    remats = _REMAT_FROM_LARGEST[_REMAT_FROM_LARGEST.index(shape.remat) + 1 :]
    can_offload = True in options["offload_anchors"] and not shape.offload_anchors
    step_levers = [
        _lever("remat", remats),
        _lever("max_logits", [count for count in options["max_logits"] if count < shape.max_logits]),
        _lever("offload_anchors", [True] if can_offload else []),
    ]
    microbatches = _lever("microbatches", [count for count in divisors(shape.batch_size) if count > shape.microbatches])
    most_frugal = _merged(lever[-1] for lever in step_levers) | rounding

    def could_fit(mesh: Changes) -> bool:
        trials = (_applied(spec, pool, mesh | microbatching | most_frugal) for microbatching in microbatches)
        return any(_needed(changed, pool) <= budget for _, changed in trials)

    meshes = [mesh for mesh in _meshes(spec, pool) if could_fit(mesh)]
    return _by_fewest([meshes, microbatches, *step_levers])


def _meshes(spec: RunSpec, pool: str) -> Iterator[Changes]:
    """Yields the present mesh, as no change, and then each split of a slice between FSDP, tensor and context.

    Those that leave sequences whole come first.
    """
    declared = spec.pools[pool]
    mesh = spec.mesh_over(declared)
    present = mesh.shown | {"data": mesh.data // declared.slices}
    devices = max(1, declared.slice.devices // mesh.expert)
    yield {}
    for context in divisors(devices):
        for tensor in divisors(devices // context):
            candidate = present | {"data": 1, "fsdp": devices // context // tensor, "tensor": tensor}
            if context > 1 or mesh.context > 1:
                candidate["context"] = context
            if candidate != present:
                yield {f"mesh.{axis}": size for axis, size in candidate.items()}


def _lever(key: str, values: Iterable[Any]) -> Lever:
    return [{}, *({key: value} for value in values)]


def _by_fewest(levers: Sequence[Lever]) -> Iterator[Changes]:
    """Yields every combination, by how many levers it moves. Among equals, the last levers move first."""

    def levers_moved(positions: Sequence[Changes]) -> int:
        return sum(bool(position) for position in positions)

    return map(_merged, sorted(itertools.product(*levers), key=levers_moved))


def _merged(positions: Iterable[Changes]) -> Changes:
    return {key: value for position in positions for key, value in position.items()}


def _shape(spec: RunSpec, pool: str) -> Shape:
    return next(island.shape for island in spec.islands if island.pool == pool)


def _needed(spec: RunSpec, pool: str) -> float:
    """Returns the bytes that a device of the pool needs. A batch that is cut finer than the mesh allows never fits."""
    shape = _shape(spec, pool)
    return sum(memory.estimate(spec, shape, spec.weights())) if shape.sequences_per_device else math.inf


def _is_valid(spec: RunSpec) -> bool:
    rules = *pools.RULES, *methods.RULES[spec.method.name], *general.RULES
    return not any(problem for rule in rules for problem in rule(spec))


def _applied(spec: RunSpec, pool: str, changes: Mapping[str, Any]) -> tuple[list[str], RunSpec]:
    """Returns the overrides that make these changes, and the spec with them.

    The overrides are for this pool alone if the pools differ, so that the others keep their speed. Equal pools stay
    equal, as data-parallel ones must.
    """
    pools_differ = len({spec.shape_of(declared) for declared in spec.pools.values()}) > 1
    by_full_key: dict[str, Any] = {}
    for key, value in changes.items():
        if key not in OWN_TRAIN_KEYS and not key.startswith("mesh."):
            by_full_key[key] = value
        elif pools_differ:
            by_full_key[f"topology.pools.{pool}.{key}"] = value
        else:
            by_full_key |= {spec.key_of(name, key): value for name in spec.pools}
    for full_key, value in by_full_key.items():
        spec = _with_value(spec, full_key, value)
    return [f"{full_key}={str(value).lower()}" for full_key, value in by_full_key.items()], spec


def _with_value(spec: RunSpec, full_key: str, value: Any) -> RunSpec:
    """Returns the spec with a value set at a full dotted key, which may be a pool's key or an axis of its mesh."""
    section, _, key = full_key.partition(".")
    if section != "topology":
        return spec.with_values(section, **{key: value})
    assert isinstance(spec.topology, Fleet)
    pool, _, last = key.removeprefix("pools.").rpartition(".")
    if last in OWN_TRAIN_KEYS:
        return spec.with_pool_values(pool, **{last: value})
    pool = pool.removesuffix(".mesh")
    return spec.with_pool_values(pool, mesh=spec.pools[pool].mesh | {last: value})
