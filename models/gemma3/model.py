"""The Gemma 3 decoder.

Shapes: B batch, L sequence, T = B * L tokens, D width, F MLP width, V vocabulary, H heads, E head size.
Activations stay flat, [T, D], so that each projection is one plain matrix product.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from diloco_cli.spec.architecture import Backend

from . import weights
from .config import Gemma3Config
from .rope import Rotation, rotate, rotations

Layer = dict[str, Array]


class Gemma3(nnx.Module):
    def __init__(self, config: Gemma3Config, rngs: nnx.Rngs, compute_dtype: str) -> None:
        self.config = config
        self.compute_dtype = compute_dtype
        self.embedding = weights.embedding(config).create(rngs)
        self.layers = nnx.Dict({name: weight.create(rngs) for name, weight in weights.layers(config).items()})
        self.final_norm = weights.final_norm(config).create(rngs)

    def __call__(self, tokens_BL: Array, segments_BL: Array, backend: Backend) -> Array:
        """The final hidden states, [B, L, D]. Tokens attend only to their own segment."""
        config, dtype = self.config, self.compute_dtype
        B, L = tokens_BL.shape
        layer = functools.partial(_layer, config, backend, segments_BL, rotations(config, backend.positions(L)))
        is_global = [attention.window is None for attention in config.attention_layers()]

        # Each device looks its own columns up, and then trades them for whole rows: the table never moves.
        tokens_T = backend.shard(tokens_BL.reshape(B * L), ("replicas",))
        x_TD = backend.shard(self.embedding[...][tokens_T], ("replicas", "embed")).astype(dtype)
        x_TD = _by_tokens(backend, x_TD) * jnp.asarray(config.width**0.5, dtype)
        stacked = {name: param[...] for name, param in self.layers.items()}
        if config.scan:
            scanned = backend.remat(layer)
            x_TD, _ = jax.lax.scan(lambda x, xs: (scanned(x, *xs), None), x_TD, (stacked, jnp.array(is_global)))
        else:
            # The gradient of `unstack` is one concatenation; that of indexing is a padded copy per layer.
            unstacked = {name: jnp.unstack(stack) for name, stack in stacked.items()}
            # One function for each kind, which is then traced once.
            by_kind = {kind: backend.remat(functools.partial(layer, is_global=kind)) for kind in (False, True)}
            for index, kind in enumerate(is_global):
                x_TD = by_kind[kind](x_TD, {name: each[index] for name, each in unstacked.items()})
        return rms_norm(x_TD, self.final_norm[...]).reshape(B, L, config.width)

    def logits(self, hidden_TD: Array) -> Array:
        """Float32 logits, [T, V], from the embedding table."""
        table_VD = self.embedding[...].astype(hidden_TD.dtype)
        return jnp.einsum("td,vd->tv", hidden_TD, table_VD, preferred_element_type=jnp.float32)


def rms_norm(x: Array, scale: Array) -> Array:
    x32 = x.astype(jnp.float32)
    normed = x32 * jax.lax.rsqrt(jnp.mean(x32 * x32, axis=-1, keepdims=True) + 1e-6)
    return (normed * (1 + scale)).astype(x.dtype)


def _by_tokens(backend: Backend, x_TD: Array) -> Array:
    """In two steps. Asked for it in one, the compiler gives every device the whole batch on the way."""
    return backend.shard(backend.shard(x_TD, ("batch", None)), ("tokens", None))


def _layer(
    config: Gemma3Config,
    backend: Backend,
    segments_BL: Array,
    both_rotations: Rotation,
    x_TD: Array,
    w: Layer,
    is_global: bool | Array,
) -> Array:
    def before(norm: str) -> Array:
        return backend.shard(rms_norm(x_TD, w[norm]), ("batch", None))

    def after(norm: str, y_TD: Array) -> Array:
        return x_TD + rms_norm(_by_tokens(backend, y_TD), w[norm])

    rotation = Rotation(*(both[jnp.int32(is_global)] for both in both_rotations))
    attended_TD = _attention(config, backend, w, before("pre_attention_norm"), segments_BL, rotation, is_global)
    x_TD = after("post_attention_norm", attended_TD)
    return after("post_mlp_norm", _mlp(backend, w, before("pre_mlp_norm")))


def _attention(
    config: Gemma3Config,
    backend: Backend,
    w: Layer,
    x_TD: Array,
    segments_BL: Array,
    rotation: Rotation,
    is_global: bool | Array,
) -> Array:
    def heads(name: str) -> Array:
        projected = backend.shard(backend.project(x_TD, w[name].astype(x_TD.dtype).T), ("batch", "heads"))
        return projected.reshape(*segments_BL.shape, -1, config.head_size)

    q_BLHE = rotate(rms_norm(heads("query"), w["query_norm"]), rotation) * config.query_scalar**-0.5
    k_BLKE = rotate(rms_norm(heads("key"), w["key_norm"]), rotation)
    attend = functools.partial(backend.attend, q_BLHE, k_BLKE, heads("value"), segments_BL)
    if isinstance(is_global, bool):
        out_BLHE = attend(None if is_global else config.window)
    elif config.window >= segments_BL.shape[1]:
        out_BLHE = attend(None)
    else:
        # A kernel skips the blocks outside its window, and so has to know it when it is compiled.
        out_BLHE = jax.lax.cond(is_global, lambda: attend(None), lambda: attend(config.window))
    return backend.project(out_BLHE.reshape(len(x_TD), -1), w["output"].astype(x_TD.dtype))


def _mlp(backend: Backend, w: Layer, x_TD: Array) -> Array:
    gate_FD, up_FD, down_FD = (w[name].astype(x_TD.dtype) for name in ("gate", "up", "down"))
    hidden_TF = jax.nn.gelu(backend.project(x_TD, gate_FD.T), approximate=True) * backend.project(x_TD, up_FD.T)
    return backend.project(backend.shard(hidden_TF, ("batch", "mlp")), down_FD)
