"""A recurrent language model, as an example of a model of your own."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from diloco_cli.spec.architecture import Attention, Backend


@dataclass(frozen=True)
class GruConfig:
    vocab_size: int
    width: int

    def axis_sizes(self) -> dict[str, int]:
        return {"vocab": self.vocab_size, "embed": self.width}

    def attention_layers(self) -> list[Attention]:
        return []

    def build(self, rngs: nnx.Rngs, compute_dtype: str) -> "Gru":
        return Gru(self, rngs, compute_dtype)


class Gru(nnx.Module):
    def __init__(self, config: GruConfig, rngs: nnx.Rngs, compute_dtype: str) -> None:
        table_VD = jax.random.normal(rngs.params(), (config.vocab_size, config.width))
        self.table = nnx.Param(table_VD, logical_axes=("vocab", "embed"))
        self.cell = nnx.GRUCell(config.width, config.width, dtype=compute_dtype, rngs=rngs)
        self.head = nnx.Linear(config.width, config.vocab_size, rngs=rngs)

    def __call__(self, tokens_BL: Array, segments_BL: Array, backend: Backend) -> Array:
        x_BLD = backend.shard(self.table[...][tokens_BL], ("batch", None, None))
        goes_on_BL = segments_BL == jnp.roll(segments_BL, 1, axis=1)

        def read(state_BD: Array, token: tuple[Array, Array]) -> tuple[Array, Array]:
            x_BD, goes_on_B = token
            return self.cell(state_BD * goes_on_B[:, None], x_BD)  # a new document starts from nothing

        _, hidden_LBD = jax.lax.scan(read, jnp.zeros_like(x_BLD[:, 0]), (x_BLD.swapaxes(0, 1), goes_on_BL.T))
        return hidden_LBD.swapaxes(0, 1)

    def logits(self, hidden_TD: Array) -> Array:
        return self.head(hidden_TD)
