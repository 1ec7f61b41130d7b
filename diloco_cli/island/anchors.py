"""An island's anchors: the last global values of each fragment, on its devices. Only packed bytes reach the host."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled

from diloco_cli.algorithm.codecs import Parts
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.island.fragment_ops import CompiledFragmentOps, FragmentPrograms, RowGroups, by_rows
from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.run import RunSpec
from diloco_cli.train.multihost import Hosts, on_all_hosts
from diloco_cli.train.state import TrainState

# For error feedback. They are shaped like the parameters, so that a checkpoint of them suits any mesh.
_ERROR, _SENT = "error", "sent"


class Encoded(NamedTuple):
    payload: memoryview
    peak: float  # the largest magnitude, before encoding


class Anchors:
    """Only the step thread calls these methods. The functions that they return launch nothing on a device, and
    read arrays that are never donated, so any thread of the first host may call them later.
    """

    def __init__(self, spec: RunSpec, state: TrainState, hosts: Hosts) -> None:
        self.state, self.hosts = state, hosts
        self.layout = layout = Layout.of(state.programs.abstract_model.weights, spec.method.fragments)
        self.payloads, feedback = Payloads.of(spec, layout), spec.compression.error_feedback
        self._programs = FragmentPrograms(layout, self.payloads, state.mesh, state.programs.params, hosts.count)
        lower = functools.partial(self._programs.lower, feedback)
        self._run = CompiledFragmentOps(**state.compiler(f"fragments-{layout.count}", lower))
        hosts.agree(True)  # the slowest compile is waited for here, where no collective can time out
        self._anchors: list[RowGroups] = [self._read(fragment) for fragment in range(layout.count)]
        self._sent: dict[int, list[Parts]] = {}  # by fragment, until its update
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
        self._sent[fragment] = parts
        if self._run.decode and _SENT in self.state.companions:
            self._note(_SENT, fragment, self._run.decode(parts))
        parts = self._run.collect_contribution(parts) if self._run.collect_contribution else parts
        return lambda: Encoded(self.payloads.contribution.join(_on_host(parts)), float(peak))

    @on_all_hosts
    def copy(self, fragment: int) -> Callable[[], memoryview]:
        held: Any = self._anchors[fragment]
        if self._run.collect_copy:  # every device then holds all of it, which must not last into a step
            collected = self._run.collect_copy(held)
            held = _on_host(collected) if self.hosts.is_first else None

        def fetch() -> memoryview:
            values = np.empty(self.layout.size, np.float32)
            for group, part in zip(self.layout.groups, held, strict=True):
                group.of(values)[:] = np.asarray(part)[: group.rows]
            return values.data.cast("B")

        return fetch

    @on_all_hosts
    def overwrite(
        self,
        fragment: int,
        is_exact: bool,
        kept: float = 0,
        is_merged: bool = False,
        *,
        payload: memoryview | None = None,
    ) -> Callable[[], int]:
        """Moves the anchor by an update, or replaces it, and writes it over the parameters. Starts its checksum.

        The parameters keep a share `kept` of their change since the fragment's last contribution.
        """
        old, sent = self._anchors[fragment], self._sent.pop(fragment, None)
        if is_merged and self._run.carry_error and self._run.decode:
            merged = self._recall(_SENT, fragment) or self._run.decode(sent)
            self._note(
                _ERROR,
                fragment,
                self._run.carry_error(old, self._read(fragment), self._recall(_ERROR, fragment), merged),
            )
        if is_exact:
            values = payload and [group.of(np.frombuffer(payload, np.float32)) for group in self.layout.groups]
            self._anchors[fragment] = self._to_devices(self._run.spread_copy, self._programs.copy, values)
        else:
            parts = payload and self.payloads.update.by_group(payload)
            update = self._to_devices(self._run.spread_update, self._programs.update, parts)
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

    def _to_devices(self, spread: Compiled | None, like: Any, parts: Any) -> Any:
        """Only the first host has the parts."""
        padded = jax.tree.map(_padded, like, parts) if parts else None
        if spread is None:
            return jax.device_put(padded, by_rows(self.state.mesh))
        return spread(jax.tree.map(self._on_first_device, like, *([padded] if padded else [])))

    def _on_first_device(self, like: jax.ShapeDtypeStruct, part: np.ndarray | None = None) -> Array:
        """The part on one device of the first host, and zeros on every other."""
        mesh = self.state.mesh
        shards = [
            jax.device_put(part[None], device)
            if part is not None and index == 0
            else jnp.zeros((1, *like.shape), like.dtype, device=device)
            for index, device in enumerate(mesh.local_devices)
        ]
        return jax.make_array_from_single_device_arrays((mesh.size, *like.shape), by_rows(mesh), shards)


def _on_host(payload: Any) -> Any:
    """As rows, whether or not they were collected by device."""
    return jax.tree.map(lambda part: part.reshape(math.prod(part.shape[:-1]), part.shape[-1]), jax.device_get(payload))


def _padded(like: jax.ShapeDtypeStruct, array: np.ndarray) -> np.ndarray:
    """Always a copy: on a CPU, `device_put` would share the caller's buffer."""
    padded = np.zeros(like.shape, like.dtype)
    padded[: len(array)] = array
    return padded
