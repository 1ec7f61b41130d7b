"""Dropless experts on one device. Both forms sort the tokens' choices by expert, and cost what the choices cost.

A choice that is no index into the weights belongs to another device, and adds nothing.

Shapes: T tokens, A choices for each, M = T * A choices, D width, N experts, C rows for each, R rows in a tile.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli.spec.architecture import Product

Weights = Mapping[str, Array]
Expert = Callable[[Weights, Array, Product], Array]
Project = Callable[[Array, Array], Array]

_CAPACITY = 0.75  # of an even share of the choices; real loads are so uneven that more would be mostly padding
_TILES_IN_A_SHARE = 2
_LEAST_CAPACITY = 4  # below which most experts have no token, and their weights are better left unread


def count_of(weights: Weights) -> int:
    return len(next(iter(weights.values())))


class _Sorted(NamedTuple):
    order_M: Array  # the choices, by expert
    places_M: Array  # of each choice in that order
    experts_M: Array  # of each choice; N for another device's
    starts_N: Array
    sizes_N: Array

    @classmethod
    def of(cls, chosen_TA: Array, weights: Weights) -> "_Sorted":
        count = count_of(weights)
        experts_M = jnp.where((chosen_TA >= 0) & (chosen_TA < count), chosen_TA, count).ravel()
        order_M, sizes_N = jnp.argsort(experts_M), jnp.sum(experts_M[:, None] == jnp.arange(count), axis=0)
        places_M = jnp.zeros_like(order_M).at[order_M].set(jnp.arange(len(order_M)), unique_indices=True)
        return cls(order_M, places_M, experts_M, jnp.cumsum(sizes_N) - sizes_N, sizes_N)


def ragged(expert: Expert, weights: Weights, x_TD: Array, chosen_TA: Array, shares_TA: Array) -> Array:
    """For a TPU, which has a kernel for groups of rows. Other devices would multiply every row by every expert."""
    by_expert = _Sorted.of(chosen_TA, weights)

    def product(x_MI: Array, w: Array, takes_input_last: bool) -> Array:
        return jax.lax.ragged_dot(x_MI, (w.mT if takes_input_last else w).astype(x_MI.dtype), by_expert.sizes_N)

    # The kernel may leave anything in the rows beyond the last group, so those have no place.
    places_M = jnp.where(by_expert.experts_M < len(by_expert.sizes_N), by_expert.places_M, chosen_TA.size)
    return _through(lambda rows_MD: expert(weights, rows_MD, product), by_expert.order_M, places_M, x_TD, shares_TA)


def batched(
    expert: Expert,
    weights: Weights,
    x_TD: Array,
    chosen_TA: Array,
    shares_TA: Array,
    all_experts: int,
    project: Project,
) -> Array:
    """Every expert takes most of an even share in one batched product. A loop does what is left over."""

    def one_expert(own: Weights, rows_RD: Array) -> Array:
        return expert(own, rows_RD, lambda x, w, is_last: project(x, (w.T if is_last else w).astype(x.dtype)))

    by_expert, share = _Sorted.of(chosen_TA, weights), chosen_TA.size / all_experts
    capacity = math.ceil(_CAPACITY * share) if share >= _LEAST_CAPACITY else 0
    rows = math.ceil(share / _TILES_IN_A_SHARE)
    y_TD = _left_over(one_expert, capacity, rows, by_expert, weights, x_TD, shares_TA)
    if not capacity:
        return y_TD

    def all_at_once(rows_SD: Array) -> Array:
        return jax.vmap(one_expert)(weights, rows_SD.reshape(-1, capacity, rows_SD.shape[1])).reshape(rows_SD.shape)

    order_M, places_M, experts_M, starts_N, sizes_N = by_expert
    ranks_C, ranks_M = jnp.arange(capacity), places_M - starts_N[experts_M]
    choices_NC = jnp.where(ranks_C < sizes_N[:, None], order_M[starts_N[:, None] + ranks_C], len(order_M))
    slots_M = jnp.where(ranks_M < capacity, experts_M * capacity + ranks_M, choices_NC.size)
    slots_M = jnp.where(experts_M < len(sizes_N), slots_M, choices_NC.size)
    return y_TD + _through(all_at_once, choices_NC.ravel(), slots_M, x_TD, shares_TA)


def _through(
    compute: Callable[[Array], Array], choices_S: Array, slots_M: Array, x_TD: Array, shares_TA: Array
) -> Array:
    """Puts each choice's token into its slot, computes the slots, and sums each token's results by their shares."""
    rows_SD = _moved(jnp.repeat(x_TD, shares_TA.shape[1], axis=0), choices_S, slots_M)
    outputs_TAD = _moved(compute(rows_SD), slots_M, choices_S).reshape(*shares_TA.shape, -1)
    return jnp.sum(outputs_TAD * shares_TA[..., None], axis=1).astype(x_TD.dtype)


@jax.custom_vjp
def _moved(rows: Array, sources: Array, targets: Array) -> Array:
    """Zeros for a source that is out of range. No row is taken twice, so the gradient is a gather and no scatter."""
    return rows.at[sources].get(mode="fill", fill_value=0)


_moved.defvjp(
    lambda rows, sources, targets: (_moved(rows, sources, targets), (targets, sources)),
    lambda back, gradient: (_moved(gradient, *back), None, None),
)


class _ExpertTile(NamedTuple):
    expert: Array
    choices_R: Array  # out of range beyond the expert's last

    def inputs(self, weights: Weights, x_TD: Array, shares_TA: Array) -> tuple[Weights, Array, Array]:
        own = {name: each[self.expert] for name, each in weights.items()}
        shares_R = shares_TA.ravel().at[self.choices_R].get(mode="fill", fill_value=0)
        return own, x_TD[self.choices_R // shares_TA.shape[1]], shares_R


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _left_over(
    one_expert: Any, skipped: int, rows: int, by_expert: _Sorted, weights: Weights, x_TD: Array, shares_TA: Array
) -> Array:
    """Of each expert's choices after the first `skipped`. JAX cannot differentiate a loop of unknown length."""

    def add(tile: _ExpertTile, y_TD: Array) -> Array:
        y_RD = _weighted(one_expert, *tile.inputs(weights, x_TD, shares_TA))
        return y_TD.at[tile.choices_R // shares_TA.shape[1]].add(y_RD, mode="drop")

    return _for_each_tile(by_expert, skipped, rows, add, jnp.zeros_like(x_TD))


def _left_over_backward(one_expert: Any, skipped: int, rows: int, kept: Any, dy_TD: Array) -> tuple[Any, ...]:
    by_expert, weights, x_TD, shares_TA = kept

    def add(tile: _ExpertTile, totals: tuple[Weights, Array, Array]) -> tuple[Weights, Array, Array]:
        tokens_R, (dweights, dx_TD, dshares_M) = tile.choices_R // shares_TA.shape[1], totals
        _, pull_back = jax.vjp(functools.partial(_weighted, one_expert), *tile.inputs(weights, x_TD, shares_TA))
        down, dx_RD, dshares_R = pull_back(dy_TD[tokens_R])
        dweights = {name: each.at[tile.expert].set(each[tile.expert] + down[name]) for name, each in dweights.items()}
        return (
            dweights,
            dx_TD.at[tokens_R].add(dx_RD, mode="drop"),
            dshares_M.at[tile.choices_R].set(dshares_R, mode="drop"),
        )

    zeros = jax.tree.map(jnp.zeros_like, (weights, x_TD, shares_TA.ravel()))
    dweights, dx_TD, dshares_M = _for_each_tile(by_expert, skipped, rows, add, zeros)
    return None, dweights, dx_TD, dshares_M.reshape(shares_TA.shape)


_left_over.defvjp(lambda *arguments: (_left_over(*arguments), arguments[3:]), _left_over_backward)


def _weighted(one_expert: Any, own: Weights, x_RD: Array, shares_R: Array) -> Array:
    return (one_expert(own, x_RD) * shares_R[:, None]).astype(x_RD.dtype)


def _for_each_tile(
    by_expert: _Sorted, skipped: int, rows: int, visit: Callable[[_ExpertTile, Any], Any], total: Any
) -> Any:
    order_M, _, _, starts_N, sizes_N = by_expert
    tiles_N = -(-jnp.maximum(0, sizes_N - skipped) // rows)
    ends_N = jnp.cumsum(tiles_N)

    def step(number: Array, total: Any) -> Any:
        expert = jnp.sum(number >= ends_N)
        ranks_R = skipped + (number - ends_N[expert] + tiles_N[expert]) * rows + jnp.arange(rows)
        choices_R = jnp.where(ranks_R < sizes_N[expert], order_M[starts_N[expert] + ranks_R], len(order_M))
        return visit(_ExpertTile(expert, choices_R), total)

    return jax.lax.fori_loop(0, ends_N[-1], step, total)
