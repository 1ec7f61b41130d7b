"""The type and range of every key. Defaults and help live in conf/, and rules across keys in `rules`."""

import ipaddress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter

from diloco_cli.spec.architecture import Architecture, locate
from diloco_cli.spec.keys import (
    Count,
    Fraction,
    Integer,
    Natural,
    NonNegative,
    Number,
    Positive,
    Section,
    Text,
    matching,
)


def _importable(target: str) -> str:
    locate(target)
    return target


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class RunInfo(Section):
    name: Text | None
    dir: Text | None
    # Not a setting: a rehearsal records what it shrank.
    shrunk: tuple[str, ...] = ()


class Train(Section):
    tokens: Count | None
    steps: Count | None
    batch_size: Count
    seq_len: Count
    microbatches: Count
    compute_dtype: Literal["float32", "bfloat16"]
    remat: Literal["none", "projections", "full"]
    attention: Literal["auto", "plain", "splash", "cudnn"]
    max_logits: Count
    min_step_seconds: NonNegative


class Init(Section):
    source: Text | None
    # Not settings: the launcher records the source's, for `sample` and `export`.
    stop_tokens: tuple[Natural, ...] = ()
    context: Natural = 0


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
    def listens_everywhere(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def uses_tls(self) -> bool:
        return self.certificate is not None or not is_loopback(self.host)


class Wandb(Section):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: Annotated[
        Text, matching(r"[^/\\#?%:]{0,128}", r"must have at most 128 characters, and none of / \ # ? % :")
    ]
    entity: Text | None
    group: Text | None
    id: Annotated[Text, matching(r"[^\s:;,#?/']*", "must have no space, and none of : ; , # ? / '")] | None
    alert_seconds: Positive


class Profile(Section):
    first_step: Count | None
    steps: Count


class Assumptions(Section):
    mfu: Annotated[Number, Field(gt=0, le=1)]
    merge_rate: Positive
    start_seconds: NonNegative
    must_fit: bool


class Simulation(Section):
    chips: Count | None
    islands: Count | None
    slice_chips: Count | None
    step_seconds: Positive | None
    jitter: Annotated[Number, Field(ge=0, le=0.3)]
    latency_seconds: NonNegative
    chip_mtbf_days: Positive | None
    elastic: bool
    recovery: Literal["restart", "pause"]
    restart_seconds: NonNegative | None
    reconfigure_seconds: NonNegative | None
    repair_seconds: Positive
    repair_shape: Annotated[Number, Field(ge=0.1)]
    repair_exponent: Annotated[Number, Field(ge=0.1, le=100)]
    preempt_hours: Positive | None
    absent_seconds: Positive
    straggle_hours: Positive | None
    straggle_seconds: Positive
    hours: Positive | None
    detail: Literal["auto", "membership", "protocol"]
    tape: bool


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


class Method(Section):
    name: Literal["decoupled", "streaming", "diloco", "data_parallel"]
    period: Count
    fragments: Count
    overlap: Natural
    grace: Fraction | None
    merge: Literal["rda", "mean"]
    outer_lr: Positive
    outer_momentum: Fraction

    @property
    def is_synchronous(self) -> bool:
        return self.name != "decoupled"

    blocking = is_synchronous  # the name under which it was released

    @property
    def has_syncer(self) -> bool:
        return self.name != "data_parallel"


class Compression(Section):
    codec: Literal["int4", "int8", "int2", "bf16", "none"]


class Stragglers(Section):
    action: Literal["auto", "none", "report", "exclude", "reassign", "replace"]
    rule: Literal["mad", "sigma"]
    deviations: NonNegative
    slowdown: Annotated[Number, Field(gt=1)]
    escalate_seconds: NonNegative
    cooldown_seconds: NonNegative
    max_replacements: Natural
    check_at_start: bool


class Failure(Section):
    on_fault: Literal["continue", "stop"]
    quorum: Count
    standby: Natural
    syncer: Literal["restart", "promote", "stop"]
    max_restarts: Natural
    backoff_seconds: NonNegative
    shrink_seconds: NonNegative | None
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
    stragglers: Stragglers


FaultKind = Literal[
    "kill", "preempt", "freeze", "slow", "cut", "mute", "lose_host", "slow_compute", "slow_input", "slow_link"
]


class Fault(Section):
    kind: FaultKind
    target: Text
    at_seconds: NonNegative | None = None
    at_step: Count | None = None
    at_share: Fraction | None = None
    seconds: Positive | None = None
    host: Natural | None = None
    slowdown: Annotated[Number, Field(gt=1)] | None = None


class Chaos(Section):
    faults: tuple[Fault, ...]
    every_seconds: Positive | None
    seconds: Positive
    slowdown: Annotated[Number, Field(gt=1)]
    jitter: Annotated[Number, Field(ge=0, le=0.3)]


class _Optimizer(Section):
    lr: Positive
    b1: Fraction
    b2: Fraction
    eps: Positive
    weight_decay: NonNegative
    clip_norm: Positive | None
    warmup_share: Fraction
    schedule: Literal["linear", "cosine"]
    final_lr_share: Annotated[Number, Field(ge=0, le=1)]


class AdamW(_Optimizer):
    name: Literal["adamw"]


class Muon(_Optimizer):
    name: Literal["muon"]
    momentum: Fraction


Optimizer = AdamW | Muon
