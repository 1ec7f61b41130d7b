"""Dropless experts on one device. Every form sorts the tokens' choices by expert.

A choice that is no index into the weights belongs to another device, and adds nothing.

Shapes: T tokens, A choices for each, M = T * A choices, D width, N experts, C rows for each, G tiles of R rows,
S slots for rows.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli.spec.architecture import Product
from diloco_cli.spec.kernels.expert_tiles import expert_tiles
from diloco_cli.train.kernels.keeping import as_projection

Weights = Mapping[str, Array]
Expert = Callable[[Weights, Array, Product], Array]
Project = Callable[[Array, Array], Array]

_CAPACITY = 0.75  # of an even share of the choices; real loads are so uneven that more would be mostly padding
_TILES_IN_A_SHARE = 2
_LEAST_CAPACITY = 4  # below which most experts have no token, and their weights are better left unread
# MaxText's tiles for Megablox. In bfloat16 they are 512 x 1,024 x 1,024, and take 12 MiB of a TPU's vector memory.
_TPU_TILE_ROWS = 512
_TPU_TILE_SIDE_BYTES = 2048
_TPU_LANES = 128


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
        order_M = jnp.argsort(experts_M)
        sizes_N = jnp.sum(experts_M[:, None] == jnp.arange(count), axis=0)
        places_M = jnp.zeros_like(order_M).at[order_M].set(jnp.arange(len(order_M)), unique_indices=True)
        return cls(order_M, places_M, experts_M, jnp.cumsum(sizes_N) - sizes_N, sizes_N)


def ragged(
    expert: Expert, weights: Weights, x_TD: Array, chosen_TA: Array, shares_TA: Array, interpret: bool = False
) -> Array:
    """For a TPU, with Megablox's kernel for groups of rows. It costs what the choices cost."""
    from jax.experimental.pallas.ops.tpu import megablox

    by_expert = _Sorted.of(chosen_TA, weights)
    tile_rows = min(_TPU_TILE_ROWS, _round_up(chosen_TA.size, _TPU_LANES))
    slots = _round_up(chosen_TA.size, tile_rows)

    def tiling(_rows: int, inputs: int, outputs: int) -> tuple[int, int, int]:
        side = _TPU_TILE_SIDE_BYTES // x_TD.dtype.itemsize
        return tile_rows, min(inputs, side), min(outputs, side)

    def product(x_SI: Array, w: Array, takes_input_last: bool) -> Array:
        y_SO = megablox.gmm(
            x_SI, w.astype(x_SI.dtype), by_expert.sizes_N, x_SI.dtype, tiling, None, None, takes_input_last, interpret
        )
        return as_projection(x_SI, y_SO)

    choices_S = jnp.pad(by_expert.order_M, (0, slots - chosen_TA.size), constant_values=chosen_TA.size)
    # The kernel may leave anything in the rows beyond the last group, so no choice has its slot there.
    slots_M = jnp.where(by_expert.experts_M < len(by_expert.sizes_N), by_expert.places_M, slots)
    return _through(lambda rows_SD: expert(weights, rows_SD, product), choices_S, slots_M, x_TD, shares_TA)


def tiled(expert: Expert, weights: Weights, x_TD: Array, chosen_TA: Array, shares_TA: Array) -> Array:
    """For a GPU, which would wait for its host at each turn of a loop of unknown length.

    Rows go in tiles, which are multiplied in batches. Each expert has one tile of its own. There are enough spare tiles
    for any load, and each of those gets a copy of the weights of the expert that needs it.
    """
    order_M, places_M, experts_M, starts_N, sizes_N = _Sorted.of(chosen_TA, weights)
    count = len(sizes_N)
    rows, spares = expert_tiles(chosen_TA.size, count)
    spares_N = jnp.maximum(0, sizes_N - 1) // rows
    ends_N = jnp.cumsum(spares_N)
    first_spares_N = ends_N - spares_N

    # A spare tile that nobody needs falls to the last expert, whose rows end before it.
    borrowers = jnp.minimum(jnp.sum(jnp.arange(spares)[:, None] >= ends_N, axis=1), count - 1)
    experts_G = jnp.concatenate([jnp.arange(count), borrowers])
    turns_G = jnp.concatenate([jnp.zeros(count, int), 1 + jnp.arange(spares) - first_spares_N[borrowers]])
    ranks_GR = turns_G[:, None] * rows + jnp.arange(rows)
    choices_GR = order_M[starts_N[experts_G, None] + ranks_GR]
    choices_GR = jnp.where(ranks_GR < sizes_N[experts_G, None], choices_GR, len(order_M))

    ranks_M = places_M - starts_N[experts_M]
    in_spare_M = (count + first_spares_N[experts_M] - 1) * rows + ranks_M
    slots_M = jnp.where(ranks_M < rows, experts_M * rows + ranks_M, in_spare_M)
    slots_M = jnp.where(experts_M < count, slots_M, choices_GR.size)

    def product(x_GRI: Array, w: Array, takes_input_last: bool) -> Array:
        y_GRO = jnp.einsum("gri,goi->gro" if takes_input_last else "gri,gio->gro", x_GRI, w.astype(x_GRI.dtype))
        return as_projection(x_GRI, y_GRO)

    def compute(rows_SD: Array) -> Array:
        own_GRD, spare_GRD = jnp.split(rows_SD.reshape(count + spares, rows, -1), [count])
        copies = {name: _copied(w, borrowers) for name, w in weights.items()}
        outputs_GRD = jnp.concatenate([expert(weights, own_GRD, product), expert(copies, spare_GRD, product)])
        return outputs_GRD.reshape(rows_SD.shape)

    return _through(compute, choices_GR.ravel(), slots_M, x_TD, shares_TA)


@jax.custom_vjp
def _copied(w: Array, experts_G: Array) -> Array:
    return w[experts_G]


def _sum_over_copies(is_copy_GN: Array, gradient: Array) -> tuple[Array, None]:
    """A product, which sums in float32. A scatter would round after each term, and is slow in bfloat16."""
    return jnp.tensordot(is_copy_GN.astype(gradient.dtype), gradient, (0, 0), precision="highest"), None


_copied.defvjp(lambda w, experts_G: (w[experts_G], experts_G[:, None] == jnp.arange(len(w))), _sum_over_copies)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def batched(
    expert: Expert,
    weights: Weights,
    x_TD: Array,
    chosen_TA: Array,
    shares_TA: Array,
    all_experts: int,
    project: Project,
) -> Array:
    """For a CPU. Every expert takes most of an even share in one batched product, and a loop does the rest."""

    def one_expert(own: Weights, rows_RD: Array) -> Array:
        return expert(own, rows_RD, lambda x, w, is_last: project(x, (w.T if is_last else w).astype(x.dtype)))

    by_expert = _Sorted.of(chosen_TA, weights)
    share = chosen_TA.size / all_experts
    capacity = math.ceil(_CAPACITY * share) if share >= _LEAST_CAPACITY else 0
    rows = math.ceil(share / _TILES_IN_A_SHARE)
    y_TD = _left_over(one_expert, capacity, rows, by_expert, weights, x_TD, shares_TA)
    if not capacity:
        return y_TD

    def all_at_once(rows_SD: Array) -> Array:
        return jax.vmap(one_expert)(weights, rows_SD.reshape(-1, capacity, rows_SD.shape[1])).reshape(rows_SD.shape)

    order_M, places_M, experts_M, starts_N, sizes_N = by_expert
    ranks_C = jnp.arange(capacity)
    ranks_M = places_M - starts_N[experts_M]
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
        tokens_R = tile.choices_R // shares_TA.shape[1]
        (dweights, dx_TD, dshares_M) = totals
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
