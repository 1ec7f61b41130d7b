"""The decoder's weights: one description each gives the shape, the logical axes and the initial values.

Layers are always stacked, so the parameters are the same whether or not the layers are scanned. Every matrix
has the model's width as its last axis: a row is then one neuron's weights, and is split by FSDP alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .config import DecoderConfig


class WeightSpec(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    fan_in: int | None = None  # None: it starts as a constant
    constant: float = 0


Weights = dict[str, WeightSpec]
OUTPUTS = "output", "down"  # the projections into the model's width


def described(config: DecoderConfig) -> Weights:
    """By name, in the order in which they draw random numbers."""

    def table(rows: int, axis: str) -> WeightSpec:
        return WeightSpec((rows, config.width), (axis, "embed"), fan_in=config.width)

    stacked = {
        f"layers.{name}": each._replace(shape=(config.layers, *each.shape), axes=("layers", *each.axes))
        for name, each in (_attention(config) | _mlp(config)).items()
    }
    return {
        "embedding": table(config.vocab_size, "vocab"),
        **({"positions": table(config.positions, "positions")} if config.positions else {}),
        **stacked,
        **_norm(config, "final_norm", config.width),
        **({} if config.tied_head else {"head": table(config.vocab_size, "vocab")}),
    }


def _attention(config: DecoderConfig) -> Weights:
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    weights = _block_norms(config, "attention")
    for name, rows in {"query": queries, "key": keys, "value": keys, "output": queries}.items():
        weights |= _projection(config, name, rows, "heads", config.attention_bias)
    for name, size in {"query_norm": queries, "key_norm": keys}.items() if config.traits.query_key_norm else ():
        weights |= _norm(config, name, size if config.traits.query_key_norm == "all_heads" else config.head_size)
    return weights


def _mlp(config: DecoderConfig) -> Weights:
    weights = _block_norms(config, "mlp")
    for name in ("gate", "up", "down") if config.traits.is_gated else ("up", "down"):
        weights |= _projection(config, name, config.mlp_width, "mlp", config.mlp_bias)
    return weights


def _projection(config: DecoderConfig, name: str, rows: int, axis: str, has_bias: bool) -> Weights:
    inputs, outputs = (rows, config.width) if name in OUTPUTS else (config.width, rows)
    bias = {f"{name}_bias": WeightSpec((outputs,), (None,))} if has_bias or name in config.traits.biased else {}
    return {name: WeightSpec((rows, config.width), (axis, "embed"), fan_in=inputs), **bias}


def _block_norms(config: DecoderConfig, block: str) -> Weights:
    norms = (_norm(config, f"{place}_{block}_norm", config.width) for place in config.traits.norms)
    return {name: weight for norm in norms for name, weight in norm.items()}


def _norm(config: DecoderConfig, name: str, size: int) -> Weights:
    bias = {f"{name}_bias": WeightSpec((size,), (None,))} if config.traits.norm == "layer" else {}
    return {name: WeightSpec((size,), (None,), constant=float(config.traits.norm != "rms_plus_one")), **bias}
