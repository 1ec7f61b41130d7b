"""Rules on pools: that each one's mesh suits its devices, the model and the batch, and that they agree."""

import math
from collections.abc import Callable, Iterator

from diloco_cli.spec.architecture import MESH_AXES
from diloco_cli.spec.kernels import attention_kernels
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Fleet, Mesh, divisors
from diloco_cli.wording import one_of

_AXIS_NOUNS = {
    "embed": "columns (model.width)",
    "experts": "experts",
    "heads": "key/value heads",
    "mlp": "MLP units",
    "vocab": "vocabulary entries",
}


def _mesh_covers_devices(spec: RunSpec, name: str) -> Iterator[str]:
    pool = spec.pools[name]
    mesh = spec.mesh_of(pool)
    devices = pool.slice.devices
    axes = " x ".join(f"{spec.key_of(name, f'mesh.{axis}')}={size}" for axis, size in mesh.shown.items())
    open_axes = sum(size == -1 for size in mesh.sizes.values())
    fills_a_slice = open_axes > 0 and devices % mesh.fixed_devices == 0
    spans_whole_slices = mesh.fixed_devices % devices == 0 and devices * pool.slices % mesh.fixed_devices == 0
    fits = fills_a_slice or spans_whole_slices
    needed = f"a multiple of {mesh.fixed_devices}" if open_axes else mesh.fixed_devices
    if open_axes > 1:
        yield f"{axes} has {open_axes} axes at -1. Only one can take the devices that are left."
    elif not fits and isinstance(spec.topology, Fleet):
        yield f"{axes} does not fit {pool.accelerator}: it needs {needed} devices, and a slice has {devices}."
    elif not fits:
        yield f"{axes} does not fit topology.devices={devices}. Set topology.devices to {needed}, or change the mesh."


def _filled_mesh(spec: RunSpec, name: str) -> Mesh:
    """Returns a pool's mesh with a size for every axis.

    If the mesh does not fit its devices, an axis of -1 gets a size of one, so that the others can still be checked.
    """
    pool = spec.pools[name]
    mesh = spec.mesh_of(pool)
    has_problems = any(_mesh_covers_devices(spec, name))
    return mesh.filled(mesh.fixed_devices) if has_problems else spec.mesh_over(pool)


def _mesh_divides_model(spec: RunSpec, name: str) -> Iterator[str]:
    """Checks that each mesh axis divides the model's axes that it splits.

    A vocabulary need not divide, since a pretrained one cannot be changed. Its tables are then not split.
    """
    model_axes = {axis: count for axis, count in spec.model.architecture().axis_sizes().items() if axis != "vocab"}
    mesh = _filled_mesh(spec, name)
    if mesh.expert > 1 and not spec.has_experts:
        key = spec.key_of(name, "mesh.expert")
        yield f"{key}={mesh.expert} needs a model with experts, and {spec.model.name} has none."
    for mesh_axis, size in mesh.sizes.items():
        split = {axis: count for axis, count in model_axes.items() if mesh_axis in MESH_AXES.get(axis, ())}
        uneven = [f"{count} {_AXIS_NOUNS.get(axis, axis)}" for axis, count in split.items() if count % size]
        if uneven:
            yield (
                f"{spec.key_of(name, f'mesh.{mesh_axis}')}={size} does not divide the {uneven[0]} of "
                f"{spec.model.name}. Use {one_of(divisors(math.gcd(*split.values())))}."
            )
    if mesh.context == 1:
        return
    context = f"{spec.key_of(name, 'mesh.context')}={mesh.context}"
    width = model_axes.get("embed", 0)
    if width % mesh.column_shards and width % mesh.context == 0 and width % mesh.fsdp == 0:
        fsdp = f"{spec.key_of(name, 'mesh.fsdp')}={mesh.fsdp}"
        yield f"{fsdp} x {context} does not divide the {width} {_AXIS_NOUNS['embed']} of {spec.model.name}."
    if spec.train.seq_len % mesh.context:
        yield f"{context} does not divide train.seq_len={spec.train.seq_len}."


def _mesh_divides_batch(spec: RunSpec, name: str) -> Iterator[str]:
    mesh = _filled_mesh(spec, name)
    shape = spec.shape_of(spec.pools[name])
    microbatches = shape.with_fewest_microbatches().microbatches
    pieces = mesh.batch_shards * microbatches
    if shape.batch_size % pieces:
        axes = " x ".join(f"mesh.{axis}={size}" for axis, size in mesh.shown.items() if axis in MESH_AXES["sequences"])
        yield (
            f"{spec.key_of(name, 'batch_size')}={shape.batch_size} cannot be split over {axes} x "
            f"{spec.key_of(name, 'microbatches')}={microbatches}. "
            f"Use a multiple of {pieces}."
        )


def _hosts_share_devices(spec: RunSpec, name: str) -> Iterator[str]:
    pool = spec.pools[name]
    key = f"topology.pools.{name}.hosts" if isinstance(spec.topology, Fleet) else "topology.hosts"
    if pool.slice.chip.platform != "cpu" and pool.hosts_per_slice not in pool.slice.host_counts:
        yield f"{key}={pool.hosts} must be {one_of(pool.slice.host_counts)} for {pool.accelerator}. Leave it unset."
    elif pool.slice.devices % pool.hosts_per_slice:
        yield f"{key}={pool.hosts} does not divide an island's {pool.slice.devices} devices."


def _kernel_suits_pool(spec: RunSpec, name: str) -> Iterator[str]:
    kernel = spec.train.attention
    if kernel == "auto":
        return
    obstacle = attention_kernels.obstacle(spec, kernel, spec.shape_of(spec.pools[name]))
    if obstacle:
        yield f"train.attention={kernel} needs {obstacle}. Use train.attention=auto."


def _regions_have_one_link(spec: RunSpec) -> Iterator[str]:
    first_in_region: dict[str, str] = {}
    for name, pool in spec.pools.items():
        first = first_in_region.setdefault(pool.region, name) if pool.region else name
        if spec.pools[first].link_gbps != pool.link_gbps:
            yield (
                f"topology.pools.{name}.link_gbps={pool.link_gbps} differs from pool {first}'s "
                f"{spec.pools[first].link_gbps}, but both are in {pool.region} and share its link."
            )


def _for_each_pool(rule: Callable[[RunSpec, str], Iterator[str]]) -> Callable[[RunSpec], Iterator[str]]:
    """Turns a rule on one pool into a rule on the whole spec."""
    return lambda spec: (problem for name in spec.pools for problem in rule(spec, name))


_OF_ONE_POOL = _mesh_covers_devices, _mesh_divides_model, _mesh_divides_batch, _hosts_share_devices, _kernel_suits_pool
RULES = (*map(_for_each_pool, _OF_ONE_POOL), _regions_have_one_link)
