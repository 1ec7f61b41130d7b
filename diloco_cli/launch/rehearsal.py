"""`+rehearse`: a small copy of a run that this machine can hold, and a record of what was shrunk."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from diloco_cli.machine import usable_cores
from diloco_cli.spec.architecture import MESH_AXES
from diloco_cli.spec.checks.validation import validate, validate_section
from diloco_cli.spec.keys import Count, NonNegative, Section
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import Model
from diloco_cli.spec.topology import SYNCER, Mesh, Pool, Shape, divisors, shard_name
from diloco_cli.store.files.location import is_url

_BYTES_PER_PROCESS = 800 * 2**20
_PROCESSES_PER_CORE = 4


class Rehearsal(Section):
    """The `rehearse` section of the config: what replaces the run's model, data and platform, and upper limits."""

    model: dict[str, Any]
    model_with_experts: dict[str, Any] | None = None
    data: dict[str, Any]
    platform: dict[str, Any]
    islands: Count | None
    axis_size: Count
    hosts: Count
    batch_size: Count
    microbatches: Count
    seq_len: Count
    tokens: Count
    eval_count: Count
    eval_tokens: Count
    checkpoint_seconds: NonNegative


def rehearse(spec: RunSpec, settings: object) -> RunSpec:
    """Returns the spec shrunk to the limits in `settings`. Its `run.shrunk` lists what has changed."""
    limits = validate_section("rehearse", Rehearsal, settings)
    stand_in = limits.model
    if spec.has_experts and limits.model_with_experts:
        stand_in = limits.model_with_experts
    config = spec.model_dump(mode="json") | {"model": stand_in, "data": limits.data, "platform": limits.platform}

    model = validate_section("rehearse.model", Model, stand_in)
    pools = {name: _small_pool(spec, pool, model, limits) for name, pool in spec.pools.items()}
    pools = _fewer_islands(spec, pools, limits)
    config["topology"] = _topology_of(spec, pools)

    seq_len = min(spec.train.seq_len, limits.seq_len)
    tokens = _small_budget(spec, pools, seq_len, limits)
    config["train"] |= {"tokens": tokens, "steps": None, "epochs": None, "seq_len": seq_len, "attention": "auto"}
    config["train"]["max_cost"] = None  # its devices have no price
    config["eval"] = {
        "count": min(spec.eval.count, limits.eval_count),
        "tokens": min(spec.eval.tokens, limits.eval_tokens),
    }
    config["checkpoint"]["every_seconds"] = min(spec.checkpoint.every_seconds, limits.checkpoint_seconds)

    # Nothing may depend on another machine, or on a trained model.
    config["checkpoint"]["anchors_dir"] = spec.checkpoint.anchors_dir and "auto"
    config["network"] = dict.fromkeys(config["network"])
    config["network"] |= {"host": "127.0.0.1", "port": 0, "streams": spec.network.streams}
    config["init"]["source"] = None
    config["adapter"] = {"name": "none"}
    config["objective"] = {"name": "next_token"}
    if is_url(spec.run.dir or ""):
        config["run"]["dir"] = None

    # Faults may name islands that are gone, so the config is first validated without them, to learn what is left.
    faults = config["chaos"]["faults"]
    config["chaos"]["faults"] = []
    hosts = {island.name: island.shape.hosts for island in validate(config).islands}
    config["chaos"]["faults"] = [_aimed_again(fault, hosts) for fault in faults]

    small = validate(config)
    return small.with_values("run", shrunk=tuple(_changes(spec, small)))


def _topology_of(spec: RunSpec, pools: dict[str, Pool]) -> dict[str, Any]:
    """Returns the config of a fleet of these pools, with the run's own shaping of links and at most two shards."""
    return {
        "name": "fleet",
        "syncer_region": None,
        "syncer_cores": None,
        "syncer_gbps": None,
        **spec.topology.model_dump(include={"link_rtt_ms", "link_mbps", "syncer_mbps"}),
        "syncer_shards": min(2, spec.topology.syncer_shards),
        "pools": {name: pool.model_dump() for name, pool in pools.items()},
    }


def _small_budget(spec: RunSpec, pools: dict[str, Pool], seq_len: int, limits: Rehearsal) -> int:
    """Returns the tokens to train on: the limit, or the run's own budget if that is known to be less."""
    if spec.train.steps:
        tokens_per_step = seq_len * sum(pool.count * (pool.batch_size or 0) for pool in pools.values())
        declared = spec.train.steps * tokens_per_step
    elif spec.is_budget_known:
        declared = spec.budget
    else:
        return limits.tokens
    return min(limits.tokens, declared or limits.tokens)


def _small_pool(spec: RunSpec, pool: Pool, model: Model, limits: Rehearsal) -> Pool:
    """Returns a pool of fake CPU devices that keeps as much of the mesh as the limits and the small `model` allow."""
    shape = spec.shape_of(pool)
    logical_sizes = model.architecture().axis_sizes()
    batch_size = min(shape.batch_size, limits.batch_size)
    batch_per_device = batch_size
    mesh_sizes: dict[str, int] = {}
    for axis, size in shape.mesh.sizes.items():
        # The size of a mesh axis has to divide everything that the axis splits.
        split_sizes = [count for logical, count in logical_sizes.items() if axis in MESH_AXES.get(logical, ())]
        splits_batch = axis in MESH_AXES["sequences"]
        if splits_batch:
            split_sizes.append(batch_per_device)
        if axis == "context":
            split_sizes = [logical_sizes.get("embed", 0) // mesh_sizes["fsdp"], min(spec.train.seq_len, limits.seq_len)]
        mesh_sizes[axis] = _largest_divisor(math.gcd(*split_sizes), min(size, limits.axis_size))
        if splits_batch:
            batch_per_device //= mesh_sizes[axis]

    devices = Mesh(**mesh_sizes).fixed_devices
    return Pool.model_validate(
        {
            "count": pool.count,
            "accelerator": f"cpu-{devices}",
            "hosts": _largest_divisor(devices, min(shape.hosts, limits.hosts)),
            "mesh": mesh_sizes,
            "batch_size": batch_size,
            "microbatches": _largest_divisor(batch_per_device, min(shape.microbatches, limits.microbatches)),
        }
    )


def _largest_divisor(number: int, limit: int) -> int:
    """Returns the largest divisor of `number` up to `limit`. Everything divides zero, which gives the limit itself."""
    return max(divisor for divisor in divisors(number or limit) if divisor <= limit)


def _fewer_islands(spec: RunSpec, pools: dict[str, Pool], limits: Rehearsal) -> dict[str, Pool]:
    """Returns the pools with only as many islands as this machine has room for, but no fewer than a quorum.

    The largest pools give theirs up first, so that every kind of island stays for as long as possible.
    """
    processes_by_cores = _PROCESSES_PER_CORE * usable_cores()
    processes_by_memory = psutil.virtual_memory().available // _BYTES_PER_PROCESS - 1
    processes = min(processes_by_cores, processes_by_memory)
    room = limits.islands or max(2, processes // limits.hosts - spec.failure.standby)

    counts = {name: pool.count for name, pool in pools.items()}
    while sum(counts.values()) > max(room, spec.failure.quorum):
        largest = max(reversed(counts), key=lambda name: counts[name])  # of equal pools, the last
        counts[largest] -= 1
    return {name: pools[name].model_copy(update={"count": count}) for name, count in counts.items() if count}


def _aimed_again(fault: dict[str, Any], hosts: dict[str, int]) -> dict[str, Any]:
    """Returns the fault aimed at a target and a host that are still there. `hosts` has each island's number of them."""
    target = fault["target"]
    if target.startswith("shard-"):
        target = shard_name(1)
    elif target not in (*hosts, SYNCER):
        target = "island"  # any of them

    host_count = hosts.get(target, min(hosts.values()))
    is_host_there = (fault["host"] or 0) < host_count
    aimed = fault | {"target": target, "host": fault["host"] if is_host_there else None}
    if fault["kind"] == "lose_host" and host_count == 1:
        aimed |= {"kind": "kill", "seconds": None}
    return aimed


def _changes(before: RunSpec, after: RunSpec) -> Iterator[str]:
    """Yields a line for each setting that the rehearsal has changed."""
    old = _outline(before)
    new = _outline(after)
    for setting in old:
        if old[setting] != new[setting]:
            yield f"{setting}: {old[setting]} -> {new[setting]}"
    if before.chaos != after.chaos:
        yield "chaos: faults are aimed at the islands and hosts that are left"


def _outline(spec: RunSpec) -> dict[str, object]:
    """Returns the settings that a rehearsal may change, by the names under which they are shown."""
    shapes = [spec.shape_of(pool) for pool in spec.pools.values()]

    def of_all_pools(describe: Callable[[Shape], object]) -> str:
        return " and ".join(dict.fromkeys(str(describe(shape)) for shape in shapes))

    keys = "train.seq_len", "train.attention", "eval.count", "eval.tokens", "checkpoint.every_seconds", "network.host"
    return {
        "model": spec.model.name,
        "init.source": spec.init.source or "the seed",
        "adapter": spec.adapter.name,
        "objective": spec.objective.name,
        "data": spec.data.name,
        "platform": spec.platform.name,
        "islands": spec.declared_islands,
        "devices": of_all_pools(lambda shape: f"{shape.devices} {shape.chip.name}"),
        "hosts": of_all_pools(lambda shape: shape.hosts),
        "mesh": of_all_pools(lambda shape: shape.mesh),
        "batch size": of_all_pools(lambda shape: shape.batch_size),
        "microbatches": of_all_pools(lambda shape: shape.microbatches),
        "budget": f"{spec.budget:,} tokens" if spec.is_budget_known else f"{spec.train.epochs:g} epochs",
        "run.dir": spec.run.dir or "a new folder under runs/",
    } | {key: spec.flattened()[key] for key in keys}
