"""The decoder's forward pass.

Shapes: B batch, L sequence, T = B * L tokens, D width, F MLP width, V vocabulary, H heads, E head size.
Activations stay flat, [T, D], so that each projection is one plain matrix product.
"""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from diloco_cli.spec.architecture import Backend, soft_cap

from . import weights
from .config import DecoderConfig
from .rope import Rotation, rotate, rotations

Weights = Mapping[str, Array]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


class Transformer(nnx.Module):
    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs, compute_dtype: str) -> None:
        self.config = config
        self.compute_dtype = compute_dtype
        self.layers: nnx.Dict[nnx.Param[Array]] = nnx.Dict()
        for path, weight in weights.described(config).items():
            stack, _, name = path.rpartition(".")
            setattr(self.layers if stack else self, name, _create(weight, rngs))

    def __call__(self, tokens_BL: Array, segments_BL: Array, backend: Backend) -> Array:
        """The final hidden states, [B, L, D]. Tokens attend only to their own segment."""
        config, w = self.config, self._unstacked_weights
        layer = _Layer(config, backend, segments_BL)
        x_TD = _look_up(backend, w["embedding"], tokens_BL, self.compute_dtype)
        if config.traits.scales_embedding:
            x_TD *= jnp.asarray(config.width**0.5, x_TD.dtype)
        if config.positions:
            x_TD += _look_up(backend, w["positions"], _positions_in_segments(backend, segments_BL), self.compute_dtype)

        stacked = {name: param[...] for name, param in self.layers.items()}
        if config.scan:
            scanned = backend.remat(layer.forward)
            x_TD, _ = jax.lax.scan(lambda x, xs: (scanned(x, *xs), None), x_TD, (stacked, jnp.array(layer.kinds)))
        else:
            # The gradient of `unstack` is one concatenation; that of indexing is a padded copy per layer.
            unstacked = {name: jnp.unstack(stack) for name, stack in stacked.items()}
            # One function for each kind, which is then traced once.
            by_kind = {kind: backend.remat(functools.partial(layer.forward, kind=kind)) for kind in set(layer.kinds)}
            for index, kind in enumerate(layer.kinds):
                x_TD = by_kind[kind](x_TD, {name: each[index] for name, each in unstacked.items()})
        return _norm(config, w, "final_norm", x_TD).reshape(*tokens_BL.shape, config.width)

    def adapt(self, weight: str, a_RI: Array, b_RO: Array) -> None:
        name = weight.removeprefix("layers.")
        self.layers[f"{name}_lora_a"], self.layers[f"{name}_lora_b"] = nnx.Param(a_RI), nnx.Param(b_RO)

    def logits(self, hidden_TD: Array) -> Array:
        """Float32 logits, [T, V]."""
        table_VD = self._unstacked_weights["embedding" if self.config.tied_head else "head"].astype(hidden_TD.dtype)
        logits_TV = jnp.einsum("td,vd->tv", hidden_TD, table_VD, preferred_element_type=jnp.float32)
        return soft_cap(logits_TV, self.config.logit_cap)

    @property
    def _unstacked_weights(self) -> Weights:
        return {name: each[...] for name, each in vars(self).items() if isinstance(each, nnx.Param)}


class _Layer:
    """Any of the layers, for one batch. Layers of one kind have the same window and rotation."""

    def __init__(self, config: DecoderConfig, backend: Backend, segments_BL: Array) -> None:
        self._config, self._backend, self._segments_BL = config, backend, segments_BL
        layers = config.attention_layers()
        distinct = list(dict.fromkeys(layers))
        self.kinds = [distinct.index(each) for each in layers]
        self._windows, ropes = [each.window for each in distinct], [each.rope for each in distinct]
        positions_L = backend.positions(segments_BL.shape[1])
        self._rotations = rotations(ropes, config.head_size, positions_L) if any(ropes) else None

    def forward(self, x_TD: Array, w: Weights, kind: int | Array) -> Array:
        config, backend = self._config, self._backend
        attention: Callable[[Weights, Array], Array] = functools.partial(self._attention, kind=kind)
        for name, block in {"attention": attention, "mlp": self._mlp}.items():
            y_TD = backend.shard(_norm(config, w, f"pre_{name}_norm", x_TD), ("batch", None))
            x_TD += _norm(config, w, f"post_{name}_norm", _by_tokens(backend, block(w, y_TD)))
        return x_TD

    def _attention(self, w: Weights, x_TD: Array, kind: int | Array) -> Array:
        config, B, L = self._config, *self._segments_BL.shape

        def heads(name: str) -> Array:
            projected = self._backend.shard(self._project(w, name, x_TD), ("batch", "heads"))
            normed_size = w[f"{name}_norm"].size if f"{name}_norm" in w else config.head_size
            return _norm(config, w, f"{name}_norm", projected.reshape(B, L, -1, normed_size)).reshape(
                B, L, -1, config.head_size
            )

        q_BLHE, k_BLKE, v_BLKE = heads("query"), heads("key"), heads("value")
        if self._rotations:
            rotation = Rotation(*(each[kind] for each in self._rotations))
            q_BLHE, k_BLKE = rotate(q_BLHE, rotation), rotate(k_BLKE, rotation)
        q_BLHE *= (config.query_scalar or config.head_size) ** -0.5

        def attend(window: int | None) -> Array:
            return self._backend.attend(q_BLHE, k_BLKE, v_BLKE, self._segments_BL, window, config.score_cap)

        if isinstance(kind, int):
            out_BLHE = attend(self._windows[kind])
        elif len(windows := {each if each and each < L else None for each in self._windows}) == 1:
            out_BLHE = attend(*windows)
        else:
            # A kernel skips the blocks outside its window, and so has to know it when it is compiled.
            is_global = jnp.array([each is None for each in self._windows])[kind]
            out_BLHE = jax.lax.cond(is_global, lambda: attend(None), lambda: attend(config.window))
        return self._project(w, "output", out_BLHE.reshape(B * L, -1))

    def _mlp(self, w: Weights, x_TD: Array) -> Array:
        activation = _ACTIVATIONS[self._config.activation]
        if self._config.traits.is_gated:
            hidden_TF = activation(self._project(w, "gate", x_TD)) * self._project(w, "up", x_TD)
        else:
            hidden_TF = activation(self._project(w, "up", x_TD))
        return self._project(w, "down", self._backend.shard(hidden_TF, ("batch", "mlp")))

    def _project(self, w: Weights, name: str, x_TI: Array) -> Array:
        matrix = w[name].astype(x_TI.dtype)
        y_TO = self._backend.project(x_TI, matrix if name in weights.OUTPUTS else matrix.T)
        if f"{name}_lora_a" in w:
            a_RI, b_RO = (w[f"{name}_lora_{each}"].astype(x_TI.dtype) for each in "ab")
            y_TO += self._backend.project(self._backend.project(x_TI, a_RI.T), b_RO)
        return y_TO + w[f"{name}_bias"].astype(y_TO.dtype) if f"{name}_bias" in w else y_TO


def _create(weight: weights.WeightSpec, rngs: nnx.Rngs) -> nnx.Param[Array]:
    if weight.fan_in is None:
        value = jnp.full(weight.shape, weight.constant, jnp.float32)
    else:
        value = jax.random.normal(rngs.params(), weight.shape) * weight.fan_in**-0.5
    return nnx.Param(value, logical_axes=weight.axes)


def _norm(config: DecoderConfig, w: Weights, name: str, x: Array) -> Array:
    """Where the family has no such norm, `x` passes through."""
    if name not in w:
        return x
    x32, kind = x.astype(jnp.float32), config.traits.norm
    x32 = x32 - x32.mean(axis=-1, keepdims=True) if kind == "layer" else x32
    normed = x32 * jax.lax.rsqrt(jnp.mean(x32 * x32, axis=-1, keepdims=True) + config.norm_eps)
    scaled = normed * (1 + w[name] if kind == "rms_plus_one" else w[name])
    return (scaled + w[f"{name}_bias"] if kind == "layer" else scaled).astype(x.dtype)


def _look_up(backend: Backend, table: Array, rows_BL: Array, dtype: str) -> Array:
    """Each device looks its own columns up, and then trades them for whole rows: the table never moves."""
    rows_T = backend.shard(rows_BL.reshape(-1), ("replicas",))
    return _by_tokens(backend, backend.shard(table[rows_T], ("replicas", "embed")).astype(dtype))


def _positions_in_segments(backend: Backend, segments_BL: Array) -> Array:
    """Learned positions start from zero in each document, as they would if it were alone."""
    length = segments_BL.shape[1]
    is_first_BL = segments_BL != jnp.roll(segments_BL, 1, axis=1)
    return backend.positions(length) - jax.lax.cummax(is_first_BL * jnp.arange(length), axis=1)


def _by_tokens(backend: Backend, x_TD: Array) -> Array:
    """In two steps. Asked for it in one, the compiler gives every device the whole batch on the way."""
    return backend.shard(backend.shard(x_TD, ("batch", None)), ("tokens", None))
