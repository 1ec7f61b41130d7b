"""The shape of a Gemma 3 model. Imports no JAX, so that checking a config is quick."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import PositiveFloat, PositiveInt

from . import hugging_face

if TYPE_CHECKING:
    from flax import nnx

    from .model import Gemma3


class AttentionLayer(NamedTuple):
    heads: int
    head_size: int
    window: int | None  # None: a global layer


@dataclass(frozen=True)
class Gemma3Config:
    vocab_size: PositiveInt
    layers: PositiveInt
    width: PositiveInt
    mlp_width: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    query_scalar: PositiveFloat
    window: PositiveInt
    global_every: PositiveInt
    rope_local_base: PositiveFloat
    rope_global_base: PositiveFloat
    rope_global_divisor: PositiveFloat
    scan: bool

    def __post_init__(self) -> None:
        problems = []
        if self.heads % self.kv_heads:
            problems.append(f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}.")
        if self.head_size % 2:
            problems.append(f"model.head_size={self.head_size} must be even: RoPE pairs a head's halves.")
        if problems:
            raise ValueError("\n".join(problems))

    def axis_sizes(self) -> dict[str, int]:
        """How many indivisible parts each logical axis has."""
        return {"embed": self.width, "heads": self.kv_heads, "mlp": self.mlp_width, "vocab": self.vocab_size}

    def attention_layers(self) -> list[AttentionLayer]:
        windows = (self.window if number % self.global_every else None for number in range(1, self.layers + 1))
        return [AttentionLayer(self.heads, self.head_size, window) for window in windows]

    def build(self, rngs: nnx.Rngs, compute_dtype: str) -> Gemma3:
        from .model import Gemma3

        return Gemma3(self, rngs, compute_dtype)

    @staticmethod
    def read_hugging_face_config(document: Mapping[str, Any]) -> dict[str, Any]:
        return hugging_face.read_config(document)

    def hugging_face_config(self) -> dict[str, Any]:
        return hugging_face.write_config(self)

    def hugging_face_tensors(self) -> Iterator[tuple[str, str, int | None, bool]]:
        return hugging_face.tensors(self)
