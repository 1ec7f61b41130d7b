"""An island's anchors, on its devices. Only packed bytes cross to and from the host."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from diloco_cli.algorithm.codecs import Codec
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.island.fragment_ops import FragmentPrograms, RowGroups, by_rows
from diloco_cli.spec.abstract_model import Params
from diloco_cli.train.multihost import Hosts, together
from diloco_cli.train.state import TrainState


class Anchors:
    """Only the step thread calls these methods. The functions that they return launch nothing on a device, and
    read arrays that are never donated, so any thread of the first host may call them later.
    """

    def __init__(self, layout: Layout, codec: Codec, train_state: TrainState, hosts: Hosts) -> None:
        self._layout, self._codec, self._train_state, self.hosts = layout, codec, train_state, hosts
        self._programs = FragmentPrograms(layout, codec, train_state.mesh, train_state.programs.params, hosts.count)
        self._run = train_state.compiler(f"fragments-{layout.count}-{codec.bits}", self._programs.lower)
        hosts.agree(True)  # the slowest compile is waited for here, where no collective can time out
        self._anchors: list[RowGroups] = [self._read(fragment) for fragment in range(layout.count)]

    @together
    def checksum(self, fragment: int) -> int:
        return self._checksum(fragment)

    @together
    def contribution(self, fragment: int) -> Callable[[], tuple[memoryview, float]]:
        """Starts encoding. The result fetches the payload, and the largest magnitude before encoding."""
        packed, peak = self._run["encode"](self._anchors[fragment], self._read(fragment))
        packed = self._within_reach("update", packed)

        def fetch() -> tuple[memoryview, float]:
            payload = self._codec.allocate(self._layout.size)
            whole = self._codec.view(payload)
            for group, part in zip(self._layout.groups, _on_host(packed), strict=True):
                whole.blocks(group.offset, group.size).fill(part.blocks(0, group.size))
            return payload, float(peak)

        return fetch

    @together
    def copy(self, fragment: int) -> Callable[[], memoryview]:
        held = self._within_reach("copy", self._anchors[fragment])
        if self.hosts.count > 1:  # every device holds all of it now, which must not last into a step
            held = _on_host(held) if self.hosts.is_first else None

        def fetch() -> memoryview:
            values = np.empty(self._layout.size, np.float32)
            for group, part in zip(self._layout.groups, held, strict=True):
                group.of(values)[:] = np.asarray(part)[: group.rows]
            return values.data.cast("B")

        return fetch

    @together
    def overwrite(self, fragment: int, is_exact: bool, *, payload: memoryview | None = None) -> int:
        """Moves the anchor by an update, or replaces it, and writes it over the parameters. Returns its checksum."""
        if is_exact:
            values = payload and [group.of(np.frombuffer(payload, np.float32)) for group in self._layout.groups]
            self._anchors[fragment] = self._to_devices("copy", self._programs.copy, values)
        else:
            parts = payload and [
                self._codec.view(payload).blocks(group.offset, group.size) for group in self._layout.groups
            ]
            update = self._to_devices("update", self._programs.update, parts)
            self._anchors[fragment] = self._run["move"](self._anchors[fragment], update)
        self._train_state.params = self._write(self._train_state.params, fragment)
        return self._checksum(fragment)

    @together
    def reset(self) -> None:
        self._train_state.params = self.global_model()
        self._train_state.reset_optimizer()

    def global_model(self) -> Params:
        """New parameters that equal the anchors. Every host must call it."""
        params = self._train_state.copy_params()
        for fragment in range(self._layout.count):
            params = self._write(params, fragment)
        return params

    def _read(self, fragment: int) -> RowGroups:
        return self._run["read"](self._train_state.params, np.int32(fragment))

    def _write(self, params: Params, fragment: int) -> Params:
        return self._run["write"](params, self._anchors[fragment], np.int32(fragment))

    def _checksum(self, fragment: int) -> int:
        return int(self._run["checksum"](self._anchors[fragment]))

    def _within_reach(self, kind: str, payload: Any) -> Any:
        return self._run[f"collect_{kind}"](payload) if self.hosts.count > 1 else payload

    def _to_devices(self, kind: str, like: Any, parts: Any) -> Any:
        """Only the first host has the parts."""
        padded = jax.tree.map(_padded, like, parts) if parts else None
        if self.hosts.count == 1:
            return jax.device_put(padded, by_rows(self._train_state.mesh))
        return self._run[f"spread_{kind}"](jax.tree.map(self._offer, like, *([padded] if padded else [])))

    def _offer(self, like: jax.ShapeDtypeStruct, part: np.ndarray | None = None) -> Array:
        """The part on one device of the first host, and zeros on every other."""
        mesh = self._train_state.mesh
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
