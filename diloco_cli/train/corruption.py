"""What a faulty chip does to a step's change of the parameters. Only a run whose `chaos` asks for it compiles this."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.faults import OF_NUMBERS, Corruption


def as_argument(corruption: Corruption | None) -> NDArray[np.float32]:
    """Encodes a corruption as an argument of the step: the number of its kind, which is 0 for none, and its factor."""
    if corruption is None:
        return np.zeros(2, np.float32)
    kind, factor = corruption  # unpacked, since it arrives as a plain list on the hosts that follow the first
    return np.array([1 + OF_NUMBERS.index(kind), factor], np.float32)


def corrupted(changes: Params, argument: Array) -> Params:
    """Returns a step's changes as altered by the corruption that `as_argument` has encoded."""
    kind, factor = argument

    def scale(change: Array) -> Array:
        return factor * change

    def negate(change: Array) -> Array:
        return -factor * change

    def scramble(change: Array) -> Array:
        return factor * jnp.roll(change, 1, axis=tuple(range(change.ndim)))

    def noise(change: Array) -> Array:
        size = jnp.sqrt(jnp.mean(change**2))
        seed = jax.lax.bitcast_convert_type(size, jnp.uint32)  # differs in each step, and is the same in a replay
        return change + factor * size * jax.random.normal(jax.random.key(seed), change.shape)

    def unchanged(tree: Params) -> Params:
        return tree

    by_name = {"scale": scale, "negate": negate, "scramble": scramble, "noise": noise}
    branches = [functools.partial(jax.tree.map, by_name[name]) for name in OF_NUMBERS]
    return jax.lax.switch(kind.astype(jnp.int32), [unchanged, *branches], changes)
