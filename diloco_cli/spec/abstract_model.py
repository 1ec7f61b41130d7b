"""A model as pure functions of a flat dict of parameters. The only part of `spec` that imports JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from diloco_cli.errors import InputError
from diloco_cli.spec.architecture import Architecture, LanguageModel
from diloco_cli.spec.weights import Weight

Params = dict[str, jax.Array]


class AbstractModel:
    """Describes a model's weights without allocating them."""

    def __init__(self, architecture: Architecture, compute_dtype: str) -> None:
        self._architecture = architecture
        self._compute_dtype = compute_dtype
        self._graph, state = jax.eval_shape(self._split, 0)
        self._structure = jax.tree.structure(state)
        variables = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
        self.weights = tuple(
            _describe(jax.tree_util.keystr(path, simple=True, separator="."), variable) for path, variable in variables
        )

    def initialize(self, seed: int | jax.Array) -> Params:
        _, state = self._split(seed)
        return {weight.name: leaf for weight, leaf in zip(self.weights, jax.tree.leaves(state), strict=True)}

    def bind(self, params: Params) -> LanguageModel:
        leaves = [params[weight.name] for weight in self.weights]
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, leaves))

    def _split(self, seed: int | jax.Array) -> tuple[nnx.GraphDef[LanguageModel], Any]:
        return nnx.split(self._architecture.build(nnx.Rngs(jax.random.key(seed)), self._compute_dtype))


def _describe(name: str, variable: object) -> Weight:
    if not isinstance(variable, nnx.Param) or variable.get_value().dtype != jnp.float32:
        raise InputError(f"The model's variable {name} is not a float32 nnx.Param. Only those can be merged.")
    shape = variable.get_value().shape
    return Weight(name, shape, variable.get_metadata().get("logical_axes", (None,) * len(shape)))
