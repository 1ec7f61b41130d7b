"""The programs that move fragments on a mesh. Lowering them allocates nothing, so a dry run can do it too."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.stages import Lowered

from diloco_cli.island import slabs
from diloco_cli.island.mesh import abstract, sharding
from diloco_cli.island.slabs import Slabs
from diloco_cli.sync import anchor
from diloco_cli.sync.codecs import Codec, Packed
from diloco_cli.sync.layout import Layout


class FragmentPrograms:
    """On an island of several hosts only the first talks to the syncer, so payloads also cross the mesh."""

    def __init__(self, layout: Layout, codec: Codec, mesh: Mesh, params: dict[str, Any], hosts: int) -> None:
        self._layout, self._codec, self._mesh, self._params, self._hosts = layout, codec, mesh, params, hosts
        self._rows = slabs.by_rows(mesh)
        self._anchors = [
            jax.ShapeDtypeStruct((slabs.padded_rows(slab, mesh), slab.width), jnp.float32, sharding=self._rows)
            for slab in layout.slabs
        ]
        packed = [jax.eval_shape(codec.encode, each) for each in self._anchors]
        self.update = abstract(packed, jax.tree.map(lambda _: self._rows, packed))
        self.copy = self._anchors

    def lower(self) -> Iterator[tuple[str, Lowered]]:
        layout, mesh, rows, everywhere = self._layout, self._mesh, self._rows, sharding(self._mesh)
        params, anchors = self._params, self._anchors
        fragment = jax.ShapeDtypeStruct((), jnp.int32, sharding=everywhere)
        shardings = {name: param.sharding for name, param in params.items()}
        read = jax.jit(functools.partial(slabs.read, layout, mesh, shardings), out_shardings=rows)
        write = functools.partial(slabs.write, layout, mesh, shardings)
        encode = jax.jit(self._encode_difference, out_shardings=(rows, everywhere))
        yield "write", jax.jit(write, donate_argnums=0, out_shardings=shardings).lower(params, anchors, fragment)
        yield "read", read.lower(params, fragment)
        yield "encode", encode.lower(anchors, anchors)
        yield "move", jax.jit(self._moved, out_shardings=rows).lower(anchors, self.update)
        yield "checksum", jax.jit(self._sum_checksums, out_shardings=everywhere).lower(anchors)
        for kind, payload in {"update": self.update, "copy": self.copy}.items() if self._hosts > 1 else ():
            offers = jax.tree.map(self._one_for_each_device, payload)
            yield f"collect_{kind}", jax.jit(self._by_device, out_shardings=everywhere).lower(payload)
            yield f"spread_{kind}", jax.jit(_the_only_offer, out_shardings=rows).lower(offers)

    def _one_for_each_device(self, part: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self._mesh.size, *part.shape), part.dtype, sharding=self._rows)

    def _by_device(self, payload: Any) -> Any:
        """Gathered along an axis of their own. Joining rows that do not fill whole tiles takes minutes to compile."""
        size = self._mesh.size
        return jax.tree.map(lambda part: part.reshape(size, len(part) // size, part.shape[1]), payload)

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


def _the_only_offer(offers: Any) -> Any:
    """All devices but one offer zeros. Summed as integers, the bits stay as they are."""

    def total(offer: Array) -> Array:
        bits = jax.lax.bitcast_convert_type(offer, f"uint{8 * offer.dtype.itemsize}")
        return jax.lax.bitcast_convert_type(jnp.sum(bits, axis=0, dtype=bits.dtype), offer.dtype)

    return jax.tree.map(total, offers)
