"""What a faulty chip does to a step, for `chaos`. The step's change to the parameters is altered after the fact."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli.spec.abstract_model import Params


def corrupted(before: Params, after: Params, kind: str, factor: float, seed: int) -> Params:
    """Returns the parameters after a step that went wrong. The same seed gives the same bits."""
    result = _corrupt(before, after, kind, factor, jax.random.key(seed))
    return jax.device_put(result, jax.tree.map(lambda values: values.sharding, after))


@functools.partial(jax.jit, static_argnames="kind")
def _corrupt(before: Params, after: Params, kind: str, factor: float, key: Array) -> Params:
    structure = jax.tree.structure(before)
    keys = jax.tree.unflatten(structure, list(jax.random.split(key, structure.num_leaves)))
    return jax.tree.map(lambda old, new, own_key: old + _altered(new - old, kind, factor, own_key), before, after, keys)


def _altered(change: Array, kind: str, factor: float, key: Array) -> Array:
    match kind:
        case "scale":
            return factor * change
        case "negate":
            return -factor * change
        case "scramble":
            shift = jax.random.randint(key, (), 1, max(2, change.size))
            return factor * jnp.roll(change, shift)
        case "noise":
            return change + factor * jnp.sqrt(jnp.mean(change**2)) * jax.random.normal(key, change.shape)
    raise AssertionError(f"{kind} is no corruption")
