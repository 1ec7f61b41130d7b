"""An island's mesh, and the shardings that logical axes have on it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from diloco_cli.errors import InputError
from diloco_cli.spec import topology
from diloco_cli.spec.architecture import MESH_AXES, LogicalAxes
from diloco_cli.spec.topology import Shape


def build_mesh(shape: Shape, devices: Sequence[Any] | None = None) -> Mesh:
    """Arranges the devices into the island's mesh.

    On TPUs the axes follow the torus. Other devices come in order of host, which keeps the last axes inside one host.
    """
    devices = devices or jax.devices()
    sizes = shape.mesh.sizes
    has_enough = len(devices) >= shape.devices
    if not has_enough or (devices[0].platform == "tpu" and len(devices) > shape.devices):
        raise InputError(f"An island needs {shape.devices} devices, but JAX has {len(devices)}.")
    if devices[0].platform != "tpu":
        grid = np.reshape(devices[: shape.devices], tuple(sizes.values()))
    elif shape.slices == 1:
        grid = mesh_utils.create_device_mesh(tuple(sizes.values()), devices, allow_split_physical_axes=True)
    else:
        across = shape.across_slices
        within = [size // across[axis] for axis, size in sizes.items()]
        grid = mesh_utils.create_hybrid_device_mesh(
            within, tuple(across.values()), devices, allow_split_physical_axes=True
        )
    return _with_axes(grid)


def mesh_of_one(device: Any) -> Mesh:
    """Returns a mesh that has all the usual axes, and only this device."""
    return _with_axes(np.reshape([device], (1,) * len(topology.Mesh.model_fields)))


def _with_axes(grid: np.ndarray) -> Mesh:
    return Mesh(grid, tuple(topology.Mesh.model_fields), axis_types=(AxisType.Auto,) * grid.ndim)


def sharding(mesh: Mesh, axes: LogicalAxes = ()) -> NamedSharding:
    """Returns the sharding of an array with these logical axes. With no axes, the array is replicated."""
    return NamedSharding(mesh, PartitionSpec(*(MESH_AXES.get(axis or "") for axis in axes)))


def splitting(mesh: Mesh, logical: str) -> tuple[str, ...]:
    """Returns the mesh's axes that split a logical axis, leaving out those of size one.

    A collective over one device would copy its operand.
    """
    return tuple(axis for axis in MESH_AXES[logical] if mesh.shape[axis] > 1)


def on_host(arrays: Any) -> Any:
    """Starts copying a tree of arrays to their hosts' memory, with the same shardings. The devices go on computing."""
    return _moved(arrays, "pinned_host")


def on_devices(arrays: Any) -> Any:
    """Starts copying back what `on_host` returned."""
    return _moved(arrays, "device")


def _moved(arrays: Any, memory_kind: str) -> Any:
    places = jax.tree.map(lambda array: array.sharding.with_memory_kind(memory_kind), arrays)
    return jax.device_put(arrays, places, may_alias=False)


def abstract(shapes: Any, shardings: Any) -> Any:
    """Returns a tree of arrays that have a shape, a type and a sharding, but no memory."""

    def describe(leaf: Any, leaf_sharding: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf_sharding)

    return jax.tree.map(describe, shapes, shardings)


def is_one_cpu(mesh: Mesh) -> bool:
    return mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"
