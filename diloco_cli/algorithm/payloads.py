"""An encoded fragment as bytes: the first part of all its blocks, then the second, and so on.

Each row group takes whole blocks, so that an island can encode it where it lies. A portion of a fragment has a payload
of the same form, and can be cut out of a larger one's without decoding.
"""

import copy
import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from diloco_cli.algorithm.codecs import DENSE_CODECS, Parts, SparseCodec, encode
from diloco_cli.algorithm.fragments import BLOCK, Layout
from diloco_cli.algorithm.integers import ceil_div
from diloco_cli.algorithm.portions import Portion, split
from diloco_cli.errors import InputError
from diloco_cli.plugins import Codec
from diloco_cli.spec.algorithm import BuiltInCompression
from diloco_cli.spec.run import RunSpec


class PayloadFormat:
    """Says where each block lies in the bytes of one portion's payload, under one codec."""

    def __init__(self, codec: Codec, layout: Layout) -> None:
        self.codec = codec
        one_block = jax.ShapeDtypeStruct((codec.block,), jnp.float32)
        self._parts = jax.eval_shape(functools.partial(encode, codec), one_block)  # their shapes, for one block
        self._block_bytes = [math.prod(part.shape) * part.dtype.itemsize for part in self._parts]  # by part
        self._lay_out(Portion.whole(layout))

    def _lay_out(self, portion: Portion) -> None:
        self.portion = portion
        blocks_by_group = [ceil_div(group.size, self.codec.block) for group in portion.groups]
        self._bounds = [0, *itertools.accumulate(blocks_by_group)]  # the blocks at which row groups begin and end
        self._blocks = sum(blocks_by_group)
        self._part_bytes = [self._blocks * block_bytes for block_bytes in self._block_bytes]
        self.size = sum(self._part_bytes)  # in bytes

    def on(self, portion: Portion) -> Self:
        """Returns the format of another portion's payloads, under the same codec."""
        on_portion = copy.copy(self)
        on_portion._lay_out(portion)
        return on_portion

    def places(self, inner: Portion) -> list[slice]:
        """Returns the slices of a payload that, one after another, are the payload of a portion within this one."""
        block_ranges = []
        for group_index, offset, size in self.portion.locate(inner):
            first = self._bounds[group_index] + offset // self.codec.block
            block_ranges.append((first, first + ceil_div(size, self.codec.block)))

        places = []
        part_start = 0
        for block_bytes, part_bytes in zip(self._block_bytes, self._part_bytes, strict=True):
            for first, stop in block_ranges:
                places.append(slice(part_start + first * block_bytes, part_start + stop * block_bytes))
            part_start += part_bytes
        return places

    def parts_like(self, values: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Returns the shapes and types of the parts that so many values are encoded to."""
        blocks = ceil_div(values, self.codec.block)
        return tuple(jax.ShapeDtypeStruct((blocks, like.shape[1]), like.dtype) for like in self._parts)

    def allocate(self) -> memoryview:
        """Returns uninitialised memory for one payload."""
        return np.empty(self.size, np.uint8).data

    def view(self, payload: memoryview) -> Parts:
        """Returns a payload's parts as arrays that share its memory."""
        ends = itertools.accumulate(self._part_bytes)
        return tuple(
            np.frombuffer(payload[end - size : end], like.dtype).reshape(self._blocks, like.shape[1])
            for like, size, end in zip(self._parts, self._part_bytes, ends, strict=True)
        )

    def by_group(self, payload: memoryview) -> list[Parts]:
        """Returns a payload's parts for each row group, as arrays that share its memory."""
        whole = self.view(payload)
        return [tuple(part[start:end] for part in whole) for start, end in itertools.pairwise(self._bounds)]

    def join(self, groups: Iterable[Parts]) -> memoryview:
        """Returns a new payload, made from the parts of each row group. Blocks beyond a group's own are left out."""
        payload = self.allocate()
        for targets, parts in zip(self.by_group(payload), groups, strict=True):
            for target, part in zip(targets, parts, strict=True):
                target[:] = np.asarray(part)[: len(target)]
        return payload

    def of_zeros(self) -> memoryview:
        """Returns a payload that decodes to zeros."""
        zeros = np.zeros((1, self.codec.block), np.float32)
        one_block = tuple(jax.device_get(jax.jit(self.codec.encode)(zeros)))
        return self.join(one_block for _ in self.portion.groups)  # which broadcasts the block over each group

    def peak(self, payload: memoryview) -> float:
        """Returns an upper bound on the decoded magnitudes, or NaN. A codec may know that without decoding."""
        peak_of = getattr(self.codec, "peak", self._decoded_peak)
        return float(peak_of(self.view(payload)))

    @functools.cached_property
    def _decoded_peak(self) -> "jax.stages.Wrapped":
        """A program that finds the peak by decoding, for a codec that has no `peak` of its own."""
        return jax.jit(lambda parts: jnp.nan_to_num(jnp.abs(self.codec.decode(parts)), nan=jnp.inf).max())


class Payloads(NamedTuple):
    """The formats of the three kinds of payload, for one portion of the fragments."""

    contribution: PayloadFormat
    update: PayloadFormat
    exact: PayloadFormat  # its bytes are simply the flat float32 values

    @classmethod
    def of(cls, spec: RunSpec, layout: Layout) -> Self:
        """Returns the formats for whole fragments."""
        contribution = _format(spec, layout, "compression", spec.compression.codec)
        download = spec.compression.download
        update = _format(spec, layout, "compression.download", str(download)) if download else contribution
        return cls(contribution, update, exact=PayloadFormat(DENSE_CODECS["none"], layout))

    @property
    def portion(self) -> Portion:
        return self.exact.portion

    @property
    def block(self) -> int:
        """The fewest values that are a whole number of blocks in every format."""
        return math.lcm(BLOCK, self.contribution.codec.block, self.update.codec.block)

    def on(self, portion: Portion) -> "Payloads":
        """Returns the same formats for another portion."""
        return Payloads(self.contribution.on(portion), self.update.on(portion), self.exact.on(portion))

    def by_shard(self, count: int) -> list["Payloads"]:
        """Splits the fragments among `count` shards, and returns the formats for each shard's portion."""
        portions = split(self.portion.layout, count, self.block)
        if not all(portion.size for portion in portions):
            raise InputError(
                f"topology.syncer_shards={count} leaves a shard without rows, since a fragment has only "
                f"{self.portion.layout.size:,} values. Use fewer shards, or a smaller method.fragments."
            )
        return [self.on(portion) for portion in portions]


def _format(spec: RunSpec, layout: Layout, key: str, name: str) -> PayloadFormat:
    """Returns the format of the plug-in at the config's `key`, or else of the built-in codec with that `name`."""
    if key in spec.plugins:
        codec = spec.build(key)
        try:
            return PayloadFormat(codec, layout)
        except Exception as error:  # the user's code can raise anything
            raise InputError(
                f"{key}._target_={spec.plugins[key].target} is refused: a codec must have a `block`, and an `encode` "
                f"that JAX can trace. It raised {str(error).splitlines()[0]!r}."
            ) from None
    settings = spec.compression
    if name == "sparse" and isinstance(settings, BuiltInCompression):
        assert settings.block and settings.keep, "validation demands them"
        return PayloadFormat(SparseCodec(settings.block, settings.keep), layout)
    return PayloadFormat(DENSE_CODECS[name], layout)
