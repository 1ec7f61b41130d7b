"""Generation, a token at a time, with a cache of keys and values.

Shapes: L new positions, S all positions, K key/value heads, G query heads for each, E head size.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from diloco_cli.errors import InputError
from diloco_cli.inference.loaded import Loaded
from diloco_cli.spec.abstract_model import AbstractModel
from diloco_cli.spec.architecture import LogicalAxes, soft_cap
from diloco_cli.train.kernels import expansion, experts

Cache = list[tuple[Array, Array]]  # the keys and values, [K, S, E], of each call of `attend`


class _CachingBackend:
    """A backend whose attention adds the new keys and values to a cache, and attends to all that it holds.

    It lives for one trace of a model whose layers are unrolled. `start` is the position of the first new token.
    """

    def __init__(self, earlier: Cache, start: Array, capacity: int) -> None:
        self._earlier = iter(earlier)
        self._start = start
        self._capacity = capacity
        self.cache: Cache = []

    def shard(self, x: Array, axes: LogicalAxes) -> Array:
        return x

    def remat(self, layer: Callable[..., Any], /) -> Callable[..., Any]:
        return layer

    def as_stored(self, weight: Array, axes: LogicalAxes) -> Array:
        return weight

    def expanded(self, codes: Array, scales: Array, axes: LogicalAxes, dtype: Any) -> Array:
        return expansion.expanded(codes, scales, dtype)

    def positions(self, length: int) -> Array:
        return self._start + jnp.arange(length)

    def project(self, x_TI: Array, w_IO: Array) -> Array:
        """Multiplies behind a barrier. Fused with what follows, it would copy a transposed weight for every token."""
        return jax.lax.optimization_barrier(x_TI @ w_IO)

    def mean_over_tokens(self, x_TN: Array) -> Array:
        return x_TN.mean(axis=0)

    def attend(
        self,
        q_BLHE: Array,
        k_BLKE: Array,
        v_BLKE: Array,
        segments_BL: Array,
        window: int | None,
        cap: float | None = None,
    ) -> Array:
        _, L, K, E = k_BLKE.shape
        empty_KSE = jnp.zeros((K, self._capacity, E), k_BLKE.dtype)
        earlier_k_KSE, earlier_v_KSE = next(self._earlier, (empty_KSE, empty_KSE))
        k_KSE = self._with_new_positions(earlier_k_KSE, k_BLKE)
        v_KSE = self._with_new_positions(earlier_v_KSE, v_BLKE)
        self.cache.append((k_KSE, v_KSE))
        distance_LS = self.positions(L)[:, None] - jnp.arange(self._capacity)
        visible_LS = (distance_LS >= 0) & (distance_LS < (window or self._capacity))
        q_LKGE = q_BLHE.reshape(L, K, -1, E)
        scores_KGLS = jnp.einsum("lkge,kse->kgls", q_LKGE, k_KSE, preferred_element_type=jnp.float32)
        masked_KGLS = jnp.where(visible_LS, soft_cap(scores_KGLS, cap), -jnp.inf)
        weights_KGLS = jax.nn.softmax(masked_KGLS).astype(v_KSE.dtype)
        return jnp.einsum("kgls,kse->lkge", weights_KGLS, v_KSE).reshape(q_BLHE.shape)

    def mix_experts(
        self,
        expert: experts.Expert,
        weights: Mapping[str, Array],
        axes: Mapping[str, LogicalAxes],
        x_TD: Array,
        chosen_TA: Array,
        shares_TA: Array,
    ) -> Array:
        return experts.batched(expert, weights, x_TD, chosen_TA, shares_TA, experts.count_of(weights), self.project)

    def _with_new_positions(self, cached_KSE: Array, new_BLKE: Array) -> Array:
        new_KLE = new_BLKE[0].swapaxes(0, 1)  # the batch is one sequence
        return jax.lax.dynamic_update_slice_in_dim(cached_KSE, new_KLE, self._start, axis=1)


def generate(
    model: Loaded, prompt: Sequence[int], count: int, temperature: float, seed: int, stops: Collection[int]
) -> Iterator[int]:
    """Yields up to `count` tokens, and ends after any in `stops`. A temperature of zero takes the likeliest."""
    capacity = len(prompt) + count
    random = np.random.default_rng(seed)
    advance = jax.jit(functools.partial(_advance, model.abstract_model, capacity), donate_argnums=1)
    cache: Cache = []
    tokens = list(prompt)
    cached_tokens = 0
    while len(tokens) < capacity:
        is_first_call = len(tokens) == len(prompt)
        inputs = tokens[cached_tokens:]
        if not cache and not is_first_call:
            # A model that never calls `attend` has no cache, and sees everything again, padded to one length.
            inputs += [0] * (capacity - len(tokens))
        last_input = len(tokens) - cached_tokens - 1
        logits_V, cache = advance(model.params, cache, np.array([inputs], np.int32), cached_tokens, last_input)
        cached_tokens = len(tokens) if cache else 0

        token = _sample(np.asarray(logits_V, float), temperature, random)
        tokens.append(token)
        yield token
        if token in stops:
            return


def _sample(logits_V: np.ndarray, temperature: float, random: np.random.Generator) -> int:
    """Draws a token from the softmax at this temperature, by adding Gumbel noise and taking the largest."""
    if not np.isfinite(logits_V).all():
        raise InputError("The model's logits are not finite.")
    return int(np.argmax(logits_V + temperature * random.gumbel(size=len(logits_V))))


def _advance(
    abstract_model: AbstractModel,
    capacity: int,
    params: dict[str, Any],
    cache: Cache,
    tokens_BL: Array,
    start: Array,
    last: Array,
) -> tuple[Array, Cache]:
    """Runs the model on new tokens that begin at the position `start`.

    Returns the logits that follow the token at the index `last` among them, and the new cache.
    """
    model = abstract_model.bind(params)
    backend = _CachingBackend(cache, start, capacity)
    hidden_BLD = model(tokens_BL, jnp.zeros_like(tokens_BL), backend)
    return model.logits(hidden_BLD[:, last])[0], backend.cache
