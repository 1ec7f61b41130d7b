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
from diloco_cli.train.kernels import experts

Cache = list[tuple[Array, Array]]  # for each call of `attend`


class _CachingBackend:
    """Lives for one trace of a model whose layers are unrolled."""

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

    def positions(self, length: int) -> Array:
        return self._start + jnp.arange(length)

    def project(self, x_TI: Array, w_IO: Array) -> Array:
        """Fused with what follows it, the product would first copy a transposed weight, for every token."""
        return jax.lax.optimization_barrier(x_TI @ w_IO)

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
        k_KSE, v_KSE = (
            jax.lax.dynamic_update_slice_in_dim(held, new[0].swapaxes(0, 1), self._start, axis=1)
            for held, new in zip(next(self._earlier, (empty_KSE, empty_KSE)), (k_BLKE, v_BLKE), strict=True)
        )
        self.cache.append((k_KSE, v_KSE))
        distance_LS = self.positions(L)[:, None] - jnp.arange(self._capacity)
        visible_LS = (distance_LS >= 0) & (distance_LS < (window or self._capacity))
        scores_KGLS = jnp.einsum(
            "lkge,kse->kgls", q_BLHE.reshape(L, K, -1, E), k_KSE, preferred_element_type=jnp.float32
        )
        weights_KGLS = jax.nn.softmax(jnp.where(visible_LS, soft_cap(scores_KGLS, cap), -jnp.inf)).astype(v_KSE.dtype)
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


def generate(
    model: Loaded, prompt: Sequence[int], count: int, temperature: float, seed: int, stops: Collection[int]
) -> Iterator[int]:
    """Up to `count` tokens, ending after any in `stops`. A temperature of zero takes the likeliest."""
    capacity = len(prompt) + count
    random = np.random.default_rng(seed)
    advance = jax.jit(functools.partial(_advance, model.abstract_model, capacity), donate_argnums=1)
    cache: Cache = []
    tokens = list(prompt)
    seen = 0
    while len(tokens) < capacity:
        # A model that never calls `attend` has no cache, and sees everything again, padded to one length.
        new = tokens[seen:] if cache or len(tokens) == len(prompt) else tokens + [0] * (capacity - len(tokens))
        logits_V, cache = advance(model.params, cache, np.array([new], np.int32), seen, len(tokens) - seen - 1)
        seen = len(tokens) if cache else 0
        logits = np.asarray(logits_V, float)
        if not np.isfinite(logits).all():
            raise InputError("The model's logits are not finite.")
        tokens.append(int(np.argmax(logits + temperature * random.gumbel(size=len(logits)))))
        yield tokens[-1]
        if tokens[-1] in stops:
            return


def _advance(
    abstract_model: AbstractModel,
    capacity: int,
    params: dict[str, Any],
    cache: Cache,
    tokens_BL: Array,
    start: Array,
    last: Array,
) -> tuple[Array, Cache]:
    model = abstract_model.bind(params)
    backend = _CachingBackend(cache, start, capacity)
    hidden_BLD = model(tokens_BL, jnp.zeros_like(tokens_BL), backend)
    return model.logits(hidden_BLD[:, last])[0], backend.cache
