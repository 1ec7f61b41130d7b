"""Gemma 3, text only, by the few settings in which its sizes differ."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from diloco_cli.spec.architecture import TensorPart

from ..decoder.config import DecoderConfig
from ..decoder.settings import AttentionLayer

if TYPE_CHECKING:
    from flax import nnx

    from ..decoder.model import Transformer

# By the name of each setting here, its name in the decoder.
_SETTINGS = {
    **{key: key for key in ("vocab_size", "layers", "width", "mlp_width", "heads", "kv_heads", "head_size")},
    **{key: key for key in ("query_scalar", "window", "rope_local_base", "scan")},
    "rope_global_base": "rope_base",
    "rope_global_divisor": "rope_divisor",
}
_IN_EVERY_SIZE: dict[str, Any] = {
    "family": "gemma3",
    "tied_head": True,
    "norm_eps": 1e-6,
    "activation": "gelu_tanh",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_share": 1,
    "score_cap": None,
    "logit_cap": None,
    "rope_ramp": None,
    "rope_yarn": None,
    "positions": None,
}
_USUAL_GLOBAL_EVERY = 6


@dataclass(frozen=True)
class Gemma3Config:
    """A short form of the DecoderConfig of a Gemma 3, to which every method is passed on."""

    takes_quantized_weights: ClassVar[bool] = True
    mixes_tokens_only_by_attention: ClassVar[bool] = True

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
        self.decoder  # noqa: B018 - making it checks the settings

    @functools.cached_property
    def decoder(self) -> DecoderConfig:
        settings = {theirs: getattr(self, ours) for ours, theirs in _SETTINGS.items()}
        window_layers = (True,) * (self.global_every - 1) + (False,)
        return DecoderConfig(**settings, **_IN_EVERY_SIZE, window_layers=window_layers, rope_layers=(True,))

    def axis_sizes(self) -> dict[str, int]:
        return self.decoder.axis_sizes()

    def attention_layers(self) -> list[AttentionLayer]:
        return self.decoder.attention_layers()

    def weights(self) -> list[tuple[str, tuple[int, ...], tuple[str | None, ...]]]:
        return self.decoder.weights()

    def projections(self) -> dict[str, Literal[-1, -2]]:
        return self.decoder.projections()

    def token_tables(self) -> tuple[str, str]:
        return self.decoder.token_tables()

    def build(self, rngs: nnx.Rngs, compute_dtype: str) -> Transformer:
        return self.decoder.build(rngs, compute_dtype)

    @staticmethod
    def read_hugging_face_config(document: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the fields for a config.json. Raises ValueError for a model that needs a whole DecoderConfig."""
        fields = DecoderConfig.read_hugging_face_config(document)
        for key, value in _IN_EVERY_SIZE.items():
            if fields[key] != value:
                raise ValueError(f"it has {key}={fields[key]}, unlike Gemma 3")

        # The pattern must be some local layers and then a global one, or else one local layer that repeats.
        pattern = fields["window_layers"]
        is_all_local = pattern == [True]
        ends_with_only_global = all(pattern[:-1]) and not pattern[-1]
        if not fields["window"] or not (is_all_local or ends_with_only_global):
            raise ValueError("its layer_types do not put a global layer at even steps")

        text = document.get("text_config") or document
        declared = text.get("sliding_window_pattern") or text.get("_sliding_window_pattern") or _USUAL_GLOBAL_EVERY
        # A model with no global layer is too shallow to reach its first one.
        global_every = max(declared, fields["layers"] + 1) if is_all_local else len(pattern)
        return {ours: fields[theirs] for ours, theirs in _SETTINGS.items()} | {"global_every": global_every}

    def hugging_face_config(self) -> dict[str, Any]:
        return self.decoder.hugging_face_config()

    def hugging_face_tensors(self) -> Iterator[TensorPart]:
        return self.decoder.hugging_face_tensors()
