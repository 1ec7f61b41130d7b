"""A run's islands: the pools that a user declares, and the shape of an island that follows from each."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from diloco_cli.spec.architecture import MESH_AXES
from diloco_cli.spec.hardware import Chip, Gpu, Slice
from diloco_cli.spec.keys import (
    Added,
    Count,
    Fact,
    Integer,
    NonNegative,
    Not,
    Positive,
    Section,
    Text,
    either,
    is_auto,
    matching,
)
from diloco_cli.wording import one_of

MAX_SHARDS = 64
SYNCER = "syncer"  # the name of its role


def shard_name(index: int) -> str:
    return f"shard-{index}"


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _axis_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("must be 1 or more, or -1 to take the devices that are left")
    return size


AxisSize = Annotated[Integer, AfterValidator(_axis_size)]


class Mesh(Section):
    """The size of each axis of a mesh, from the outermost. `architecture.MESH_AXES` says what each one splits."""

    data: AxisSize
    expert: Annotated[AxisSize, Added(2, old_value=1)]
    fsdp: AxisSize
    context: Annotated[AxisSize, Added(3, old_value=1)]
    tensor: AxisSize

    def __str__(self) -> str:
        return ", ".join(f"{axis} {size}" for axis, size in self.shown.items())

    @classmethod
    def of(cls, **sizes: int) -> Self:
        """Returns a mesh with these sizes, and a size of one for each axis that is left out."""
        return cls(**dict.fromkeys(cls.model_fields, 1) | sizes)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self)

    @property
    def shown(self) -> dict[str, int]:
        """The sizes for messages and JSON, which have the expert and context axes only where they are used."""
        return {axis: size for axis, size in self if axis not in ("expert", "context") or size != 1}

    @property
    def fixed_devices(self) -> int:
        """The product of the axes whose size is given."""
        return math.prod(size for size in self.sizes.values() if size != -1)

    @property
    def batch_shards(self) -> int:
        """The number of parts that the mesh splits a batch's sequences into."""
        return math.prod(self.sizes[axis] for axis in MESH_AXES["sequences"])

    @property
    def column_shards(self) -> int:
        """The number of parts that the mesh splits a weight into along the model's width."""
        return math.prod(self.sizes[axis] for axis in MESH_AXES["embed"])

    def filled(self, devices: int) -> Self:
        """Returns the mesh over that many devices: an axis of -1 takes those that the other axes leave."""
        rest = devices // self.fixed_devices
        return self.model_copy(update={axis: rest for axis, size in self.sizes.items() if size == -1})

    def repeated(self, times: int) -> Self:
        return self.model_copy(update={"data": self.data * times})


def _axis(name: str) -> str:
    if name not in Mesh.model_fields:
        raise ValueError(f"must be {one_of(Mesh.model_fields)}")
    return name


def _accelerator(name: str, earlier: ValidationInfo) -> str:
    """Checks a pool's accelerator, and returns its standard spelling.

    The check is skipped if the pool's `gpu` is not among the earlier fields, since that has then failed its own.
    """
    return str(Slice.named(name, earlier.data["gpu"])) if "gpu" in earlier.data else name


# [USER@]HOST[:PORT]. ssh would take a leading dash for an option, and hands names to a shell in a ProxyCommand.
DESTINATION = r"(\w[\w.@+-]*@)?(\w[\w.-]*|\[[0-9A-Fa-f:]+\])(:\d{1,5})?"
NO_DESTINATION = "must be [USER@]HOST[:PORT], or a Host of your SSH config"
Destination = Annotated[str, matching(DESTINATION, NO_DESTINATION)]
HostsOfPool = Annotated[
    Count | tuple[Destination, ...],
    either("must be a number, or a list of machines, each [USER@]HOST[:PORT] or a Host of your SSH config"),
]


ComputeDtype = Literal["auto", "float32", "bfloat16"]
Remat = Literal["auto", "none", "projections", "full"]
CountOrAuto = Annotated[Count | Literal["auto"], either("must be auto, or a whole number from 1 up")]
Switch = Annotated[bool | Literal["auto"], either("must be auto, true or false")]
# The keys of `train` that a pool may set for itself. They are also fields of a `Shape`.
OWN_TRAIN_KEYS = "batch_size", "microbatches", "compute_dtype", "remat", "max_logits", "offload_anchors"


class Pool(Section):
    """A group of equal islands in one place.

    It is written like an entry of a list, so what is left out has its default here.
    """

    count: Count
    gpu: Gpu | None = None
    accelerator: Annotated[str, AfterValidator(_accelerator)]
    slices: Count = 1
    hosts: HostsOfPool | None = None
    region: Text | None = None
    link_gbps: Positive | None = None
    rtt_ms: NonNegative | None = None
    mesh: dict[Annotated[str, AfterValidator(_axis)], AxisSize] = Field(default_factory=dict)
    batch_size: Count | None = None
    microbatches: CountOrAuto | None = None
    compute_dtype: Annotated[ComputeDtype | None, Added(3, old_value=None)] = None
    remat: Annotated[Remat | None, Added(3, old_value=None)] = None
    max_logits: Annotated[CountOrAuto | None, Added(3, old_value=None)] = None
    offload_anchors: Annotated[Switch | None, Added(3, old_value=None)] = None
    price_per_hour: NonNegative | None = None
    egress_price_per_gb: NonNegative | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_island_for_each_machine(cls, values: Any) -> Any:
        """Makes `count` default to the number of machines, where `hosts` lists them."""
        if isinstance(values, dict) and isinstance(values.get("hosts"), list | tuple):
            return {"count": max(1, len(values["hosts"]))} | values
        return values

    @property
    def slice(self) -> Slice:
        return Slice.named(self.accelerator, self.gpu)

    @property
    def machines(self) -> tuple[str, ...]:
        """The machines that its islands run on, with platform=ssh."""
        return self.hosts if isinstance(self.hosts, tuple) else ()

    @property
    def hosts_per_slice(self) -> int:
        return self.hosts if isinstance(self.hosts, int) else self.slice.hosts


class _Topology(Section):
    syncer_shards: Annotated[
        Count, Field(le=MAX_SHARDS), Not(Fact.PER_ISLAND), Fact.SHARED, Fact.NEEDS_SYNCER, Added(2, old_value=1)
    ]
    link_rtt_ms: Annotated[NonNegative | None, Fact.NEEDS_SYNCER, Added(2, old_value=None)]
    link_mbps: Annotated[Positive | None, Fact.NEEDS_SYNCER, Added(2, old_value=None)]
    syncer_mbps: Annotated[Positive | None, Fact.NEEDS_SYNCER, Added(2, old_value=None)]

    @property
    def shapes_links(self) -> bool:
        """Whether the links are to be slowed down on purpose."""
        return bool(self.link_rtt_ms or self.link_mbps or self.syncer_mbps)

    @property
    def syncer_card_gbps(self) -> float | None:
        """The rate of the network card of each of the syncer's shards, as it is shaped or declared."""
        return self.syncer_mbps / 1e3 if self.syncer_mbps else None


class LocalTopology(_Topology):
    name: Literal["local"]
    count: Count
    devices: Count | None
    hosts: Count


class Fleet(_Topology):
    name: Literal["fleet"]
    pools: Annotated[dict[Text, Pool], Field(min_length=1)]
    syncer_region: Text | None
    syncer_cores: Count | None
    syncer_memory_gib: Annotated[Positive | None, Added(2, old_value=None)]
    syncer_gbps: Positive | None
    syncer_price_per_hour: Annotated[NonNegative | None, Added(2, old_value=None)]
    syncer_egress_price_per_gb: Annotated[NonNegative | None, Added(2, old_value=None)]

    @property
    def syncer_card_gbps(self) -> float | None:
        return super().syncer_card_gbps or self.syncer_gbps


Topology = LocalTopology | Fleet


class DeclaredLink(NamedTuple):
    """An island's way to the syncer, according to the spec."""

    name: str  # of the region or pool whose islands share it
    gbps: float | None  # each way, for all of them together
    island_gbps: float | None  # for one of them alone
    rtt_ms: float | None


@dataclass(frozen=True)
class Shape:
    """All that an island's compiled programs depend on, beyond the run's shared settings.

    The last four fields are `auto` only while a config is being composed, until `plan.choices` has settled them.
    """

    slice: Slice
    slices: int
    hosts: int
    mesh: Mesh
    batch_size: int
    microbatches: int
    compute_dtype: str
    remat: str
    max_logits: int
    offload_anchors: bool

    @property
    def chip(self) -> Chip:
        return self.slice.chip

    @property
    def devices(self) -> int:
        return self.mesh.fixed_devices

    @property
    def chips(self) -> int:
        return self.slice.chips * self.slices

    @property
    def devices_per_host(self) -> int:
        return self.devices // self.hosts

    def with_fewest_microbatches(self) -> "Shape":
        """Returns the shape with one microbatch in place of `auto`, for the checks that come before that is settled."""
        return dataclasses.replace(self, microbatches=1) if is_auto(self.microbatches) else self

    @property
    def sequences_per_device(self) -> int:
        """The number of sequences that a device works on at once, whole or in part."""
        return self.batch_size // self.microbatches // self.mesh.batch_shards

    def tokens_per_device(self, seq_len: int) -> int:
        return self.sequences_per_device * seq_len // self.mesh.context

    @property
    def across_slices(self) -> dict[str, int]:
        """The factor of each mesh axis's size that spans slices. Data goes first, and tensor only if it must."""
        slices_left = self.slices
        factors = {}
        for axis, size in self.mesh.sizes.items():
            factors[axis] = math.gcd(size, slices_left)
            slices_left //= factors[axis]
        return factors

    @property
    def hosts_that_stand_together(self) -> int:
        """The number of hosts that are lost together. A TPU slice cannot run without any one of its hosts."""
        return self.hosts // self.slices if self.chip.platform == "tpu" else 1

    def repeated(self, times: int) -> Self:
        """Returns the shape of that many such islands as one runtime, whose data axis spans them."""
        return dataclasses.replace(
            self,
            slices=self.slices * times,
            hosts=self.hosts * times,
            mesh=self.mesh.repeated(times),
            batch_size=self.batch_size * times,
        )

    def on(self, hosts: int) -> Self | None:
        """Returns the shape on fewer hosts, with the same work for each device, or None if no mesh fits them."""
        batch_shards, left_over = divmod(self.mesh.batch_shards * hosts, self.hosts)
        if left_over or not hosts or hosts % self.hosts_that_stand_together:
            return None
        expert = math.gcd(self.mesh.expert, batch_shards)
        fsdp = math.gcd(self.mesh.fsdp, batch_shards // expert)
        mesh = self.mesh.model_copy(update={"data": batch_shards // expert // fsdp, "expert": expert, "fsdp": fsdp})
        slices = math.gcd(self.slices, hosts) if self.chip.platform == "cpu" else self.slices * hosts // self.hosts
        batch_size = self.batch_size * hosts // self.hosts
        return dataclasses.replace(self, slices=slices, hosts=hosts, mesh=mesh, batch_size=batch_size)


@dataclass(frozen=True)
class IslandSpec:
    name: str
    shape: Shape
    pool: str
    extra: bool = False  # added to the live run by `diloco join`
