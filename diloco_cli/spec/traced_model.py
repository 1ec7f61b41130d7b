"""Finds a model's weights by tracing its constructor, which allocates nothing."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from diloco_cli.errors import InputError
from diloco_cli.spec.architecture import Architecture, LanguageModel, LogicalAxes


class TracedModel:
    """Converts between an NNX module and a flat list of its arrays, which are in the order of `weights`."""

    def __init__(self, architecture: Architecture, compute_dtype: str) -> None:
        self._architecture = architecture
        self._compute_dtype = compute_dtype
        self._graph, state = jax.eval_shape(self._split, 0)
        self._structure = jax.tree.structure(state)
        variables = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
        self.weights = [_describe(path, variable) for path, variable in variables]

    def initial_arrays(self, seed: int | jax.Array) -> list[jax.Array]:
        _, state = self._split(seed)
        return jax.tree.leaves(state)

    def with_arrays(self, arrays: Sequence[jax.Array]) -> LanguageModel:
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, arrays))

    def _split(self, seed: int | jax.Array) -> tuple[nnx.GraphDef[LanguageModel], Any]:
        """Builds the model, and splits it into its structure and its variables."""
        return nnx.split(self._architecture.build(nnx.Rngs(jax.random.key(seed)), self._compute_dtype))


def _describe(path: tuple[Any, ...], variable: object) -> tuple[str, tuple[int, ...], LogicalAxes]:
    """Returns the variable's name, shape and logical axes."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    if not isinstance(variable, nnx.Param) or variable.get_value().dtype != jnp.float32:
        raise InputError(f"The model's variable {name} is not a float32 nnx.Param. Only those can be merged.")
    shape = variable.get_value().shape
    return name, shape, variable.get_metadata().get("logical_axes", (None,) * len(shape))
