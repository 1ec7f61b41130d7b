"""Runs `algorithm.merge` and `algorithm.outer` as they are written, on a shard's rows. Plug-ins take this path."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from diloco_cli.algorithm.codecs import Parts, decode_like
from diloco_cli.algorithm.fragments import FragmentState, Values
from diloco_cli.algorithm.merge import agreement, is_radial, merge_rules
from diloco_cli.algorithm.outer import Groups, outer_optimizer, outer_step
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.errors import DilocoError, InputError
from diloco_cli.protocol.shard.messages import MergeSums
from diloco_cli.spec.run import RunSpec
from diloco_cli.syncer.fused_kernel import portion_checksum


class MergeOutput(NamedTuple):
    state: FragmentState
    update: memoryview
    checksum: int
    sums: MergeSums


class JaxMerge:
    def __init__(self, payloads: Payloads, spec: RunSpec) -> None:
        self._groups = payloads.portion.groups
        self._payloads = payloads
        self._method = spec.method
        self._rules = merge_rules(spec, self._groups)
        self._optimizer = outer_optimizer(spec)
        self._like = [jax.ShapeDtypeStruct((group.rows, group.width), jnp.float32) for group in self._groups]
        self._state_like = jax.eval_shape(self._optimizer.init, self._like)
        # Apart, since only the first is compiled again for each number of islands.
        self._merge = jax.jit(self._merged)
        self._step = jax.jit(self._stepped)

    def __call__(self, old: FragmentState, payloads: Sequence[memoryview], weights_N: Values) -> MergeOutput:
        by_island = map(self._payloads.contribution.by_group, payloads)
        gradients, sums = self._merge(jax.tree.map(lambda *parts: np.stack(parts), *by_island), weights_N)
        values, errors = ([group.of(each) for group in self._groups] for each in (old.values, old.error))
        state = self._optimizer.init(values) if old.momentum is None else _from_vector(old.momentum, self._state_like)
        *results, update = self._step(gradients, values, state, errors)
        new = FragmentState(*map(_as_vector, results))
        if not np.isfinite(new.error.sum()):  # the step itself, which encoding would hide
            raise DilocoError("The merge or the outer optimizer gave a step that is not finite. It was not applied.")
        payload = self._payloads.update.join(update)
        checksum = portion_checksum(new.values, self._payloads.portion)
        return MergeOutput(new, payload, checksum, MergeSums(*np.asarray(sums).tolist()))

    def _merged(self, stacked: list[Parts], weights_N: Array) -> tuple[Groups, Array]:
        gradients = []
        sums = jnp.zeros(3)
        codec = self._payloads.contribution.codec
        for group, rule, like, parts in zip(self._groups, self._rules, self._like, stacked, strict=True):
            gradients_NRW = jax.vmap(functools.partial(decode_like, like, codec))(parts)
            gradients.append(rule(gradients_NRW, weights_N, group.is_embedding))
            lengths = agreement(gradients_NRW, weights_N, is_radial(self._method, group))
            sums += jnp.stack([jnp.sum(gradients[-1] ** 2), *lengths])
        return gradients, sums

    def _stepped(self, gradients: Groups, values: Groups, state: optax.OptState, errors: Groups) -> tuple[Any, ...]:
        return outer_step(self._optimizer, self._payloads.update.codec, gradients, values, state, errors)


def _as_vector(tree: Any) -> Values | None:
    """The bytes of its arrays, one after another. Of row groups, that is the flat fragment."""
    parts = [np.ravel(leaf).view(np.uint8) for leaf in jax.tree.leaves(tree)]
    size = sum(map(len, parts))
    return np.concatenate([*parts, np.zeros(-size % 4, np.uint8)]).view(np.float32) if size else None


def _from_vector(vector: Values, like: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    offsets = np.cumsum([0, *(each.size * each.dtype.itemsize for each in leaves)])
    if math.ceil(offsets[-1] / 4) != vector.size:
        raise InputError("With these settings, the outer optimizer has another state than the one that was saved.")
    arrays = (np.frombuffer(vector, each.dtype, each.size, at) for each, at in zip(leaves, offsets, strict=False))
    return jax.tree.unflatten(structure, [each.reshape(leaf.shape) for each, leaf in zip(arrays, leaves, strict=True)])
