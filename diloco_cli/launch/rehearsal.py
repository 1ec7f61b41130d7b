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
    limits = validate_section("rehearse", Rehearsal, settings)
    stand_in = (spec.has_experts and limits.model_with_experts) or limits.model
    config = spec.model_dump(mode="json") | {"model": stand_in, "data": limits.data, "platform": limits.platform}
    model = validate_section("rehearse.model", Model, stand_in)
    pools = {name: _small_pool(spec, pool, model, limits) for name, pool in spec.pools.items()}
    pools = _fewer_islands(spec, pools, limits)
    config["topology"] = {"name": "fleet", "syncer_region": None, "syncer_cores": None, "syncer_gbps": None}
    config["topology"] |= spec.topology.model_dump(include={"link_rtt_ms", "link_mbps", "syncer_mbps"})
    config["topology"]["syncer_shards"] = min(2, spec.topology.syncer_shards)
    config["topology"]["pools"] = {name: pool.model_dump() for name, pool in pools.items()}

    seq_len = min(spec.train.seq_len, limits.seq_len)
    per_step = seq_len * sum(pool.count * (pool.batch_size or 0) for pool in pools.values())
    declared = spec.train.steps * per_step if spec.train.steps else spec.budget if spec.is_budget_known else None
    tokens = min(limits.tokens, declared or limits.tokens)
    config["train"] |= {"tokens": tokens, "steps": None, "epochs": None, "seq_len": seq_len, "attention": "auto"}
    config["eval"] = {
        "count": min(spec.eval.count, limits.eval_count),
        "tokens": min(spec.eval.tokens, limits.eval_tokens),
    }
    config["checkpoint"]["every_seconds"] = min(spec.checkpoint.every_seconds, limits.checkpoint_seconds)
    config["checkpoint"]["anchors_dir"] = spec.checkpoint.anchors_dir and "auto"
    config["network"] = dict.fromkeys(config["network"]) | {
        "host": "127.0.0.1",
        "port": 0,
        "streams": spec.network.streams,
    }
    config["init"]["source"] = None
    config["adapter"] = {"name": "none"}
    if is_url(spec.run.dir or ""):
        config["run"]["dir"] = None

    faults = config["chaos"]["faults"]
    config["chaos"]["faults"] = []
    hosts = {island.name: island.shape.hosts for island in validate(config).islands}
    config["chaos"]["faults"] = [_aimed_again(fault, hosts) for fault in faults]
    small = validate(config)
    return small.with_values("run", shrunk=tuple(_changes(spec, small)))


def _small_pool(spec: RunSpec, pool: Pool, model: Model, limits: Rehearsal) -> Pool:
    shape = spec.shape_of(pool)
    parts = model.architecture().axis_sizes()
    left = batch_size = min(shape.batch_size, limits.batch_size)
    sizes = {}
    for axis, size in shape.mesh.sizes.items():
        split = [count for logical, count in parts.items() if axis in MESH_AXES.get(logical, ())]
        splits_batch = axis in MESH_AXES["batch"]
        sizes[axis] = _largest_divisor(math.gcd(*split, left if splits_batch else 0), min(size, limits.axis_size))
        left //= sizes[axis] if splits_batch else 1
    devices = Mesh(**sizes).fixed_devices
    return Pool.model_validate(
        {
            "count": pool.count,
            "accelerator": f"cpu-{devices}",
            "hosts": _largest_divisor(devices, min(shape.hosts, limits.hosts)),
            "mesh": sizes,
            "batch_size": batch_size,
            "microbatches": _largest_divisor(left, min(shape.microbatches, limits.microbatches)),
        }
    )


def _largest_divisor(number: int, limit: int) -> int:
    return max(each for each in divisors(number or limit) if each <= limit)


def _fewer_islands(spec: RunSpec, pools: dict[str, Pool], limits: Rehearsal) -> dict[str, Pool]:
    """The largest pools give theirs up first, so that every kind of island stays for as long as possible."""
    processes = min(_PROCESSES_PER_CORE * usable_cores(), psutil.virtual_memory().available // _BYTES_PER_PROCESS - 1)
    room = limits.islands or max(2, processes // limits.hosts - spec.failure.standby)
    counts = {name: pool.count for name, pool in pools.items()}
    while sum(counts.values()) > max(room, spec.failure.quorum):
        counts[max(reversed(counts), key=counts.__getitem__)] -= 1
    return {name: pools[name].model_copy(update={"count": count}) for name, count in counts.items() if count}


def _aimed_again(fault: dict[str, Any], hosts: dict[str, int]) -> dict[str, Any]:
    """At an island and a host that are still there."""
    target = fault["target"] if fault["target"] in (*hosts, SYNCER) else "island"
    target = shard_name(1) if fault["target"].startswith("shard-") else target
    count = hosts.get(target, min(hosts.values()))
    fault = fault | {"target": target, "host": fault["host"] if (fault["host"] or 0) < count else None}
    return fault | {"kind": "kill", "seconds": None} if fault["kind"] == "lose_host" and count == 1 else fault


def _changes(before: RunSpec, after: RunSpec) -> Iterator[str]:
    old, new = map(_outline, (before, after))
    yield from (f"{what}: {old[what]} -> {new[what]}" for what in old if old[what] != new[what])
    if before.chaos != after.chaos:
        yield "chaos: faults are aimed at the islands and hosts that are left"


def _outline(spec: RunSpec) -> dict[str, object]:
    shapes = [spec.shape_of(pool) for pool in spec.pools.values()]

    def each(describe: Callable[[Shape], object]) -> str:
        return " and ".join(dict.fromkeys(str(describe(shape)) for shape in shapes))

    keys = "train.seq_len", "train.attention", "eval.count", "eval.tokens", "checkpoint.every_seconds", "network.host"
    return {
        "model": spec.model.name,
        "init.source": spec.init.source or "the seed",
        "adapter": spec.adapter.name,
        "data": spec.data.name,
        "platform": spec.platform.name,
        "islands": spec.declared_islands,
        "devices": each(lambda shape: f"{shape.devices} {shape.chip.name}"),
        "hosts": each(lambda shape: shape.hosts),
        "mesh": each(lambda shape: shape.mesh),
        "batch size": each(lambda shape: shape.batch_size),
        "microbatches": each(lambda shape: shape.microbatches),
        "budget": f"{spec.budget:,} tokens" if spec.is_budget_known else f"{spec.train.epochs:g} epochs",
        "run.dir": spec.run.dir or "a new folder under runs/",
    } | {key: spec.flattened()[key] for key in keys}
