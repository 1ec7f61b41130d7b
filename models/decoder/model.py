"""The decoder's forward pass: from tokens, through the layers, to logits.

Shapes: B batch, L sequence, T = B * L tokens, D width, V vocabulary, Y layers, P width of a layer's own input.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from diloco_cli.spec.architecture import Backend, Routing, soft_cap

from . import weights
from .layer import SCALES, KeysAndValues, Layer, Stream, by_tokens, norm
from .router import RouterUsage, routing
from .settings import DecoderSettings, LayerShape
from .stacks import Stage, scanned, unrolled

# These two are no weights, but are stacked as the weights are, so that each layer gets its own slice.
_KIND = "layers.kind"
_LAYER_INPUT = "layers.layer_input"


class Transformer(nnx.Module):
    """The decoder. A weight `STACK.NAME` is in the attribute `STACK`, and any other is an attribute itself."""

    def __init__(self, config: DecoderSettings, rngs: nnx.Rngs, compute_dtype: str) -> None:
        self.config = config
        self.compute_dtype = compute_dtype
        self.changed_tokens: tuple[int, ...] = ()  # those whose rows an adapter changes
        described = weights.described(config)
        stack_names = dict.fromkeys(path.partition(".")[0] for path in described if "." in path)
        for stack in stack_names:
            setattr(self, stack, nnx.Dict())
        for path, weight in described.items():
            self._add(path, _create(weight, rngs))

    def __call__(self, tokens_BL: Array, segments_BL: Array, backend: Backend) -> Array:
        """Returns the final hidden states, [B, L, D]. Tokens attend only to their own segment."""
        return self.with_routing(tokens_BL, segments_BL, backend)[0]

    def with_routing(self, tokens_BL: Array, segments_BL: Array, backend: Backend) -> tuple[Array, Routing | None]:
        """Returns the final hidden states, and for a model with experts how their routers spread the tokens."""
        config = self.config
        w = self._unstacked_weights
        x_TD = _look_up(backend, w["embedding"], tokens_BL, self.compute_dtype)
        if self.changed_tokens:
            is_token_TN = tokens_BL.reshape(-1, 1) == jnp.array(self.changed_tokens)
            x_TD += by_tokens(backend, is_token_TN.astype(x_TD.dtype) @ w["embedding_lora_rows"].astype(x_TD.dtype))
        if config.traits.scales_embedding:
            x_TD *= jnp.asarray(config.width**0.5, x_TD.dtype)
        if config.positions:
            x_TD += _look_up(backend, w["positions"], _positions_in_segments(backend, segments_BL), self.compute_dtype)

        stacked = self._stacked_weights()
        if config.layer_input_width:
            stacked[_LAYER_INPUT] = self._layer_inputs(tokens_BL, x_TD, backend)
        stream = Stream(x_TD, self._nothing_shared(*tokens_BL.shape))
        stream, usage = self._through_layers(stream, stacked, segments_BL, backend)

        # Unless this stays split by tokens, tensor parallelism gathers the norm's float32 values ahead of their cast.
        hidden_TD = backend.shard(norm(config, w, "final_norm", stream.x_TD), ("tokens", None))
        hidden_BLD = hidden_TD.reshape(*tokens_BL.shape, config.width)
        return hidden_BLD, (routing(config, usage) if usage else None)

    def adapt(self, weight: str, a_RI: Array, b_RO: Array) -> None:
        """Attaches an adapter's two factors to a weight."""
        self._add(f"{weight}_lora_a", nnx.Param(a_RI))
        self._add(f"{weight}_lora_b", nnx.Param(b_RO))

    def set_scales(self, weight: str, scales: Array) -> None:
        """Attaches the scales of a weight whose own array holds quantized codes."""
        self._add(weight + SCALES, nnx.Param(scales))

    def adapt_rows(self, weight: str, tokens: tuple[int, ...], change_ND: Array) -> None:
        """Attaches a change to some rows of a table. It is kept apart, so that the table needs no copy or gradient."""
        self.changed_tokens = tokens
        self._add(f"{weight}_lora_rows", nnx.Param(change_ND))

    def logits(self, hidden_TD: Array) -> Array:
        """Returns float32 logits, [T, V]."""
        table_VD, cap = self.output_table()
        table_VD = table_VD.astype(hidden_TD.dtype)
        products_TV = jnp.einsum("td,vd->tv", hidden_TD, table_VD, preferred_element_type=jnp.float32)
        change = self.output_change()
        if change:
            tokens, change_ND = change
            products_TV = products_TV.at[:, jnp.array(tokens)].add(hidden_TD @ change_ND.T)
        return soft_cap(products_TV, cap)

    def output_table(self) -> tuple[Array, float | None]:
        """Returns the table, [V, D], that turns hidden states into logits, and the soft cap on those."""
        return self._unstacked_weights[self._head], self.config.logit_cap

    def output_change(self) -> tuple[tuple[int, ...], Array] | None:
        """Returns the tokens whose rows of the output table an adapter changes, and the change, [N, D]."""
        if not self.changed_tokens:
            return None
        return self.changed_tokens, self._unstacked_weights[f"{self._head}_lora_rows"]

    @property
    def _head(self) -> str:
        return "embedding" if self.config.tied_head else "head"

    @property
    def _unstacked_weights(self) -> Mapping[str, Array]:
        return {name: value[...] for name, value in vars(self).items() if isinstance(value, nnx.Param)}

    def _stacked_weights(self) -> dict[str, Array]:
        """Returns the layers' weights, by `STACK.NAME`."""
        stacks = {name: value for name, value in vars(self).items() if isinstance(value, nnx.Dict)}
        return {f"{stack}.{name}": param[...] for stack, params in stacks.items() for name, param in params.items()}

    def _add(self, path: str, param: nnx.Param[Array]) -> None:
        stack, _, name = path.rpartition(".")
        owner = getattr(self, stack) if stack else self
        setattr(owner, name, param)

    def _through_layers(
        self, stream: Stream, stacked: dict[str, Array], segments_BL: Array, backend: Backend
    ) -> tuple[Stream, RouterUsage | None]:
        """Runs all the layers, scanned or unrolled. Returns the last stream, and the routers' usage, stacked."""
        config = self.config
        shapes = config.layer_shapes()
        layer_by_shape = {shape: Layer(config, shape, backend, segments_BL) for shape in dict.fromkeys(shapes)}
        kinds = []
        windows = []
        for shape, attention in zip(shapes, config.attention_layers(), strict=True):
            layer = layer_by_shape[shape]
            kind = layer.kinds.index(attention)
            kinds.append(kind)
            windows.append(layer.window_of(kind))

        adapter_factors = [name for name in stacked if "_lora_" in name]
        trained = adapter_factors or list(stacked)
        stacked = stacked | {_KIND: jnp.array(kinds)}

        @functools.cache  # so that equal layers share one function, which is then traced once
        def stage(shape: LayerShape, window: int | None) -> Stage:
            used = {_KIND, _LAYER_INPUT, *weights.of_layer(config, shape)}
            names = tuple(name for name in stacked if name.removesuffix(SCALES).partition("_lora_")[0] in used)
            return Stage(names, lambda stream, w: layer_by_shape[shape].forward(stream, w, w[_KIND], window))

        stages = [stage(shape, window) for shape, window in zip(shapes, windows, strict=True)]
        if config.scan:
            return scanned(stages, backend.remat, stream, stacked, trained)
        return unrolled(stages, backend.remat, stream, stacked)

    def _layer_inputs(self, tokens_BL: Array, x_TD: Array, backend: Backend) -> Array:
        """Returns Gemma 4's per-layer inputs, [Y, T, P]: embeddings of their own, mixed with a projection of `x_TD`."""
        config = self.config
        w = self._unstacked_weights
        shape = (len(x_TD), self.config.layers, -1)
        embedded_TYP = _look_up(backend, w["layer_input_embedding"], tokens_BL, self.compute_dtype).reshape(shape)
        projection = w["layer_input_projection"].astype(x_TD.dtype)
        projected_TYP = backend.project(x_TD, projection, takes_input_last=True).reshape(shape)
        normed_TYP = norm(config, w, "layer_input_norm", projected_TYP * config.width**-0.5)
        scaled_TYP = embedded_TYP * embedded_TYP.shape[-1] ** 0.5
        mixed_TYP = (normed_TYP + scaled_TYP) * 0.5**0.5
        return mixed_TYP.swapaxes(0, 1)

    def _nothing_shared(self, batch: int, length: int) -> KeysAndValues:
        """Returns zeros for the keys and values that layers will share, since a scan needs their shapes at once."""
        reusing_shapes = {shape for shape in self.config.layer_shapes() if shape.reuses_kv}
        shared = {}
        for shape in reusing_shapes:
            kv_heads, head_size = self.config.heads_of(shape)
            zeros_BLKE = jnp.zeros((batch, length, kv_heads, head_size), self.compute_dtype)
            shared[shape.has_global_heads] = (zeros_BLKE, zeros_BLKE)
        return shared


def _create(weight: weights.WeightSpec, rngs: nnx.Rngs) -> nnx.Param[Array]:
    if weight.fan_in is None:
        value = jnp.full(weight.shape, weight.constant, jnp.float32)
    else:
        value = jax.random.normal(rngs.params(), weight.shape) * weight.fan_in**-0.5
    return nnx.Param(value, logical_axes=weight.axes)


def _look_up(backend: Backend, table: Array, rows_BL: Array, dtype: str) -> Array:
    """Returns these rows of the table, flat over the batch.

    Each device looks its own columns up, and then trades them for whole rows: the table never moves.
    """
    rows_T = backend.shard(rows_BL.reshape(-1), ("replicas",))
    by_columns_TD = backend.shard(table[rows_T], ("replicas", "embed"))
    return by_tokens(backend, by_columns_TD.astype(dtype))


def _positions_in_segments(backend: Backend, segments_BL: Array) -> Array:
    """Returns each token's learned position, which starts from zero in each document, as if that were alone."""
    length = segments_BL.shape[1]
    is_first_BL = segments_BL != jnp.roll(segments_BL, 1, axis=1)
    positions_L = backend.positions(length)
    segment_starts_BL = jax.lax.cummax(is_first_BL * jnp.arange(length), axis=1)
    return positions_L - segment_starts_BL
