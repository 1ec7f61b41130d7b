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
from diloco_cli.spec.weights import FLOAT32_BYTES
from diloco_cli.syncer.fused_kernel import portion_checksum


class MergeOutput(NamedTuple):
    """The result of a round, for one shard's rows."""

    state: FragmentState
    update: memoryview  # the encoded step, for the islands
    checksum: int  # of the new values
    sums: MergeSums


class JaxMerge:
    """Merges a round and takes the outer step, with any codec, merge rule and outer optimizer."""

    def __init__(self, payloads: Payloads, spec: RunSpec) -> None:
        self._groups = payloads.portion.groups
        self._payloads = payloads
        self._method = spec.method
        self._rules = merge_rules(spec, self._groups)
        self._optimizer = outer_optimizer(spec)
        self._like = [jax.ShapeDtypeStruct((group.rows, group.width), jnp.float32) for group in self._groups]
        self._state_like = jax.eval_shape(self._optimizer.init, self._like)
        # These are two programs, since only the merge has to be compiled again for each number of islands.
        self._merge = jax.jit(self._merged)
        self._step = jax.jit(self._stepped)

    def __call__(self, old: FragmentState, payloads: Sequence[memoryview], weights_N: Values) -> MergeOutput:
        gradients, sums = self._merge(self._stacked(payloads), weights_N)

        values = [group.of(old.values) for group in self._groups]
        errors = [group.of(old.error) for group in self._groups]
        state = self._optimizer.init(values) if old.momentum is None else _from_vector(old.momentum, self._state_like)
        new_values, new_state, new_errors, update = self._step(gradients, values, state, errors)
        new = FragmentState(_as_vector(new_values), _as_vector(new_state), _as_vector(new_errors))
        # Encoding would hide a step that is not finite, but the rounding error shows it.
        if not np.isfinite(new.error.sum()):
            raise DilocoError("The merge or the outer optimizer gave a step that is not finite. It was not applied.")

        payload = self._payloads.update.join(update)
        checksum = portion_checksum(new.values, self._payloads.portion)
        return MergeOutput(new, payload, checksum, MergeSums(*np.asarray(sums).tolist()))

    def _stacked(self, payloads: Sequence[memoryview]) -> list[Parts]:
        """Returns the encoded parts of each row group, with the islands along a new first axis."""
        by_island = [self._payloads.contribution.by_group(payload) for payload in payloads]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *by_island)

    def _merged(self, stacked: list[Parts], weights_N: Array) -> tuple[Groups, Array]:
        """Returns the outer gradient of each row group, and the first three `MergeSums`."""
        gradients = []
        sums = jnp.zeros(3)
        codec = self._payloads.contribution.codec
        for group, rule, like, parts in zip(self._groups, self._rules, self._like, stacked, strict=True):
            gradients_NRW = jax.vmap(functools.partial(decode_like, like, codec))(parts)
            gradient_RW = rule(gradients_NRW, weights_N, group.is_embedding)
            gradients.append(gradient_RW)
            agreeing_length, parallel_length = agreement(gradients_NRW, weights_N, is_radial(self._method, group))
            sums += jnp.stack([jnp.sum(gradient_RW**2), agreeing_length, parallel_length])
        return gradients, sums

    def _stepped(self, gradients: Groups, values: Groups, state: optax.OptState, errors: Groups) -> tuple[Any, ...]:
        return outer_step(self._optimizer, self._payloads.update.codec, gradients, values, state, errors)


def _as_vector(tree: Any) -> Values | None:
    """Returns the bytes of a tree's arrays, one after another, as a float32 vector, or None if there are none.

    For a list of row groups, that vector is the flat fragment.
    """
    leaf_bytes = [np.ravel(leaf).view(np.uint8) for leaf in jax.tree.leaves(tree)]
    size = sum(map(len, leaf_bytes))
    if not size:
        return None
    padding = np.zeros(-size % FLOAT32_BYTES, np.uint8)
    return np.concatenate([*leaf_bytes, padding]).view(np.float32)


def _from_vector(vector: Values, like: Any) -> Any:
    """Undoes `_as_vector`, for a tree that has the structure, shapes and types of `like`."""
    leaves, structure = jax.tree.flatten(like)
    offsets = np.cumsum([0, *(leaf.size * leaf.dtype.itemsize for leaf in leaves)])
    if math.ceil(offsets[-1] / FLOAT32_BYTES) != vector.size:
        raise InputError("With these settings, the outer optimizer has another state than the one that was saved.")
    arrays = [
        np.frombuffer(vector, leaf.dtype, leaf.size, offset).reshape(leaf.shape)
        for leaf, offset in zip(leaves, offsets[:-1], strict=True)
    ]
    return jax.tree.unflatten(structure, arrays)
