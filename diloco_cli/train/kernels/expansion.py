"""Expands a quantized weight on the devices, from the formats of `spec.quantization`.

Shapes: N blocks in a row, and K values in a block. Any leading axes stay as they are.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from diloco_cli.spec.quantization import NF4_LEVELS


def expanded(codes: Array, scales_N: Array, dtype: jnp.dtype) -> Array:
    """Returns the weight's values in `dtype`. Each is its code's level times its block's scale."""
    codes_NK = codes.reshape(*scales_N.shape, -1)
    if codes.dtype == jnp.uint8:  # NF4: the low halves of a block's bytes come first, and then the high halves
        shifts = jnp.array([[0], [4]], jnp.uint8)
        levels_NK = _looked_up(NF4_LEVELS, codes_NK[..., None, :] >> shifts).reshape(*scales_N.shape, -1)
    else:
        levels_NK = codes_NK.astype(jnp.float32)
    values_NK = levels_NK * scales_N[..., None].astype(jnp.float32)
    return values_NK.astype(dtype).reshape(*scales_N.shape[:-1], -1)


def _looked_up(table: Sequence[float], codes: Array) -> Array:
    """Returns the table's entries for the codes' low bits. It selects bit by bit, since a gather does not vectorize."""
    if len(table) == 1:
        return jnp.float32(table[0])
    half = len(table) // 2
    return jnp.where(codes & half, _looked_up(table[half:], codes), _looked_up(table[:half], codes))
