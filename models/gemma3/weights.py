"""Gemma 3's weights: one description each gives the shape, the logical axes and the initialiser.

Layers are always stacked, so the parameters are the same whether or not the layers are scanned. Every matrix
has the model's width as its last axis: a row is then one neuron's weights, and is split by FSDP alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from .config import Gemma3Config


class WeightSpec(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    fan_in: int | None = None  # None: a norm's scale, which starts at zero

    def create(self, rngs: nnx.Rngs) -> nnx.Param[jax.Array]:
        if self.fan_in is None:
            value = jnp.zeros(self.shape)
        else:
            value = jax.random.normal(rngs.params(), self.shape) * self.fan_in**-0.5
        return nnx.Param(value, logical_axes=self.axes)


def embedding(config: Gemma3Config) -> WeightSpec:
    return WeightSpec((config.vocab_size, config.width), ("vocab", "embed"), fan_in=config.width)


def final_norm(config: Gemma3Config) -> WeightSpec:
    return WeightSpec((config.width,), (None,))


def layers(config: Gemma3Config) -> dict[str, WeightSpec]:
    def matrix(rows: int, axis: str, fan_in: int) -> WeightSpec:
        return WeightSpec((config.layers, rows, config.width), ("layers", axis, "embed"), fan_in)

    def norm(size: int) -> WeightSpec:
        return WeightSpec((config.layers, size), ("layers", None))

    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    return {
        "pre_attention_norm": norm(config.width),
        "query": matrix(queries, "heads", fan_in=config.width),
        "key": matrix(keys, "heads", fan_in=config.width),
        "value": matrix(keys, "heads", fan_in=config.width),
        "query_norm": norm(config.head_size),
        "key_norm": norm(config.head_size),
        "output": matrix(queries, "heads", fan_in=queries),
        "post_attention_norm": norm(config.width),
        "pre_mlp_norm": norm(config.width),
        "gate": matrix(config.mlp_width, "mlp", fan_in=config.width),
        "up": matrix(config.mlp_width, "mlp", fan_in=config.width),
        "down": matrix(config.mlp_width, "mlp", fan_in=config.mlp_width),
        "post_mlp_norm": norm(config.width),
    }
