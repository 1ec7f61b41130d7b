"""Causal grouped-query attention, kept inside each packed document and a window. Queries come scaled.

Shapes: B batch, L and S sequence (queries and keys), H query heads, K key/value heads, E head size;
Q = L * H / K queries for one key/value head.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli.spec.architecture import soft_cap
from diloco_cli.spec.attention_kernels import QUERY_BLOCK, SPLASH_LANES

_SPLASH_BLOCKS = (4 * SPLASH_LANES, 2 * SPLASH_LANES, SPLASH_LANES)
_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def plain(
    q_BLHE: Array, k_BSKE: Array, v_BSKE: Array, segments_BS: Array, window: int | None, cap: float | None = None
) -> Array:
    """The queries are those of the last positions."""
    B, L, H, E = q_BLHE.shape
    # Heads that share keys are folded into the sequence axis: fewer, larger matrix products.
    q_BKQE = q_BLHE.swapaxes(1, 2).reshape(B, k_BSKE.shape[2], -1, E)
    out_BKQE = _folded(q_BKQE, k_BSKE.swapaxes(1, 2), v_BSKE.swapaxes(1, 2), _visible(segments_BS, window, L), cap)
    return out_BKQE.reshape(B, H, L, E).swapaxes(1, 2)


def blockwise(
    q_BLHE: Array,
    k_BSKE: Array,
    v_BSKE: Array,
    segments_BL: Array,
    window: int | None,
    cap: float | None = None,
    block: int = QUERY_BLOCK,
) -> Array:
    """`plain`, on a block of queries and the keys that it can see. The backward pass computes its scores again."""
    attend, outputs = jax.checkpoint(functools.partial(plain, window=window, cap=cap)), []
    for start in range(0, q_BLHE.shape[1], block):
        queries, keys = slice(start, start + block), slice(max(0, start + 1 - window) if window else 0, start + block)
        outputs.append(attend(q_BLHE[:, queries], k_BSKE[:, keys], v_BSKE[:, keys], segments_BL[:, keys]))
    return jnp.concatenate(outputs, axis=1)


def splash(
    q_BLHE: Array,
    k_BSKE: Array,
    v_BSKE: Array,
    segments_BL: Array,
    window: int | None,
    cap: float | None = None,
    interpret: bool = False,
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
        kernels.MultiHeadMask([mask] * H), block_sizes=sizes, attn_logits_soft_cap=cap, interpret=interpret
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
    mask_B1LS = _visible(segments_BL, window, q_BLHE.shape[1])[:, None]
    return jax.nn.dot_product_attention(
        q_BLHE, k_BSKE, v_BSKE, mask=mask_B1LS, scale=1.0, is_causal=True, implementation=implementation
    )


def _visible(segments_BS: Array, window: int | None, queries: int) -> Array:
    length = segments_BS.shape[1]
    distance_LS = jnp.arange(length - queries, length)[:, None] - jnp.arange(length)
    same_document_BLS = segments_BS[:, -queries:, None] == segments_BS[:, None, :]
    return same_document_BLS & (distance_LS >= 0) & (distance_LS < (window or length))


@functools.partial(jax.custom_vjp, nondiff_argnums=[4])
def _folded(q_BKQE: Array, k_BKSE: Array, v_BKSE: Array, visible_BLS: Array, cap: float | None) -> Array:
    """Softmax's division, and the sum in its gradient, are done on the outputs, which are smaller than the scores."""
    return _folded_forward(q_BKQE, k_BKSE, v_BKSE, visible_BLS, cap)[0]


def _folded_forward(
    q_BKQE: Array, k_BKSE: Array, v_BKSE: Array, visible_BLS: Array, cap: float | None
) -> tuple[Array, tuple[Any, ...]]:
    scores_BKQS = soft_cap(_product("bkqe,bkse->bkqs", q_BKQE, k_BKSE), cap)
    slope_BKQS = 1 - (scores_BKQS / cap) ** 2 if cap else None
    by_head = scores_BKQS.reshape(*q_BKQE.shape[:2], -1, *visible_BLS.shape[1:])
    by_head += jnp.where(visible_BLS, 0, -jnp.inf)[:, None, None]
    weights_BKQS = jnp.exp(by_head - by_head.max(axis=-1, keepdims=True)).reshape(scores_BKQS.shape)
    total_BKQ1 = weights_BKQS.sum(axis=-1, keepdims=True)
    weights_BKQS = weights_BKQS.astype(v_BKSE.dtype)
    out_BKQE = _product("bkqs,bkse->bkqe", weights_BKQS, v_BKSE) / total_BKQ1
    return out_BKQE.astype(v_BKSE.dtype), (q_BKQE, k_BKSE, v_BKSE, weights_BKQS, total_BKQ1, out_BKQE, slope_BKQS)


def _folded_backward(cap: float | None, kept: tuple[Any, ...], dout_BKQE: Array) -> tuple[Array | None, ...]:
    q_BKQE, k_BKSE, v_BKSE, weights_BKQS, total_BKQ1, out_BKQE, slope_BKQS = kept
    dout_BKQE = (dout_BKQE / total_BKQ1).astype(v_BKSE.dtype)
    mean_BKQ1 = jnp.sum(dout_BKQE * out_BKQE, axis=-1, keepdims=True)
    dscores_BKQS = weights_BKQS * (_product("bkqe,bkse->bkqs", dout_BKQE, v_BKSE) - mean_BKQ1)
    dscores_BKQS = (dscores_BKQS * slope_BKQS if cap else dscores_BKQS).astype(q_BKQE.dtype)
    dq_BKQE = jnp.einsum("bkqs,bkse->bkqe", dscores_BKQS, k_BKSE)
    dk_BKSE = jnp.einsum("bkqs,bkqe->bkse", dscores_BKQS, q_BKQE)
    return dq_BKQE, dk_BKSE, jnp.einsum("bkqs,bkqe->bkse", weights_BKQS, dout_BKQE), None


_folded.defvjp(_folded_forward, _folded_backward)
