"""One layer of the decoder.

Shapes: B batch, L sequence, T = B * L tokens, D width, F MLP width, H heads, K key/value heads, E head size,
N experts, A of them active for a token, P width of a layer's own input.
I and O are a projection's inputs and outputs, and M the rows that an expert gets. `w` has one layer's weights, by name.
Activations stay flat, [T, D], so that each projection is one plain matrix product.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli.spec.architecture import Backend, LogicalAxes, Product

from . import weights
from .families import OUTPUTS
from .rope import Rotation, rotate, rotations
from .router import RouterUsage, route
from .settings import DecoderSettings, LayerShape

Weights = Mapping[str, Array]
KeysAndValues = dict[bool, tuple[Array, Array]]  # the latest, by whether their layer has the global heads

SCALES = "_scales"  # ends the name of the stack that holds a quantized weight's scales

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


class Stream(NamedTuple):
    """What one layer hands to the next."""

    x_TD: Array
    shared: KeysAndValues  # empty unless later layers reuse them


class Layer:
    """Computes any of the layers that have one shape, for one batch.

    Layers of one shape can still differ in their window and rotation. `kinds` lists those variants, and a `kind` is an
    index into it.
    """

    def __init__(self, config: DecoderSettings, shape: LayerShape, backend: Backend, segments_BL: Array) -> None:
        self._config = config
        self._shape = shape
        self._backend = backend
        self._segments_BL = segments_BL

        all_layers = zip(config.attention_layers(), config.layer_shapes(), strict=True)
        of_this_shape = [attention for attention, layer_shape in all_layers if layer_shape == shape]
        self.kinds = list(dict.fromkeys(of_this_shape))
        described = weights.of_layer(config, shape)
        self._axes_of_matrices = {name: weight.axes for name, weight in described.items() if "embed" in weight.axes}
        ropes = [kind.rope for kind in self.kinds]
        self._head_size = self.kinds[0].head_size
        positions_L = backend.positions(segments_BL.shape[1])
        self._rotations = rotations(ropes, self._head_size, positions_L) if any(ropes) else None

    def window_of(self, kind: int) -> int | None:
        """Returns the window of a kind of layer, or None if it attends to the whole sequence.

        Under a scan, a window that holds the whole sequence also gives None, so that one layer serves for all. Unrolled
        layers keep theirs: they also serve generation, where the keys outnumber the tokens of one call.
        """
        window = self.kinds[kind].window
        is_needless = self._config.scan and window and window >= self._segments_BL.shape[1]
        return None if is_needless else window

    def forward(
        self, stream: Stream, stacks: Weights, kind: Array, window: int | None
    ) -> tuple[Stream, RouterUsage | None]:
        """Runs one layer, whose slice of each stack is in `stacks`. A layer with experts also returns their usage.

        The window is not an array, since a kernel skips the blocks outside it and is compiled for it.
        """
        x_TD = stream.x_TD
        names = (name for name in stacks if not name.endswith(SCALES))
        w = {name.rpartition(".")[2]: self._weight(stacks, name, x_TD.dtype) for name in names}
        y_TD, shared = self._attention(w, self._block_input(w, "attention", x_TD), stream.shared, kind, window)
        x_TD += self._block_output(w, "attention", y_TD)

        y_TD, usage = self._feed_forward(w, x_TD)
        x_TD += self._block_output(w, "mlp", y_TD)
        if "layer_input" in w:
            gate_TP = _ACTIVATIONS[self._config.activation](self._project(w, "layer_input_gate", x_TD))
            y_TD = self._project(w, "layer_input_output", gate_TP * w["layer_input"])
            x_TD += self._block_output(w, "layer_input", y_TD)
        if "scalar" in w:  # a checkpoint sets it, and training leaves it alone
            x_TD *= jax.lax.stop_gradient(w["scalar"]).astype(x_TD.dtype)
        return Stream(x_TD, shared), usage

    def _weight(self, stacks: Weights, name: str, dtype: jnp.dtype) -> Array:
        """Returns the layer's slice of a stack. One that is quantized is expanded to this type."""
        axes = self._axes_of_matrices.get(name)
        if name + SCALES in stacks:
            return self._backend.expanded(stacks[name], stacks[name + SCALES], axes or (), dtype)
        return self._backend.as_stored(stacks[name], axes) if axes else stacks[name]

    def _block_input(self, w: Weights, block: str, x_TD: Array) -> Array:
        """Returns a block's input: normed if the family has a norm there, and sharded by batch."""
        # Without the first constraint, tensor parallelism gathers the tokens inside the norm, where they are float32.
        normed_TD = self._backend.shard(norm(self._config, w, f"pre_{block}_norm", x_TD), ("tokens", None))
        return self._backend.shard(normed_TD, ("batch", None))

    def _block_output(self, w: Weights, block: str, y_TD: Array) -> Array:
        """Returns a block's output: sharded by tokens, and normed if the family has a norm there."""
        return norm(self._config, w, f"post_{block}_norm", by_tokens(self._backend, y_TD))

    def _attention(
        self, w: Weights, x_TD: Array, shared: KeysAndValues, kind: Array, window: int | None
    ) -> tuple[Array, KeysAndValues]:
        """Returns the attention block's output, and the keys and values that later layers may reuse."""
        config = self._config
        B, L = self._segments_BL.shape
        E = self._head_size
        rotation = None
        if self._rotations:
            rotation = Rotation(self._rotations.cos_LE[kind], self._rotations.sin_LE[kind])

        def projected(name: str) -> Array:
            return self._backend.shard(self._project(w, name, x_TD), ("batch", "heads"))

        def normed_and_rotated(name: str, values: Array) -> Array:
            norm_name = f"{name}_norm"
            normed_size = w[norm_name].size if norm_name in w else E  # a norm covers one head, or all at once
            values_BLHE = norm(config, w, norm_name, values.reshape(B, L, -1, normed_size)).reshape(B, L, -1, E)
            return rotate(values_BLHE, rotation) if rotation else values_BLHE

        query_scale = (config.query_scalar or E) ** -0.5 if config.traits.scales_queries else 1
        q_BLHE = normed_and_rotated("query", projected("query")) * query_scale

        if self._shape.reuses_kv:
            k_BLKE, v_BLKE = shared[self._shape.has_global_heads]
        else:
            keys = projected("key")
            k_BLKE = normed_and_rotated("key", keys)
            values = projected("value") if "value" in w else keys
            v_BLKE = values.reshape(B, L, -1, E)
            if config.traits.has_value_norm:
                v_BLKE = _unit_rms(config, v_BLKE).astype(v_BLKE.dtype)
            if shared:
                shared = shared | {self._shape.has_global_heads: (k_BLKE, v_BLKE)}

        out_BLHE = self._backend.attend(q_BLHE, k_BLKE, v_BLKE, self._segments_BL, window, config.score_cap)
        return self._project(w, "output", out_BLHE.reshape(B * L, -1)), shared

    def _feed_forward(self, w: Weights, x_TD: Array) -> tuple[Array, RouterUsage | None]:
        """Runs the layer's MLP, its experts, or both side by side."""
        config = self._config
        y_TD = self._block_input(w, "mlp", x_TD)
        if not self._shape.has_experts:
            return self._dense(w, y_TD), None
        if config.traits.experts == "in_place_of_mlp":
            return self._experts(w, y_TD, routed_TD=y_TD)

        routed_TD = norm(config, w, "router_norm", x_TD.astype(jnp.float32)) * config.width**-0.5
        mixed_TD, usage = self._experts(w, self._block_input(w, "experts", x_TD), routed_TD)
        dense_TD = self._block_output(w, "dense", self._dense(w, y_TD))
        return dense_TD + self._block_output(w, "experts", mixed_TD), usage

    def _dense(self, w: Weights, x_TD: Array) -> Array:
        hidden_TF = self._hidden(functools.partial(self._project, w), x_TD)
        return self._project(w, "down", self._backend.shard(hidden_TF, ("batch", "mlp")))

    def _experts(self, w: Weights, x_TD: Array, routed_TD: Array) -> tuple[Array, RouterUsage]:
        """Mixes the outputs for `x_TD` of the experts that the router chooses from `routed_TD`."""
        chosen_TA, shares_TA, usage = route(self._config, self._backend, w["router"], routed_TD)
        scale = w["expert_scale"][chosen_TA] if "expert_scale" in w else 1
        shares_TA *= scale

        def expert(expert_weights: Weights, rows_MD: Array, product: Product) -> Array:
            def project(name: str, rows: Array) -> Array:
                return _project(product, expert_weights, f"expert_{name}", rows)

            return project("down", self._hidden(project, rows_MD))

        matrices = {name: weight for name, weight in w.items() if weight.ndim == 3}  # only experts have a third axis
        axes = {name: _axes_of_expert(name) for name in matrices}
        return self._backend.mix_experts(expert, matrices, axes, x_TD, chosen_TA, shares_TA), usage

    def _hidden(self, project: Callable[[str, Array], Array], x_TD: Array) -> Array:
        """Returns the hidden activations of an MLP or an expert, whose projections `project` applies by name."""
        activation = _ACTIVATIONS[self._config.activation]
        if self._config.traits.is_gated:
            return activation(project("gate", x_TD)) * project("up", x_TD)
        return activation(project("up", x_TD))

    def _project(self, w: Weights, name: str, x_TI: Array) -> Array:
        def product(x: Array, matrix: Array, takes_input_last: bool) -> Array:
            return self._backend.project(x, matrix.astype(x.dtype), takes_input_last)

        return _project(product, w, name, x_TI)


def _project(product: Product, w: Weights, name: str, x_TI: Array) -> Array:
    """Applies the projection of that name, with its adapter and its bias if it has them."""
    takes_input_last = name not in OUTPUTS
    y_TO = product(x_TI, w[name], takes_input_last)
    if f"{name}_lora_a" in w:
        low_rank_TR = product(x_TI, w[f"{name}_lora_a"], True)  # A is [R, I], and so takes its input last
        y_TO += product(low_rank_TR, w[f"{name}_lora_b"], False)  # B is [R, O], and takes it first
    if f"{name}_bias" in w:
        y_TO += w[f"{name}_bias"].astype(y_TO.dtype)
    return y_TO


def _axes_of_expert(name: str) -> LogicalAxes:
    """Returns the logical axes of the experts' matrix of that name, or of an adapter's factor for it."""
    base, _, factor = name.partition("_lora_")
    if not factor:
        return "experts", "mlp", "embed"
    input_axis, output_axis = ("mlp", "embed") if base in OUTPUTS else ("embed", "mlp")
    return "experts", None, (input_axis if factor == "a" else output_axis)


def norm(config: DecoderSettings, w: Weights, name: str, x: Array) -> Array:
    """Applies the norm of that name, in float32. Where the family has no such norm, `x` passes through."""
    if name not in w:
        return x
    kind = config.traits.norm
    x32 = x.astype(jnp.float32)
    if kind == "layer":
        x32 = x32 - x32.mean(axis=-1, keepdims=True)
    normed = _unit_rms(config, x32)
    scale = 1 + w[name] if kind == "rms_plus_one" else w[name]
    scaled = normed * scale
    if kind == "layer":
        scaled += w[f"{name}_bias"]
    return scaled.astype(x.dtype)


def _unit_rms(config: DecoderSettings, x: Array) -> Array:
    x32 = x.astype(jnp.float32)
    return x32 * jax.lax.rsqrt(jnp.mean(x32 * x32, axis=-1, keepdims=True) + config.norm_eps)


def by_tokens(backend: Backend, x_TD: Array) -> Array:
    """Shards the activations by tokens, in two steps.

    Asked for that in one, the compiler gives every device the whole batch on the way.
    """
    return backend.shard(backend.shard(x_TD, ("batch", None)), ("tokens", None))
