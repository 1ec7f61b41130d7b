"""From a spec and its plan's times to what the simulator takes."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from diloco_cli.plan.traffic import GIGABIT_BYTES, Traffic
from diloco_cli.simulate.incidents import DAY_SECONDS
from diloco_cli.simulate.membership_level import MembershipSimulation
from diloco_cli.simulate.scenario import IslandHardware, Scenario
from diloco_cli.spec.platforms import Virtual
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Fleet

_FAILURES_FOR_A_MEAN = 3000
_USUAL_ROUND_TRIP = 0.04


def with_simulated_islands(spec: RunSpec) -> RunSpec:
    count = spec.simulate.islands
    if not count:
        return spec
    if not isinstance(spec.topology, Fleet):
        return spec.with_values("topology", count=count)
    name, pool = next(iter(spec.pools.items()))
    return spec.with_values("topology", pools={name: pool.model_copy(update={"count": count})})


def scenario(traffic: Traffic) -> Scenario:
    spec = traffic.spec
    settings = traffic.spec.simulate
    links = {link.name: link for link in traffic.links()}
    units = []
    sizes = traffic.sizes
    virtual = spec.platform if isinstance(spec.platform, Virtual) else None
    for island, slowdown in zip(spec.islands, _slowdowns(spec), strict=False):
        link = links[spec.link_of(island.pool).name]
        shape = island.shape
        chips = settings.chips / spec.active_slots if settings.chips else shape.chips
        if link.rejoin_seconds is None:  # the rounds leave no room, so a copy takes an island's even share from them
            copy_seconds = sizes.fragments * sizes.exact * traffic.transfer_seconds(link) / max(1, sizes.encoded)
        else:
            copy_seconds = link.rejoin_seconds - spec.plan.start_seconds
        units.append(
            IslandHardware(
                island,
                chips,
                slices=math.ceil(chips / (settings.slice_chips or shape.slice.chips)),
                step_seconds=traffic.step_times[island.pool] * slowdown,
                step_tokens=shape.batch_size * spec.train.seq_len,
                link=link.name,
                bytes_per_second=(link.gbps or math.inf) * GIGABIT_BYTES,
                stream_bytes_per_second=(link.island_gbps or math.inf) * GIGABIT_BYTES,
                round_trip=_round_trip(settings.latency_seconds, (link.rtt_ms or 0) if virtual else link.rtt_ms),
                copy_seconds=copy_seconds,
                replay_share=traffic.replay_share(link),
            )
        )
    usual = virtual.restart_seconds if virtual else spec.failure.heartbeat_seconds + spec.plan.start_seconds
    restart = usual if settings.restart_seconds is None else settings.restart_seconds
    in_place = traffic.restart_seconds if settings.restart_seconds is None and not virtual else restart
    reconfigure = restart if settings.reconfigure_seconds is None else settings.reconfigure_seconds
    stretched = traffic.period_steps * traffic.step_seconds / spec.method.fragments
    transfers = map(traffic.transfer_seconds, links.values())
    busiest = max(traffic.merge_seconds, *transfers, stretched if traffic.period_steps > spec.method.period else 0)
    return Scenario(
        spec,
        tuple(units),
        sizes,
        traffic.merge_seconds,
        busiest,
        traffic.exposed_seconds,
        restart,
        in_place,
        reconfigure,
    )


def _slowdowns(spec: RunSpec) -> Iterator[float]:
    """By island. One data-parallel runtime goes at the pace of the slowest."""
    listed = spec.platform.island_slowdowns
    return itertools.chain(listed if spec.method.has_syncer else [max(listed, default=1)], itertools.repeat(1))


def _round_trip(latency_seconds: float | None, rtt_ms: float | None) -> float:
    if latency_seconds is not None:
        return 2 * latency_seconds
    return _USUAL_ROUND_TRIP if rtt_ms is None else rtt_ms / 1e3


def as_data_parallel(of: Scenario, traffic: Traffic, is_elastic: bool) -> Scenario:
    """The same chips as one runtime, at the pace of the slowest."""
    active = of.active
    spec = of.spec.with_budget_pinned()
    spec = spec.with_values("method", name="data_parallel").with_values("simulate", elastic=is_elastic)
    whole = dataclasses.replace(
        active[0],
        chips=sum(unit.chips for unit in active),
        slices=sum(unit.slices for unit in active),
        step_seconds=max(unit.step_seconds for unit in active),
        step_tokens=sum(unit.step_tokens for unit in active),
        copy_seconds=0.0,
    )
    ring = Traffic(spec, traffic.layout, traffic.step_times)
    return dataclasses.replace(of, spec=spec, units=(whole,), sizes=ring.sizes, exposed_seconds=ring.exposed_seconds)


def expected_goodput(of: Scenario) -> float:
    """Over enough failures that the seed hardly matters."""
    settings = of.spec.simulate
    chips = sum(unit.chips for unit in of.active)
    means = settings.preempt_hours, settings.straggle_hours, settings.crash_hours
    intervals = (hours * 3600 / len(of.active) for hours in means if hours)
    between = min([(settings.chip_mtbf_days or 365) * DAY_SECONDS / chips, *intervals])
    longer = of.spec.with_values("simulate", hours=_FAILURES_FOR_A_MEAN * between / 3600)
    return MembershipSimulation.of(dataclasses.replace(of, spec=longer)).run().goodput
