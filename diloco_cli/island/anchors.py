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

# For error feedback. They are shaped like the parameters, so that a checkpoint of them suits any mesh.
_ERROR = "error"
_SENT = "sent"


class Encoded(NamedTuple):
    payload: memoryview
    peak: float  # the largest magnitude, before encoding


class Anchors:
    """Only the step thread calls these methods. The functions that they return launch nothing on a device, and
    read arrays that are never donated, so any thread may call them later.
    """

    def __init__(self, spec: RunSpec, state: TrainState, hosts: Hosts) -> None:
        self.state = state
        self.hosts = hosts
        self.layout = layout = Layout.of(state.programs.abstract_model.weights, spec.method.fragments)
        self.payloads = Payloads.of(spec, layout)
        feedback = spec.compression.error_feedback
        self._programs = FragmentPrograms(layout, self.payloads, state.mesh, state.programs.params, hosts.count)
        spans = (
            RowSpan(index, *place[0].indices(like.shape[0])[:2])
            for index, like in enumerate(self._programs.copy)
            for place in like.sharding.addressable_devices_indices_map(like.shape).values()
        )
        self.own_payloads = self.payloads.on(Portion(layout, spans))
        lower = functools.partial(self._programs.lower, feedback)
        self._run = CompiledFragmentOps(**state.compiler(f"fragments-{layout.count}", lower))
        hosts.agree(True)  # the slowest compile is waited for here, where no collective can time out
        store = AnchorsOnHosts if state.shape.offload_anchors else AnchorsOnDevices
        self._anchors = store(map(self._read, range(layout.count)))
        self._sent: dict[int, list[Parts]] = {}  # by fragment, until its update
        self._peaks: dict[int, Array] = {}
        # A snapshot has contributions in flight, and so must also hold what they said.
        kinds = (_ERROR, _SENT)[: 1 + spec.method.is_synchronous] if feedback else ()
        state.companions = {kind: state.zeros() for kind in kinds}

    @on_all_hosts
    def checksum(self, fragment: int) -> int:
        return self._checksum(fragment)()

    @on_all_hosts
    def contribution(self, fragment: int) -> Callable[[], Encoded]:
        """Starts encoding the outer gradient: the anchor minus the parameters."""
        parts, peak = self._run.encode(self._anchors[fragment], self._read(fragment), self._recall(_ERROR, fragment))
        self._anchors.expect_after(fragment)
        self._sent[fragment] = parts
        if self._run.decode and _SENT in self.state.companions:
            self._note(_SENT, fragment, self._run.decode(parts))
        self._peaks[fragment] = peak
        form = self.own_payloads.contribution
        return lambda: Encoded(form.join(self._own_parts(parts, form.codec.block)), float(peak))

    @on_all_hosts
    def last_contribution(self, fragment: int) -> Callable[[], Encoded]:
        """With the rows of every host."""
        parts = self._sent[fragment]
        peak = self._peaks[fragment]
        parts = self._run.collect_contribution(parts) if self._run.collect_contribution else parts
        return lambda: Encoded(self.payloads.contribution.join(_on_host(parts)), float(peak))

    @on_all_hosts
    def copy(self, fragment: int) -> Callable[[], memoryview]:
        held = [(each,) for each in self._anchors.for_reading(fragment)]
        portion = self.own_payloads.portion

        def fetch() -> memoryview:
            values = np.empty(portion.size, np.float32)
            for group, (rows,) in zip(portion.groups, self._own_parts(held), strict=True):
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
        it, with its own rows.
        """
        old = self._anchors[fragment]
        sent = self._sent.pop(fragment, None)
        if is_merged and self._run.carry_error and self._run.decode:
            merged = self._recall(_SENT, fragment) or self._run.decode(sent)
            self._note(
                _ERROR,
                fragment,
                self._run.carry_error(old, self._read(fragment), self._recall(_ERROR, fragment), merged),
            )
        if is_exact:
            values = [(group.of(np.frombuffer(payload, np.float32)),) for group in self.own_payloads.portion.groups]
            copy = self._from_own_parts([(each,) for each in self._programs.copy], values)
            self._anchors[fragment] = jax.device_put([each for (each,) in copy], by_rows(self.state.mesh))
        else:
            update = self._from_own_parts(self._programs.update, self.own_payloads.update.by_group(payload))
            self._anchors[fragment] = self._run.apply_update(self._anchors[fragment], update)
        rows = self._anchors[fragment]
        if kept and self._run.keep_progress:
            rows = self._run.keep_progress(rows, old, self._read(fragment), sent, np.float32(kept))
        self.state.params = self._run.write(self.state.params, rows, np.int32(fragment))
        return self._checksum(fragment)

    @on_all_hosts
    def reset(self) -> None:
        self.state.params = self.global_model()
        self.state.reset_optimizer()

    def global_model(self) -> Params:
        """New parameters that equal the anchors. Every host must call it."""
        params = self.state.copy_params()
        for fragment in range(self.layout.count):
            params = self._run.write(params, self._anchors[fragment], np.int32(fragment))
        return params

    def _read(self, fragment: int) -> RowGroups:
        return self._run.read(self.state.params, np.int32(fragment))

    def _recall(self, kind: str, fragment: int) -> RowGroups | None:
        held = self.state.companions.get(kind)
        return self._run.read(held, np.int32(fragment)) if held else None

    def _note(self, kind: str, fragment: int, rows: RowGroups) -> None:
        self.state.companions[kind] = self._run.write(self.state.companions[kind], rows, np.int32(fragment))

    def _checksum(self, fragment: int) -> Callable[[], int]:
        return functools.partial(int, self._run.checksum(self._anchors[fragment]))

    def _own_parts(self, groups: Sequence[Parts], block: int | None = None) -> Iterator[Parts]:
        """For each of the host's spans: its rows, or its blocks of that size, and whatever follows them here."""
        portion = self.own_payloads.portion
        held = [tuple(map(_local_rows, parts)) for parts in groups]
        starts = [0] * len(groups)
        for span, group in zip(portion.spans, portion.groups, strict=True):
            yield tuple(part[starts[span.group] :] for part in held[span.group])
            starts[span.group] += group.size // (block or group.width)

    def _from_own_parts(self, like: Sequence[Parts], by_span: Sequence[Parts]) -> list[Parts]:
        """Arguments for a program. They are always copies: on a CPU, a device would share the caller's buffer."""
        groups = [
            tuple(np.zeros((len(each) // self.hosts.count, each.shape[1]), each.dtype) for each in parts)
            for parts in like
        ]
        starts = [0] * len(groups)
        for span, parts in zip(self.own_payloads.portion.spans, by_span, strict=True):
            for target, part in zip(groups[span.group], parts, strict=True):
                target[starts[span.group] :][: len(part)] = part
            starts[span.group] += len(parts[0])
        if self.hosts.count == 1:  # a program takes NumPy's arrays faster than they can be put on a device
            return groups
        return jax.tree.map(
            lambda own, each: jax.make_array_from_process_local_data(each.sharding, own, each.shape), groups, list(like)
        )


def _local_rows(array: Array) -> np.ndarray:
    """Those on this host's devices, in order."""
    if array.is_fully_addressable:
        return np.asarray(array)
    return np.concatenate(
        [each.data for each in sorted(array.addressable_shards, key=lambda each: each.index[0].start)]
    )


def _on_host(payload: Any) -> Any:
    """As rows, whether or not they were collected by device."""
    return jax.tree.map(lambda part: part.reshape(math.prod(part.shape[:-1]), part.shape[-1]), jax.device_get(payload))
