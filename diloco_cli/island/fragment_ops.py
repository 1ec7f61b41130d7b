"""The programs that move fragments on a mesh. Lowering them allocates nothing, so a dry run can do it too."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered

from diloco_cli.algorithm import checksum
from diloco_cli.algorithm.codecs import Codec, Packed
from diloco_cli.algorithm.fragments import Layout, RowGroup, Segment, round_up, rows_per_block
from diloco_cli.algorithm.outer import apply_update, with_kept_progress
from diloco_cli.spec.abstract_model import Params
from diloco_cli.train.sharding import abstract, sharding

_TILE_ROWS = 32

RowGroups = list[Array]


class CompiledFragmentOps(NamedTuple):
    write: Compiled
    read: Compiled
    encode: Compiled
    apply_update: Compiled
    keep_progress: Compiled
    checksum: Compiled
    # Only an island of several hosts has these. They bring a payload to its first host, and spread one from there.
    collect_update: Compiled | None = None
    spread_update: Compiled | None = None
    collect_copy: Compiled | None = None
    spread_copy: Compiled | None = None


class FragmentPrograms:
    """On an island of several hosts only the first talks to the syncer, so payloads also cross the mesh."""

    def __init__(self, layout: Layout, codec: Codec, mesh: Mesh, params: dict[str, Any], hosts: int) -> None:
        self._layout, self._codec, self._mesh, self._params, self._hosts = layout, codec, mesh, params, hosts
        self._rows = by_rows(mesh)
        self._anchors = [
            jax.ShapeDtypeStruct((padded_rows(group, mesh), group.width), jnp.float32, sharding=self._rows)
            for group in layout.groups
        ]
        packed = [jax.eval_shape(codec.encode, each) for each in self._anchors]
        self.update = abstract(packed, jax.tree.map(lambda _: self._rows, packed))
        self.copy = self._anchors

    def lower(self) -> Iterator[tuple[str, Lowered]]:
        rows, everywhere = self._rows, sharding(self._mesh)
        params, anchors = self._params, self._anchors
        fragment = jax.ShapeDtypeStruct((), jnp.int32, sharding=everywhere)
        shardings = {name: param.sharding for name, param in params.items()}
        encode = jax.jit(self._encode_difference, out_shardings=(rows, everywhere))
        yield "write", jax.jit(self._write, donate_argnums=0, out_shardings=shardings).lower(params, anchors, fragment)
        yield "read", jax.jit(self._read, out_shardings=rows).lower(params, fragment)
        yield "encode", encode.lower(anchors, anchors)
        yield "apply_update", jax.jit(self._apply_update, out_shardings=rows).lower(anchors, self.update)
        share = jax.ShapeDtypeStruct((), jnp.float32, sharding=everywhere)
        keep = jax.jit(self._keep_progress, donate_argnums=2, out_shardings=rows)
        yield "keep_progress", keep.lower(anchors, anchors, anchors, self.update, share)
        yield "checksum", jax.jit(self._sum_checksums, out_shardings=everywhere).lower(anchors)
        for kind, payload in {"update": self.update, "copy": self.copy}.items() if self._hosts > 1 else ():
            offers = jax.tree.map(self._one_for_each_device, payload)
            yield f"collect_{kind}", jax.jit(self._by_device, out_shardings=everywhere).lower(payload)
            yield f"spread_{kind}", jax.jit(_broadcast_by_sum, out_shardings=rows).lower(offers)

    def _read(self, params: Params, fragment: Array) -> RowGroups:
        """The fragment's index is an argument, not a constant, so one program serves them all. Rows are gathered by
        index, which makes each device look up its own: slicing a sharded axis would gather the whole tensor.
        """
        groups = []
        for group in self._layout.groups:
            pieces = []
            for segment in group.segments:
                tensor = jnp.atleast_2d(params[segment.tensor.name])
                pieces.append(tensor.at[_rows(segment, tensor, fragment)].get(mode="fill", fill_value=0))
            rows = jnp.concatenate(pieces)
            rows = jnp.pad(rows, ((0, padded_rows(group, self._mesh) - len(rows)), (0, 0)))
            groups.append(functools.reduce(jax.lax.with_sharding_constraint, self._route(group), rows))
        return groups

    def _write(self, params: Params, groups: RowGroups, fragment: Array) -> Params:
        written = dict(params)
        for group, values in zip(self._layout.groups, groups, strict=True):
            values = functools.reduce(jax.lax.with_sharding_constraint, self._route(group)[::-1], values)
            for segment in group.segments:
                tensor = jnp.atleast_2d(params[segment.tensor.name])
                rows = jax.lax.slice_in_dim(values, segment.first_row, segment.first_row + segment.capacity)
                place = tensor.at[_rows(segment, tensor, fragment)]
                tensor = place.set(rows, mode="drop", unique_indices=True, indices_are_sorted=True)
                written[segment.tensor.name] = tensor.reshape(segment.tensor.shape)
        return written

    def _route(self, group: RowGroup) -> list[NamedSharding]:
        """From the parameters' columns to whole rows, by steps that each have a collective of their own.

        Left to find the way in one step, the compiler gives every device the whole fragment.
        """
        tensors = (segment.tensor for segment in group.segments)
        if not any(self._params[each.name].sharding.spec[len(each.shape) - 1 :] == ("fsdp",) for each in tensors):
            return []
        steps = (None, "fsdp"), ("data", "fsdp"), (("data", "fsdp"), None)
        return [NamedSharding(self._mesh, PartitionSpec(*step)) for step in steps]

    def _one_for_each_device(self, part: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self._mesh.size, *part.shape), part.dtype, sharding=self._rows)

    def _by_device(self, payload: Any) -> Any:
        """Gathered along an axis of their own. Joining rows that do not fill whole tiles takes minutes to compile."""
        size = self._mesh.size
        return jax.tree.map(lambda part: part.reshape(size, len(part) // size, part.shape[1]), payload)

    def _encode_difference(self, anchors: RowGroups, current: RowGroups) -> tuple[list[Packed], Array]:
        changes = [held - now for held, now in zip(anchors, current, strict=True)]
        # A maximum may skip NaN on some devices, and encoding would hide it.
        peaks = [jnp.max(jnp.where(jnp.isnan(change), jnp.inf, jnp.abs(change)), initial=0) for change in changes]
        return [self._codec.encode(change) for change in changes], jnp.max(jnp.stack(peaks))

    def _apply_update(self, anchors: RowGroups, update: list[Packed]) -> RowGroups:
        return [apply_update(held, part, self._codec) for held, part in zip(anchors, update, strict=True)]

    def _keep_progress(
        self, new: RowGroups, old: RowGroups, current: RowGroups, sent: list[Packed], share: Array
    ) -> RowGroups:
        return [with_kept_progress(*group, self._codec, share) for group in zip(new, old, current, sent, strict=True)]

    def _sum_checksums(self, anchors: RowGroups) -> Array:
        offsets = (group.offset % checksum.CHECKSUM_MODULUS for group in self._layout.groups)
        return jnp.sum(jnp.stack(list(map(checksum.checksum, anchors, offsets))), dtype=jnp.uint32)


def _broadcast_by_sum(offers: Any) -> Any:
    """All devices but one offer zeros. Summed as integers, the bits stay as they are."""

    def total(offer: Array) -> Array:
        bits = jax.lax.bitcast_convert_type(offer, f"uint{8 * offer.dtype.itemsize}")
        return jax.lax.bitcast_convert_type(jnp.sum(bits, axis=0, dtype=bits.dtype), offer.dtype)

    return jax.tree.map(total, offers)


def by_rows(mesh: Mesh) -> NamedSharding:
    """Every device holds whole rows and whole blocks, so encoding needs no communication."""
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def padded_rows(group: RowGroup, mesh: Mesh) -> int:
    """The padding is zeros, and never leaves the island. Where it costs little, it fills a TPU's tiles too."""
    unit = rows_per_block(group.width)
    is_large = group.rows >= 8 * _TILE_ROWS * mesh.size
    return round_up(group.rows, mesh.size * (max(unit, _TILE_ROWS) if is_large else unit))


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
