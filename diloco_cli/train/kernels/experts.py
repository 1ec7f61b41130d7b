"""Dropless experts on one device: sort the choices by expert, multiply each group of rows by its matrix, and unsort.

Shapes: T tokens, A choices for each, M = T * A rows, D width, N experts, I inputs, O outputs, R rows in a tile.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import dynamic_slice_in_dim, dynamic_update_slice_in_dim, optimization_barrier

from diloco_cli.spec.architecture import Product

Expert = Callable[[Mapping[str, Array], Array, Product], Array]
GroupedProduct = Callable[[Array, Array, Array, bool], Array]  # a `Product`, after the sizes of the groups

_LARGEST_TILE = 1024


def mix(
    expert: Expert,
    product: GroupedProduct,
    weights: Mapping[str, Array],
    x_TD: Array,
    chosen_TA: Array,
    shares_TA: Array,
) -> Array:
    """A choice that is no index into the weights belongs to another device, and adds nothing."""
    (T, A), count = chosen_TA.shape, len(next(iter(weights.values())))
    is_own_M1 = ((chosen_TA >= 0) & (chosen_TA < count)).reshape(-1, 1)
    groups_M = jnp.where(is_own_M1[:, 0], chosen_TA.ravel(), count)
    order_M = jnp.argsort(groups_M)
    places_M = jnp.zeros_like(order_M).at[order_M].set(jnp.arange(T * A), unique_indices=True)
    sizes_N = jnp.sum(groups_M[:, None] == jnp.arange(count), axis=0)
    # A product may leave anything in the rows beyond the last group, in either direction.
    rows_MD = _permuted(jnp.where(is_own_M1, jnp.repeat(x_TD, A, axis=0), 0), order_M, places_M)
    outputs_MD = _permuted(expert(weights, rows_MD, functools.partial(product, sizes_N)), places_M, order_M)
    outputs_TAD = jnp.where(is_own_M1, outputs_MD, 0).reshape(T, A, -1)
    return jnp.sum(outputs_TAD * shares_TA[..., None], axis=1).astype(x_TD.dtype)


def ragged(sizes_N: Array, x_MI: Array, w: Array, takes_input_last: bool) -> Array:
    """A TPU has a kernel for this. Elsewhere it multiplies every row by every expert."""
    return jax.lax.ragged_dot(x_MI, (w.mT if takes_input_last else w).astype(x_MI.dtype), sizes_N)


def tiled(rows_per_expert: float) -> GroupedProduct:
    """A loop over the tiles that hold rows. A group leaves half a tile empty on average, so tiles are smaller."""
    rows = min(_LARGEST_TILE, 2 ** max(0, int(rows_per_expert / 2).bit_length() - 1))
    return lambda sizes_N, x_MI, w, takes_input_last: _tiled(sizes_N, x_MI, w, takes_input_last, rows)


@jax.custom_vjp
def _permuted(x_MD: Array, order_M: Array, inverse_M: Array) -> Array:
    """Its gradient is another gather, where JAX would make it a scatter."""
    return x_MD.at[order_M].get(mode="promise_in_bounds")


_permuted.defvjp(
    lambda x_MD, order_M, inverse_M: (_permuted(x_MD, order_M, inverse_M), (inverse_M, order_M)),
    lambda orders, dy_MD: (_permuted(dy_MD, *orders), None, None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _tiled(sizes_N: Array, x_MI: Array, w: Array, takes_input_last: bool, rows: int) -> Array:
    def multiply(expert: Array, start: Array, is_own_R1: Array, y_MO: Array) -> Array:
        matrix = w[expert].astype(x_MI.dtype)
        y_RO = dynamic_slice_in_dim(x_MI, start, rows) @ (matrix.T if takes_input_last else matrix)
        y_RO = jnp.where(is_own_R1, y_RO, dynamic_slice_in_dim(y_MO, start, rows))
        return dynamic_update_slice_in_dim(y_MO, y_RO, start, axis=0)

    outputs = w.shape[1 if takes_input_last else 2]
    return _for_each_tile(sizes_N, len(x_MI), rows, multiply, jnp.zeros((len(x_MI), outputs), x_MI.dtype))


def _tiled_forward(sizes_N: Array, x_MI: Array, w: Array, takes_input_last: bool, rows: int) -> tuple[Array, Any]:
    return _tiled(sizes_N, x_MI, w, takes_input_last, rows), (sizes_N, x_MI, w)


def _tiled_backward(takes_input_last: bool, rows: int, kept: Any, dy_MO: Array) -> tuple[None, Array, Array]:
    """Two loops, so that the compiler can drop the second for frozen weights."""
    sizes_N, x_MI, w = kept
    first, second = (dy_MO, x_MI) if takes_input_last else (x_MI, dy_MO)

    def accumulate(expert: Array, start: Array, is_own_R1: Array, dw: Array) -> Array:
        # A real copy, since a CPU's quick kernel takes no transposed left side.
        left = optimization_barrier(jnp.where(is_own_R1, dynamic_slice_in_dim(first, start, rows), 0).T)
        part = jnp.matmul(left, dynamic_slice_in_dim(second, start, rows), preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(dw, dw[expert] + part, expert, axis=0)

    dw = _for_each_tile(sizes_N, len(x_MI), rows, accumulate, jnp.zeros(w.shape))
    return None, _tiled(sizes_N, dy_MO, w, not takes_input_last, rows), dw.astype(w.dtype)


_tiled.defvjp(_tiled_forward, _tiled_backward)


def _for_each_tile(sizes_N: Array, length: int, rows: int, visit: Callable[..., Array], result: Array) -> Array:
    """`visit` gets a tile's expert, its first row, which of its rows it is there for, and the result so far."""
    tiles_N = -(-sizes_N // rows)
    tile_ends_N, row_ends_N, tiles = jnp.cumsum(tiles_N), jnp.cumsum(sizes_N), jnp.arange(length // rows + len(sizes_N))
    experts = jnp.minimum(jnp.sum(tiles[:, None] >= tile_ends_N, axis=1), len(sizes_N) - 1)
    firsts = (row_ends_N - sizes_N)[experts] + (tiles - (tile_ends_N - tiles_N)[experts]) * rows
    table = jnp.stack([experts, firsts, row_ends_N[experts]], axis=1)

    def step(tile: Array, result: Array) -> Array:
        expert, first, end = table[tile]
        start = jnp.minimum(first, length - rows)  # the last tiles reach back, and not beyond the array
        row_R1 = start + jnp.arange(rows)[:, None]
        return visit(expert, start, (row_R1 >= first) & (row_R1 < end), result)

    return jax.lax.fori_loop(0, tile_ends_N[-1], step, result)
