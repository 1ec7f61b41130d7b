"""The type and range of every key. Defaults and help live in conf/, and rules across keys in `rules`."""

import codecs
import ipaddress
import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

from diloco_cli.spec.architecture import Architecture, locate


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _axis_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("must be 1 or more, or -1 to take the devices that are left")
    return size


def _importable(target: str) -> str:
    locate(target)
    return target


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("is not a text encoding. Use one such as utf-8, latin-1 or cp1252") from None
    return codecs.lookup(name).name


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Integer = Annotated[int, BeforeValidator(_not_a_boolean)]
Number = Annotated[float, BeforeValidator(_not_a_boolean)]
Count = Annotated[Integer, Field(ge=1)]
Natural = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
AxisSize = Annotated[Integer, AfterValidator(_axis_size)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, serialize_by_alias=True
    )


class Run(Section):
    name: Text | None
    dir: Text | None


class Train(Section):
    tokens: Count | None
    steps: Count | None
    batch_size: Count
    seq_len: Count
    microbatches: Count
    compute_dtype: Literal["float32", "bfloat16"]
    min_step_seconds: NonNegative


class Eval(Section):
    count: Count
    tokens: Count


class Checkpoint(Section):
    every_seconds: NonNegative
    keep: Count


class Network(Section):
    host: Text
    port: Annotated[Integer, Field(ge=0, le=65535)]
    advertise: Text | None
    certificate: Text | None
    key: Text | None
    authority: Text | None

    @property
    def uses_tls(self) -> bool:
        return self.certificate is not None or not is_loopback(self.host)


class Wandb(Section):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: Text
    entity: Text | None
    group: Text | None
    id: Text | None


class Model(Section):
    """Every further key is a field of the architecture that `_target_` names."""

    model_config = ConfigDict(extra="allow")

    target: Annotated[str, AfterValidator(_importable)] = Field(alias="_target_")
    name: Text

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def architecture(self) -> Architecture:
        return TypeAdapter(locate(self.target)).validate_python(self.settings)


class Mesh(Section):
    data: AxisSize
    fsdp: AxisSize
    tensor: AxisSize

    @property
    def sizes(self) -> dict[str, int]:
        return {"data": self.data, "fsdp": self.fsdp, "tensor": self.tensor}

    @property
    def fixed_devices(self) -> int:
        """The product of the axes whose size is given."""
        return math.prod(size for size in self.sizes.values() if size != -1)

    def filled(self, devices: int) -> Self:
        rest = devices // self.fixed_devices
        return self.model_copy(update={axis: rest for axis, size in self.sizes.items() if size == -1})


class Topology(Section):
    count: Count
    devices: Count | None


class Method(Section):
    name: Literal["decoupled", "streaming", "diloco"]
    period: Count
    fragments: Count
    overlap: Natural
    grace: Fraction | None
    merge: Literal["rda", "mean"]
    outer_lr: Positive
    outer_momentum: Fraction

    @property
    def blocking(self) -> bool:
        return self.name != "decoupled"


class Compression(Section):
    codec: Literal["int4", "int8", "int2", "bf16", "none"]


class Failure(Section):
    on_fault: Literal["continue", "stop"]
    quorum: Count
    standby: Natural
    syncer: Literal["restart", "promote", "stop"]
    max_restarts: Natural
    restart_seconds: NonNegative
    startup_seconds: Positive
    gather_seconds: NonNegative
    heartbeat_seconds: Positive
    progress_seconds: Positive
    claim_seconds: Annotated[Number, Field(ge=1)]
    outage_seconds: Positive
    max_unsynced_periods: Annotated[Integer, Field(ge=2)]
    max_update_ratio: Positive
    max_resets: Natural
    warmup_steps: Natural


FaultKind = Literal["kill", "preempt", "freeze", "slow", "cut", "mute"]


class Fault(Section):
    kind: FaultKind
    target: Text
    at_seconds: NonNegative | None = None
    at_step: Count | None = None
    at_share: Fraction | None = None
    seconds: Positive | None = None


class Chaos(Section):
    faults: tuple[Fault, ...]
    every_seconds: Positive | None
    seconds: Positive
    slowdown: Annotated[Number, Field(gt=1)]


class _Data(Section):
    tokenizer: Literal["bytes"]
    held_out: Annotated[Number, Field(gt=0, le=0.5)]
    block_size: Count
    # Not a setting: the launcher records it, so that an island notices if its text differs.
    fingerprint: str | None = None


class StdlibData(_Data):
    name: Literal["stdlib"]


class TextData(_Data):
    name: Literal["text"]
    paths: Annotated[tuple[Text, ...], BeforeValidator(_as_list), Field(min_length=1)]
    encoding: Annotated[str, AfterValidator(_text_encoding)]


class _Optimizer(Section):
    lr: Positive
    b1: Fraction
    b2: Fraction
    eps: Positive
    weight_decay: NonNegative
    clip_norm: Positive | None
    warmup: Fraction
    decay: Literal["linear", "cosine"]
    final_lr: Annotated[Number, Field(ge=0, le=1)]


class AdamW(_Optimizer):
    name: Literal["adamw"]


class Muon(_Optimizer):
    name: Literal["muon"]
    momentum: Fraction


class Platform(Section):
    name: Literal["local"]
    compile_cache: Text | None


Data = StdlibData | TextData
Optimizer = AdamW | Muon
