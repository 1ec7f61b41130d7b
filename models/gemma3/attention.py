"""Grouped-query attention with rotary positions, kept inside each packed document.

Shapes: B batch, L and S sequence (queries and keys), H query heads, K key/value heads, G = H / K, E head size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .config import Gemma3Config


class Reach(NamedTuple):
    """All that differs between a local and a global layer. It is data, so one scanned layer serves both."""

    window: Array
    cos_LE: Array
    sin_LE: Array


def layer_reaches(config: Gemma3Config, length: int) -> Reach:
    """The reach of a local layer and of a global one, stacked in that order."""
    half = config.head_size // 2
    bases = jnp.array([config.rope_local_base, config.rope_global_base], jnp.float32)
    divisors = jnp.array([1, config.rope_global_divisor], jnp.float32)
    frequencies = bases[:, None] ** (-jnp.arange(half) / half) / divisors[:, None]
    angles = jnp.arange(length)[:, None] * frequencies[:, None, :]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return Reach(
        window=jnp.array([config.window, length]),
        cos_LE=jnp.concatenate([cos, cos], axis=-1),
        sin_LE=jnp.concatenate([-sin, sin], axis=-1),
    )


def rotate(x_BLHE: Array, reach: Reach) -> Array:
    """RoPE, pairing the two halves of each head. Only distances matter, so documents need no reset."""
    first, second = jnp.split(x_BLHE, 2, axis=-1)
    swapped_BLHE = jnp.concatenate([second, first], axis=-1)
    rotated_BLHE = x_BLHE * reach.cos_LE[:, None] + swapped_BLHE * reach.sin_LE[:, None]
    return rotated_BLHE.astype(x_BLHE.dtype)


def attend(q_BLHE: Array, k_BSKE: Array, v_BSKE: Array, segments_BL: Array, window: Array) -> Array:
    """Causal attention over the last `window` tokens of the same document."""
    B, L, H, E = q_BLHE.shape
    K = k_BSKE.shape[2]
    G = H // K
    distance_LS = jnp.arange(L)[:, None] - jnp.arange(L)
    same_document_BLS = segments_BL[:, :, None] == segments_BL[:, None, :]
    visible_BLS = same_document_BLS & (distance_LS >= 0) & (distance_LS < window)

    # Heads that share keys are folded into the sequence axis (Q = G * L): fewer, larger matrix products.
    q_BKQE = q_BLHE.transpose(0, 2, 1, 3).reshape(B, K, G * L, E)
    scores_BKQS = jnp.einsum("bkqe,bske->bkqs", q_BKQE, k_BSKE, preferred_element_type=jnp.float32)
    scores_BKGLS = jnp.where(visible_BLS[:, None, None], scores_BKQS.reshape(B, K, G, L, L), -jnp.inf)
    weights_BKQS = jax.nn.softmax(scores_BKGLS).astype(v_BSKE.dtype).reshape(B, K, G * L, L)
    out_BKQE = jnp.einsum("bkqs,bske->bkqe", weights_BKQS, v_BSKE)
    return out_BKQE.reshape(B, H, L, E).transpose(0, 2, 1, 3)
