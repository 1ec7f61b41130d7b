"""What the trainer needs from a model, and how a model's logical axes map onto an island's mesh."""

from __future__ import annotations

import dataclasses
import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from flax import nnx
    from jax import Array

LogicalAxes = tuple[str | None, ...]

# Any other logical axis, such as "layers", stays whole.
MESH_AXES: Mapping[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


class LanguageModel(Protocol):
    """An NNX module whose variables are all `nnx.Param`s. Their `logical_axes` say how to shard them."""

    def __call__(self, tokens_BL: Array, segments_BL: Array, shard: Callable[[Array, LogicalAxes], Array]) -> Array:
        """Hidden states, [B, L, D]. `shard` constrains an activation by its logical axes."""

    def logits(self, hidden_TD: Array) -> Array:
        """Float32 logits, [T, V], for any T hidden states."""


class Architecture(Protocol):
    """What `model._target_` names: a dataclass whose fields are the other keys of the model's config."""

    @property
    def vocab_size(self) -> int: ...

    def axis_sizes(self) -> Mapping[str, int]:
        """How many indivisible parts each logical axis has."""

    def build(self, rngs: nnx.Rngs, compute_dtype: str) -> LanguageModel: ...


def locate(target: str) -> type[Any]:
    """The architecture class at a dotted path."""
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot be imported: {error}") from None
    is_dataclass = isinstance(found, type) and dataclasses.is_dataclass(found)
    if not (is_dataclass and hasattr(found, "build") and hasattr(found, "axis_sizes")):
        raise ValueError("must be a dataclass with the methods build and axis_sizes")
    return found
