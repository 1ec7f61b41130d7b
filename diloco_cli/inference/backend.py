"""How a model runs when nothing is trained: on rows of tokens that lie side by side in one flat sequence.

Shapes: R rows, L new positions in each, T = R * L tokens, S positions with keys, K key/value heads, G query heads for
each of those, H = K * G, and E head size.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from diloco_cli.spec.architecture import LogicalAxes, soft_cap
from diloco_cli.train.kernels import expansion, experts, products
from diloco_cli.train.sharding import is_one_cpu, sharding

Cache = list[tuple[Array, Array]]  # the keys and values, [R, K, S, E], of each call of `attend`

_FEW_TOKENS = range(2, 65)  # a CPU multiplies so many tokens faster with the weight on the left
_QUERY_BLOCK = 512  # in a longer row, the scores of only so many queries exist at once


class _InferenceBackend:
    """Implements all of a `Backend` but its attention. It lives for one trace of a model."""

    def __init__(self, mesh: Mesh, positions_RL: Array) -> None:
        self._mesh = mesh
        self._positions_RL = positions_RL

    def hidden(self, model: Any, tokens_RL: Array) -> Array:
        """Runs the model on the rows, and returns their hidden states, [R, L, D]."""
        tokens_1T = tokens_RL.reshape(1, -1)
        return model(tokens_1T, jnp.zeros_like(tokens_1T), self).reshape(*tokens_RL.shape, -1)

    def shard(self, x: Array, axes: LogicalAxes) -> Array:
        return jax.lax.with_sharding_constraint(x, sharding(self._mesh, axes)) if self._mesh.size > 1 else x

    def remat(self, layer: Callable[..., Any], /) -> Callable[..., Any]:
        return layer

    def as_stored(self, weight: Array, axes: LogicalAxes) -> Array:
        return weight

    def expanded(self, codes: Array, scales: Array, axes: LogicalAxes, dtype: Any) -> Array:
        return expansion.expanded(codes, scales, dtype)

    def positions(self, length: int) -> Array:
        return self._positions_RL.ravel()

    def project(self, x_TI: Array, w: Array, takes_input_last: bool = False) -> Array:
        """Multiplies behind a barrier. Fused with what follows, it would copy a transposed weight for every token."""
        barrier = jax.lax.optimization_barrier
        if takes_input_last and is_one_cpu(self._mesh) and len(x_TI) in _FEW_TOKENS:
            # The CPU's kernel would first transpose a weight on its right, which takes as long as so small a product.
            return barrier(w @ barrier(x_TI.T)).T
        return barrier(products.project(x_TI, w, takes_input_last))

    def mean_over_tokens(self, x_TN: Array) -> Array:
        return x_TN.mean(axis=0)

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

    def _by_row(self, x_1THE: Array) -> Array:
        """Returns queries, keys or values as [R, heads, L, E]."""
        x_RLHE = x_1THE.reshape(*self._positions_RL.shape, *x_1THE.shape[2:])
        return self.shard(x_RLHE.swapaxes(1, 2), ("batch", "heads"))


class CachingBackend(_InferenceBackend):
    """Adds the new keys and values to a cache, from the place `start` on, and attends to all that a row has there.

    A row's first token is at its place in `begins_R`, after padding. The model's layers must be unrolled.
    """

    def __init__(self, mesh: Mesh, earlier: Cache, capacity: int, start: Array, begins_R: Array, length: int) -> None:
        self._places_L = start + jnp.arange(length)
        super().__init__(mesh, jnp.maximum(0, self._places_L - begins_R[:, None]))
        self._earlier = iter(earlier)
        self._capacity = capacity
        self._start = start
        self._begins_R = begins_R
        self.cache: Cache = []

    def attend(
        self, q_1THE: Array, k_1TKE: Array, v_1TKE: Array, segments: Array, window: int | None, cap: float | None = None
    ) -> Array:
        k_RKLE = self._by_row(k_1TKE)
        v_RKLE = self._by_row(v_1TKE)
        R, K, _, E = k_RKLE.shape
        empty_RKSE = jnp.zeros((R, K, self._capacity, E), k_1TKE.dtype)
        cached_k_RKSE, cached_v_RKSE = next(self._earlier, (empty_RKSE, empty_RKSE))
        k_RKSE = self._extended(cached_k_RKSE, k_RKLE)
        v_RKSE = self._extended(cached_v_RKSE, v_RKLE)
        self.cache.append((k_RKSE, v_RKSE))

        places_S = jnp.arange(self._capacity)
        distance_LS = self._places_L[:, None] - places_S
        is_in_window_LS = (distance_LS >= 0) & (distance_LS < (window or self._capacity))
        is_text_R1S = places_S >= self._begins_R[:, None, None]
        # Padding sees itself, since a softmax over nothing is not a number.
        visible_RLS = is_in_window_LS & (is_text_R1S | (distance_LS == 0))
        return _attended(self._by_row(q_1THE), k_RKSE, v_RKSE, visible_RLS, cap).reshape(q_1THE.shape)

    def _extended(self, cached_RKSE: Array, new_RKLE: Array) -> Array:
        """Returns the cached keys or values, with the new ones at their places."""
        extended_RKSE = jax.lax.dynamic_update_slice_in_dim(cached_RKSE, new_RKLE, self._start, axis=2)
        return self.shard(extended_RKSE, ("batch", "heads"))


class TreeBackend(_InferenceBackend):
    """Attends within rows that each hold a tree of sequences, depth first. A token sees the path that leads to it.

    The tokens that follow a token on any path lie before its place in `ends_RL`.
    """

    def __init__(self, mesh: Mesh, positions_RL: Array, ends_RL: Array) -> None:
        super().__init__(mesh, positions_RL)
        self._ends_RS = ends_RL

    def attend(
        self, q_1THE: Array, k_1TKE: Array, v_1TKE: Array, segments: Array, window: int | None, cap: float | None = None
    ) -> Array:
        q_RHLE, k_RKSE, v_RKSE = map(self._by_row, (q_1THE, k_1TKE, v_1TKE))
        length = q_RHLE.shape[2]
        block = _QUERY_BLOCK if length % _QUERY_BLOCK == 0 else length

        def attend_block(first: Array) -> Array:
            places_L1 = first + jnp.arange(block)[:, None]
            visible_RLS = (jnp.arange(length) <= places_L1) & (places_L1 < self._ends_RS[:, None, :])
            if window:
                positions_RL = jax.lax.dynamic_slice_in_dim(self._positions_RL, first, block, axis=1)
                visible_RLS &= positions_RL[:, :, None] - self._positions_RL[:, None, :] < window
            queries = jax.lax.dynamic_slice_in_dim(q_RHLE, first, block, axis=2)
            return _attended(queries, k_RKSE, v_RKSE, visible_RLS, cap)

        by_block = jax.lax.map(attend_block, jnp.arange(0, length, block))
        return by_block.swapaxes(0, 1).reshape(q_1THE.shape)


def _attended(q_RHLE: Array, k_RKSE: Array, v_RKSE: Array, visible_RLS: Array, cap: float | None) -> Array:
    """Returns the attention of each query to the keys that it sees, as [R, L, H, E]."""
    R, H, L, E = q_RHLE.shape
    _, K, S, _ = k_RKSE.shape
    scores = jnp.einsum("rkqe,rkse->rkqs", q_RHLE.reshape(R, K, -1, E), k_RKSE, preferred_element_type=jnp.float32)
    masked_RHLS = jnp.where(visible_RLS[:, None], soft_cap(scores, cap).reshape(R, H, L, S), -jnp.inf)
    weights = jax.nn.softmax(masked_RHLS).astype(v_RKSE.dtype).reshape(scores.shape)
    return jnp.einsum("rkqs,rkse->rkqe", weights, v_RKSE).reshape(q_RHLE.shape).swapaxes(1, 2)
