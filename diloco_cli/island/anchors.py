"""An island's anchors: the last global values of each fragment.

Each host takes and gives the payloads of those rows that its own devices hold.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from diloco_cli.algorithm.codecs import Parts
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.algorithm.portions import Portion, RowSpan
from diloco_cli.island.anchor_store import AnchorsOnDevices, AnchorsOnHosts
from diloco_cli.island.fragment_ops import CompiledFragmentOps, FragmentPrograms, RowGroups, by_rows
from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.run import RunSpec
from diloco_cli.train.multihost import Hosts, on_all_hosts
from diloco_cli.train.state import TrainState

# The companions of the train state that error feedback keeps. They are shaped like the parameters, so that a checkpoint
# of them suits any mesh.
_ERROR = "error"  # what compression has dropped, and the island still owes
_SENT = "sent"  # the last contribution, decoded


class Encoded(NamedTuple):
    """A contribution that has left the devices. Its fields have the names of those in `Contribution`."""

    payload: memoryview
    peak: float  # the largest magnitude, before error feedback and encoding


class Anchors:
    """Holds the anchors, and runs the device programs that move fragments between them, parameters and payloads.

    Only the step thread calls these methods. The functions that they return launch nothing on a device, and read arrays
    that are never donated, so any thread may call them later.
    """

    def __init__(self, spec: RunSpec, state: TrainState, hosts: Hosts) -> None:
        self.state = state
        self.hosts = hosts
        layout = Layout.of(state.programs.abstract_model.weights, spec.method.fragments)
        self.layout = layout
        self.payloads = Payloads.of(spec, layout)
        self._programs = FragmentPrograms(layout, self.payloads, state.mesh, state.programs.params, hosts.count)
        self.own_payloads = self.payloads.on(Portion(layout, _local_spans(self._programs.copy)))

        error_feedback = spec.compression.error_feedback
        lower = functools.partial(self._programs.lower, error_feedback)
        self._run = CompiledFragmentOps(**state.compiler(f"fragments-{layout.count}", lower))
        hosts.agree(True)  # the slowest compile is waited for here, where no collective can time out

        store = AnchorsOnHosts if state.shape.offload_anchors else AnchorsOnDevices
        self._anchors = store(map(self._read, range(layout.count)))
        self._sent: dict[int, list[Parts]] = {}  # by fragment: its last contribution, until its update
        self._peaks: dict[int, Array] = {}

        companions = []
        if error_feedback:
            companions.append(_ERROR)
            if spec.method.is_synchronous:  # a snapshot has contributions in flight, and must hold what they said
                companions.append(_SENT)
        state.companions = {kind: state.zeros() for kind in companions}

    @on_all_hosts
    def checksum(self, fragment: int) -> int:
        """Returns the checksum of a fragment's anchor, and waits for the devices to compute it."""
        return self._checksum(fragment)()

    @on_all_hosts
    def contribution(self, fragment: int) -> Callable[[], Encoded]:
        """Starts encoding the outer gradient, which is the anchor minus the parameters.

        Returns a function that waits for this host's rows of it.
        """
        parts, peak = self._run.encode(
            self._anchors[fragment], self._read(fragment), self._read_companion(_ERROR, fragment)
        )
        self._anchors.expect_after(fragment)
        self._sent[fragment] = parts
        if self._run.decode and _SENT in self.state.companions:
            self._write_companion(_SENT, fragment, self._run.decode(parts))
        self._peaks[fragment] = peak
        form = self.own_payloads.contribution

        def fetch() -> Encoded:
            payload = form.join(self._own_parts(parts, form.codec.block))
            return Encoded(payload, float(peak))

        return fetch

    @on_all_hosts
    def last_contribution(self, fragment: int) -> Callable[[], Encoded]:
        """Returns a function that waits for the fragment's last contribution, with the rows of every host."""
        parts = self._sent[fragment]
        peak = self._peaks[fragment]
        if self._run.collect_contribution:
            parts = self._run.collect_contribution(parts)
        return lambda: Encoded(self.payloads.contribution.join(_fetched_as_matrices(parts)), float(peak))

    @on_all_hosts
    def copy(self, fragment: int) -> Callable[[], memoryview]:
        """Returns a function that waits for this host's rows of the anchor, as the bytes of their float32 values."""
        anchor_parts = [(rows,) for rows in self._anchors.for_reading(fragment)]  # exact values have only one part
        portion = self.own_payloads.portion

        def fetch() -> memoryview:
            values = np.empty(portion.size, np.float32)
            for group, (rows,) in zip(portion.groups, self._own_parts(anchor_parts), strict=True):
                group.of(values)[:] = rows[: group.rows]
            return values.data.cast("B")

        return fetch

    def overwrite(
        self,
        fragment: int,
        is_exact: bool,
        kept: float = 0,
        is_merged: bool = False,
        *,
        payload: memoryview,
    ) -> Callable[[], int]:
        """Moves the anchor by an update, or replaces it, and writes it over the parameters. Starts its checksum.

        The parameters keep a share `kept` of their change since the fragment's last contribution. Every host must call
        it, with its own rows. `is_merged` says whether that contribution is part of the update.
        """
        old_anchor = self._anchors[fragment]
        sent = self._sent.pop(fragment, None)
        if is_merged and self._run.carry_error and self._run.decode:
            merged = self._read_companion(_SENT, fragment) or self._run.decode(sent)
            self._write_companion(
                _ERROR,
                fragment,
                self._run.carry_error(old_anchor, self._read(fragment), self._read_companion(_ERROR, fragment), merged),
            )

        if is_exact:
            self._anchors[fragment] = self._anchor_from_copy(payload)
        else:
            update = self._from_own_parts(self._programs.update, self.own_payloads.update.by_group(payload))
            self._anchors[fragment] = self._run.apply_update(self._anchors[fragment], update)

        rows = self._anchors[fragment]
        if kept and self._run.keep_progress:
            rows = self._run.keep_progress(rows, old_anchor, self._read(fragment), sent, np.float32(kept))
        self.state.params = self._run.write(self.state.params, rows, np.int32(fragment))
        return self._checksum(fragment)

    @on_all_hosts
    def reset(self) -> None:
        """Sets the parameters to the anchors, and starts the optimizer fresh."""
        self.state.params = self.global_model()
        self.state.reset_optimizer()

    def global_model(self) -> Params:
        """Returns new parameters that equal the anchors. Every host must call it."""
        params = self.state.copy_params()
        for fragment in range(self.layout.count):
            params = self._run.write(params, self._anchors[fragment], np.int32(fragment))
        return params

    def _anchor_from_copy(self, payload: memoryview) -> RowGroups:
        """Puts this host's rows of an exact copy on the devices, and returns the anchor that all hosts' rows make."""
        values = [(group.of(np.frombuffer(payload, np.float32)),) for group in self.own_payloads.portion.groups]
        like = [(rows,) for rows in self._programs.copy]  # exact values have only one part
        groups = [rows for (rows,) in self._from_own_parts(like, values)]
        return jax.device_put(groups, by_rows(self.state.mesh))

    def _read(self, fragment: int) -> RowGroups:
        """Returns the fragment's rows of the parameters."""
        return self._run.read(self.state.params, np.int32(fragment))

    def _read_companion(self, kind: str, fragment: int) -> RowGroups | None:
        """Returns the fragment's rows of a companion, or None if the run keeps no such companion."""
        companion = self.state.companions.get(kind)
        return self._run.read(companion, np.int32(fragment)) if companion else None

    def _write_companion(self, kind: str, fragment: int, rows: RowGroups) -> None:
        self.state.companions[kind] = self._run.write(self.state.companions[kind], rows, np.int32(fragment))

    def _checksum(self, fragment: int) -> Callable[[], int]:
        """Starts the checksum of a fragment's anchor, and returns a function that waits for it."""
        return functools.partial(int, self._run.checksum(self._anchors[fragment]))

    def _own_parts(self, groups: Sequence[Parts], block: int | None = None) -> Iterator[Parts]:
        """Brings this host's share of each row group off the devices, and yields the arrays of each of its spans.

        A span's arrays begin at its first row, and run on to the end of the host's share: the caller cuts them. With
        `block`, a row of the arrays stands for a block of that many values, and not for a row of the fragment.
        """
        portion = self.own_payloads.portion
        local_groups = [tuple(map(_local_rows, parts)) for parts in groups]
        next_rows = [0] * len(groups)  # by row group
        for span, group in zip(portion.spans, portion.groups, strict=True):
            first_row = next_rows[span.group]
            yield tuple(part[first_row:] for part in local_groups[span.group])
            next_rows[span.group] += group.size // (block or group.width)

    def _from_own_parts(self, like: Sequence[Parts], by_span: Sequence[Parts]) -> list[Parts]:
        """Joins the arrays of this host's spans into a program's arguments, which are padded and shaped as `like`.

        The results are always copies: on a CPU, a device would share the caller's buffer.
        """
        local_groups = [
            tuple(np.zeros((len(part) // self.hosts.count, part.shape[1]), part.dtype) for part in parts)
            for parts in like
        ]
        next_rows = [0] * len(local_groups)  # by row group
        for span, parts in zip(self.own_payloads.portion.spans, by_span, strict=True):
            first_row = next_rows[span.group]
            for target, part in zip(local_groups[span.group], parts, strict=True):
                target[first_row : first_row + len(part)] = part
            next_rows[span.group] += len(parts[0])

        if self.hosts.count == 1:  # a program takes NumPy's arrays faster than they can be put on a device
            return local_groups
        return jax.tree.map(
            lambda local, whole: jax.make_array_from_process_local_data(whole.sharding, local, whole.shape),
            local_groups,
            list(like),
        )


def _local_spans(groups: Sequence[jax.ShapeDtypeStruct]) -> Iterator[RowSpan]:
    """Yields the span of rows that each of this host's devices holds of each row group."""
    for group_index, group in enumerate(groups):
        for slices in group.sharding.addressable_devices_indices_map(group.shape).values():
            start, stop, _ = slices[0].indices(group.shape[0])
            yield RowSpan(group_index, start, stop)


def _local_rows(array: Array) -> np.ndarray:
    """Returns the rows that are on this host's devices, in order."""
    if array.is_fully_addressable:
        return np.asarray(array)
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start)
    return np.concatenate([shard.data for shard in shards])


def _fetched_as_matrices(payload: Any) -> Any:
    """Brings a payload's arrays off the devices as matrices, merging any leading axis that counts the devices."""
    return jax.tree.map(lambda part: part.reshape(math.prod(part.shape[:-1]), part.shape[-1]), jax.device_get(payload))
