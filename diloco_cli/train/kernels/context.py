"""Attention for sequences that are split across devices.

Each device trades its tokens of all heads for all tokens of some heads, and trades the results back. In between it has
whole sequences, so every kernel serves as it is, with its windows and documents, and all devices have the same work.

Shapes: B sequences, L positions, T a device's share of their B * L tokens, H query heads, K key/value heads,
E head size.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

_AXIS = "context"

Kernel = Callable[[Array, Array, Array, Array], Array]  # of queries, keys, values and segments


def across_devices(kernel: Kernel, q_THE: Array, k_TKE: Array, v_TKE: Array, segments_BL: Array) -> Array:
    """Runs the kernel on this device's share of the heads. Call it inside `shard_map`."""
    heads = q_THE.shape[1]
    traded = _divisible(q_THE, k_TKE, v_TKE, jax.lax.axis_size(_AXIS))
    whole = [jax.lax.all_to_all(x, _AXIS, split_axis=1, concat_axis=0, tiled=True) for x in traded]
    q_BLHE, k_BLKE, v_BLKE = (x.reshape(*segments_BL.shape, *x.shape[1:]) for x in whole)
    out = jax.lax.collapse(kernel(q_BLHE, k_BLKE, v_BLKE, segments_BL), 0, 2)
    return jax.lax.all_to_all(out, _AXIS, split_axis=0, concat_axis=1, tiled=True)[:, :heads]


def _divisible(q_THE: Array, k_TKE: Array, v_TKE: Array, devices: int) -> tuple[Array, ...]:
    """Returns the queries, keys and values, each with a number of heads that the devices divide.

    Keys and values are repeated as few times as that takes. If the queries' heads do not divide, empty ones are added.
    """
    heads = q_THE.shape[1]
    kv_heads = k_TKE.shape[1]
    if heads % devices == 0:
        repeats = devices // math.gcd(devices, kv_heads)
        return q_THE, k_TKE.repeat(repeats, axis=1), v_TKE.repeat(repeats, axis=1)
    by_query_head = q_THE, k_TKE.repeat(heads // kv_heads, axis=1), v_TKE.repeat(heads // kv_heads, axis=1)
    return tuple(jnp.pad(x, ((0, 0), (0, -heads % devices), (0, 0))) for x in by_query_head)
