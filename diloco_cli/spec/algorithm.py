"""The groups that make up the algorithm: `method`, `outer`, `compression` and `optimizer`, and plug-ins for them."""

import functools
import math
import pkgutil
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, WrapValidator, model_validator

from diloco_cli.spec.keys import (
    Added,
    Count,
    Decided,
    Fact,
    Fraction,
    Natural,
    NonNegative,
    Not,
    Number,
    Positive,
    Section,
    Share,
    Text,
    either,
)
from diloco_cli.spec.recorded import ScheduleRecord

TARGET = "_target_"
CodecName = Literal["int4", "int8", "int2", "bf16", "none", "sparse"]
BITS_PER_VALUE = {"int2": 2.25, "int4": 4.25, "int8": 8.25, "bf16": 16, "none": 32}  # of the dense codecs
USUAL_PERIOD = 24  # the paper's, which is also its number of fragments
OUTER_STEP_COST = 9  # the outer step takes as long as merging this many contributions


def usual_unsynced_periods(period: int) -> int:
    """Returns ten periods, or for a short period as many as ten usual ones last. An outage is no shorter for it."""
    return max(10, math.ceil(10 * USUAL_PERIOD / period))


class PlugIn(Section):
    """A user's own code in place of a built-in option.

    Every further key is an argument of the callable that `_target_` names. Reading a spec does not import it.
    """

    model_config = ConfigDict(extra="allow")
    label: ClassVar[str | None] = None  # the key that names a built-in option of its group

    target: Annotated[Text, Field(alias=TARGET), Fact.FIXED]

    @model_validator(mode="before")
    @classmethod
    def _labelled(cls, values: Any) -> Any:
        """Names the plug-in after its target, under the key that would name a built-in option."""
        if cls.label and isinstance(values, dict):
            return values | {cls.label: values.get(TARGET)}
        return values

    def build(self, **more: Any) -> Any:
        """Calls the target with the plug-in's arguments and `more`.

        It does what Hydra's `instantiate` would, since an island must be able to do without Hydra.
        """
        return _instantiate({TARGET: self.target, **(self.model_extra or {})}, **more)


def _instantiate(node: Any, **more: Any) -> Any:
    """Returns a config value with each mapping that has a `_target_` replaced by the result of calling that."""
    if isinstance(node, list):
        return list(map(_instantiate, node))
    if not isinstance(node, dict):
        return node
    arguments = {key: _instantiate(value) for key, value in node.items()}
    if TARGET not in node:
        return arguments
    target = pkgutil.resolve_name(arguments.pop(TARGET))
    is_partial = arguments.pop("_partial_", False)
    positional = arguments.pop("_args_", ())
    call = functools.partial(target, *positional, **arguments, **more)
    return call if is_partial else call()


def _or_a_plug_in(names: str) -> WrapValidator:
    return either(f"must be {names}, or a plug-in with a {TARGET}")


class Method(Section):
    name: Annotated[Literal["decoupled", "streaming", "diloco", "data_parallel"], Fact.FIXED]
    period: Annotated[Decided[Count], Fact.FIXED, Fact.NEEDS_SYNCER]
    fragments: Annotated[Decided[Count], Fact.FIXED, Fact.NEEDS_SYNCER]
    overlap: Annotated[
        Natural | Literal["auto"], either("must be auto, or 0 or more steps"), Fact.FIXED, Fact.NEEDS_SYNCER
    ]
    keep_progress: Annotated[Decided[Share], Fact.NEEDS_SYNCER, Added(2, old_value=0)]
    grace: Annotated[Fraction | None, Fact.NEEDS_SYNCER]
    merge: Annotated[Literal["rda", "mean"] | PlugIn, _or_a_plug_in("rda, mean"), Fact.NEEDS_SYNCER, Fact.NOT_SIMULATED]
    mean_for: Annotated[tuple[Literal["experts", "routers"], ...], Fact.NEEDS_SYNCER, Fact.NOT_SIMULATED, Added(2, ())]
    outer_lr: Annotated[Decided[Positive], Fact.NEEDS_SYNCER, Fact.NOT_SIMULATED]
    outer_momentum: Annotated[Decided[Fraction], Fact.NEEDS_SYNCER, Fact.NOT_SIMULATED]
    fused_merge: Annotated[bool, Fact.NEEDS_SYNCER, Fact.NOT_SIMULATED, Not(Fact.SHARED), Added(2, old_value=True)]

    @property
    def follows_links(self) -> bool:
        """Whether the overlap adapts to the times that are measured on the links."""
        return self.overlap == "auto" and not self.is_synchronous

    @property
    def overlap_steps(self) -> int:
        """The overlap, without any time that the links add to it.

        With `auto` it is two steps: one to answer in, and one to apply the update in.
        """
        return 2 if self.overlap == "auto" else self.overlap

    @property
    def is_synchronous(self) -> bool:
        return self.name != "decoupled"

    @property
    def has_syncer(self) -> bool:
        return self.name != "data_parallel"


class Nesterov(Section):
    name: Annotated[Literal["nesterov"], Fact.FIXED]


class OuterPlugIn(PlugIn):
    label = "name"
    name: Annotated[Text, Fact.FIXED]


class _Compression(Section):
    download: Annotated[CodecName | PlugIn | None, _or_a_plug_in("null, a codec's name"), Added(2, old_value=None)]
    error_feedback: Annotated[Share, Added(2, old_value=0)]


class BuiltInCompression(_Compression):
    codec: CodecName
    block: Annotated[Annotated[Count, Field(le=2**16)] | None, Added(2, old_value=None)]
    keep: Annotated[Count | None, Added(2, old_value=None)]

    @property
    def sparse_bits_per_value(self) -> float:
        """The size of the sparse codec's blocks, in which each kept value has a code and a place, beside one scale."""
        assert self.block and self.keep, "validation demands them"
        place_bits = 8 if self.block <= 256 else 16
        return (self.keep * (4 + place_bits) + 16) / self.block


class CodecPlugIn(_Compression, PlugIn):
    label = "codec"
    codec: Text


class OptimizerBase(ScheduleRecord):
    """The keys that apply to any inner optimizer."""

    lr: Annotated[Decided[Positive], Fact.NOT_COMPILED]
    clip_norm: Positive | None
    warmup_share: Annotated[Fraction, Fact.NOT_COMPILED]
    schedule: Annotated[
        Literal["linear", "cosine", "wsd"] | PlugIn, _or_a_plug_in("linear, cosine, wsd"), Fact.NOT_COMPILED
    ]
    decay_share: Annotated[Number, Field(gt=0, le=1), Fact.NOT_COMPILED, Added(2, old_value=0.2)]
    final_lr_share: Annotated[Share, Fact.NOT_COMPILED]
    state_dtype: Annotated[Literal["float32", "bfloat16"], Fact.FIXED, Added(2, old_value="float32")]


class _WithAdam(OptimizerBase):
    b1: Fraction
    b2: Fraction
    eps: Positive
    weight_decay: Annotated[Decided[NonNegative], Fact.NOT_COMPILED]


class AdamW(_WithAdam):
    name: Annotated[Literal["adamw"], Fact.FIXED]


class Muon(_WithAdam):
    iterations: ClassVar[int] = 5  # of Newton-Schulz, in each step

    name: Annotated[Literal["muon"], Fact.FIXED]
    momentum: Annotated[Decided[Fraction], Fact.NOT_COMPILED]


class OptimizerPlugIn(OptimizerBase, PlugIn):
    label = "name"
    name: Annotated[Text, Fact.FIXED]


Outer = Nesterov | OuterPlugIn
Compression = BuiltInCompression | CodecPlugIn
Optimizer = AdamW | Muon | OptimizerPlugIn
