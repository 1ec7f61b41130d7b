"""The shape of a decoder. Imports no JAX, so that checking a config is quick."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from diloco_cli.spec.architecture import KEYS_OF_NO_WEIGHT, TensorPart

from . import hugging_face, tensor_names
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
    share: float = 1  # of the frequencies, from the highest. The others do not turn


class AttentionLayer(NamedTuple):
    heads: int
    head_size: int
    window: int | None  # None: a global layer
    score_cap: float | None
    rope: Rope | None


class LayerShape(NamedTuple):
    """All in which the weights of two layers can differ."""

    has_global_heads: bool
    reuses_kv: bool
    has_experts: bool


@dataclass(frozen=True)
class DecoderConfig:
    """A default stands for a part that the model lacks."""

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
    rope_share: Annotated[float, Field(gt=0, le=1)] = 1
    global_head_size: PositiveInt | None = None
    global_kv_heads: PositiveInt | None = None
    global_keys_are_values: bool = False
    shared_kv_layers: NonNegativeInt = 0
    wide_shared_mlp: bool = False
    layer_input_width: PositiveInt | None = None
    experts: PositiveInt | None = None
    experts_per_token: PositiveInt = 1
    expert_width: PositiveInt | None = None
    expert_layers: Pattern = (True,)
    normalize_shares: bool = False
    balance_weight: NonNegativeFloat = 0
    balance_each_layer: bool = False

    def __post_init__(self) -> None:
        problems = list(self._problems()) or list(self._foreign_settings())
        if problems:
            raise ValueError("\n".join(problems))

    @property
    def traits(self) -> Family:
        return FAMILIES[self.family]

    def axis_sizes(self) -> dict[str, int]:
        """How many indivisible parts each logical axis has."""
        columns = math.gcd(self.width, self.layers * (self.layer_input_width or 0))
        heads = math.gcd(*(self.heads_of(shape)[0] for shape in self.layer_shapes()))
        sizes = {"embed": columns, "heads": heads, "mlp": math.gcd(self.mlp_width, self.expert_width or 0)}
        return sizes | {"vocab": self.vocab_size} | ({"experts": self.experts} if self.experts else {})

    def layer_shapes(self) -> list[LayerShape]:
        is_local = self.by_layer(self.window_layers)
        has_experts = self.by_layer(self.expert_layers)
        return [
            LayerShape(
                has_global_heads=bool(self.global_head_size and not (self.window and is_local[index])),
                reuses_kv=index >= self.layers - self.shared_kv_layers,
                has_experts=bool(self.experts and has_experts[index]),
            )
            for index in range(self.layers)
        ]

    def heads_of(self, shape: LayerShape) -> tuple[int, int]:
        """The number of key/value heads, and the size of any head."""
        if shape.has_global_heads and self.global_head_size:
            return self.global_kv_heads or self.kv_heads, self.global_head_size
        return self.kv_heads, self.head_size

    def attention_layers(self) -> list[AttentionLayer]:
        def layer(is_local: bool, has_rope: bool, shape: LayerShape) -> AttentionLayer:
            window = self.window if is_local else None
            rope = Rope(self.rope_base, self.rope_divisor, self.rope_ramp, self.rope_share) if self.rope_base else None
            rope = Rope(self.rope_local_base) if window and self.rope_local_base else rope
            return AttentionLayer(
                self.heads, self.heads_of(shape)[1], window, self.score_cap, rope if has_rope else None
            )

        return list(map(layer, self.by_layer(self.window_layers), self.by_layer(self.rope_layers), self.layer_shapes()))

    def by_layer(self, pattern: Pattern) -> list[bool]:
        return [pattern[index % len(pattern)] for index in range(self.layers)]

    def weights(self) -> list[tuple[str, tuple[int, ...], tuple[str | None, ...]]]:
        return [(name, each.shape, each.axes) for name, each in described(self).items()]

    def projections(self) -> dict[str, Literal[-1, -2]]:
        """A router is not among them."""
        matrices = {name: each for name, each in described(self).items() if "." in name and len(each.shape) > 2}
        adaptable = (name for name, each in matrices.items() if "routes" not in each.axes)
        return {name: -2 if name.partition(".")[2] in OUTPUTS else -1 for name in adaptable}

    def build(self, rngs: nnx.Rngs, compute_dtype: str) -> Transformer:
        from .model import Transformer

        return Transformer(self, rngs, compute_dtype)

    @staticmethod
    def read_hugging_face_config(document: Mapping[str, Any]) -> dict[str, Any]:
        return hugging_face.read_config(document)

    def hugging_face_config(self) -> dict[str, Any]:
        return hugging_face.write_config(self)

    def hugging_face_tensors(self) -> Iterator[TensorPart]:
        return tensor_names.tensors(self, self.traits.modules)

    def hugging_face_parameters(self) -> Iterator[TensorPart]:
        return tensor_names.tensors(self, {**self.traits.modules, **self.traits.loaded_modules})

    def _problems(self) -> Iterator[str]:
        if self.family not in FAMILIES:
            yield f"model.family={self.family} is not known. Use one of {', '.join(FAMILIES)}."
        for key in (key for key in ("kv_heads", "global_kv_heads") if self.heads % (getattr(self, key) or 1)):
            yield f"model.{key}={getattr(self, key)} must divide model.heads={self.heads}."
        for key in (
            key for key in ("head_size", "global_head_size") if self.rope_base and (getattr(self, key) or 0) % 2
        ):
            yield f"model.{key}={getattr(self, key)} must be even: RoPE pairs a head's halves."
        if self.experts and self.experts_per_token > self.experts:
            yield f"model.experts_per_token={self.experts_per_token} must be at most model.experts={self.experts}."
        shapes = self.layer_shapes()
        if self.experts and not any(shape.has_experts for shape in shapes):
            yield f"model.expert_layers gives none of the {self.layers} layers experts. Use a family without them."
        if {each.has_global_heads for each in shapes} - {
            each.has_global_heads for each in shapes if not each.reuses_kv
        }:
            yield (
                f"model.shared_kv_layers={self.shared_kv_layers} leaves no earlier layer of each kind, local and "
                "global, whose keys and values could be shared."
            )
        if self.rope_ramp and self.rope_ramp[1] >= self.rope_ramp[2]:
            yield f"model.rope_ramp={list(self.rope_ramp)} must have a high frequency factor above the low one."

    def _foreign_settings(self) -> Iterator[str]:
        """What the family's config.json cannot say. Such a model would train, and then be exported as another."""
        for key, read in hugging_face.read_config(self.hugging_face_config()).items():
            own = getattr(self, key)
            read = tuple(read) if isinstance(read, list) else read
            if key.endswith("_layers") and isinstance(own, tuple) and self.by_layer(own) == self.by_layer(read):
                continue
            if key not in KEYS_OF_NO_WEIGHT and own != read:
                shown, usable = (json.dumps(each, separators=(",", ":")) for each in (own, read))
                yield f"model.{key}={shown} cannot be used with model.family={self.family}. Use model.{key}={usable}."
