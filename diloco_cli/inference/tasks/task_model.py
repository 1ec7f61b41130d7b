"""The programs that tasks run on a mesh. Their arguments are plain lists, so that every host of an island gets them.

Shapes: R rows, L positions in each, C chunks of P scored places, D width, V vocabulary.
"""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from diloco_cli.inference.backend import Cache, CachingBackend, TreeBackend
from diloco_cli.inference.loaded import Loaded
from diloco_cli.spec.abstract_model import AbstractModel, Params
from diloco_cli.spec.weights import arrays_of
from diloco_cli.train.multihost import Hosts, on_all_hosts
from diloco_cli.train.sharding import is_one_cpu, mesh_of_one, sharding

Rows = list[list[int]]

NO_TOKEN = -1  # follows logits that are not finite
_PLACES_AT_ONCE = 256  # whose logits exist together
_CACHE_BYTES = 2**30  # on each device
_MOST_ROWS = 32  # that each device generates together


class TaskModel:
    """A model on a mesh, which can score trees of tokens and generate for many prompts at once."""

    def __init__(self, abstract_model: AbstractModel, mesh: Mesh, hosts: Hosts) -> None:
        self.hosts = hosts
        self.row_shards = mesh.size // mesh.shape["tensor"]  # a number of rows has to be a multiple of it
        self._abstract_model = abstract_model
        self._mesh = mesh
        self.params: dict[str, Any] = {}  # a list stands for the layers of a stacked weight
        self._cache: Cache = []

    @classmethod
    def on_one_device(cls, loaded: Loaded) -> Self:
        model = cls(loaded.abstract_model, mesh_of_one(jax.devices()[0]), Hosts(batch_size=1))
        model.params = loaded.params
        return model

    def rows_to_generate(self, capacity: int) -> int:
        """Returns how many prompts to generate for at once, if each takes so many places of the cache."""
        architecture = self._abstract_model.architecture
        kv_heads = architecture.axis_sizes().get("heads", 1) / self._mesh.shape["tensor"]
        values_per_token = 2 * kv_heads * sum(layer.head_size for layer in architecture.attention_layers())
        row_bytes = capacity * values_per_token * jnp.dtype(self._abstract_model.compute_dtype).itemsize
        return self.row_shards * min(_MOST_ROWS, max(1, int(_CACHE_BYTES / row_bytes)))

    @on_all_hosts
    def score(self, tokens: Rows, depths: Rows, ends: Rows, places: list[int], targets: list[int]) -> Any:
        """Returns the log-probability of each target after its place in the rows, and whether it is the likeliest."""
        is_stacked = not any(isinstance(weight, list) for weight in self.params.values())
        model = self._abstract_model.scanned if is_stacked else self._abstract_model.unrolled
        hidden_RLD = _tree_states(model, self._mesh, self.params, *map(_as_array, (tokens, depths, ends)))
        padding = [0] * (-len(places) % _PLACES_AT_ONCE)
        places_CP = _as_array(places + padding).reshape(-1, _PLACES_AT_ONCE)
        targets_CP = _as_array(targets + padding).reshape(-1, _PLACES_AT_ONCE)
        by_chunk = [
            _log_probs(model, self._mesh, self.params, hidden_RLD, places_P, targets_P)
            for places_P, targets_P in zip(places_CP, targets_CP, strict=True)
        ]
        log_probs_CP, is_likeliest_CP = zip(*jax.device_get(by_chunk), strict=True)
        return np.concatenate(log_probs_CP)[: len(places)], np.concatenate(is_likeliest_CP)[: len(places)]

    @on_all_hosts
    def advance(self, tokens: Rows, start: int, begins: list[int], capacity: int, temperature: float, seed: int) -> Any:
        """Adds tokens to each row at the place `start`, and returns the next token of each.

        A `start` of zero begins a new batch, with an empty cache.
        """
        if not start:
            self._cache = []
            self._give_layers_their_own_arrays()
        model = self._abstract_model.unrolled
        arguments = _as_array(tokens), np.int32(start), _as_array(begins), np.float32(temperature), np.int32(seed)
        self._cache = self._cache or _empty_cache(model, self._mesh, capacity, self.params, *arguments)
        next_tokens_R, self._cache = _advance(model, self._mesh, capacity, self.params, self._cache, *arguments)
        return np.asarray(next_tokens_R)

    @on_all_hosts
    def release(self) -> None:
        self.params = {}
        self._cache = []

    def _give_layers_their_own_arrays(self) -> None:
        """Unstacks the weights on a CPU, which would otherwise copy each layer out of its stack for every token."""
        if is_one_cpu(self._mesh):
            weights = self._abstract_model.weights
            base = [weight for weight in weights if weight.is_frozen] or weights  # without an adapter's factors
            for array in arrays_of(base):
                if array.is_stacked:
                    self.params[array.name] = list(self.params[array.name])


def _as_array(values: list[Any]) -> np.ndarray:
    return np.array(values, np.int32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tree_states(
    model: AbstractModel, mesh: Mesh, params: Params, tokens_RL: Array, depths_RL: Array, ends_RL: Array
) -> Array:
    return TreeBackend(mesh, depths_RL, ends_RL).hidden(model.bind(params), tokens_RL)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_probs(
    model: AbstractModel, mesh: Mesh, params: Params, hidden_RLD: Array, places_P: Array, targets_P: Array
) -> tuple[Array, Array]:
    logits_PV = model.bind(params).logits(jax.lax.collapse(hidden_RLD, 0, 2)[places_P])
    target_logits_P = jnp.take_along_axis(logits_PV, targets_P[:, None], axis=1)[:, 0]
    log_probs_P = target_logits_P - jax.nn.logsumexp(logits_PV, axis=1)
    is_likeliest_P = logits_PV.argmax(axis=1) == targets_P
    return jax.lax.with_sharding_constraint((log_probs_P, is_likeliest_P), sharding(mesh))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _advance(
    model: AbstractModel,
    mesh: Mesh,
    capacity: int,
    params: Params,
    cache: Cache,
    tokens_RL: Array,
    start: Array,
    begins_R: Array,
    temperature: Array,
    seed: Array,
) -> tuple[Array, Cache]:
    bound = model.bind(params)
    backend = CachingBackend(mesh, cache, capacity, start, begins_R, tokens_RL.shape[1])
    logits_RV = bound.logits(backend.hidden(bound, tokens_RL)[:, -1])
    key = jax.random.fold_in(jax.random.key(seed), start)
    next_tokens_R = jax.lax.cond(
        temperature > 0, lambda: _drawn(key, logits_RV, temperature), lambda: logits_RV.argmax(axis=1)
    )
    next_tokens_R = jnp.where(jnp.isfinite(logits_RV).all(axis=1), next_tokens_R, NO_TOKEN)
    return jax.lax.with_sharding_constraint(next_tokens_R, sharding(mesh)), backend.cache


def _drawn(key: Array, logits_RV: Array, temperature: Array) -> Array:
    """Draws a token for each row. `jax.random.categorical` is ten times slower, with a random number for each logit."""
    R, V = logits_RV.shape
    # The largest is taken off first, so that no temperature is small enough to overflow.
    shares_RV = jnp.exp((logits_RV - logits_RV.max(axis=1, keepdims=True)) / temperature)
    return jax.vmap(lambda key, shares_V: jax.random.choice(key, V, p=shares_V))(jax.random.split(key, R), shares_RV)


def _empty_cache(model: AbstractModel, mesh: Mesh, capacity: int, params: Params, *arguments: Any) -> Cache:
    """Returns a cache of zeros, so that the first tokens need no program of their own."""
    _, cache = _advance.eval_shape(model, mesh, capacity, params, [], *arguments)
    return jax.tree.map(
        lambda like: jnp.zeros(like.shape, like.dtype, device=sharding(mesh, ("batch", "heads"))), cache
    )
