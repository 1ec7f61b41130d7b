"""A model as pure functions of a flat dict of parameters. The only part of `spec` that imports JAX."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx

from diloco_cli.errors import InputError
from diloco_cli.spec.adapter import Adapter, Factors, Lora, adapted_weights
from diloco_cli.spec.architecture import AdaptableModel, Architecture, LanguageModel
from diloco_cli.spec.weights import Weight

Params = dict[str, jax.Array]


class AbstractModel:
    """Describes a model's weights without allocating them."""

    def __init__(self, architecture: Architecture, compute_dtype: str, adapter: Adapter | None = None) -> None:
        self._architecture = architecture
        self._compute_dtype = compute_dtype
        self._graph, state = jax.eval_shape(self._split, 0)
        self._structure = jax.tree.structure(state)
        variables = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
        self._own = tuple(
            _describe(jax.tree_util.keystr(path, simple=True, separator="."), variable) for path, variable in variables
        )
        self.weights: Sequence[Weight] = self._own
        self._factors: list[Factors] = []
        if isinstance(adapter, Lora):
            self.weights = adapted_weights(architecture, adapter)
            self._factors = adapter.factors(architecture)
            self._scale = adapter.scale

    def initialize(self, seed: int | jax.Array) -> Params:
        """The weights that are trained. An adapter starts as no change, with the spread that PEFT gives it."""
        if not self._factors:
            _, state = self._split(seed)
            return {weight.name: leaf for weight, leaf in zip(self._own, jax.tree.leaves(state), strict=True)}
        params = {}
        keys = jax.random.split(jax.random.key(seed), len(self._factors))
        for key, (_, a, b, _) in zip(keys, self._factors, strict=True):
            params[a.name] = jax.random.uniform(key, a.shape, minval=-1, maxval=1) * a.shape[-1] ** -0.5
            params[b.name] = jnp.zeros(b.shape)
        return params

    def bind(self, params: Mapping[str, Any]) -> LanguageModel:
        """To every weight, frozen or not. A list stands for the layers of a stacked weight.

        The compiler cancels this stacking against an unrolled model's unstacking, which would copy every weight.
        """
        leaves = [jnp.stack(each) if isinstance(each := params[weight.name], list) else each for weight in self._own]
        model = nnx.merge(self._graph, jax.tree.unflatten(self._structure, leaves))
        for base, a, b, _ in self._factors:
            cast(AdaptableModel, model).adapt(base.name, params[a.name], self._scale * params[b.name])
        return model

    def _split(self, seed: int | jax.Array) -> tuple[nnx.GraphDef[LanguageModel], Any]:
        return nnx.split(self._architecture.build(nnx.Rngs(jax.random.key(seed)), self._compute_dtype))


def _describe(name: str, variable: object) -> Weight:
    if not isinstance(variable, nnx.Param) or variable.get_value().dtype != jnp.float32:
        raise InputError(f"The model's variable {name} is not a float32 nnx.Param. Only those can be merged.")
    shape = variable.get_value().shape
    return Weight(name, shape, variable.get_metadata().get("logical_axes", (None,) * len(shape)))
