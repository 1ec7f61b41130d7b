"""A recurrent language model, as an example of a model of your own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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

    # The rest is optional. With it the model can be exported, and imported again.

    def hugging_face_config(self) -> dict[str, Any]:
        return {"model_type": "gru", "vocab_size": self.vocab_size, "hidden_size": self.width}

    @staticmethod
    def read_hugging_face_config(document: Mapping[str, Any]) -> dict[str, Any]:
        if document["model_type"] != "gru":
            raise ValueError(f"its model_type is {document['model_type']}, not gru")
        return {"vocab_size": document["vocab_size"], "width": document["hidden_size"]}

    def hugging_face_tensors(self) -> list[tuple[str, str, int | None, bool]]:
        """Their name, ours, our layer if layers are stacked, and whether theirs is transposed."""
        return [
            ("embed.weight", "table", None, False),
            ("gru.weight_ih", "cell.dense_i.kernel", None, True),
            ("gru.bias_ih", "cell.dense_i.bias", None, False),
            ("gru.weight_hh", "cell.dense_h.kernel", None, True),
            ("lm_head.weight", "head.kernel", None, True),
            ("lm_head.bias", "head.bias", None, False),
        ]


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
