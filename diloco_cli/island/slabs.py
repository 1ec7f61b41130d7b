"""Reading a fragment out of sharded parameters, and writing it back.

The fragment's index is an argument, not a constant, so one program serves them all. Rows are gathered by
index, which makes each device look up its own: slicing a sharded axis would gather the whole tensor.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from diloco_cli.spec.blueprint import Params
from diloco_cli.sync.layout import Layout, Segment, Slab, round_up, rows_per_block

_TILE_ROWS = 32

Slabs = list[Array]
Shardings = Mapping[str, NamedSharding]


def by_rows(mesh: Mesh) -> NamedSharding:
    """Every device holds whole rows and whole blocks, so encoding needs no communication."""
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def padded_rows(slab: Slab, mesh: Mesh) -> int:
    """The padding is zeros, and never leaves the island. Where it costs little, it fills a TPU's tiles too."""
    unit = rows_per_block(slab.width)
    is_large = slab.rows >= 8 * _TILE_ROWS * mesh.size
    return round_up(slab.rows, mesh.size * (max(unit, _TILE_ROWS) if is_large else unit))


def read(layout: Layout, mesh: Mesh, shardings: Shardings, params: Params, fragment: Array) -> Slabs:
    slabs = []
    for slab in layout.slabs:
        pieces = []
        for segment in slab.segments:
            tensor = jnp.atleast_2d(params[segment.tensor.name])
            pieces.append(tensor.at[_rows(segment, tensor, fragment)].get(mode="fill", fill_value=0))
        rows = jnp.concatenate(pieces)
        rows = jnp.pad(rows, ((0, padded_rows(slab, mesh) - len(rows)), (0, 0)))
        slabs.append(functools.reduce(jax.lax.with_sharding_constraint, _route(slab, mesh, shardings), rows))
    return slabs


def write(layout: Layout, mesh: Mesh, shardings: Shardings, params: Params, slabs: Slabs, fragment: Array) -> Params:
    written = dict(params)
    for slab, values in zip(layout.slabs, slabs, strict=True):
        values = functools.reduce(jax.lax.with_sharding_constraint, _route(slab, mesh, shardings)[::-1], values)
        for segment in slab.segments:
            tensor = jnp.atleast_2d(params[segment.tensor.name])
            rows = jax.lax.slice_in_dim(values, segment.first_row, segment.first_row + segment.capacity)
            place = tensor.at[_rows(segment, tensor, fragment)]
            tensor = place.set(rows, mode="drop", unique_indices=True, indices_are_sorted=True)
            written[segment.tensor.name] = tensor.reshape(segment.tensor.shape)
    return written


def _route(slab: Slab, mesh: Mesh, shardings: Shardings) -> list[NamedSharding]:
    """From the parameters' columns to whole rows, by steps that each have a collective of their own.

    Left to find the way in one step, the compiler gives every device the whole fragment.
    """
    tensors = (segment.tensor for segment in slab.segments)
    if not any(shardings[each.name].spec[len(each.shape) - 1 :] == ("fsdp",) for each in tensors):
        return []
    steps = (None, "fsdp"), ("data", "fsdp"), (("data", "fsdp"), None)
    return [NamedSharding(mesh, PartitionSpec(*step)) for step in steps]


def _rows(segment: Segment, tensor: Array, fragment: Array) -> tuple[Array, ...]:
    """An index into the tensor's leading axes for each row of the segment. A padding row is out of bounds."""
    bounds = jnp.array(segment.bounds)
    row = bounds[fragment] + jnp.arange(segment.capacity)
    row = jnp.where(row < bounds[fragment + 1], row, segment.tensor.rows)
    indices = []
    for size in reversed(tensor.shape[1:-1]):
        row, index = jnp.divmod(row, size)
        indices.append(index)
    return row, *reversed(indices)
