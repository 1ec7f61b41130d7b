"""Causal grouped-query attention, kept inside each packed document and a window. Queries come scaled.

Shapes: B batch, L and S sequence (queries and keys), H query heads, K key/value heads, G = H / K, E head size.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli.spec.kernels import SPLASH_LANES

_SPLASH_BLOCKS = (4 * SPLASH_LANES, 2 * SPLASH_LANES, SPLASH_LANES)


def plain(q_BLHE: Array, k_BSKE: Array, v_BSKE: Array, segments_BL: Array, window: int | None) -> Array:
    B, L, H, E = q_BLHE.shape
    K = k_BSKE.shape[2]
    G = H // K
    # Heads that share keys are folded into the sequence axis (Q = G * L): fewer, larger matrix products.
    q_BKQE = q_BLHE.transpose(0, 2, 1, 3).reshape(B, K, G * L, E)
    scores_BKQS = jnp.einsum("bkqe,bske->bkqs", q_BKQE, k_BSKE, preferred_element_type=jnp.float32)
    visible_BLS = _visible(segments_BL, window)
    scores_BKGLS = jnp.where(visible_BLS[:, None, None], scores_BKQS.reshape(B, K, G, L, L), -jnp.inf)
    weights_BKQS = jax.nn.softmax(scores_BKGLS).astype(v_BSKE.dtype).reshape(B, K, G * L, L)
    out_BKQE = jnp.einsum("bkqs,bske->bkqe", weights_BKQS, v_BSKE)
    return out_BKQE.reshape(B, H, L, E).transpose(0, 2, 1, 3)


def splash(
    q_BLHE: Array, k_BSKE: Array, v_BSKE: Array, segments_BL: Array, window: int | None, interpret: bool = False
) -> Array:
    """Pallas's TPU kernel, on one device's sequences and heads. It never visits a block outside the window."""
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    _, L, H, _ = q_BLHE.shape
    mask = kernels.LocalMask((L, L), (window - 1, 0), offset=0) if window else kernels.CausalMask((L, L))
    block = next(size for size in _SPLASH_BLOCKS if L % size == 0)
    sizes = kernels.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
    )
    kernel = kernels.make_splash_mha_single_device(
        kernels.MultiHeadMask([mask] * H), block_sizes=sizes, interpret=interpret
    )
    heads_first = (x.swapaxes(1, 2) for x in (q_BLHE, k_BSKE, v_BSKE))
    return jax.vmap(kernel)(*heads_first, kernels.SegmentIds(segments_BL, segments_BL)).swapaxes(1, 2)


def fused(
    q_BLHE: Array,
    k_BSKE: Array,
    v_BSKE: Array,
    segments_BL: Array,
    window: int | None,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Array:
    """cuDNN's kernel. It skips only the blocks above the diagonal: documents and the window are a mask."""
    mask_B1LS = _visible(segments_BL, window)[:, None]
    return jax.nn.dot_product_attention(
        q_BLHE, k_BSKE, v_BSKE, mask=mask_B1LS, scale=1.0, is_causal=True, implementation=implementation
    )


def _visible(segments_BL: Array, window: int | None) -> Array:
    length = segments_BL.shape[1]
    distance_LS = jnp.arange(length)[:, None] - jnp.arange(length)
    same_document_BLS = segments_BL[:, :, None] == segments_BL[:, None, :]
    return same_document_BLS & (distance_LS >= 0) & (distance_LS < (window or length))
