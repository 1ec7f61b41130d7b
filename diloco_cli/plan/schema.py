"""A plan, as `diloco plan --json` prints it. Sizes are in bytes, and rates in Gbit/s each way."""

import msgspec


class PoolPlan(msgspec.Struct, frozen=True):
    """The settings, step time and memory of each island in one pool."""

    name: str
    count: int
    accelerator: str
    slices: int
    hosts: int
    devices: int
    region: str | None
    mesh: dict[str, int]
    batch_size: int
    microbatches: int
    attention: str  # the kernel
    attention_note: str | None  # why a faster one does not apply
    compute_dtype: str
    remat: str
    max_logits: int
    offload_anchors: bool
    host_bytes: int  # what each host holds for its accelerators: a checkpoint's copy, and offloaded anchors
    step_seconds: float
    memory: dict[str, int]  # of one device, by kind
    bytes_per_device: int
    capacity_bytes: int
    fits: bool


class Fragments(msgspec.Struct, frozen=True):
    """The sizes of the model's fragments. All are zero for a run without a syncer."""

    count: int
    largest: int  # in parameters, as is the mean
    mean: float
    encoded_bytes: int  # the larger of the next two
    contribution_bytes: int = 0
    update_bytes: int = 0


class LinkPlan(msgspec.Struct, frozen=True):
    """The traffic on one link between some islands and the syncer."""

    name: str  # a region, a pool that has none, or "syncer" for its network card
    islands: int
    gbps: float | None  # None: no limit is declared
    needed_gbps: float  # on average
    data_parallel_gbps: float
    round_seconds: float  # up, merge and down; under data_parallel, the all-reduce
    rejoin_seconds: float | None  # None: no room is left on the link for a copy
    rtt_ms: float | None = None
    streams: int | None = None  # of each island
    island_gbps: float | None = None  # what one island reaches when it has the link to itself; None: no limit
    replay_seconds: float | None = None  # of transfer, for an island that restarts where it was; None as for a rejoin
    base_seconds: float = 0  # the part of a rejoin that fetches an adapter's base, or a reference


class SyncingPlan(msgspec.Struct, frozen=True):
    """What the period comes to over the whole run."""

    cycles: int
    bytes: int  # of all contributions and updates
    egress: float  # their price
    auto_period: int  # what `method.period=auto` stands for in this run, whether or not the run has it
    auto_reason: str


class ShardPlan(msgspec.Struct, frozen=True):
    """The needs of the syncer's shards."""

    count: int
    bytes: int  # of memory, for each, with its update log at its longest
    gbps: float  # what each carries on average
    advised: int  # the fewest whose memory, cores and network cards are enough


class CheckpointPlan(msgspec.Struct, frozen=True):
    """The number and size of the checkpoints, as far as they go to the run's directory."""

    count: int
    bytes: int  # of one
    gbps_per_island: float  # on average
    written_bytes: int  # over the whole run
    cross_region_bytes: int  # of those, from islands outside the syncer's region
    stored_bytes: int  # at most, at one time
    soft_deleted_bytes: int  # what a bucket keeps of deleted checkpoints, beside the stored ones


class Bill(msgspec.Struct, frozen=True):
    """The cost of a run, in the currency of the user's prices."""

    seconds: float
    compute: float
    egress: float
    storage: float
    total: float


class RunCost(Bill, frozen=True):
    """The run's bill, with that of data-parallel training on the same machines."""

    data_parallel: Bill


class Plan(msgspec.Struct, frozen=True):
    parameters: int
    budget: int  # tokens
    fits: bool
    pools: list[PoolPlan]
    fragments: Fragments
    syncer_bytes: int  # of all its processes together, while no island is away
    merge_seconds: float
    overlap_seconds: float  # how long a round may take without being noticed
    gbps_per_island: float
    data_parallel_gbps_per_island: float
    links: list[LinkPlan]
    seconds: float
    goodput: float  # expected, under the failures of the `simulate` section
    chip_hours: float
    cross_region_bytes: int
    assumptions: list[str]
    even_batch_sizes: dict[str, int]  # by pool, where others than the declared ones would even out step times
    warnings: list[str]
    remedies: list[str]  # one for each pool that does not fit
    period_steps: float = 0  # above method.period where the links stretch it
    islands_per_round: int = 0  # how many islands are sure to be in time
    trained_parameters: int = 0  # an adapter's, or all
    active_parameters: int = 0  # those that one token uses
    syncing: SyncingPlan | None = None
    shards: ShardPlan | None = None
    checkpoints: CheckpointPlan | None = None
    cost: RunCost | None = None  # None: the spec names no price
