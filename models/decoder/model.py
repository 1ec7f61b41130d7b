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
from .layer import KeysAndValues, Layer, Stream, by_tokens, norm
from .router import RouterUsage, routing
from .settings import DecoderSettings, LayerShape
from .stacks import Stage, scanned, unrolled

_KIND = "layers.kind"
_LAYER_INPUT = "layers.layer_input"  # stacked as the weights are


class Transformer(nnx.Module):
    def __init__(self, config: DecoderSettings, rngs: nnx.Rngs, compute_dtype: str) -> None:
        self.config = config
        self.compute_dtype = compute_dtype
        described = weights.described(config)
        for stack in dict.fromkeys(path.partition(".")[0] for path in described if "." in path):
            setattr(self, stack, nnx.Dict())
        for path, weight in described.items():
            self._add(path, _create(weight, rngs))

    def __call__(self, tokens_BL: Array, segments_BL: Array, backend: Backend) -> Array:
        """The final hidden states, [B, L, D]. Tokens attend only to their own segment."""
        return self.with_routing(tokens_BL, segments_BL, backend)[0]

    def with_routing(self, tokens_BL: Array, segments_BL: Array, backend: Backend) -> tuple[Array, Routing | None]:
        config = self.config
        w = self._unstacked_weights
        x_TD = _look_up(backend, w["embedding"], tokens_BL, self.compute_dtype)
        if config.traits.scales_embedding:
            x_TD *= jnp.asarray(config.width**0.5, x_TD.dtype)
        if config.positions:
            x_TD += _look_up(backend, w["positions"], _positions_in_segments(backend, segments_BL), self.compute_dtype)

        stacks = ((name, each) for name, each in vars(self).items() if isinstance(each, nnx.Dict))
        stacked = {f"{stack}.{name}": param[...] for stack, params in stacks for name, param in params.items()}
        if config.layer_input_width:
            stacked[_LAYER_INPUT] = self._layer_inputs(tokens_BL, x_TD, backend)
        stream = Stream(x_TD, self._nothing_shared(*tokens_BL.shape))
        stream, usage = self._through_layers(stream, stacked, segments_BL, backend)
        # Still split by tokens, or tensor parallelism would gather the norm's float32 values ahead of their cast.
        hidden_TD = backend.shard(norm(config, w, "final_norm", stream.x_TD), ("tokens", None))
        hidden_BLD = hidden_TD.reshape(*tokens_BL.shape, config.width)
        return hidden_BLD, routing(config, usage) if usage else None

    def adapt(self, weight: str, a_RI: Array, b_RO: Array) -> None:
        self._add(f"{weight}_lora_a", nnx.Param(a_RI))
        self._add(f"{weight}_lora_b", nnx.Param(b_RO))

    def logits(self, hidden_TD: Array) -> Array:
        """Float32 logits, [T, V]."""
        table_VD, cap = self.output_table()
        table_VD = table_VD.astype(hidden_TD.dtype)
        return soft_cap(jnp.einsum("td,vd->tv", hidden_TD, table_VD, preferred_element_type=jnp.float32), cap)

    def output_table(self) -> tuple[Array, float | None]:
        return self._unstacked_weights["embedding" if self.config.tied_head else "head"], self.config.logit_cap

    @property
    def _unstacked_weights(self) -> Mapping[str, Array]:
        return {name: each[...] for name, each in vars(self).items() if isinstance(each, nnx.Param)}

    def _add(self, path: str, param: nnx.Param[Array]) -> None:
        stack, _, name = path.rpartition(".")
        setattr(getattr(self, stack) if stack else self, name, param)

    def _through_layers(
        self, stream: Stream, stacked: dict[str, Array], segments_BL: Array, backend: Backend
    ) -> tuple[Stream, RouterUsage | None]:
        config = self.config
        shapes = self.config.layer_shapes()
        layers = {shape: Layer(config, shape, backend, segments_BL) for shape in dict.fromkeys(shapes)}
        kinds = [layers[shape].kinds.index(each) for shape, each in zip(shapes, config.attention_layers(), strict=True)]
        windows = [layers[shape].window_of(kind) for shape, kind in zip(shapes, kinds, strict=True)]
        trained = [name for name in stacked if "_lora_" in name] or list(stacked)
        stacked = stacked | {_KIND: jnp.array(kinds)}

        @functools.cache  # one function for each, which is then traced once
        def stage(shape: LayerShape, window: int | None) -> Stage:
            own = {_KIND, _LAYER_INPUT, *weights.of_layer(config, shape)}
            names = tuple(name for name in stacked if name.partition("_lora_")[0] in own)
            return Stage(names, lambda stream, w: layers[shape].forward(stream, w, w[_KIND], window))

        stages = list(map(stage, shapes, windows))
        if config.scan:
            return scanned(stages, backend.remat, stream, stacked, trained)
        return unrolled(stages, backend.remat, stream, stacked)

    def _layer_inputs(self, tokens_BL: Array, x_TD: Array, backend: Backend) -> Array:
        """Gemma 4's per-layer embeddings, [Y, T, P]: a table of their own, mixed with a projection of the first."""
        config = self.config
        w = self._unstacked_weights
        shape = (len(x_TD), self.config.layers, -1)
        own_TYP = _look_up(backend, w["layer_input_embedding"], tokens_BL, self.compute_dtype).reshape(shape)
        projected_TYP = backend.project(x_TD, w["layer_input_projection"].astype(x_TD.dtype).T).reshape(shape)
        normed_TYP = norm(config, w, "layer_input_norm", projected_TYP * config.width**-0.5)
        return ((normed_TYP + own_TYP * own_TYP.shape[-1] ** 0.5) * 0.5**0.5).swapaxes(0, 1)

    def _nothing_shared(self, batch: int, length: int) -> KeysAndValues:
        """A scan needs their shapes from the start."""
        shapes = {shape for shape in self.config.layer_shapes() if shape.reuses_kv}
        zeros = {each: jnp.zeros((batch, length, *self.config.heads_of(each)), self.compute_dtype) for each in shapes}
        return {shape.has_global_heads: (each, each) for shape, each in zeros.items()}


def _create(weight: weights.WeightSpec, rngs: nnx.Rngs) -> nnx.Param[Array]:
    if weight.fan_in is None:
        value = jnp.full(weight.shape, weight.constant, jnp.float32)
    else:
        value = jax.random.normal(rngs.params(), weight.shape) * weight.fan_in**-0.5
    return nnx.Param(value, logical_axes=weight.axes)


def _look_up(backend: Backend, table: Array, rows_BL: Array, dtype: str) -> Array:
    """Each device looks its own columns up, and then trades them for whole rows: the table never moves."""
    rows_T = backend.shard(rows_BL.reshape(-1), ("replicas",))
    return by_tokens(backend, backend.shard(table[rows_T], ("replicas", "embed")).astype(dtype))


def _positions_in_segments(backend: Backend, segments_BL: Array) -> Array:
    """Learned positions start from zero in each document, as they would if it were alone."""
    length = segments_BL.shape[1]
    is_first_BL = segments_BL != jnp.roll(segments_BL, 1, axis=1)
    return backend.positions(length) - jax.lax.cummax(is_first_BL * jnp.arange(length), axis=1)
