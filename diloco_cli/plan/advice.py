"""What is wrong with a plan, and what would mend it."""

import itertools
from collections.abc import Iterator, Sequence

from diloco_cli.plan import memory
from diloco_cli.spec.checks import methods, pools
from diloco_cli.spec.hardware import GIB
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Fleet, Shape, divisors
from diloco_cli.spec.weights import Weight
from diloco_cli.wording import one_of

_LARGE_TENSOR_BYTES = 256 * 2**20
_REMAT_FROM_FASTEST = ("none", "projections", "full")


def mesh_warnings(name: str, shape: Shape, weights: Sequence[Weight]) -> Iterator[str]:
    inner = " x ".join(f"mesh.{axis}" for axis in shape.mesh.shown if axis != "data")
    for axis, label in (("tensor", "Tensor parallelism"), ("fsdp", "FSDP"), ("expert", "Expert parallelism")):
        if shape.across_slices[axis] > 1 and shape.chip.platform != "cpu":
            yield (
                f"{label} leaves a slice in pool {name}: its collectives will cross the data-centre network in "
                f"every layer. Keep {inner} within the {shape.slice.devices} devices of {shape.slice}."
            )
    for weight in (weight for weight in weights if weight.axes_on(shape.mesh.sizes) != weight.axes):
        yield f"mesh.tensor={shape.mesh.tensor} does not divide the vocabulary, so only FSDP splits {weight.name}."
    whole = [weight for weight in weights if memory.shards(weight, shape) == 1 and shape.devices > 1]
    if (largest := max(whole, key=lambda weight: weight.size, default=None)) and largest.bytes > _LARGE_TENSOR_BYTES:
        yield (
            f"{largest.name} ({largest.bytes / GIB:.1f} GiB) is replicated on every device of pool {name}. "
            "Use mesh.fsdp or mesh.tensor to split it."
        )


def remedy(spec: RunSpec, pool: str, weights: Sequence[Weight], budget: float) -> str:
    """The cheapest change of settings under which the pool's estimate is within `budget` bytes."""
    for overrides, changed in _alternatives(spec, pool):
        shape = next(island.shape for island in changed.islands if island.pool == pool)
        is_valid = not any(
            problem for rule in (*pools.RULES, *methods.RULES[spec.method.name]) for problem in rule(changed)
        )
        if is_valid and (needed := sum(memory.estimate(changed, shape, weights))) <= budget:
            return f"Use {' '.join(overrides)}, which needs about {needed / GIB:.1f} GiB."
    is_on_cpu = spec.pools[pool].slice.chip.platform == "cpu"
    ways = ["fewer islands", "a smaller model"] if is_on_cpu else ["more or larger devices in each island"]
    ways += ["optimizer.state_dtype=bfloat16"] if spec.optimizer.state_dtype == "float32" else []
    return f"No mesh, train.remat or train.microbatches is enough. Use {one_of(ways)}."


def _alternatives(spec: RunSpec, name: str) -> Iterator[tuple[list[str], RunSpec]]:
    """Fewest changes first; then those that cost least speed."""
    pool = spec.pools[name]
    shape, devices = spec.shape_of(pool), max(1, pool.slice.devices // spec.mesh_over(pool).expert)
    now = shape.mesh.shown | {"data": shape.mesh.data // pool.slices}
    meshes = [now, *(now | {"data": 1, "fsdp": devices // tensor, "tensor": tensor} for tensor in divisors(devices))]
    remats = _REMAT_FROM_FASTEST[_REMAT_FROM_FASTEST.index(spec.train.remat) :]
    counts = [count for count in divisors(shape.batch_size) if count >= shape.microbatches]
    options = []
    for mesh, count, remat in itertools.product(meshes, counts, remats):
        changes: dict[str, object] = {f"mesh.{axis}": size for axis, size in mesh.items() if mesh != now}
        changes |= {"microbatches": count} if count != shape.microbatches else {}
        options.append(((mesh != now) + (count != shape.microbatches) + (remat != spec.train.remat), changes, remat))
    for _, changes, remat in sorted(options, key=lambda option: option[0]):
        yield _applied(spec, name, changes, remat)


def _applied(spec: RunSpec, name: str, changes: dict[str, object], remat: str) -> tuple[list[str], RunSpec]:
    """For one pool of several, so that the others keep their speed. Data-parallel pools must stay alike."""
    overrides = [f"train.remat={remat}"] if remat != spec.train.remat else []
    changed = spec.with_values("train", remat=remat)
    is_alone = len({spec.shape_of(pool) for pool in spec.pools.values()}) > 1
    for key, value in changes.items():
        section, _, axis = key.partition(".")
        for each in [name] if is_alone else spec.pools:
            place = f"topology.pools.{each}.{key}" if is_alone else spec.key_of(each, key)
            overrides.append(f"{place}={value}")
            if isinstance(changed.topology, Fleet) and place.startswith("topology."):
                pool = changed.pools[each]
                pool = pool.model_copy(update={section: {**pool.mesh, axis: value} if axis else value})
                changed = changed.with_values("topology", pools=changed.pools | {each: pool})
            else:
                changed = changed.with_values(place.partition(".")[0], **{axis or key: value})
    return list(dict.fromkeys(overrides)), changed
