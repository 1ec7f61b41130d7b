"""The decoder as the trainer sees it. This imports no JAX, so that checking a config is quick."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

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

    takes_quantized_weights: ClassVar[bool] = True
    mixes_tokens_only_by_attention: ClassVar[bool] = True

    def __post_init__(self) -> None:
        problems = list(self._problems()) or list(self._foreign_settings())
        if problems:
            raise ValueError("\n".join(problems))

    def weights(self) -> list[tuple[str, tuple[int, ...], tuple[str | None, ...]]]:
        return [(name, weight.shape, weight.axes) for name, weight in described(self).items()]

    def projections(self) -> dict[str, Literal[-1, -2]]:
        """Returns the layers' matrices that an adapter can change, each with the axis of its inputs. Routers cannot."""
        input_axes: dict[str, Literal[-1, -2]] = {}
        for path, weight in described(self).items():
            is_stacked_matrix = "." in path and len(weight.shape) > 2
            if is_stacked_matrix and "routes" not in weight.axes:
                name = path.partition(".")[2]
                input_axes[path] = -2 if name in OUTPUTS else -1
        return input_axes

    def token_tables(self) -> tuple[str, str]:
        return "embedding", "embedding" if self.tied_head else "head"

    def build(self, rngs: nnx.Rngs, compute_dtype: str) -> Transformer:
        from .model import Transformer

        return Transformer(self, rngs, compute_dtype)

    @staticmethod
    def read_hugging_face_config(document: Mapping[str, Any]) -> dict[str, Any]:
        return hugging_face.read_config(document)

    def hugging_face_config(self) -> dict[str, Any]:
        return hugging_face.write_config(self)

    def hugging_face_tensors(self) -> Iterator[TensorPart]:
        """Returns where each weight is among the tensors in a checkpoint's files."""
        return tensor_names.tensors(self, self.traits.modules)

    def hugging_face_parameters(self) -> Iterator[TensorPart]:
        """Returns where each weight is among the parameters of the model once transformers has loaded it."""
        return tensor_names.tensors(self, {**self.traits.modules, **self.traits.loaded_modules})

    def _problems(self) -> Iterator[str]:
        if self.family not in FAMILIES:
            yield f"model.family={self.family} is not known. Use one of {', '.join(FAMILIES)}."
        for key in ("kv_heads", "global_kv_heads"):
            kv_heads = getattr(self, key)
            if kv_heads and self.heads % kv_heads:
                yield f"model.{key}={kv_heads} must divide model.heads={self.heads}."
        for key in ("head_size", "global_head_size"):
            head_size = getattr(self, key)
            if self.rope_base and head_size and head_size % 2:
                yield f"model.{key}={head_size} must be even: RoPE pairs a head's halves."
        if self.experts and self.experts_per_token > self.experts:
            yield f"model.experts_per_token={self.experts_per_token} must be at most model.experts={self.experts}."
        shapes = self.layer_shapes()
        if self.experts and not any(shape.has_experts for shape in shapes):
            yield f"model.expert_layers gives none of the {self.layers} layers experts. Use a family without them."

        all_kinds = {shape.has_global_heads for shape in shapes}
        kinds_with_own_kv = {shape.has_global_heads for shape in shapes if not shape.reuses_kv}
        if all_kinds - kinds_with_own_kv:
            yield (
                f"model.shared_kv_layers={self.shared_kv_layers} leaves no earlier layer of each kind, local and "
                "global, whose keys and values could be shared."
            )

        if self.rope_yarn and self.rope_ramp:
            yield "model.rope_yarn and model.rope_ramp are two ways to apply model.rope_divisor. Set one to null."
        if self.rope_yarn and self.rope_divisor <= 1:
            yield f"model.rope_yarn={self.rope_yarn} needs a model.rope_divisor above 1: the factor to extend it by."
        if self.rope_ramp:
            _, low, high = self.rope_ramp
            if low >= high:
                yield f"model.rope_ramp={list(self.rope_ramp)} must have a high frequency factor above the low one."

    def _foreign_settings(self) -> Iterator[str]:
        """Yields a problem for each setting that comes back changed from the family's config.json.

        Such a model would train, and then be exported as another.
        """
        for key, read_back in hugging_face.read_config(self.hugging_face_config()).items():
            value = getattr(self, key)
            if isinstance(read_back, list):
                read_back = tuple(read_back)
            is_pattern = key.endswith("_layers") and isinstance(value, tuple)
            if is_pattern and self.by_layer(value) == self.by_layer(read_back):
                continue
            if key not in KEYS_OF_NO_WEIGHT and value != read_back:
                shown = json.dumps(value, separators=(",", ":"))
                usable = json.dumps(read_back, separators=(",", ":"))
                yield f"model.{key}={shown} cannot be used with model.family={self.family}. Use model.{key}={usable}."
