"""An island's mesh, and the shardings that logical axes have on it."""

import jax
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from diloco_cli.errors import InputError
from diloco_cli.spec.architecture import MESH_AXES, LogicalAxes
from diloco_cli.spec.run import IslandSpec


def build_mesh(island: IslandSpec) -> Mesh:
    devices, sizes = jax.devices(), island.mesh.sizes
    if len(devices) < island.devices:
        raise InputError(f"{island.name} needs topology.devices={island.devices}, but JAX has {len(devices)}.")
    grid = create_device_mesh(tuple(sizes.values()), devices[: island.devices])
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def sharding(mesh: Mesh, axes: LogicalAxes = ()) -> NamedSharding:
    """With no axes, the array is replicated."""
    return NamedSharding(mesh, PartitionSpec(*(MESH_AXES.get(axis or "") for axis in axes)))
