"""What the trainer needs from a model, and how a model's logical axes map onto an island's mesh."""

from __future__ import annotations

import dataclasses
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

if TYPE_CHECKING:
    from flax import nnx
    from jax import Array

LogicalAxes = tuple[str | None, ...]
# Multiplies rows by a matrix. The flag says whether the matrix takes its input along its last axis.
Product = Callable[["Array", "Array", bool], "Array"]
# Maps a tensor of Hugging Face's onto a weight of ours: their name, our name, the index along our stacked axes if there
# are any, and whether theirs is transposed.
TensorPart = tuple[str, str, int | tuple[int, ...] | None, bool]

# The axes of the mesh that split each logical axis.
# Any other logical axis stays whole, such as "layers", or "routes" for the rows of a router.
MESH_AXES: Mapping[str, tuple[str, ...]] = {
    "sequences": ("data", "expert", "fsdp"),  # a batch whose sequences have to stay whole
    "batch": ("data", "expert", "fsdp", "context"),  # the tokens of a batch, one sequence after another
    "tokens": ("data", "expert", "fsdp", "context", "tensor"),  # the same between layers, where all can be split
    "replicas": ("data", "expert"),  # a batch, beside an "embed" axis
    "embed": ("fsdp", "context"),
    "blocks": ("fsdp", "context"),  # the "embed" axis of a quantized weight, in its codes or its scales
    "experts": ("expert",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}
# No weight depends on these keys, so a model may differ in them from the checkpoint that it starts from.
KEYS_OF_NO_WEIGHT = "scan", "balance_weight", "balance_each_layer"


class Backend(Protocol):
    """The parts of a forward pass that depend on the mesh, the devices and the run's settings."""

    def shard(self, x: Array, axes: LogicalAxes) -> Array:
        """Constrains an activation by its logical axes."""

    def remat(self, layer: Callable[..., Any], /) -> Callable[..., Any]:
        """Wraps a layer, so that it keeps for the backward pass only what `train.remat` says."""

    def as_stored(self, weight: Array, axes: LogicalAxes) -> Array:
        """Marks a layer's slice of a stacked weight, so that the compiler does not copy the stack to rearrange it."""

    def expanded(self, codes: Array, scales: Array, axes: LogicalAxes, dtype: Any) -> Array:
        """Returns the values of a layer's slice of a quantized weight. Call it inside what `remat` wraps."""

    def positions(self, length: int) -> Array:
        """Returns the positions of the tokens in this call. In generation, they do not start from zero."""

    def project(self, x_TI: Array, w: Array, takes_input_last: bool = False) -> Array:
        """Returns `x @ w`, or `x @ w.T` for a weight that takes its input last, in the devices' quickest way."""

    def mean_over_tokens(self, x_TN: Array) -> Array:
        """Returns the mean over the batch's tokens, without its padding."""

    def attend(
        self,
        q_BLHE: Array,
        k_BLKE: Array,
        v_BLKE: Array,
        segments_BL: Array,
        window: int | None,
        cap: float | None = None,
    ) -> Array:
        """Computes causal attention within each segment, over the last `window` tokens or all. Queries come scaled.

        Scores go through `soft_cap`. A layer that has a cap declares it as its `Attention`'s `score_cap`.
        """

    def mix_experts(
        self,
        expert: Callable[[Mapping[str, Array], Array, Product], Array],
        weights: Mapping[str, Array],
        axes: Mapping[str, LogicalAxes],
        x_TD: Array,
        chosen_TA: Array,
        shares_TA: Array,
    ) -> Array:
        """Returns, for each token, the sum of its chosen experts' outputs times their shares. No token is dropped.

        The weights have the experts along their first axis. `expert(weights, rows, product)` maps rows to rows, and
        `product` multiplies each row by the matrix of that row's expert.
        """


class Routing(NamedTuple):
    """The effect of a batch on a model's routers."""

    loss: Array  # to add to the training loss
    balance: Array  # the same, without its weight
    load_YN: Array  # for each layer with experts, the share of its choices that went to each


class LanguageModel(Protocol):
    """An NNX module whose variables are all `nnx.Param`s. Their `logical_axes` say how to shard them."""

    def __call__(self, tokens_BL: Array, segments_BL: Array, backend: Backend) -> Array:
        """Returns the hidden states, [B, L, D]."""

    def logits(self, hidden_TD: Array) -> Array:
        """Returns the float32 logits, [T, V], of any T hidden states."""


@runtime_checkable
class RoutedModel(LanguageModel, Protocol):
    """A model that may have experts. Its architecture then has the attribute `experts_per_token`."""

    def with_routing(self, tokens_BL: Array, segments_BL: Array, backend: Backend) -> tuple[Array, Routing | None]:
        """Returns the hidden states, and the routing if the model has experts."""


@runtime_checkable
class ModelWithTable(LanguageModel, Protocol):
    """A model whose logits are `soft_cap(hidden @ table.T, cap)`. Its loss takes less time and far less traffic."""

    def output_table(self) -> tuple[Array, float | None]:
        """Returns the table, a parameter with the logical axes ("vocab", "embed"), and the cap."""


class Attention(Protocol):
    """The sizes of one attention layer."""

    @property
    def heads(self) -> int: ...

    @property
    def head_size(self) -> int: ...

    @property
    def window(self) -> int | None: ...


class Architecture(Protocol):
    """The class that `model._target_` names: a dataclass whose fields are the other keys of the model's config.

    If it can only take sequences up to some length, its attribute `positions` says so. Benchmark tasks need
    `mixes_tokens_only_by_attention = True`: tokens meet only in `Backend.attend`, at their `Backend.positions`.
    """

    @property
    def vocab_size(self) -> int: ...

    def axis_sizes(self) -> Mapping[str, int]:
        """Returns how many indivisible parts each logical axis has."""

    def attention_layers(self) -> Sequence[Attention]:
        """Describes each call of `Backend.attend`. A kernel is chosen, and a plan made, from these."""

    def build(self, rngs: nnx.Rngs, compute_dtype: str) -> LanguageModel: ...


@runtime_checkable
class Described(Protocol):
    """An architecture that can list its weights without being built, which makes a run start sooner."""

    def weights(self) -> Iterable[tuple[str, tuple[int, ...], LogicalAxes]]:
        """Returns the name, shape and logical axes of each weight."""


@runtime_checkable
class Adaptable(Protocol):
    """An architecture that can take `adapter=lora`. What it builds is an `AdaptableModel`."""

    def projections(self) -> Mapping[str, Literal[-1, -2]]:
        """Returns the name of each weight that an adapter may change, with the axis that takes its input."""


class AdaptableModel(LanguageModel, Protocol):
    def adapt(self, weight: str, a_RI: Array, b_RO: Array) -> None:
        """Adds `x @ a.T @ b` to that projection from now on. The factors are stacked as the weight is."""


class QuantizedModel(AdaptableModel, Protocol):
    """A model whose projections may be quantized. Its architecture says so with `takes_quantized_weights = True`."""

    def set_scales(self, weight: str, scales: Array) -> None:
        """Says that this weight's array holds codes, which `Backend.expanded` turns into values with these scales."""


@runtime_checkable
class HasTokenTables(Protocol):
    """An architecture whose adapter can also change some tokens' rows. What it builds is a `ModelWithNewRows`."""

    def token_tables(self) -> tuple[str, str]:
        """Returns the names of the embedding and of the head, which are the same if they are tied."""


@runtime_checkable
class ModelWithNewRows(ModelWithTable, Protocol):
    def adapt_rows(self, weight: str, tokens: tuple[int, ...], change_ND: Array) -> None:
        """Adds the change to these tokens' rows of a table from now on. `output_table` still gives it unchanged."""

    def output_change(self) -> tuple[tuple[int, ...], Array] | None:
        """Returns the tokens whose rows of the output table are changed, and the change, if there is one."""


@runtime_checkable
class Portable(Protocol):
    """An architecture that can be exported."""

    def hugging_face_config(self) -> dict[str, Any]: ...

    def hugging_face_tensors(self) -> Iterable[TensorPart]:
        """Returns which weight of ours, or which part of one, goes into each tensor of Hugging Face's.

        The rows of parts that have the same name of theirs are concatenated in this order, before any transposing. If
        transformers rearranges them as it loads, a method `hugging_face_parameters` gives the result, for PEFT.
        """


@runtime_checkable
class Importable(Portable, Protocol):
    """An architecture that can also start from a Hugging Face checkpoint."""

    @staticmethod
    def read_hugging_face_config(document: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the dataclass's fields for a config.json. Raises ValueError for a model that it cannot compute."""


def soft_cap(x: Array, cap: float | None) -> Array:
    """Squeezes the values smoothly into the range from -cap to cap. Without a cap, they stay as they are."""
    import jax.numpy as jnp  # imported late, so that checking a config does not need JAX

    return cap * jnp.tanh(x / cap) if cap else x


def length_problems(architecture: Architecture, length: int, what: str) -> Iterator[str]:
    """Yields a problem if the model cannot take sequences of this length. `what` names the setting at fault."""
    positions = getattr(architecture, "positions", None)
    if positions and length > positions:
        yield f"{what} is too long: the model has learned only {positions:,} positions."


def task_problems(architecture: Architecture, what: str) -> Iterator[str]:
    """Yields a problem if the model cannot be scored on benchmark tasks, whose requests are packed side by side."""
    if not getattr(architecture, "mixes_tokens_only_by_attention", False):
        yield (
            f"{what} needs a model whose tokens meet only in attention. If that is so for "
            f"{type(architecture).__name__}, give the class `mixes_tokens_only_by_attention = True`."
        )


def locate(target: str) -> type[Any]:
    """Imports the architecture class at a dotted path. Raises ValueError if there is no such class."""
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot be imported: {error}") from None
    is_dataclass = isinstance(found, type) and dataclasses.is_dataclass(found)
    if not (is_dataclass and all(hasattr(found, name) for name in ("build", "axis_sizes", "attention_layers"))):
        raise ValueError("must be a dataclass with the methods build, axis_sizes and attention_layers")
    return found
