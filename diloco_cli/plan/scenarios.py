"""From a spec and its plan's times to what the simulator takes."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from diloco_cli.plan.schema import LinkPlan
from diloco_cli.plan.traffic import Traffic
from diloco_cli.simulate.incidents import DAY_SECONDS
from diloco_cli.simulate.membership_level import MembershipSimulation
from diloco_cli.simulate.scenario import IslandHardware, Scenario
from diloco_cli.spec.hardware import GIGABIT_BYTES
from diloco_cli.spec.platforms import Virtual
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Fleet, IslandSpec

_FAILURES_FOR_A_MEAN = 3000
_USUAL_ROUND_TRIP = 0.04  # seconds


def with_simulated_islands(spec: RunSpec) -> RunSpec:
    """Returns the spec with as many islands as `simulate.islands` asks for, all like those of the first pool."""
    count = spec.simulate.islands
    if not count:
        return spec
    if not isinstance(spec.topology, Fleet):
        return spec.with_values("topology", count=count)
    name, pool = next(iter(spec.pools.items()))
    return spec.with_values("topology", pools={name: pool.model_copy(update={"count": count})})


def scenario(traffic: Traffic) -> Scenario:
    """Returns the run's islands, links and recovery times, as the simulator takes them."""
    spec = traffic.spec
    links = {link.name: link for link in traffic.links()}
    units = tuple(
        _hardware(traffic, island, links[spec.link_of(island.pool).name], slowdown)
        for island, slowdown in zip(spec.islands, _slowdowns(spec), strict=False)
    )

    settings = spec.simulate
    if settings.restart_seconds is not None:
        restart = restart_in_place = settings.restart_seconds
    elif isinstance(spec.platform, Virtual):
        restart = restart_in_place = spec.platform.restart_seconds
    else:
        slowest_base = max(link.base_seconds for link in links.values())
        restart = spec.failure.heartbeat_seconds + spec.plan.start_seconds + slowest_base
        restart_in_place = traffic.restart_seconds

    is_stretched = traffic.period_steps > spec.method.period
    stretched_interval = traffic.period_steps * traffic.step_seconds / spec.method.fragments if is_stretched else 0
    transfers = map(traffic.transfer_seconds, links.values())
    return Scenario(
        spec,
        units,
        traffic.sizes,
        merge_seconds=traffic.merge_seconds,
        round_seconds=max(traffic.merge_seconds, *transfers, stretched_interval),
        exposed_seconds=traffic.exposed_seconds,
        restart_seconds=restart,
        restart_in_place_seconds=restart_in_place,
        reconfigure_seconds=restart if settings.reconfigure_seconds is None else settings.reconfigure_seconds,
    )


def _hardware(traffic: Traffic, island: IslandSpec, link: LinkPlan, slowdown: float) -> IslandHardware:
    spec = traffic.spec
    settings = spec.simulate
    sizes = traffic.sizes
    shape = island.shape
    chips = settings.chips / spec.active_slots if settings.chips else shape.chips
    if link.rejoin_seconds is None:  # the rounds leave no room, so a copy takes an island's even share from them
        copy_seconds = sizes.fragments * sizes.exact * traffic.transfer_seconds(link) / max(1, sizes.encoded)
    else:
        copy_seconds = link.rejoin_seconds - spec.plan.start_seconds - link.base_seconds
    # In a virtual run, a link that declares no round trip has none.
    rtt_ms = (link.rtt_ms or 0) if isinstance(spec.platform, Virtual) else link.rtt_ms
    return IslandHardware(
        island,
        chips,
        slices=math.ceil(chips / (settings.slice_chips or shape.slice.chips)),
        step_seconds=traffic.step_times[island.pool] * slowdown,
        step_tokens=shape.batch_size * spec.train.seq_len,
        link=link.name,
        bytes_per_second=(link.gbps or math.inf) * GIGABIT_BYTES,
        stream_bytes_per_second=(link.island_gbps or math.inf) * GIGABIT_BYTES,
        round_trip=_round_trip(settings.latency_seconds, rtt_ms),
        copy_seconds=copy_seconds,
        replay_share=traffic.replay_share(link),
    )


def _slowdowns(spec: RunSpec) -> Iterator[float]:
    """Yields each island's slowdown, and then 1 for ever."""
    listed = spec.platform.island_slowdowns
    if not spec.method.has_syncer:  # one data-parallel runtime goes at the pace of the slowest
        listed = (max(listed, default=1),)
    return itertools.chain(listed, itertools.repeat(1))


def _round_trip(latency_seconds: float | None, rtt_ms: float | None) -> float:
    """Returns a link's round trip in seconds: by `simulate.latency_seconds`, as declared, or else the usual one."""
    if latency_seconds is not None:
        return 2 * latency_seconds
    return _USUAL_ROUND_TRIP if rtt_ms is None else rtt_ms / 1e3


def as_data_parallel(original: Scenario, traffic: Traffic, is_elastic: bool) -> Scenario:
    """Returns the scenario in which the same chips form one runtime, at the pace of the slowest."""
    active = original.active
    spec = original.spec.with_budget_pinned()
    spec = spec.with_values("method", name="data_parallel").with_values("simulate", elastic=is_elastic)
    runtime = dataclasses.replace(
        active[0],
        chips=sum(unit.chips for unit in active),
        slices=sum(unit.slices for unit in active),
        step_seconds=max(unit.step_seconds for unit in active),
        step_tokens=sum(unit.step_tokens for unit in active),
        copy_seconds=0.0,
    )
    ring = Traffic(spec, traffic.layout, traffic.step_times)
    return dataclasses.replace(
        original, spec=spec, units=(runtime,), sizes=ring.sizes, exposed_seconds=ring.exposed_seconds
    )


def expected_goodput(original: Scenario) -> float:
    """Simulates the goodput over enough failures that the seed hardly matters."""
    settings = original.spec.simulate
    chips = sum(unit.chips for unit in original.active)
    # The mean seconds between two incidents of each kind, anywhere in the fleet.
    between_chip_failures = (settings.chip_mtbf_days or 365) * DAY_SECONDS / chips
    hours_per_island = settings.preempt_hours, settings.straggle_hours, settings.crash_hours
    between_others = [hours * 3600 / len(original.active) for hours in hours_per_island if hours]
    shortest = min([between_chip_failures, *between_others])
    longer = original.spec.with_values("simulate", hours=_FAILURES_FOR_A_MEAN * shortest / 3600)
    return MembershipSimulation.of(dataclasses.replace(original, spec=longer)).run().goodput
