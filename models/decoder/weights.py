"""The decoder's weights: one description each gives the shape, the logical axes and the initial values.

Layers are always stacked, so the parameters are the same whether or not the layers are scanned. `STACK.NAME` holds
that weight for each layer that has it, in order. A weight that has another shape in some layers is in a second stack
for those. Every matrix has the model's width as its last axis: a row is then one neuron's weights, and is split by
FSDP alone.
"""

from collections import defaultdict
from typing import NamedTuple

from .families import OUTPUTS
from .settings import DecoderSettings, LayerShape


class WeightSpec(NamedTuple):
    """A weight's shape and logical axes. It starts as normal noise scaled by its fan-in, or else as a constant."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    fan_in: int | None = None  # None: it starts as a constant
    constant: float = 0


Weights = dict[str, WeightSpec]


def described(config: DecoderSettings) -> Weights:
    """Returns all the model's weights by name, in the order in which they draw random numbers."""

    def table(rows: int, axis: str | None) -> WeightSpec:
        return WeightSpec((rows, config.width), (axis, "embed"), fan_in=config.width)

    weights = {"embedding": table(config.vocab_size, "vocab")}
    if config.positions:
        weights["positions"] = table(config.positions, "positions")

    layers = layers_by_weight(config)
    for shape in dict.fromkeys(config.layer_shapes()):
        for name, weight in of_layer(config, shape).items():
            weights[name] = _stacked(weight, len(layers[name]), "layers")

    input_width = config.layer_input_width
    if input_width:
        all_inputs = config.layers * input_width
        weights["layer_input_embedding"] = WeightSpec(
            (config.vocab_size, all_inputs), ("vocab", "embed"), fan_in=input_width
        )
        weights["layer_input_projection"] = table(all_inputs, None)
        weights |= _norm(config, "layer_input_norm", input_width)

    weights |= _norm(config, "final_norm", config.width)
    if not config.tied_head:
        weights["head"] = table(config.vocab_size, "vocab")
    return weights


def layers_by_weight(config: DecoderSettings) -> dict[str, list[int]]:
    """Returns, for each stacked weight, the numbers of the layers that it holds."""
    shapes = config.layer_shapes()
    layers = defaultdict(list)
    names = {shape: list(of_layer(config, shape)) for shape in set(shapes)}
    for index, shape in enumerate(shapes):
        for name in names[shape]:
            layers[name].append(index)
    return layers


def of_layer(config: DecoderSettings, shape: LayerShape) -> Weights:
    """Returns the weights of one layer of this shape, by `STACK.NAME`."""
    attention_stack = "global_layers" if shape.has_global_heads else "layers"
    weights = _in_stack("layers", _block_norms(config, "attention"))
    weights |= _in_stack(attention_stack, _attention(config, shape))
    weights |= _in_stack("layers", _block_norms(config, "mlp"))

    has_mlp = not shape.has_experts or config.traits.experts == "beside_mlp"
    is_wide = shape.reuses_kv and config.wide_shared_mlp
    if has_mlp and is_wide:
        weights |= _in_stack("wide_layers", _mlp(config, 2 * config.mlp_width))
    elif has_mlp:
        weights |= _in_stack("layers", _mlp(config, config.mlp_width))
    if shape.has_experts:
        weights |= _in_stack("layers", _experts(config))

    if config.layer_input_width:
        weights |= _in_stack("layers", _layer_input(config))
    if config.traits.scales_layers:
        weights["layers.scalar"] = WeightSpec((1,), (None,), constant=1)
    return weights


def _in_stack(stack: str, weights: Weights) -> Weights:
    return {f"{stack}.{name}": weight for name, weight in weights.items()}


def _stacked(weight: WeightSpec, count: int, axis: str) -> WeightSpec:
    """Returns `count` such weights along a new first axis."""
    return weight._replace(shape=(count, *weight.shape), axes=(axis, *weight.axes))


def _attention(config: DecoderSettings, shape: LayerShape) -> Weights:
    kv_heads, head_size = config.heads_of(shape)
    keys_are_values = shape.has_global_heads and config.global_keys_are_values
    rows = {"query": config.heads * head_size}
    if not shape.reuses_kv:
        rows["key"] = kv_heads * head_size
        if not keys_are_values:
            rows["value"] = kv_heads * head_size
    rows["output"] = rows["query"]

    weights: Weights = {}
    for name, count in rows.items():
        weights |= _projection(config, name, count, "heads", config.attention_bias)
    for name in ("query", "key"):
        if config.traits.query_key_norm and name in rows:
            normed_size = rows[name] if config.traits.query_key_norm == "all_heads" else head_size
            weights |= _norm(config, f"{name}_norm", normed_size)
    if not config.traits.scales_queries:
        # The queries' norm has to scale them instead, or a new model's softmax would be saturated.
        weights["query_norm"] = weights["query_norm"]._replace(constant=head_size**-0.5)
    return weights


def _mlp(config: DecoderSettings, width: int) -> Weights:
    weights: Weights = {}
    names = ("gate", "up", "down") if config.traits.is_gated else ("up", "down")
    for name in names:
        weights |= _projection(config, name, width, "mlp", config.mlp_bias)
    return weights


def _experts(config: DecoderSettings) -> Weights:
    count = config.experts or 0
    weights = {"router": WeightSpec((count, config.width), ("routes", "embed"), fan_in=config.width)}
    for name, weight in _mlp(config, config.expert_width or config.mlp_width).items():
        weights[f"expert_{name}"] = _stacked(weight, count, "experts")
    if config.traits.experts == "beside_mlp":
        weights["expert_scale"] = WeightSpec((count,), (None,), constant=1)
        for name in "router_norm", "post_dense_norm", "pre_experts_norm", "post_experts_norm":
            weights |= _norm(config, name, config.width)
    return weights


def _layer_input(config: DecoderSettings) -> Weights:
    """Returns the weights with which a layer of Gemma 4 takes in its own input."""
    size = config.layer_input_width or 0
    weights = _projection(config, "layer_input_gate", size, axis=None, has_bias=False)
    weights |= _projection(config, "layer_input_output", size, axis=None, has_bias=False)
    return weights | _norm(config, "post_layer_input_norm", config.width)


def _projection(config: DecoderSettings, name: str, rows: int, axis: str | None, has_bias: bool) -> Weights:
    """Returns a matrix of [rows, width] and any bias. Its rows are its inputs if it projects into the width."""
    inputs, outputs = (rows, config.width) if name in OUTPUTS else (config.width, rows)
    weights = {name: WeightSpec((rows, config.width), (axis, "embed"), fan_in=inputs)}
    if has_bias or name in config.traits.biased:
        weights[f"{name}_bias"] = WeightSpec((outputs,), (None,))
    return weights


def _block_norms(config: DecoderSettings, block: str) -> Weights:
    """Returns the norms that the family has before a block, after it, or both."""
    weights: Weights = {}
    for place in config.traits.norms:
        weights |= _norm(config, f"{place}_{block}_norm", config.width)
    return weights


def _norm(config: DecoderSettings, name: str, size: int) -> Weights:
    """Returns a norm's scale, which starts by changing nothing, and for a layer norm its bias."""
    neutral_scale = 0.0 if config.traits.norm == "rms_plus_one" else 1.0
    weights = {name: WeightSpec((size,), (None,), constant=neutral_scale)}
    if config.traits.norm == "layer":
        weights[f"{name}_bias"] = WeightSpec((size,), (None,))
    return weights
