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
from diloco_cli.algorithm.portions import Portion, split
from diloco_cli.errors import InputError
from diloco_cli.plugins import Codec
from diloco_cli.spec.algorithm import BuiltInCompression
from diloco_cli.spec.run import RunSpec


class PayloadFormat:
    def __init__(self, codec: Codec, layout: Layout) -> None:
        self.codec = codec
        self._parts = jax.eval_shape(
            functools.partial(encode, codec), jax.ShapeDtypeStruct((codec.block,), jnp.float32)
        )
        self._block_bytes = [math.prod(each.shape) * each.dtype.itemsize for each in self._parts]
        self._lay_out(Portion.whole(layout))

    def _lay_out(self, portion: Portion) -> None:
        self.portion = portion
        self._bounds = [0, *itertools.accumulate(-(-group.size // self.codec.block) for group in portion.groups)]
        self._part_bytes = [self._bounds[-1] * each for each in self._block_bytes]
        self.size = sum(self._part_bytes)

    def on(self, portion: Portion) -> Self:
        other = copy.copy(self)
        other._lay_out(portion)
        return other

    def places(self, inner: Portion) -> list[slice]:
        """The bytes that, one after another, are the payload of a portion within this one."""
        block = self.codec.block
        starts = itertools.accumulate(self._part_bytes, initial=0)
        runs = [(self._bounds[i] + at // block, -(-size // block)) for i, at, size in self.portion.locate(inner)]
        return [
            slice(start + first * width, start + (first + count) * width)
            for start, width in zip(starts, self._block_bytes, strict=False)
            for first, count in runs
        ]

    def parts_like(self, values: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """What that many values are encoded to."""
        blocks = -(-values // self.codec.block)
        return tuple(jax.ShapeDtypeStruct((blocks, like.shape[1]), like.dtype) for like in self._parts)

    def allocate(self) -> memoryview:
        return np.empty(self.size, np.uint8).data

    def view(self, payload: memoryview) -> Parts:
        """Its arrays, sharing its memory."""
        ends = itertools.accumulate(self._part_bytes)
        return tuple(
            np.frombuffer(payload[end - size : end], like.dtype).reshape(self._bounds[-1], like.shape[1])
            for like, size, end in zip(self._parts, self._part_bytes, ends, strict=True)
        )

    def by_group(self, payload: memoryview) -> list[Parts]:
        whole = self.view(payload)
        return [tuple(part[start:end] for part in whole) for start, end in itertools.pairwise(self._bounds)]

    def join(self, groups: Iterable[Parts]) -> memoryview:
        """Blocks beyond a group's own are left out."""
        payload = self.allocate()
        for targets, parts in zip(self.by_group(payload), groups, strict=True):
            for target, part in zip(targets, parts, strict=True):
                target[:] = np.asarray(part)[: len(target)]
        return payload

    def of_zeros(self) -> memoryview:
        block = jax.device_get(jax.jit(self.codec.encode)(np.zeros((1, self.codec.block), np.float32)))
        return self.join(tuple(block) for _ in self._bounds[1:])  # one row stands for all

    def peak(self, payload: memoryview) -> float:
        """At least the largest decoded magnitude, or NaN. A codec may know it without decoding."""
        return float(getattr(self.codec, "peak", self._decoded_peak)(self.view(payload)))

    @functools.cached_property
    def _decoded_peak(self) -> "jax.stages.Wrapped":
        return jax.jit(lambda parts: jnp.nan_to_num(jnp.abs(self.codec.decode(parts)), nan=jnp.inf).max())


class Payloads(NamedTuple):
    contribution: PayloadFormat
    update: PayloadFormat
    exact: PayloadFormat  # which is the flat float32 values

    @classmethod
    def of(cls, spec: RunSpec, layout: Layout) -> Self:
        up = _format(spec, layout, "compression", spec.compression.codec)
        down = spec.compression.download
        update = _format(spec, layout, "compression.download", str(down)) if down else up
        return cls(up, update, PayloadFormat(DENSE_CODECS["none"], layout))

    @property
    def portion(self) -> Portion:
        return self.exact.portion

    @property
    def block(self) -> int:
        """A whole number of each format's blocks."""
        return math.lcm(BLOCK, self.contribution.codec.block, self.update.codec.block)

    def on(self, portion: Portion) -> "Payloads":
        return Payloads(*(each.on(portion) for each in self))

    def by_shard(self, count: int) -> list["Payloads"]:
        portions = split(self.portion.layout, count, self.block)
        if not all(each.size for each in portions):
            raise InputError(
                f"topology.syncer_shards={count} leaves a shard without rows, since a fragment has only "
                f"{self.portion.layout.size:,} values. Use fewer shards, or a smaller method.fragments."
            )
        return list(map(self.on, portions))


def _format(spec: RunSpec, layout: Layout, key: str, name: str) -> PayloadFormat:
    if key in spec.plugins:
        codec = spec.build(key)
        try:
            return PayloadFormat(codec, layout)
        except Exception as error:  # the user's code can raise anything
            raise InputError(
                f"{key}._target_={spec.plugins[key].target} is refused: a codec must have a `block`, and an `encode` "
                f"that JAX can trace. It raised {str(error).splitlines()[0]!r}."
            ) from None
    if name == "sparse" and isinstance(settings := spec.compression, BuiltInCompression):
        assert settings.block and settings.keep, "validation demands them"
        return PayloadFormat(SparseCodec(settings.block, settings.keep), layout)
    return PayloadFormat(DENSE_CODECS[name], layout)
