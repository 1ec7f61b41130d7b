"""The Gemma 3 decoder.

Shapes: B batch, L sequence, T = B * L tokens, D width, F MLP width, V vocabulary, H heads, E head size.
Activations stay flat, [T, D], so that each projection is one plain matrix product.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from . import weights
from .attention import Reach, attend, layer_reaches, rotate
from .config import Gemma3Config

Layer = dict[str, Array]
Shard = Callable[[Array, tuple[str | None, ...]], Array]


class Gemma3(nnx.Module):
    def __init__(self, config: Gemma3Config, rngs: nnx.Rngs, compute_dtype: str) -> None:
        self.config = config
        self.compute_dtype = compute_dtype
        self.embedding = weights.embedding(config).create(rngs)
        self.layers = nnx.Dict({name: weight.create(rngs) for name, weight in weights.layers(config).items()})
        self.final_norm = weights.final_norm(config).create(rngs)

    def __call__(self, tokens_BL: Array, segments_BL: Array, shard: Shard) -> Array:
        """The final hidden states, [B, L, D]. Tokens attend only to their own segment."""
        config, dtype = self.config, self.compute_dtype
        B, L = tokens_BL.shape
        reaches = layer_reaches(config, L)

        def layer(x_TD: Array, w: Layer, index: int | Array) -> Array:
            is_global = jnp.int32((index + 1) % config.global_every == 0)
            reach = Reach(*(both[is_global] for both in reaches))
            attended_TD = _attention(config, w, rms_norm(x_TD, w["pre_attention_norm"]), segments_BL, reach)
            x_TD += rms_norm(shard(attended_TD, ("batch", None)), w["post_attention_norm"])
            mixed_TD = _mlp(w, rms_norm(x_TD, w["pre_mlp_norm"]), shard)
            return x_TD + rms_norm(shard(mixed_TD, ("batch", None)), w["post_mlp_norm"])

        x_TD = shard(self.embedding[...][tokens_BL.reshape(B * L)].astype(dtype), ("batch", None))
        x_TD *= jnp.asarray(config.width**0.5, dtype)
        stacked = {name: param[...] for name, param in self.layers.items()}
        if config.scan:
            indices = jnp.arange(config.layers)
            x_TD, _ = jax.lax.scan(lambda x, xs: (layer(x, *xs), None), x_TD, (stacked, indices))
        else:
            # The gradient of `unstack` is one concatenation; that of indexing is a padded copy per layer.
            unstacked = {name: jnp.unstack(stack) for name, stack in stacked.items()}
            for index in range(config.layers):
                x_TD = layer(x_TD, {name: each[index] for name, each in unstacked.items()}, index)
        return rms_norm(x_TD, self.final_norm[...]).reshape(B, L, config.width)

    def logits(self, hidden_TD: Array) -> Array:
        """Float32 logits, [T, V], from the embedding table."""
        table_VD = self.embedding[...].astype(hidden_TD.dtype)
        return jnp.einsum("td,vd->tv", hidden_TD, table_VD, preferred_element_type=jnp.float32)


def rms_norm(x: Array, scale: Array) -> Array:
    x32 = x.astype(jnp.float32)
    normed = x32 * jax.lax.rsqrt(jnp.mean(x32 * x32, axis=-1, keepdims=True) + 1e-6)
    return (normed * (1 + scale)).astype(x.dtype)


def _attention(config: Gemma3Config, w: Layer, x_TD: Array, segments_BL: Array, reach: Reach) -> Array:
    def heads(name: str) -> Array:
        return (x_TD @ w[name].astype(x_TD.dtype).T).reshape(*segments_BL.shape, -1, config.head_size)

    q_BLHE = rotate(rms_norm(heads("query"), w["query_norm"]), reach) * config.query_scalar**-0.5
    k_BLHE = rotate(rms_norm(heads("key"), w["key_norm"]), reach)
    out_BLHE = attend(q_BLHE, k_BLHE, heads("value"), segments_BL, reach.window)
    return out_BLHE.reshape(len(x_TD), -1) @ w["output"].astype(x_TD.dtype)


def _mlp(w: Layer, x_TD: Array, shard: Shard) -> Array:
    gate_FD, up_FD, down_FD = (w[name].astype(x_TD.dtype) for name in ("gate", "up", "down"))
    hidden_TF = jax.nn.gelu(x_TD @ gate_FD.T, approximate=True) * (x_TD @ up_FD.T)
    return shard(hidden_TF, ("batch", "mlp")) @ down_FD
