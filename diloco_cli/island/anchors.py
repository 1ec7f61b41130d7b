"""An island's anchors, on its devices. Only packed bytes cross to and from the host."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from diloco_cli.island import slabs
from diloco_cli.island.mesh import sharding
from diloco_cli.island.slabs import Slabs
from diloco_cli.spec.blueprint import Params
from diloco_cli.sync import anchor
from diloco_cli.sync.codecs import Codec, Packed
from diloco_cli.sync.layout import BLOCK, Layout


class Anchors:
    """Only the step thread calls these methods. The functions that they return launch nothing on a device, and
    read arrays that are never donated, so any thread may call them later.
    """

    def __init__(self, layout: Layout, codec: Codec, mesh: Mesh, params: Params) -> None:
        self._layout, self._codec, self._mesh = layout, codec, mesh
        self._rows = rows = slabs.by_rows(mesh)
        shardings: dict[str, NamedSharding] = jax.tree.map(lambda param: param.sharding, params)
        self.read = jax.jit(functools.partial(slabs.read, layout, mesh), out_shardings=rows)
        self.write = jax.jit(functools.partial(slabs.write, layout), donate_argnums=0, out_shardings=shardings)
        self._encode = jax.jit(self._encode_difference, out_shardings=(rows, sharding(mesh)))
        self._move = jax.jit(self._moved, out_shardings=rows)
        self._checksum = jax.jit(self._sum_checksums)
        self._anchors: list[Slabs] = [self.read(params, fragment) for fragment in range(layout.count)]

    def warm_up(self, params: Params) -> Params:
        """Compiles everything, by exchanging a change of zero."""
        payload, _ = self.contribution(params, 0)()
        self._move(self._anchors[0], self._to_device(payload))
        return self.global_model(params)

    def checksum(self, fragment: int) -> int:
        return int(self._checksum(self._anchors[fragment]))

    def contribution(self, params: Params, fragment: int) -> Callable[[], tuple[memoryview, float]]:
        """Starts encoding. The result fetches the payload, and the largest magnitude before encoding."""
        packed, peak = self._encode(self._anchors[fragment], self.read(params, fragment))

        def fetch() -> tuple[memoryview, float]:
            payload = self._codec.allocate(self._layout.size)
            whole = self._codec.view(payload)
            for slab, part in zip(self._layout.slabs, jax.device_get(packed), strict=True):
                whole.blocks(slab.offset, slab.size).fill(part.blocks(0, slab.size))
            return payload, float(peak)

        return fetch

    def copy(self, fragment: int) -> Callable[[], memoryview]:
        held = self._anchors[fragment]

        def fetch() -> memoryview:
            values = np.empty(self._layout.size, np.float32)
            for slab, part in zip(self._layout.slabs, held, strict=True):
                slab.of(values)[:] = np.asarray(part)[: slab.rows]
            return values.data.cast("B")

        return fetch

    def apply(self, params: Params, fragment: int, update: memoryview) -> Params:
        self._anchors[fragment] = self._move(self._anchors[fragment], self._to_device(update))
        return self.write(params, self._anchors[fragment], fragment)

    def install(self, params: Params, fragment: int, copy: memoryview) -> Params:
        values = np.frombuffer(copy, np.float32)
        parts = [_padded(slab.of(values), slabs.padded_rows(slab, self._mesh)) for slab in self._layout.slabs]
        self._anchors[fragment] = jax.device_put(parts, self._rows)
        return self.write(params, self._anchors[fragment], fragment)

    def global_model(self, like: Params) -> Params:
        """New parameters that equal the anchors."""
        params = jax.device_put(like, may_alias=False)
        for fragment, held in enumerate(self._anchors):
            params = self.write(params, held, fragment)
        return params

    def _to_device(self, payload: memoryview) -> list[Packed]:
        whole, parts = self._codec.view(payload), []
        for slab in self._layout.slabs:
            blocks = slabs.padded_rows(slab, self._mesh) * slab.width // BLOCK
            parts.append(Packed(*(_padded(array, blocks) for array in whole.blocks(slab.offset, slab.size))))
        return jax.device_put(parts, self._rows)

    def _encode_difference(self, anchors: Slabs, current: Slabs) -> tuple[list[Packed], Array]:
        changes = [held - now for held, now in zip(anchors, current, strict=True)]
        # A maximum may skip NaN on some devices, and encoding would hide it.
        peaks = [jnp.max(jnp.where(jnp.isnan(change), jnp.inf, jnp.abs(change)), initial=0) for change in changes]
        return [self._codec.encode(change) for change in changes], jnp.max(jnp.stack(peaks))

    def _moved(self, anchors: Slabs, update: list[Packed]) -> Slabs:
        return [anchor.move(held, part, self._codec) for held, part in zip(anchors, update, strict=True)]

    def _sum_checksums(self, anchors: Slabs) -> Array:
        offsets = (slab.offset % anchor.CHECKSUM_MODULUS for slab in self._layout.slabs)
        return jnp.sum(jnp.stack(list(map(anchor.checksum, anchors, offsets))), dtype=jnp.uint32)


def _padded(array: np.ndarray, rows: int) -> np.ndarray:
    """Always a copy: on a CPU, `device_put` would share the caller's buffer."""
    padded = np.zeros((rows, array.shape[1]), array.dtype)
    padded[: len(array)] = array
    return padded
