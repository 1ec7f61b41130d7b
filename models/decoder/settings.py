"""The keys of a decoder's config, and the shape of each layer that follows from them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from .families import FAMILIES, Family

Pattern = Annotated[tuple[bool, ...], Field(min_length=1)]  # repeats from the first layer on
Ramp = tuple[PositiveInt, PositiveFloat, PositiveFloat]  # the original context, and the low and high frequency factors
# YaRN spares a frequency that turns this often within the original context, and divides one that turns this rarely.
YARN_TURNS = {"beta_fast": 32, "beta_slow": 1}


class Rope(NamedTuple):
    base: float
    divisor: float = 1
    ramp: Ramp | None = None
    share: float = 1  # of the frequencies, from the highest. The others do not turn
    yarn: int | None = None  # the original context, if the divisor is applied as YaRN does

    @property
    def magnitude(self) -> float:
        """The factor by which YaRN lengthens queries and keys, since attention spreads thinner over more tokens."""
        return 1 + 0.1 * math.log(max(1, self.divisor)) if self.yarn else 1


class AttentionLayer(NamedTuple):
    """How one layer attends."""

    heads: int
    head_size: int
    window: int | None  # None: a global layer
    score_cap: float | None
    rope: Rope | None


class LayerShape(NamedTuple):
    """All the ways in which the weights of two layers of one model can differ."""

    has_global_heads: bool
    reuses_kv: bool
    has_experts: bool


@dataclass(frozen=True)
class DecoderSettings:
    """The keys of a decoder's `model` section. Where a key has a default, that stands for a part the model lacks."""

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
    rope_yarn: PositiveInt | None = None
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

    @property
    def traits(self) -> Family:
        return FAMILIES[self.family]

    def axis_sizes(self) -> dict[str, int]:
        """Returns how many indivisible parts each logical axis has. Where its weights differ, that is their gcd."""
        kv_heads_by_layer = [self.heads_of(shape)[0] for shape in self.layer_shapes()]
        sizes = {
            "embed": math.gcd(self.width, self.layers * (self.layer_input_width or 0)),
            "heads": math.gcd(*kv_heads_by_layer),
            "mlp": math.gcd(self.mlp_width, self.expert_width or 0),
            "vocab": self.vocab_size,
        }
        if self.experts:
            sizes["experts"] = self.experts
        return sizes

    def layer_shapes(self) -> list[LayerShape]:
        """Returns the shape of each layer, in order."""
        uses_window = self.by_layer(self.window_layers)
        uses_experts = self.by_layer(self.expert_layers)
        shapes = []
        for index in range(self.layers):
            is_local = self.window and uses_window[index]
            shape = LayerShape(
                has_global_heads=bool(self.global_head_size and not is_local),
                reuses_kv=index >= self.layers - self.shared_kv_layers,
                has_experts=bool(self.experts and uses_experts[index]),
            )
            shapes.append(shape)
        return shapes

    def heads_of(self, shape: LayerShape) -> tuple[int, int]:
        """Returns the number of key/value heads in a layer of this shape, and the size of any of its heads."""
        if shape.has_global_heads and self.global_head_size:
            return self.global_kv_heads or self.kv_heads, self.global_head_size
        return self.kv_heads, self.head_size

    def attention_layers(self) -> list[AttentionLayer]:
        """Returns how each layer attends, in order."""
        uses_window = self.by_layer(self.window_layers)
        uses_rope = self.by_layer(self.rope_layers)
        layers = []
        for index, shape in enumerate(self.layer_shapes()):
            window = self.window if uses_window[index] else None
            rope = self._rope(is_local=bool(window)) if uses_rope[index] else None
            _, head_size = self.heads_of(shape)
            layers.append(AttentionLayer(self.heads, head_size, window, self.score_cap, rope))
        return layers

    def by_layer(self, pattern: Pattern) -> list[bool]:
        """Repeats the pattern until it has a value for each layer."""
        return [pattern[index % len(pattern)] for index in range(self.layers)]

    def _rope(self, is_local: bool) -> Rope | None:
        if is_local and self.rope_local_base:
            return Rope(self.rope_local_base)
        if self.rope_base:
            return Rope(self.rope_base, self.rope_divisor, self.rope_ramp, self.rope_share, self.rope_yarn)
        return None
