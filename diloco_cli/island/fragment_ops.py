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
from diloco_cli.algorithm.fragments import BLOCK, Layout, RowGroup, Segment, rows_per_block
from diloco_cli.algorithm.integers import round_up
from diloco_cli.algorithm.outer import apply_update, with_error, with_kept_progress
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.algorithm.portions import CHECKSUM_MODULUS
from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.architecture import MESH_AXES
from diloco_cli.train.sharding import abstract, sharding

_TILE_ROWS = 32
_TILES_WORTH_PADDING = 8  # with this many tiles on each device, filling the last one costs little

RowGroups = list[Array]  # a fragment's values: one matrix for each row group of the layout


class CompiledFragmentOps(NamedTuple):
    """The compiled programs of `FragmentPrograms`, under the names that `lower` gives them."""

    write: Compiled
    read: Compiled
    encode: Compiled
    apply_update: Compiled
    checksum: Compiled
    keep_progress: Compiled | None = None
    # With error feedback, these two take the place of `keep_progress`.
    decode: Compiled | None = None
    carry_error: Compiled | None = None
    # On several hosts, this brings a whole contribution to the first, for a snapshot.
    collect_contribution: Compiled | None = None


class FragmentPrograms:
    """Defines the programs. `copy` and `update` are the abstract arrays of an anchor and of an encoded update."""

    def __init__(self, layout: Layout, payloads: Payloads, mesh: Mesh, params: dict[str, Any], hosts: int) -> None:
        self._layout = layout
        self._mesh = mesh
        self._params = params
        self._host_count = hosts
        self._contribution_codec = payloads.contribution.codec
        self._update_codec = payloads.update.codec
        self._row_sharding = by_rows(mesh)
        self._block = payloads.block
        self.copy = [
            jax.ShapeDtypeStruct(
                (padded_rows(group, mesh, self._block), group.width), jnp.float32, sharding=self._row_sharding
            )
            for group in layout.groups
        ]
        encoded = [
            [form.parts_like(rows.size) for rows in self.copy] for form in (payloads.contribution, payloads.update)
        ]
        shardings = jax.tree.map(lambda _: self._row_sharding, encoded)
        self._contribution, self.update = abstract(encoded, shardings)

    def lower(self, error_feedback: float = 0) -> Iterator[tuple[str, Lowered]]:
        """Yields the name and the lowered form of each program that the run needs."""
        # The shardings of the results.
        in_rows = self._row_sharding
        replicated = sharding(self._mesh)
        like_params = {name: param.sharding for name, param in self._params.items()}

        # The abstract arguments. An anchor, a fragment of the parameters and an error all look like `groups`.
        params = self._params
        groups = self.copy
        sent = self._contribution
        fragment = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated)

        encoder = jax.jit(functools.partial(self._encode, error_feedback), out_shardings=(in_rows, replicated))
        yield "write", jax.jit(self._write, donate_argnums=0, out_shardings=like_params).lower(params, groups, fragment)
        yield "read", jax.jit(self._read, out_shardings=in_rows).lower(params, fragment)
        yield "encode", encoder.lower(groups, groups, groups if error_feedback else None)
        yield "apply_update", jax.jit(self._apply_update, out_shardings=in_rows).lower(groups, self.update)
        yield "checksum", jax.jit(self._sum_checksums, out_shardings=replicated).lower(groups)
        if error_feedback:
            carry = jax.jit(functools.partial(self._carry_error, error_feedback), out_shardings=in_rows)
            yield "decode", jax.jit(self._decode, out_shardings=in_rows).lower(sent)
            yield "carry_error", carry.lower(groups, groups, groups, groups)
        else:
            share = jax.ShapeDtypeStruct((), jnp.float32, sharding=replicated)
            keep = jax.jit(self._keep_progress, donate_argnums=2, out_shardings=in_rows)
            yield "keep_progress", keep.lower(groups, groups, groups, sent, share)
        if self._host_count > 1:
            yield "collect_contribution", jax.jit(self._by_device, out_shardings=replicated).lower(sent)

    def _read(self, params: Params, fragment: Array) -> RowGroups:
        """Returns a fragment's rows of the parameters, padded with zeros.

        The fragment's index is an argument, not a constant, so one program serves them all. Rows are gathered by index,
        which makes each device look up its own: slicing a sharded axis would gather the whole tensor.
        """
        groups = []
        for group in self._layout.groups:
            pieces = []
            for segment in group.segments:
                tensor = jnp.atleast_2d(params[segment.tensor.name])
                pieces.append(tensor.at[_row_indices(segment, tensor, fragment)].get(mode="fill", fill_value=0))
            rows = jnp.concatenate(pieces)
            padding = padded_rows(group, self._mesh, self._block) - len(rows)
            rows = jnp.pad(rows, ((0, padding), (0, 0)))
            for waypoint in self._route(group):
                rows = jax.lax.with_sharding_constraint(rows, waypoint)
            groups.append(rows)
        return groups

    def _write(self, params: Params, groups: RowGroups, fragment: Array) -> Params:
        """Returns the parameters with a fragment's rows replaced by `groups`. It is the reverse of `_read`."""
        written = dict(params)
        for group, values in zip(self._layout.groups, groups, strict=True):
            for waypoint in reversed(self._route(group)):
                values = jax.lax.with_sharding_constraint(values, waypoint)
            for segment in group.segments:
                tensor = jnp.atleast_2d(params[segment.tensor.name])
                rows = jax.lax.slice_in_dim(values, segment.first_row, segment.first_row + segment.capacity)
                place = tensor.at[_row_indices(segment, tensor, fragment)]
                tensor = place.set(rows, mode="drop", unique_indices=True, indices_are_sorted=True)
                written[segment.tensor.name] = tensor.reshape(segment.tensor.shape)
        return written

    def _route(self, group: RowGroup) -> list[NamedSharding]:
        """Returns the shardings that lead a group from the parameters' split columns to whole rows on each device.

        Each step has a collective of its own. Left to find the way in one step, the compiler gives every device the
        whole fragment. A group whose columns are not split needs no steps.
        """

        def has_split_columns(segment: Segment) -> bool:
            last_axis = len(segment.tensor.shape) - 1
            return self._params[segment.tensor.name].sharding.spec[last_axis:] == (MESH_AXES["embed"],)

        if not any(has_split_columns(segment) for segment in group.segments):
            return []
        return [sharding(self._mesh, axes) for axes in ((None, "embed"), ("replicas", "embed"), ("batch", None))]

    def _by_device(self, payload: Any) -> Any:
        """Gives a payload's arrays a leading axis that counts the devices, along which they can be gathered.

        Joining rows that do not fill whole tiles would take minutes to compile.
        """
        size = self._mesh.size
        return jax.tree.map(lambda part: part.reshape(size, len(part) // size, part.shape[1]), payload)

    def _encode(
        self, share: float, anchors: RowGroups, current: RowGroups, errors: RowGroups | None
    ) -> tuple[list[Parts], Array]:
        """Returns the encoded outer gradient, with a `share` of any errors added, and its peak without them."""
        changes = [anchor - values for anchor, values in zip(anchors, current, strict=True)]
        # A maximum may skip NaN on some devices, and encoding would hide it.
        peaks = [jnp.max(jnp.where(jnp.isnan(change), jnp.inf, jnp.abs(change)), initial=0) for change in changes]
        if errors:
            changes = [
                with_error(anchor, values, error, share)
                for anchor, values, error in zip(anchors, current, errors, strict=True)
            ]
        return [encode(self._contribution_codec, change) for change in changes], jnp.max(jnp.stack(peaks))

    def _apply_update(self, anchors: RowGroups, update: list[Parts]) -> RowGroups:
        """Returns the anchors moved by an update. The padding stays zero, whatever a codec makes of it."""
        moved = []
        for group, anchor, parts in zip(self._layout.groups, anchors, update, strict=True):
            is_real_row = jnp.arange(len(anchor))[:, None] < group.rows
            moved.append(jnp.where(is_real_row, apply_update(anchor, parts, self._update_codec), 0))
        return moved

    def _keep_progress(
        self, new: RowGroups, old: RowGroups, current: RowGroups, sent: list[Parts], share: Array
    ) -> RowGroups:
        """Returns the new anchors, plus a `share` of the parameters' change since the contribution `sent`."""
        return [
            with_kept_progress(new_anchor, old_anchor, values, parts, self._contribution_codec, share)
            for new_anchor, old_anchor, values, parts in zip(new, old, current, sent, strict=True)
        ]

    def _decode(self, sent: list[Parts]) -> RowGroups:
        """Returns the values that the syncer will decode from a contribution."""
        return [decode_like(like, self._contribution_codec, parts) for like, parts in zip(self.copy, sent, strict=True)]

    def _carry_error(
        self, share: float, old: RowGroups, current: RowGroups, errors: RowGroups, sent: RowGroups
    ) -> RowGroups:
        """Returns what an island still owes once `sent` is merged, including the steps that it has taken since."""
        return [
            with_error(anchor, values, error, share) - merged
            for anchor, values, error, merged in zip(old, current, errors, sent, strict=True)
        ]

    def _sum_checksums(self, anchors: RowGroups) -> Array:
        """Returns the checksum of a whole anchor, which is the wrapping sum of its row groups' checksums."""
        offsets = (group.offset % CHECKSUM_MODULUS for group in self._layout.groups)
        checksums = [checksum(anchor, offset) for anchor, offset in zip(anchors, offsets, strict=True)]
        return jnp.sum(jnp.stack(checksums), dtype=jnp.uint32)


def by_rows(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that gives each device whole rows and whole blocks, so encoding needs no communication."""
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def padded_rows(group: RowGroup, mesh: Mesh, block: int = BLOCK) -> int:
    """Returns a group's number of rows once it is padded, so that each device has the same number of whole blocks.

    The padding is zeros, and never leaves the island. Where it costs little, it fills a TPU's tiles too.
    """
    multiple_per_device = rows_per_block(group.width, block)
    is_large = group.rows >= _TILES_WORTH_PADDING * _TILE_ROWS * mesh.size
    if is_large:
        multiple_per_device = math.lcm(multiple_per_device, _TILE_ROWS)
    return round_up(group.rows, mesh.size * multiple_per_device)


def _row_indices(segment: Segment, tensor: Array, fragment: Array) -> tuple[Array, ...]:
    """Returns an index into the tensor's leading axes for each row that the fragment has in the segment.

    The index of a padding row is out of bounds, so reading it gives the fill value, and writing it does nothing.
    """
    bounds = jnp.array(segment.bounds)
    row = bounds[fragment] + jnp.arange(segment.capacity)
    row = jnp.where(row < bounds[fragment + 1], row, segment.tensor.rows)

    # Unravels the number of each row, from the innermost of the leading axes outwards.
    indices = []
    for size in reversed(tensor.shape[1:-1]):
        row, index = jnp.divmod(row, size)
        indices.append(index)
    return row, *reversed(indices)
