"""Each key's type, range and facts. Defaults and help live in conf/, and rules across keys in `checks`."""

import functools
import ipaddress
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, TypeAdapter

from diloco_cli.spec.architecture import Architecture, locate
from diloco_cli.spec.keys import (
    Added,
    Count,
    Decided,
    Fact,
    Fraction,
    Integer,
    Natural,
    NonNegative,
    Not,
    Number,
    Positive,
    Section,
    Share,
    Text,
    as_list,
    either,
    matching,
)
from diloco_cli.spec.recorded import LaunchRecord, SourceRecord
from diloco_cli.spec.topology import ComputeDtype, CountOrAuto, Remat, Switch


@functools.cache  # building a validator takes far longer than using it
def _validator_of(target: str) -> TypeAdapter[Architecture]:
    return TypeAdapter(locate(target))


def is_built_in_model(target: str) -> bool:
    return target.startswith("diloco_cli.models.")


def _importable(target: str) -> str:
    locate(target)
    return target


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class RunInfo(LaunchRecord):
    name: Annotated[Text | None, Fact.NOT_REPORTED]
    dir: Annotated[Text | None, Fact.FIXED, Fact.NOT_TAPED, Fact.SAME_POINT, Fact.NOT_REPORTED]


Cap = Annotated[Positive | None, Fact.NOT_COMPILED, Fact.NOT_TAPED, Fact.SAME_POINT, Added(3, old_value=None)]


class Train(Section):
    tokens: Annotated[Count | None, Fact.SHARED, Fact.NOT_COMPILED]
    steps: Annotated[Count | None, Fact.NOT_COMPILED]
    epochs: Annotated[Positive | None, Fact.NOT_COMPILED, Added(2, old_value=None)]
    max_cost: Cap
    max_hours: Cap
    batch_size: Annotated[Count, Fact.PER_ISLAND]
    seq_len: Annotated[Count, Fact.FIXED, Fact.SHARED]
    microbatches: Annotated[CountOrAuto, Fact.PER_ISLAND]
    compute_dtype: Annotated[ComputeDtype, Fact.PER_ISLAND]
    remat: Annotated[Remat, Fact.PER_ISLAND]
    attention: Annotated[Literal["auto", "plain", "blockwise", "splash", "cudnn"], Fact.PER_ISLAND]
    deterministic: Annotated[bool, Fact.PER_ISLAND, Added(2, old_value=False)]
    max_logits: Annotated[CountOrAuto, Fact.PER_ISLAND]
    offload_anchors: Annotated[Switch, Fact.PER_ISLAND, Fact.NEEDS_SYNCER, Fact.NOT_COMPILED, Added(3, old_value=False)]
    min_step_seconds: Annotated[NonNegative, Fact.PER_ISLAND, Fact.NOT_COMPILED]


class Init(SourceRecord):
    source: Annotated[Text | None, Fact.FIXED, Fact.NOT_TAPED, Fact.PATH_OR_HUB_NAME]
    default_lr: Annotated[Positive | None, Fact.FIXED, Fact.NOT_TAPED, Fact.SAME_POINT, Added(2, old_value=None)]


class Eval(Section):
    count: Count
    tokens: Count
    tasks: Annotated[tuple[Text, ...], BeforeValidator(as_list), Fact.PATH_OR_TASK_NAME, Added(3, old_value=())]
    task_limit: Annotated[Count | None, Added(3, old_value=None)]
    fewshot: Annotated[Natural | None, Added(3, old_value=None)]


def is_task_file(task: object) -> bool:
    """Says whether an entry of `eval.tasks` is a path, and not the name of one of lm-eval's own tasks."""
    return "/" in str(task) or str(task).endswith((".yaml", ".yml"))


class Checkpoint(Section):
    every_seconds: NonNegative
    keep: Count
    keep_best: Annotated[Natural, Added(2, old_value=0)]
    milestone_tokens: Annotated[Count | None, Added(2, old_value=None)]
    anchors_dir: Annotated[
        Text | None, Fact.NEEDS_SYNCER, Fact.PER_ISLAND, Fact.NOT_TAPED, Fact.NOT_REPORTED, Added(2, old_value=None)
    ]
    update_log: Annotated[Share, Fact.NEEDS_SYNCER, Fact.NOT_TAPED, Added(2, old_value=0.3)]


MAX_STREAMS = 32


class Network(Section):
    host: Text
    port: Annotated[Integer, Field(ge=0, le=65535)]
    advertise: Text | None
    certificate: Annotated[Text | None, Fact.PATH]
    key: Annotated[Text | None, Fact.PATH]
    authority: Annotated[Text | None, Fact.PATH]
    streams: Annotated[
        Annotated[Count, Field(le=MAX_STREAMS)] | Literal["auto"],
        either(f"must be auto, or a whole number from 1 to {MAX_STREAMS}"),
        Fact.PER_ISLAND,
        Fact.NEEDS_SYNCER,
        Added(2, old_value="auto"),
    ]

    @property
    def listens_everywhere(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def of_shard(self, index: int) -> "Network":
        """Returns the settings for one shard. Shards take the ports after the coordinator's, or else any free one."""
        port = self.port + 1 + index if self.port else 0
        return self.model_copy(update={"port": port})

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
    id: Annotated[
        Annotated[Text, matching(r"[^\s:;,#?/']*", "must have no space, and none of : ; , # ? / '")] | None,
        Fact.NOT_REPORTED,
    ]
    alert_seconds: Positive


WITHHELD = "withheld"  # stands for `alerts.url` wherever a spec is stored or shown


def _webhook(url: str | None) -> str | None:
    """Checks the URL of a webhook. An empty one is none, since templated environments leave variables empty."""
    url = (url or "").strip()
    if url and not re.fullmatch(rf"{WITHHELD}|https?://[^\s/?#]+\S*", url):
        raise ValueError("must be a URL that begins with https:// or http://")
    return url or None


class Alerts(Section):
    url: Annotated[str | None, AfterValidator(_webhook), Field(repr=False)]

    @property
    def known_url(self) -> str | None:
        """The URL, unless it is among secrets that this process cannot read."""
        return None if self.url == WITHHELD else self.url


class Profile(Section):
    first_step: Count | None
    steps: Count


class Assumptions(Section):
    """The `plan` section: the figures that a plan assumes."""

    mfu: Annotated[Number, Field(gt=0, le=1)]
    merge_rate: Positive
    start_seconds: NonNegative
    restart_seconds: Annotated[NonNegative | None, Added(2, old_value=None)]
    must_fit: bool
    window_bytes: Annotated[Count | None, Added(2, old_value=None)]
    storage_price_per_gb_month: Annotated[NonNegative | None, Added(2, old_value=None)]
    soft_delete_days: Annotated[NonNegative | None, Added(2, old_value=None)]


class Simulation(Section):
    chips: Count | None
    islands: Count | None
    slice_chips: Count | None
    step_seconds: Positive | None
    jitter: Annotated[Number, Field(ge=0, le=0.3)]
    latency_seconds: NonNegative | None
    chip_mtbf_days: Positive | None
    elastic: bool
    recovery: Literal["restart", "pause"]
    restart_seconds: NonNegative | None
    reconfigure_seconds: NonNegative | None
    repair_seconds: Positive
    repair_shape: Annotated[Number, Field(ge=0.1)]
    repair_exponent: Annotated[Number, Field(ge=0.1, le=100)]
    crash_hours: Annotated[Positive | None, Added(2, old_value=None)]
    preempt_hours: Positive | None
    absent_seconds: Positive
    straggle_hours: Positive | None
    straggle_seconds: Positive
    hours: Positive | None
    detail: Literal["auto", "membership", "protocol"]
    tape: bool


class Model(Section):
    """The `model` section. Every further key is a field of the architecture that `_target_` names."""

    model_config = ConfigDict(extra="allow")

    target: Annotated[str, AfterValidator(_importable)] = Field(alias="_target_")
    name: Text

    @property
    def settings(self) -> dict[str, Any]:
        """The keys that are passed to the architecture."""
        return dict(self.model_extra or {})

    def architecture(self) -> Architecture:
        return _validator_of(self.target).validate_python(self.settings)


class Stragglers(Section):
    action: Literal["auto", "none", "report", "exclude", "reassign", "replace"]
    rule: Literal["mad", "sigma"]
    deviations: NonNegative
    slowdown: Annotated[Number, Field(gt=1)]
    escalate_seconds: NonNegative
    cooldown_seconds: NonNegative
    max_replacements: Natural
    check_at_start: Annotated[bool, Not(Fact.NEEDS_SYNCER)]


class Failure(Section):
    on_fault: Literal["continue", "stop"]
    quorum: Annotated[Count, Fact.NEEDS_SYNCER]
    standby: Annotated[Natural, Fact.NEEDS_SYNCER]
    syncer: Annotated[Literal["restart", "promote", "stop"], Fact.NEEDS_SYNCER]
    max_restarts: Natural
    backoff_seconds: NonNegative
    shrink_seconds: Annotated[NonNegative | None, Fact.NEEDS_SYNCER]
    startup_seconds: Positive
    gather_seconds: Annotated[NonNegative, Fact.NEEDS_SYNCER]
    heartbeat_seconds: Positive
    progress_seconds: Positive
    claim_seconds: Annotated[Number, Field(ge=1)]
    outage_seconds: Positive
    max_unsynced_periods: Annotated[Decided[Annotated[Integer, Field(ge=2)]], Fact.NEEDS_SYNCER]
    max_update_ratio: Annotated[Positive, Fact.NEEDS_SYNCER]
    max_resets: Annotated[Natural, Fact.NEEDS_SYNCER]
    max_loss_rise: Annotated[Positive | None, Added(2, old_value=None)]
    max_rollbacks: Annotated[Natural, Added(2, old_value=0)]
    warmup_steps: Annotated[Natural, Fact.NEEDS_SYNCER]
    stragglers: Annotated[Stragglers, Fact.NEEDS_SYNCER]


CorruptionKind = Literal["scale", "negate", "scramble", "noise"]
FaultKind = Literal[
    "kill",
    "preempt",
    "freeze",
    "slow",
    "cut",
    "mute",
    "lose_host",
    "slow_compute",
    "slow_input",
    "slow_link",
    CorruptionKind,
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
    factor: Positive | None = None


class Chaos(Section):
    faults: tuple[Fault, ...]
    every_seconds: Positive | None
    seconds: Positive
    slowdown: Annotated[Number, Field(gt=1)]
    jitter: Annotated[Number, Field(ge=0, le=0.3)]
