"""The shape of a decoder. Imports no JAX, so that checking a config is quick."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt

from . import hugging_face
from .families import FAMILIES, Family
from .weights import OUTPUTS, described

if TYPE_CHECKING:
    from flax import nnx

    from .model import Transformer

Pattern = Annotated[tuple[bool, ...], Field(min_length=1)]  # repeats from the first layer on
Ramp = tuple[PositiveInt, PositiveFloat, PositiveFloat]  # the original context, and the low and high frequency factors


class Rope(NamedTuple):
    base: float
    divisor: float = 1
    ramp: Ramp | None = None


class AttentionLayer(NamedTuple):
    heads: int
    head_size: int
    window: int | None  # None: a global layer
    score_cap: float | None
    rope: Rope | None


@dataclass(frozen=True)
class DecoderConfig:
    family: str
    vocab_size: PositiveInt
    layers: PositiveInt
    width: PositiveInt
    mlp_width: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    tied_head: bool
    norm_eps: PositiveFloat
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"]
    attention_bias: bool
    mlp_bias: bool
    query_scalar: PositiveFloat | None
    score_cap: PositiveFloat | None
    logit_cap: PositiveFloat | None
    window: PositiveInt | None
    window_layers: Pattern
    rope_base: PositiveFloat | None
    rope_divisor: PositiveFloat
    rope_ramp: Ramp | None
    rope_local_base: PositiveFloat | None
    rope_layers: Pattern
    positions: PositiveInt | None
    scan: bool

    def __post_init__(self) -> None:
        if problems := list(self._problems()) or list(self._foreign_settings()):
            raise ValueError("\n".join(problems))

    @property
    def traits(self) -> Family:
        return FAMILIES[self.family]

    def axis_sizes(self) -> dict[str, int]:
        """How many indivisible parts each logical axis has."""
        return {"embed": self.width, "heads": self.kv_heads, "mlp": self.mlp_width, "vocab": self.vocab_size}

    def attention_layers(self) -> list[AttentionLayer]:
        def layer(is_local: bool, has_rope: bool) -> AttentionLayer:
            window = self.window if is_local else None
            rope = Rope(self.rope_base, self.rope_divisor, self.rope_ramp) if self.rope_base else None
            rope = Rope(self.rope_local_base) if window and self.rope_local_base else rope
            return AttentionLayer(self.heads, self.head_size, window, self.score_cap, rope if has_rope else None)

        return list(map(layer, self.by_layer(self.window_layers), self.by_layer(self.rope_layers)))

    def by_layer(self, pattern: Pattern) -> list[bool]:
        return [pattern[index % len(pattern)] for index in range(self.layers)]

    def weights(self) -> list[tuple[str, tuple[int, ...], tuple[str | None, ...]]]:
        return [(name, each.shape, each.axes) for name, each in described(self).items()]

    def projections(self) -> dict[str, Literal[-1, -2]]:
        stacked = (name for name, each in described(self).items() if len(each.shape) == 3)
        return {name: -2 if name.removeprefix("layers.") in OUTPUTS else -1 for name in stacked}

    def build(self, rngs: nnx.Rngs, compute_dtype: str) -> Transformer:
        from .model import Transformer

        return Transformer(self, rngs, compute_dtype)

    @staticmethod
    def read_hugging_face_config(document: Mapping[str, Any]) -> dict[str, Any]:
        return hugging_face.read_config(document)

    def hugging_face_config(self) -> dict[str, Any]:
        return hugging_face.write_config(self)

    def hugging_face_tensors(self) -> Iterator[tuple[str, str, int | None, bool]]:
        for ours, weight in described(self).items():
            yield from hugging_face.tensors(self, ours, is_stacked="layers" in weight.axes)

    def _problems(self) -> Iterator[str]:
        if self.family not in FAMILIES:
            yield f"model.family={self.family} is not known. Use one of {', '.join(FAMILIES)}."
        if self.heads % self.kv_heads:
            yield f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}."
        if self.rope_base and self.head_size % 2:
            yield f"model.head_size={self.head_size} must be even: RoPE pairs a head's halves."
        if self.rope_ramp and self.rope_ramp[1] >= self.rope_ramp[2]:
            yield f"model.rope_ramp={list(self.rope_ramp)} must have a high frequency factor above the low one."

    def _foreign_settings(self) -> Iterator[str]:
        """What the family's config.json cannot say. Such a model would train, and then be exported as another."""
        for key, read in hugging_face.read_config(self.hugging_face_config()).items():
            own, read = getattr(self, key), tuple(read) if isinstance(read, list) else read
            if key.endswith("_layers") and self.by_layer(own) == self.by_layer(read):
                continue
            if key != "scan" and own != read:
                shown, usable = (json.dumps(each, separators=(",", ":")) for each in (own, read))
                yield f"model.{key}={shown} cannot be used with model.family={self.family}. Use model.{key}={usable}."
