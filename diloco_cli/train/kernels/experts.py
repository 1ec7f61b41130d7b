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

# The part of an even share of the choices that each expert takes in a CPU's batched product. Real loads are so uneven
# that more would be mostly padding.
_CAPACITY = 0.75
_TILES_IN_A_SHARE = 2
_LEAST_CAPACITY = 4  # with a smaller share, most experts have no token, and their weights are better left unread
# MaxText's tiles for Megablox. In bfloat16 they are 512 x 1,024 x 1,024, and take 12 MiB of a TPU's vector memory.
_TPU_TILE_ROWS = 512
_TPU_TILE_SIDE_BYTES = 2048
_TPU_LANES = 128


def count_of(weights: Weights) -> int:
    """Returns the number of experts that the weights hold."""
    return len(next(iter(weights.values())))


class _Sorted(NamedTuple):
    """The tokens' choices, sorted by expert."""

    order_M: Array  # the indices of the choices, in order of expert
    places_M: Array  # where each choice is in that order
    experts_M: Array  # each choice's expert; N for an expert of another device
    starts_N: Array  # where each expert's choices begin in that order
    sizes_N: Array  # how many choices each expert has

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
    """Mixes the experts on a TPU, with Megablox's kernel for groups of rows. It computes only the rows chosen."""
    from jax.experimental.pallas.ops.tpu import megablox

    by_expert = _Sorted.of(chosen_TA, weights)
    tile_rows = min(_TPU_TILE_ROWS, _round_up(chosen_TA.size, _TPU_LANES))
    slots = _round_up(chosen_TA.size, tile_rows)

    def tiling(_rows: int, inputs: int, outputs: int) -> tuple[int, int, int]:
        side = _TPU_TILE_SIDE_BYTES // x_TD.dtype.itemsize
        return tile_rows, min(inputs, side), min(outputs, side)

    def product(x_SI: Array, w: Array, takes_input_last: bool) -> Array:
        y_SO = megablox.gmm(
            x_SI,
            w.astype(x_SI.dtype),
            by_expert.sizes_N,
            preferred_element_type=x_SI.dtype,
            tiling=tiling,
            transpose_rhs=takes_input_last,
            interpret=interpret,
        )
        return as_projection(x_SI, y_SO)

    choices_S = jnp.pad(by_expert.order_M, (0, slots - chosen_TA.size), constant_values=chosen_TA.size)
    # The kernel may leave anything in the rows beyond the last group, so no choice has its slot there.
    slots_M = jnp.where(by_expert.experts_M < len(by_expert.sizes_N), by_expert.places_M, slots)
    return _through(lambda rows_SD: expert(weights, rows_SD, product), choices_S, slots_M, x_TD, shares_TA)


def tiled(expert: Expert, weights: Weights, x_TD: Array, chosen_TA: Array, shares_TA: Array) -> Array:
    """Mixes the experts on a GPU, which would wait for its host at each turn of a loop of unknown length.

    Rows go in tiles, which are multiplied in batches. Each expert has one tile of its own. There are enough spare tiles
    for any load, and each of those gets a copy of the weights of the expert that needs it.
    """
    order_M, places_M, experts_M, starts_N, sizes_N = _Sorted.of(chosen_TA, weights)
    expert_count = len(sizes_N)
    rows, spares = expert_tiles(chosen_TA.size, expert_count)
    spares_N = jnp.maximum(0, sizes_N - 1) // rows  # how many spare tiles each expert needs
    ends_N = jnp.cumsum(spares_N)
    first_spares_N = ends_N - spares_N

    # Find the choice in each row of each tile. A tile's turn is its number among its expert's tiles, and a choice's
    # rank is its number among its expert's choices.
    # A spare tile that nobody needs falls to the last expert, whose rows end before it.
    borrowers = jnp.minimum(jnp.sum(jnp.arange(spares)[:, None] >= ends_N, axis=1), expert_count - 1)
    experts_G = jnp.concatenate([jnp.arange(expert_count), borrowers])
    turns_G = jnp.concatenate([jnp.zeros(expert_count, int), 1 + jnp.arange(spares) - first_spares_N[borrowers]])
    ranks_GR = turns_G[:, None] * rows + jnp.arange(rows)
    choices_GR = order_M[starts_N[experts_G, None] + ranks_GR]
    choices_GR = jnp.where(ranks_GR < sizes_N[experts_G, None], choices_GR, len(order_M))

    # Find the slot of each choice, which is the same mapping the other way round.
    ranks_M = places_M - starts_N[experts_M]
    in_spare_M = (expert_count + first_spares_N[experts_M] - 1) * rows + ranks_M
    slots_M = jnp.where(ranks_M < rows, experts_M * rows + ranks_M, in_spare_M)
    slots_M = jnp.where(experts_M < expert_count, slots_M, choices_GR.size)

    def product(x_GRI: Array, w: Array, takes_input_last: bool) -> Array:
        y_GRO = jnp.einsum("gri,goi->gro" if takes_input_last else "gri,gio->gro", x_GRI, w.astype(x_GRI.dtype))
        return as_projection(x_GRI, y_GRO)

    def compute(rows_SD: Array) -> Array:
        own_GRD, spare_GRD = jnp.split(rows_SD.reshape(expert_count + spares, rows, -1), [expert_count])
        copies = {name: _copied(w, borrowers) for name, w in weights.items()}
        outputs_GRD = jnp.concatenate([expert(weights, own_GRD, product), expert(copies, spare_GRD, product)])
        return outputs_GRD.reshape(rows_SD.shape)

    return _through(compute, choices_GR.ravel(), slots_M, x_TD, shares_TA)


@jax.custom_vjp
def _copied(w: Array, experts_G: Array) -> Array:
    """Returns a copy of the weight of each of these experts."""
    return w[experts_G]


def _copied_forward(w: Array, experts_G: Array) -> tuple[Array, Array]:
    copies = w[experts_G]
    is_copy_GN = experts_G[:, None] == jnp.arange(len(w))
    return copies, is_copy_GN


def _copied_backward(is_copy_GN: Array, gradient: Array) -> tuple[Array, None]:
    """Sums the gradients of each expert's copies.

    A product does that in float32. A scatter would round after each term, and is slow in bfloat16.
    """
    return jnp.tensordot(is_copy_GN.astype(gradient.dtype), gradient, (0, 0), precision="highest"), None


_copied.defvjp(_copied_forward, _copied_backward)


def _round_up(number: int, unit: int) -> int:
    return math.ceil(number / unit) * unit


def batched(
    expert: Expert,
    weights: Weights,
    x_TD: Array,
    chosen_TA: Array,
    shares_TA: Array,
    all_experts: int,
    project: Product,
) -> Array:
    """Mixes the experts on a CPU. Each takes most of an even share in one batched product, and a loop does the rest."""

    def product(x_RI: Array, w: Array, takes_input_last: bool) -> Array:
        return project(x_RI, w.astype(x_RI.dtype), takes_input_last)

    def one_expert(its_weights: Weights, rows_RD: Array) -> Array:
        return expert(its_weights, rows_RD, product)

    by_expert = _Sorted.of(chosen_TA, weights)
    even_share = chosen_TA.size / all_experts
    capacity = math.ceil(_CAPACITY * even_share) if even_share >= _LEAST_CAPACITY else 0
    tile_rows = math.ceil(even_share / _TILES_IN_A_SHARE)
    y_TD = _left_over(one_expert, capacity, tile_rows, by_expert, weights, x_TD, shares_TA)
    if not capacity:
        return y_TD

    def all_at_once(rows_SD: Array) -> Array:
        rows_NCD = rows_SD.reshape(-1, capacity, rows_SD.shape[1])
        return jax.vmap(one_expert)(weights, rows_NCD).reshape(rows_SD.shape)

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
    """Puts each choice's token into its slot, computes the slots, and sums each token's results by their shares.

    `choices_S` gives each slot's choice, and `slots_M` each choice's slot. An index out of range stands for none.
    """
    rows_SD = _moved(jnp.repeat(x_TD, shares_TA.shape[1], axis=0), choices_S, slots_M)
    outputs_TAD = _moved(compute(rows_SD), slots_M, choices_S).reshape(*shares_TA.shape, -1)
    return jnp.sum(outputs_TAD * shares_TA[..., None], axis=1).astype(x_TD.dtype)


@jax.custom_vjp
def _moved(rows: Array, sources: Array, targets: Array) -> Array:
    """Returns `rows[sources]`, with zeros for a source that is out of range. `targets` is the inverse mapping.

    No row is taken twice, so the gradient is a gather by `targets`, rather than a scatter.
    """
    return rows.at[sources].get(mode="fill", fill_value=0)


def _moved_forward(rows: Array, sources: Array, targets: Array) -> tuple[Array, tuple[Array, Array]]:
    return _moved(rows, sources, targets), (targets, sources)


def _moved_backward(kept: tuple[Array, Array], gradient: Array) -> tuple[Array, None, None]:
    targets, sources = kept
    return _moved(gradient, targets, sources), None, None


_moved.defvjp(_moved_forward, _moved_backward)


class _ExpertTile(NamedTuple):
    """The choices of one expert that one turn of the loop computes."""

    expert: Array
    choices_R: Array  # out of range beyond the expert's last

    def inputs(self, weights: Weights, x_TD: Array, shares_TA: Array) -> tuple[Weights, Array, Array]:
        """Returns the expert's weights, and the tokens and the shares of the tile's choices."""
        its_weights = {name: w[self.expert] for name, w in weights.items()}
        shares_R = shares_TA.ravel().at[self.choices_R].get(mode="fill", fill_value=0)
        return its_weights, x_TD[self.choices_R // shares_TA.shape[1]], shares_R


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _left_over(
    one_expert: Any, skipped: int, rows: int, by_expert: _Sorted, weights: Weights, x_TD: Array, shares_TA: Array
) -> Array:
    """Mixes each expert's choices after its first `skipped`, in tiles of `rows`.

    It has a gradient of its own, since JAX cannot differentiate a loop of unknown length.
    """

    def add(tile: _ExpertTile, y_TD: Array) -> Array:
        y_RD = _weighted(one_expert, *tile.inputs(weights, x_TD, shares_TA))
        return y_TD.at[tile.choices_R // shares_TA.shape[1]].add(y_RD, mode="drop")

    return _for_each_tile(by_expert, skipped, rows, add, jnp.zeros_like(x_TD))


def _left_over_forward(
    one_expert: Any, skipped: int, rows: int, by_expert: _Sorted, weights: Weights, x_TD: Array, shares_TA: Array
) -> tuple[Array, Any]:
    kept = by_expert, weights, x_TD, shares_TA
    return _left_over(one_expert, skipped, rows, by_expert, weights, x_TD, shares_TA), kept


def _left_over_backward(one_expert: Any, skipped: int, rows: int, kept: Any, dy_TD: Array) -> tuple[Any, ...]:
    by_expert, weights, x_TD, shares_TA = kept

    def add(tile: _ExpertTile, totals: tuple[Weights, Array, Array]) -> tuple[Weights, Array, Array]:
        tokens_R = tile.choices_R // shares_TA.shape[1]
        dweights, dx_TD, dshares_M = totals
        _, pull_back = jax.vjp(functools.partial(_weighted, one_expert), *tile.inputs(weights, x_TD, shares_TA))
        dexpert, dx_RD, dshares_R = pull_back(dy_TD[tokens_R])
        dweights = {name: dw.at[tile.expert].set(dw[tile.expert] + dexpert[name]) for name, dw in dweights.items()}
        return (
            dweights,
            dx_TD.at[tokens_R].add(dx_RD, mode="drop"),
            dshares_M.at[tile.choices_R].set(dshares_R, mode="drop"),
        )

    zeros = jax.tree.map(jnp.zeros_like, (weights, x_TD, shares_TA.ravel()))
    dweights, dx_TD, dshares_M = _for_each_tile(by_expert, skipped, rows, add, zeros)
    return None, dweights, dx_TD, dshares_M.reshape(shares_TA.shape)


_left_over.defvjp(_left_over_forward, _left_over_backward)


def _weighted(one_expert: Any, its_weights: Weights, x_RD: Array, shares_R: Array) -> Array:
    return (one_expert(its_weights, x_RD) * shares_R[:, None]).astype(x_RD.dtype)


def _for_each_tile(
    by_expert: _Sorted, skipped: int, rows: int, visit: Callable[[_ExpertTile, Any], Any], total: Any
) -> Any:
    """Folds `visit` over the tiles of every expert's choices after its first `skipped`, starting from `total`."""
    order_M, _, _, starts_N, sizes_N = by_expert
    tiles_N = -(-jnp.maximum(0, sizes_N - skipped) // rows)  # rounded up
    ends_N = jnp.cumsum(tiles_N)

    def step(number: Array, total: Any) -> Any:
        expert = jnp.sum(number >= ends_N)
        turn = number - ends_N[expert] + tiles_N[expert]  # the tile's number among its expert's
        ranks_R = skipped + turn * rows + jnp.arange(rows)
        choices_R = jnp.where(ranks_R < sizes_N[expert], order_M[starts_N[expert] + ranks_R], len(order_M))
        return visit(_ExpertTile(expert, choices_R), total)

    return jax.lax.fori_loop(0, ends_N[-1], step, total)
