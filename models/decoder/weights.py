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
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    fan_in: int | None = None  # None: it starts as a constant
    constant: float = 0


Weights = dict[str, WeightSpec]


def described(config: DecoderSettings) -> Weights:
    """By name, in the order in which they draw random numbers."""

    def table(rows: int, axis: str | None) -> WeightSpec:
        return WeightSpec((rows, config.width), (axis, "embed"), fan_in=config.width)

    layers = layers_by_weight(config)
    stacked = {
        name: each._replace(shape=(len(layers[name]), *each.shape), axes=("layers", *each.axes))
        for shape in dict.fromkeys(config.layer_shapes())
        for name, each in of_layer(config, shape).items()
    }
    of_layer_inputs = {}
    size = config.layer_input_width
    if size:
        of_layer_inputs = {
            "layer_input_embedding": WeightSpec((config.vocab_size, config.layers * size), ("vocab", "embed"), size),
            "layer_input_projection": table(config.layers * size, None),
            **_norm(config, "layer_input_norm", size),
        }
    return {
        "embedding": table(config.vocab_size, "vocab"),
        **({"positions": table(config.positions, "positions")} if config.positions else {}),
        **stacked,
        **of_layer_inputs,
        **_norm(config, "final_norm", config.width),
        **({} if config.tied_head else {"head": table(config.vocab_size, "vocab")}),
    }


def layers_by_weight(config: DecoderSettings) -> dict[str, list[int]]:
    """For each stacked weight, the layers that it holds."""
    shapes = config.layer_shapes()
    layers = defaultdict(list)
    names = {shape: list(of_layer(config, shape)) for shape in set(shapes)}
    for index, shape in enumerate(shapes):
        for name in names[shape]:
            layers[name].append(index)
    return layers


def of_layer(config: DecoderSettings, shape: LayerShape) -> Weights:
    """One layer's part of each stack."""
    is_wide = shape.reuses_kv and config.wide_shared_mlp
    has_mlp = not shape.has_experts or config.traits.experts == "beside_mlp"
    parts = [
        ("layers", _block_norms(config, "attention")),
        ("global_layers" if shape.has_global_heads else "layers", _attention(config, shape)),
        ("layers", _block_norms(config, "mlp")),
        ("wide_layers" if is_wide else "layers", _mlp(config, config.mlp_width * (1 + is_wide)) if has_mlp else {}),
        ("layers", _experts(config) if shape.has_experts else {}),
        ("layers", _layer_input(config) if config.layer_input_width else {}),
        ("layers", {"scalar": WeightSpec((1,), (None,), constant=1)} if config.traits.scales_layers else {}),
    ]
    return {f"{stack}.{name}": each for stack, weights in parts for name, each in weights.items()}


def _attention(config: DecoderSettings, shape: LayerShape) -> Weights:
    kv_heads, size = config.heads_of(shape)
    rows = {"query": config.heads * size, "key": kv_heads * size, "value": kv_heads * size}
    if shape.reuses_kv:
        del rows["key"]
    if shape.reuses_kv or (shape.has_global_heads and config.global_keys_are_values):
        del rows["value"]
    weights: Weights = {}
    for name, count in (rows | {"output": rows["query"]}).items():
        weights |= _projection(config, name, count, "heads", config.attention_bias)
    for name in (name for name in ("query", "key") if name in rows and config.traits.query_key_norm):
        weights |= _norm(config, f"{name}_norm", rows[name] if config.traits.query_key_norm == "all_heads" else size)
    if not config.traits.scales_queries:  # so their norm has to, or a new model's softmax would be saturated
        weights["query_norm"] = weights["query_norm"]._replace(constant=size**-0.5)
    return weights


def _mlp(config: DecoderSettings, width: int) -> Weights:
    weights: Weights = {}
    for name in ("gate", "up", "down") if config.traits.is_gated else ("up", "down"):
        weights |= _projection(config, name, width, "mlp", config.mlp_bias)
    return weights


def _experts(config: DecoderSettings) -> Weights:
    count = config.experts or 0
    weights = {"router": WeightSpec((count, config.width), ("routes", "embed"), fan_in=config.width)}
    for name, each in _mlp(config, config.expert_width or config.mlp_width).items():
        weights[f"expert_{name}"] = each._replace(shape=(count, *each.shape), axes=("experts", *each.axes))
    if config.traits.experts == "beside_mlp":
        weights["expert_scale"] = WeightSpec((count,), (None,), constant=1)
        for name in "router_norm", "post_dense_norm", "pre_experts_norm", "post_experts_norm":
            weights |= _norm(config, name, config.width)
    return weights


def _layer_input(config: DecoderSettings) -> Weights:
    names = ("layer_input_gate", "layer_input_output")
    size = config.layer_input_width or 0
    weights = {key: each for name in names for key, each in _projection(config, name, size, None, False).items()}
    return weights | _norm(config, "post_layer_input_norm", config.width)


def _projection(config: DecoderSettings, name: str, rows: int, axis: str | None, has_bias: bool) -> Weights:
    inputs, outputs = (rows, config.width) if name in OUTPUTS else (config.width, rows)
    bias = {f"{name}_bias": WeightSpec((outputs,), (None,))} if has_bias or name in config.traits.biased else {}
    return {name: WeightSpec((rows, config.width), (axis, "embed"), fan_in=inputs), **bias}


def _block_norms(config: DecoderSettings, block: str) -> Weights:
    norms = (_norm(config, f"{place}_{block}_norm", config.width) for place in config.traits.norms)
    return {name: weight for norm in norms for name, weight in norm.items()}


def _norm(config: DecoderSettings, name: str, size: int) -> Weights:
    bias = {f"{name}_bias": WeightSpec((size,), (None,))} if config.traits.norm == "layer" else {}
    return {name: WeightSpec((size,), (None,), constant=float(config.traits.norm != "rms_plus_one")), **bias}
