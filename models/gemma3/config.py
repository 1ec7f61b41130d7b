"""Gemma 3, text only, by the few settings in which its sizes differ."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PositiveFloat, PositiveInt

from diloco_cli.spec.architecture import TensorPart

from ..decoder.config import DecoderConfig
from ..decoder.settings import AttentionLayer

if TYPE_CHECKING:
    from flax import nnx

    from ..decoder.model import Transformer

# Ours, and the decoder's.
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
    **dict.fromkeys(["attention_bias", "mlp_bias"], False),
    "rope_share": 1,
    **dict.fromkeys(["score_cap", "logit_cap", "rope_ramp", "positions"]),
}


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

    def build(self, rngs: nnx.Rngs, compute_dtype: str) -> Transformer:
        return self.decoder.build(rngs, compute_dtype)

    @staticmethod
    def read_hugging_face_config(document: Mapping[str, Any]) -> dict[str, Any]:
        """Raises ValueError for a model that needs the other settings of a DecoderConfig."""
        fields = DecoderConfig.read_hugging_face_config(document)
        other = [key for key, value in _IN_EVERY_SIZE.items() if fields[key] != value]
        if other:
            raise ValueError(f"it has {other[0]}={fields[other[0]]}, unlike Gemma 3")
        *local, last = fields["window_layers"]
        if not (fields["window"] and all(local)) or (last and local):
            raise ValueError("its layer_types do not put a global layer at even steps")
        text = document.get("text_config") or document
        declared = text.get("sliding_window_pattern") or text.get("_sliding_window_pattern") or 6
        global_every = max(declared, fields["layers"] + 1) if last else len(local) + 1
        return {ours: fields[theirs] for ours, theirs in _SETTINGS.items()} | {"global_every": global_every}

    def hugging_face_config(self) -> dict[str, Any]:
        return self.decoder.hugging_face_config()

    def hugging_face_tensors(self) -> Iterator[TensorPart]:
        return self.decoder.hugging_face_tensors()
