"""Causal grouped-query attention, kept inside each packed document and a window. Queries come scaled.

Shapes: B batch, L and S sequence (queries and keys), H query heads, K key/value heads, E head size;
Q = L * H / K queries for one key/value head; C blocks of P queries.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from diloco_cli import private_apis
from diloco_cli.spec.architecture import soft_cap
from diloco_cli.spec.kernels.attention_kernels import QUERY_BLOCK, cudnn_queries, loops_of_blocks
from diloco_cli.train.kernels import products
from diloco_cli.train.kernels.keeping import KEPT

_SPLASH_SCORE_BLOCK = 512  # keys whose scores exist at once. Any TPU has room for blocks of this size


def plain(
    q_BLHE: Array, k_BSKE: Array, v_BSKE: Array, segments_BS: Array, window: int | None, cap: float | None = None
) -> Array:
    """Computes attention with all scores at once."""
    visible_BLS = _visible(segments_BS, window, queries=q_BLHE.shape[1], first_query=0)
    return _masked(q_BLHE, k_BSKE, v_BSKE, visible_BLS, cap)


def blockwise(
    q_BLHE: Array,
    k_BSKE: Array,
    v_BSKE: Array,
    segments_BL: Array,
    window: int | None,
    cap: float | None = None,
    block: int = QUERY_BLOCK,
    masked: Callable[[Array, Array, Array, Array], Array] | None = None,
) -> Array:
    """Computes attention for one block of queries at a time, with only the keys that the block can see.

    The backward pass computes the scores again. Blocks run one after another, in a few loops. All blocks of a loop take
    as many keys as its last one needs. `masked` may replace the attention of a block under its mask.
    """
    attend_block = masked or functools.partial(_masked, cap=cap)
    L = q_BLHE.shape[1]
    block = min(block, L)
    block_count = math.ceil(L / block)
    # A later position is hidden from all earlier ones, so padding at the end changes nothing.
    q_BLHE, k_BSKE, v_BSKE, segments_BL = (
        _padded(x, block_count * block) for x in (q_BLHE, k_BSKE, v_BSKE, segments_BL)
    )

    @functools.partial(jax.checkpoint, static_argnums=0, prevent_cse=False)
    def attend(key_count: int, first_query: Array) -> Array:
        first_key = jnp.maximum(0, first_query + block - key_count)
        k, v, segments = (
            jax.lax.dynamic_slice_in_dim(x, first_key, key_count, 1) for x in (k_BSKE, v_BSKE, segments_BL)
        )
        q = jax.lax.dynamic_slice_in_dim(q_BLHE, first_query, block, 1)
        return attend_block(q, k, v, _visible(segments, window, block, first_query - first_key))

    outputs = []
    for block_numbers, key_count in loops_of_blocks(block_count, block, window):
        out_CBPHE = jax.lax.map(functools.partial(attend, key_count), block * jnp.array(block_numbers))
        out_BCPHE = out_CBPHE.swapaxes(0, 1)
        outputs.append(jax.lax.collapse(out_BCPHE, 1, 3))
    return checkpoint_name(jnp.concatenate(outputs, axis=1)[:, :L], KEPT)


def splash(
    q_BLHE: Array,
    k_BSKE: Array,
    v_BSKE: Array,
    segments_BL: Array,
    window: int | None,
    cap: float | None = None,
    largest_block: int = _SPLASH_SCORE_BLOCK,
    interpret: bool = False,
) -> Array:
    """Runs Pallas's TPU kernel on one device's sequences and heads. It never visits a block outside the window."""
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    _, L, H, _ = q_BLHE.shape
    mask = kernels.LocalMask((L, L), (window - 1, 0), offset=0) if window else kernels.CausalMask((L, L))
    # A block that is larger than the window would mostly hold keys that no query sees.
    limit = min(largest_block, max(_SPLASH_SCORE_BLOCK, window // 2 if window else L))
    power_of_two = 2 ** int(math.log2(limit))
    block = math.gcd(L, power_of_two)
    score_block = min(block, _SPLASH_SCORE_BLOCK)
    # The fused backward pass computes the scores once instead of twice. But it visits every block, and holds a
    # gradient of all queries for each block of keys, so it suits only large blocks without a window.
    is_fused = not window and block > _SPLASH_SCORE_BLOCK
    sizes = kernels.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=score_block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=score_block,
        block_q_dq=None if is_fused else block,
        block_kv_dq=None if is_fused else block,
        use_fused_bwd_kernel=is_fused,
    )
    kernel = kernels.make_splash_mha_single_device(
        kernels.MultiHeadMask([mask] * H),
        block_sizes=sizes,
        attn_logits_soft_cap=cap,
        residual_checkpoint_name=KEPT,
        interpret=interpret,
    )
    heads_first = (x.swapaxes(1, 2) for x in (q_BLHE, k_BSKE, v_BSKE))
    return jax.vmap(kernel)(*heads_first, kernels.SegmentIds(segments_BL, segments_BL)).swapaxes(1, 2)


@private_apis.constant_cudnn_masks()
def fused(
    q_BLHE: Array,
    k_BSKE: Array,
    v_BSKE: Array,
    segments_BL: Array,
    window: int | None,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Array:
    """Runs cuDNN's kernel. It skips the blocks above the diagonal and outside the window. Documents are a mask.

    A very long sequence goes a block of queries at a time, so that its whole mask never exists.
    """
    length = q_BLHE.shape[1]
    if cudnn_queries(length) < length:

        def masked(q: Array, k: Array, v: Array, visible_BLS: Array) -> Array:
            return jax.nn.dot_product_attention(
                q, k, v, mask=visible_BLS[:, None], scale=1.0, implementation=implementation
            )

        return blockwise(q_BLHE, k_BSKE, v_BSKE, segments_BL, window, block=cudnn_queries(length), masked=masked)

    same_document_B1LS = segments_BL[:, None, :, None] == segments_BL[:, None, None, :]
    return jax.nn.dot_product_attention(
        q_BLHE,
        k_BSKE,
        v_BSKE,
        mask=same_document_B1LS,
        scale=1.0,
        is_causal=True,
        local_window_size=(window - 1, 0) if window and window < length else None,
        implementation=implementation,
    )


def _padded(x_BL: Array, length: int) -> Array:
    padding = [(0, 0)] * x_BL.ndim
    padding[1] = (0, length - x_BL.shape[1])
    return jnp.pad(x_BL, padding)


def _visible(segments_BS: Array, window: int | None, queries: int, first_query: int | Array) -> Array:
    """Returns which keys each query sees. The queries are at the keys' positions from `first_query` on."""
    length = segments_BS.shape[1]
    distance_LS = first_query + jnp.arange(queries)[:, None] - jnp.arange(length)
    segments_BL = jax.lax.dynamic_slice_in_dim(segments_BS, first_query, queries, axis=1)
    same_document_BLS = segments_BL[:, :, None] == segments_BS[:, None, :]
    return same_document_BLS & (distance_LS >= 0) & (distance_LS < (window or length))


def _masked(q_BLHE: Array, k_BSKE: Array, v_BSKE: Array, visible_BLS: Array, cap: float | None) -> Array:
    """Computes attention in which each query sees only the keys that `visible_BLS` allows."""
    B, L, H, E = q_BLHE.shape
    # Heads that share keys are folded into the sequence axis: fewer, larger matrix products.
    q_BKQE = q_BLHE.swapaxes(1, 2).reshape(B, k_BSKE.shape[2], -1, E)
    out_BKQE = _folded(q_BKQE, k_BSKE.swapaxes(1, 2), v_BSKE.swapaxes(1, 2), visible_BLS, cap)
    return out_BKQE.reshape(B, H, L, E).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=[4])
def _folded(q_BKQE: Array, k_BKSE: Array, v_BKSE: Array, visible_BLS: Array, cap: float | None) -> Array:
    """Computes attention on queries whose heads are folded into the sequence axis.

    Softmax's division, and the sum in its gradient, are done on the outputs, which are smaller than the scores.
    """
    return _folded_forward(q_BKQE, k_BKSE, v_BKSE, visible_BLS, cap)[0]


def _folded_forward(
    q_BKQE: Array, k_BKSE: Array, v_BKSE: Array, visible_BLS: Array, cap: float | None
) -> tuple[Array, tuple[Any, ...]]:
    scores_BKQS = soft_cap(products.in_float32("bkqe,bkse->bkqs", q_BKQE, k_BKSE), cap)
    slope_BKQS = 1 - (scores_BKQS / cap) ** 2 if cap else None  # the derivative of the cap
    by_head = scores_BKQS.reshape(*q_BKQE.shape[:2], -1, *visible_BLS.shape[1:])
    by_head += jnp.where(visible_BLS, 0, -jnp.inf)[:, None, None]
    weights_BKQS = jnp.exp(by_head - by_head.max(axis=-1, keepdims=True)).reshape(scores_BKQS.shape)
    total_BKQ1 = weights_BKQS.sum(axis=-1, keepdims=True)
    weights_BKQS = weights_BKQS.astype(v_BKSE.dtype)
    out_BKQE = products.in_float32("bkqs,bkse->bkqe", weights_BKQS, v_BKSE) / total_BKQ1
    kept = q_BKQE, k_BKSE, v_BKSE, weights_BKQS, total_BKQ1, out_BKQE, slope_BKQS
    return out_BKQE.astype(v_BKSE.dtype), kept


def _folded_backward(cap: float | None, kept: tuple[Any, ...], dout_BKQE: Array) -> tuple[Array | None, ...]:
    q_BKQE, k_BKSE, v_BKSE, weights_BKQS, total_BKQ1, out_BKQE, slope_BKQS = kept
    dout_BKQE = (dout_BKQE / total_BKQ1).astype(v_BKSE.dtype)
    mean_BKQ1 = jnp.sum(dout_BKQE * out_BKQE, axis=-1, keepdims=True)
    dscores_BKQS = weights_BKQS * (products.in_float32("bkqe,bkse->bkqs", dout_BKQE, v_BKSE) - mean_BKQ1)
    if cap:
        dscores_BKQS = dscores_BKQS * slope_BKQS
    dscores_BKQS = dscores_BKQS.astype(q_BKQE.dtype)
    dq_BKQE = products.rounded("bkqs,bkse->bkqe", dscores_BKQS, k_BKSE)
    dk_BKSE = products.over_tokens(dscores_BKQS, q_BKQE).astype(k_BKSE.dtype)
    dv_BKSE = products.over_tokens(weights_BKQS, dout_BKQE).astype(v_BKSE.dtype)
    return dq_BKQE, dk_BKSE, dv_BKSE, None


_folded.defvjp(_folded_forward, _folded_backward)
