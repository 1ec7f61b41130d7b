"""The programs that move fragments on a mesh. Lowering them allocates nothing, so a dry run can do it too."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered

from diloco_cli.algorithm.checksum import checksum
from diloco_cli.algorithm.codecs import Parts, decode_like, encode
from diloco_cli.algorithm.fragments import BLOCK, Layout, RowGroup, Segment, round_up, rows_per_block
from diloco_cli.algorithm.outer import apply_update, with_error, with_kept_progress
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.algorithm.portions import CHECKSUM_MODULUS
from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.architecture import MESH_AXES
from diloco_cli.train.sharding import abstract, sharding

_TILE_ROWS = 32

RowGroups = list[Array]


class CompiledFragmentOps(NamedTuple):
    write: Compiled
    read: Compiled
    encode: Compiled
    apply_update: Compiled
    checksum: Compiled
    keep_progress: Compiled | None = None
    # With error feedback, these take its place.
    decode: Compiled | None = None
    carry_error: Compiled | None = None
    # On several hosts, this brings a whole contribution to the first, for a snapshot.
    collect_contribution: Compiled | None = None


class FragmentPrograms:
    def __init__(self, layout: Layout, payloads: Payloads, mesh: Mesh, params: dict[str, Any], hosts: int) -> None:
        self._layout = layout
        self._mesh = mesh
        self._params = params
        self._hosts = hosts
        self._up = payloads.contribution.codec
        self._down = payloads.update.codec
        self._rows = by_rows(mesh)
        self._block = payloads.block
        self.copy = [
            jax.ShapeDtypeStruct((padded_rows(group, mesh, self._block), group.width), jnp.float32, sharding=self._rows)
            for group in layout.groups
        ]
        encoded = [
            [form.parts_like(rows.size) for rows in self.copy] for form in (payloads.contribution, payloads.update)
        ]
        self._contribution, self.update = abstract(encoded, jax.tree.map(lambda _: self._rows, encoded))

    def lower(self, error_feedback: float = 0) -> Iterator[tuple[str, Lowered]]:
        rows = self._rows
        everywhere = sharding(self._mesh)
        params = self._params
        anchors = self.copy
        sent = self._contribution
        fragment = jax.ShapeDtypeStruct((), jnp.int32, sharding=everywhere)
        shardings = {name: param.sharding for name, param in params.items()}
        encoder = jax.jit(functools.partial(self._encode, error_feedback), out_shardings=(rows, everywhere))
        yield "write", jax.jit(self._write, donate_argnums=0, out_shardings=shardings).lower(params, anchors, fragment)
        yield "read", jax.jit(self._read, out_shardings=rows).lower(params, fragment)
        yield "encode", encoder.lower(anchors, anchors, anchors if error_feedback else None)
        yield "apply_update", jax.jit(self._apply_update, out_shardings=rows).lower(anchors, self.update)
        yield "checksum", jax.jit(self._sum_checksums, out_shardings=everywhere).lower(anchors)
        if error_feedback:
            carry = jax.jit(functools.partial(self._carry_error, error_feedback), out_shardings=rows)
            yield "decode", jax.jit(self._decode, out_shardings=rows).lower(sent)
            yield "carry_error", carry.lower(anchors, anchors, anchors, anchors)
        else:
            share = jax.ShapeDtypeStruct((), jnp.float32, sharding=everywhere)
            keep = jax.jit(self._keep_progress, donate_argnums=2, out_shardings=rows)
            yield "keep_progress", keep.lower(anchors, anchors, anchors, sent, share)
        if self._hosts > 1:
            yield "collect_contribution", jax.jit(self._by_device, out_shardings=everywhere).lower(sent)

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
            rows = jnp.pad(rows, ((0, padded_rows(group, self._mesh, self._block) - len(rows)), (0, 0)))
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
        columns = MESH_AXES["embed"]
        if not any(self._params[each.name].sharding.spec[len(each.shape) - 1 :] == columns for each in tensors):
            return []
        return [sharding(self._mesh, axes) for axes in ((None, "embed"), ("replicas", "embed"), ("batch", None))]

    def _by_device(self, payload: Any) -> Any:
        """Gathered along an axis of their own. Joining rows that do not fill whole tiles takes minutes to compile."""
        size = self._mesh.size
        return jax.tree.map(lambda part: part.reshape(size, len(part) // size, part.shape[1]), payload)

    def _encode(
        self, share: float, anchors: RowGroups, current: RowGroups, errors: RowGroups | None
    ) -> tuple[list[Parts], Array]:
        changes = [held - now for held, now in zip(anchors, current, strict=True)]
        # A maximum may skip NaN on some devices, and encoding would hide it.
        peaks = [jnp.max(jnp.where(jnp.isnan(change), jnp.inf, jnp.abs(change)), initial=0) for change in changes]
        if errors:
            changes = [with_error(*each, share) for each in zip(anchors, current, errors, strict=True)]
        return [encode(self._up, change) for change in changes], jnp.max(jnp.stack(peaks))

    def _apply_update(self, anchors: RowGroups, update: list[Parts]) -> RowGroups:
        """The padding stays zero, whatever a codec makes of it."""
        return [
            jnp.where(jnp.arange(len(held))[:, None] < group.rows, apply_update(held, parts, self._down), 0)
            for group, held, parts in zip(self._layout.groups, anchors, update, strict=True)
        ]

    def _keep_progress(
        self, new: RowGroups, old: RowGroups, current: RowGroups, sent: list[Parts], share: Array
    ) -> RowGroups:
        return [with_kept_progress(*group, self._up, share) for group in zip(new, old, current, sent, strict=True)]

    def _decode(self, sent: list[Parts]) -> RowGroups:
        return [decode_like(like, self._up, parts) for like, parts in zip(self.copy, sent, strict=True)]

    def _carry_error(
        self, share: float, old: RowGroups, current: RowGroups, errors: RowGroups, sent: RowGroups
    ) -> RowGroups:
        """What an island still owes once `sent` is merged, with the steps that it has taken since."""
        return [with_error(*each[:3], share) - each[3] for each in zip(old, current, errors, sent, strict=True)]

    def _sum_checksums(self, anchors: RowGroups) -> Array:
        offsets = (group.offset % CHECKSUM_MODULUS for group in self._layout.groups)
        return jnp.sum(jnp.stack(list(map(checksum, anchors, offsets))), dtype=jnp.uint32)


def by_rows(mesh: Mesh) -> NamedSharding:
    """Every device holds whole rows and whole blocks, so encoding needs no communication."""
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def padded_rows(group: RowGroup, mesh: Mesh, block: int = BLOCK) -> int:
    """The padding is zeros, and never leaves the island. Where it costs little, it fills a TPU's tiles too."""
    unit = rows_per_block(group.width, block)
    is_large = group.rows >= 8 * _TILE_ROWS * mesh.size
    return round_up(group.rows, mesh.size * (math.lcm(unit, _TILE_ROWS) if is_large else unit))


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
