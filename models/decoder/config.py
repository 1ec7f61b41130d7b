"""The decoder as the trainer sees it. This imports no JAX, so that checking a config is quick."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from diloco_cli.spec.architecture import KEYS_OF_NO_WEIGHT, TensorPart

from . import hugging_face, tensor_names
from .families import FAMILIES, OUTPUTS
from .settings import DecoderSettings
from .weights import described

if TYPE_CHECKING:
    from flax import nnx

    from .model import Transformer


@dataclass(frozen=True)
class DecoderConfig(DecoderSettings):
    """Adds the protocols of `diloco_cli.spec.architecture` to the settings, and checks them."""

    def __post_init__(self) -> None:
        problems = list(self._problems()) or list(self._foreign_settings())
        if problems:
            raise ValueError("\n".join(problems))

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
