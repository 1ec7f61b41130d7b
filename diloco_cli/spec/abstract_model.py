"""A model as pure functions of a flat dict of parameters. In `spec`, only this and `traced_model` import JAX."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp

from diloco_cli.spec.adapter import Adapter, Factors, Lora, adapted_weights
from diloco_cli.spec.architecture import AdaptableModel, Architecture, LanguageModel, ModelWithNewRows, QuantizedModel
from diloco_cli.spec.quantization import SCALES_SUFFIX
from diloco_cli.spec.traced_model import TracedModel
from diloco_cli.spec.weights import REFERENCE_PREFIX, Weight

Params = dict[str, jax.Array]


class AbstractModel:
    """Describes a model's weights without allocating them."""

    def __init__(self, architecture: Architecture, compute_dtype: str, adapter: Adapter | None = None) -> None:
        self.architecture = architecture
        self.compute_dtype = compute_dtype
        self._adapter = adapter
        self._traced = TracedModel(architecture, compute_dtype)
        self._model_weights = tuple(Weight(*described) for described in self._traced.weights)
        self.weights: Sequence[Weight] = self._model_weights  # with an adapter, its factors too
        self._factors: list[Factors] = []
        self._row_changes: dict[str, Weight] = {}
        if isinstance(adapter, Lora):
            self.weights = adapted_weights(architecture, adapter)
            self._factors = adapter.factors(architecture)
            self._scale = adapter.scale
            self._row_changes = adapter.row_changes(architecture)
            self._new_tokens = adapter.new_tokens

    @functools.cached_property
    def unrolled(self) -> "AbstractModel":
        """The same model without a scan over its layers, as a cache of keys and values needs it."""
        return self._with_scan(False)

    @functools.cached_property
    def scanned(self) -> "AbstractModel":
        """The same model with a scan over its layers, which compiles soonest."""
        return self._with_scan(True)

    def _with_scan(self, scan: bool) -> "AbstractModel":
        architecture: Any = self.architecture
        if getattr(architecture, "scan", scan) == scan:
            return self
        return AbstractModel(dataclasses.replace(architecture, scan=scan), self.compute_dtype, self._adapter)

    def initialize(self, seed: int | jax.Array) -> Params:
        """Returns first values for the weights that are trained.

        An adapter starts out changing nothing: `b` is zero, and `a` has the spread that PEFT gives it.
        """
        if not self._factors:
            arrays = self._traced.initial_arrays(seed)
            return {weight.name: array for weight, array in zip(self._model_weights, arrays, strict=True)}
        params = {}
        keys = jax.random.split(jax.random.key(seed), len(self._factors))
        for key, (_, a, b, _) in zip(keys, self._factors, strict=True):
            params[a.name] = jax.random.uniform(key, a.shape, minval=-1, maxval=1) * a.shape[-1] ** -0.5
            params[b.name] = jnp.zeros(b.shape)
        return params | {change.name: jnp.zeros(change.shape) for change in self._row_changes.values()}

    def bind(self, params: Mapping[str, Any]) -> LanguageModel:
        """Returns a callable model with these values, which must cover the arrays of every weight, frozen or not.

        A stacked weight may be given as a list of its layers. The compiler cancels the stacking here against an
        unrolled model's unstacking, which would otherwise copy every weight.
        """
        model = self._bind_base(params)
        for base, a, b, _ in self._factors:
            cast(AdaptableModel, model).adapt(base.name, params[a.name], self._scale * params[b.name])
        for table, change in self._row_changes.items():
            cast(ModelWithNewRows, model).adapt_rows(table, self._new_tokens, params[change.name])
        return model

    def bind_reference(self, params: Mapping[str, Any]) -> LanguageModel:
        """Returns the model as the run found it: without its adapter, or else from the frozen copy of its weights."""
        if self._factors:
            return self._bind_base(params)
        return self._bind_base({weight.name: params[REFERENCE_PREFIX + weight.name] for weight in self._model_weights})

    def _bind_base(self, params: Mapping[str, Any]) -> LanguageModel:
        def array(name: str) -> jax.Array:
            return jnp.stack(params[name]) if isinstance(params[name], list) else params[name]

        model = self._traced.with_arrays([array(weight.name) for weight in self._model_weights])
        for weight in self.weights:
            if weight.quantized_as:
                cast(QuantizedModel, model).set_scales(weight.name, array(weight.name + SCALES_SUFFIX))
        return model
