"""What a run sends over its links, and how long that takes beside its steps: one model for each kind of method."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.machine import usable_cores
from diloco_cli.plan import memory
from diloco_cli.plan.schema import Fragments, LinkPlan, ShardPlan
from diloco_cli.protocol.actions import LinkTimes
from diloco_cli.protocol.link_schedule import LinkSchedule, period_for
from diloco_cli.spec.algorithm import Method
from diloco_cli.spec.hardware import GIB, TCP_WINDOW_BYTES
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import MAX_SHARDS, SYNCER, DeclaredLink, Fleet, Pool
from diloco_cli.transport.sizes import Sizes
from diloco_cli.transport.striping import stream_count

GIGABIT_BYTES = 1e9 / 8
_OUTER_STEP_COST = 9  # in contributions


class Traffic:
    """Of `method=data_parallel`, which is also the baseline of the others: an all-reduce in every step."""

    _way_out = "Use DiLoCo"

    def __init__(self, spec: RunSpec, layout: Layout, step_times: Mapping[str, float]) -> None:
        """`step_times` is by pool."""
        self.spec = spec
        self.layout = layout
        self.step_times = step_times
        self.parameters = sum(layout.parameters)
        self.islands = spec.declared_islands
        self.fleet = spec.topology if isinstance(spec.topology, Fleet) else None
        self.step_seconds = max(step_times.values())  # of the island that sets the pace
        self.gbps_per_island = self.ring_gbps(self.islands)
        self.sizes = Sizes(0, 0, 0, 0)
        self.fragments = Fragments(0, 0, 0, 0)
        self.merge_seconds = 0.0
        self.syncer_bytes = 0
        self.restart_seconds = (
            spec.plan.start_seconds if spec.plan.restart_seconds is None else spec.plan.restart_seconds
        )
        self.assumptions = [
            "Data-parallel all-reduces float32 gradients within each step, in a ring that crosses each link once "
            "and has no latency."
        ]

    @property
    def overlap_seconds(self) -> float:
        return self.step_seconds * self.spec.method.overlap_steps

    @property
    def period_steps(self) -> float:
        return self.spec.method.period

    @property
    def islands_per_round(self) -> int:
        return self.islands

    @property
    def exposed_seconds(self) -> float:
        """What each step waits for the network, on average."""
        return max(0.0, max(link.round_seconds for link in self.links()) - self.step_seconds)

    def seconds_per_step(self, pool: str) -> float:
        return self.step_seconds + self.exposed_seconds

    def ring_gbps(self, members: int) -> float:
        """To all-reduce float32 gradients within one step."""
        return 2 * (members - 1) / members * 4 * self.parameters / GIGABIT_BYTES / self.step_seconds

    def links(self) -> list[LinkPlan]:
        islands = Counter[DeclaredLink]()
        for name, pool in self.spec.pools.items():
            islands[self.spec.link_of(name)] += pool.count
        ring = self.ring_gbps(len(islands) if len(islands) > 1 else self.islands)
        return [self._link(link, count, ring) for link, count in islands.items()]

    def shards(self) -> ShardPlan | None:
        return None

    def replay_share(self, link: LinkPlan) -> float:
        """For each second that an island was away, the seconds in which it catches up from its own anchors."""
        return math.inf

    def is_away(self, pool: Pool) -> bool:
        """From the syncer, and so from the run's directory."""
        return pool.region not in (None, self.spec.syncer_region)

    def cross_region_bytes(self, steps: float) -> int:
        return int(2 * (len({pool.region for pool in self.spec.pools.values()}) - 1) * 4 * self.parameters * steps)

    def warnings(self) -> Iterator[str]:
        for link in self.links():
            problem = self._problem_of(link)
            if problem:
                where = "The syncer's network card" if link.name == SYNCER else f"The link of {link.name}"
                yield f"{where} cannot hide a round: {problem}."

    def transfer_seconds(self, link: LinkPlan) -> float:
        """For one payload in one direction, while all the link's islands send theirs."""
        gbps = min((link.gbps or math.inf) / link.islands, link.island_gbps or math.inf)
        return self.sizes.encoded / GIGABIT_BYTES / gbps

    def _problem_of(self, link: LinkPlan) -> str | None:
        if not link.gbps or link.needed_gbps <= link.gbps:
            return None
        problem = f"it has {link.gbps:g} Gbit/s, and the run needs {link.needed_gbps:.3g} there"
        return f"{problem}. {self._cost(link)} {self._way_out}"

    def _cost(self, link: LinkPlan | None = None) -> str:
        return "Steps will wait."

    def _link(self, link: DeclaredLink, islands: int, ring: float) -> LinkPlan:
        seconds = ring / link.gbps * self.step_seconds if link.gbps else 0.0
        return LinkPlan(link.name, islands, link.gbps, ring, ring, seconds, None, link.rtt_ms)


class SynchronousTraffic(Traffic):
    """Fragments go to the syncer and back, and steps wait for a round that is late."""

    _way_out = "Raise method.period or the batch size, or compress more"

    def __init__(self, spec: RunSpec, layout: Layout, step_times: Mapping[str, float]) -> None:
        super().__init__(spec, layout, step_times)
        self.step_seconds = self._pace(sorted(step_times[each.pool] for each in spec.islands[: spec.active_slots]))
        self.sizes = Sizes.of(Payloads.of(spec, layout))
        count = self.sizes.fragments
        encoded = self.sizes.encoded
        exact = self.sizes.exact
        self.fragments = Fragments(
            count, max(layout.parameters), self.parameters / count, encoded, self.sizes.contribution, self.sizes.update
        )
        self._interval_seconds = self.step_seconds * spec.method.period / count
        self.gbps_per_island = encoded / GIGABIT_BYTES / self._interval_seconds
        self._window_bytes = spec.plan.window_bytes or TCP_WINDOW_BYTES
        self._shards = spec.topology.syncer_shards
        declared_cores = self.fleet and self.fleet.syncer_cores
        self._cores = declared_cores * self._shards if declared_cores else usable_cores()
        self._memory_bytes = GIB * ((self.fleet and self.fleet.syncer_memory_gib) or math.inf)
        shaped_gbps = spec.topology.syncer_mbps and spec.topology.syncer_mbps / 1e3
        self._card_gbps = shaped_gbps or (self.fleet.syncer_gbps if self.fleet else None)  # of one shard
        self.merge_seconds = (self.islands + _OUTER_STEP_COST) * layout.size / (spec.plan.merge_rate * self._cores)
        self.syncer_bytes = memory.syncer_bytes(spec, exact, self.sizes.update)
        self.assumptions += [
            f"Each of the syncer's {self._cores} cores merges {spec.plan.merge_rate:.2g} values a second "
            f"(plan.merge_rate). The outer step costs as much as {_OUTER_STEP_COST} contributions.",
            f"A replacement starts in {spec.plan.start_seconds:g} s (plan.start_seconds), and then gets an exact "
            "copy over what the rounds leave of its link. Reading the checkpoint at the same time is not counted.",
            f"An island that crashes starts again on its hosts in {self.restart_seconds:g} s (plan.restart_seconds), "
            "and replays the updates that it missed.",
        ]
        if any(link.rtt_ms for link in self.links()):
            self.assumptions.append(
                f"A TCP connection moves {self._window_bytes / 1e6:.2g} MB in a round trip (plan.window_bytes), "
                "and loses no packets."
            )

    @property
    def _merge_allowance(self) -> float:
        return min(self.overlap_seconds, self._interval_seconds)

    @property
    def _is_merge_slow(self) -> bool:
        return 0 < self._merge_allowance < self.merge_seconds

    @property
    def exposed_seconds(self) -> float:
        slowest = max(link.round_seconds for link in self.links())
        method = self.spec.method
        busiest = max(self.transfer_seconds(link) for link in self.links()) / self._interval_seconds
        late = (slowest - self.overlap_seconds) * min(
            method.fragments / method.period, 1 / max(1, method.overlap_steps)
        )
        return max(0.0, late, (busiest - 1) * self.step_seconds)

    def links(self) -> list[LinkPlan]:
        card = self._card_gbps and self._card_gbps * self._shards
        return super().links() + (
            [self._link(DeclaredLink(SYNCER, card, card, None), self.islands, 0.0)] if card else []
        )

    def shards(self) -> ShardPlan:
        def is_enough(count: int) -> bool:
            fleet = self.fleet
            share = self._shards / count
            merging = self.merge_seconds * share if fleet and fleet.syncer_cores else 0
            fits = self._shard_bytes(count) <= self._memory_bytes and needed / count <= (self._card_gbps or math.inf)
            return fits and merging <= (self._merge_allowance or math.inf)

        needed = self.islands * self.gbps_per_island
        advised = next(filter(is_enough, range(1, MAX_SHARDS + 1)), MAX_SHARDS)
        return ShardPlan(self._shards, self._shard_bytes(self._shards), needed / self._shards, advised)

    def _shard_bytes(self, count: int) -> int:
        return memory.shard_bytes(self.spec, self.sizes.exact, self.sizes.update, count)

    def replay_share(self, link: LinkPlan) -> float:
        """Rounds go on while it replays, so it gains on them only by what they leave of the link."""
        spare = self._spare_gbps(link.gbps, link.islands, link.island_gbps)
        is_possible = spare > 0 and self.spec.checkpoint.anchors_dir and self.sizes.bounds.updates_worth_replaying
        return self.gbps_per_island * self.sizes.update / self.sizes.encoded / spare if is_possible else math.inf

    def _spare_gbps(self, shared: float | None, islands: int, alone: float | None) -> float:
        """That the rounds leave for one island's catching up."""
        return min((shared or math.inf) - islands * self.gbps_per_island, (alone or math.inf) - self.gbps_per_island)

    def cross_region_bytes(self, steps: float) -> int:
        rounds = steps * self.spec.method.fragments / self.period_steps
        away = sum(pool.count for pool in self.spec.pools.values() if self.is_away(pool))
        return int(away * (self.sizes.contribution + self.sizes.update) * rounds)

    def warnings(self) -> Iterator[str]:
        if self._is_merge_slow:
            yield (
                f"The syncer cannot hide a round: a merge takes {self.merge_seconds:.2g} s on {self._cores} cores, "
                f"and a step {self.step_seconds:.2g} s. {self._cost()} Give it more cores, or raise method.period."
            )
        shards = self.shards()
        if shards.bytes > self._memory_bytes:
            yield (
                f"The syncer does not fit: a machine needs up to {shards.bytes / GIB:.0f} GiB, and has "
                f"{self._memory_bytes / GIB:g}. Use topology.syncer_shards={shards.advised}."
            )
        yield from super().warnings()

    def _pace(self, fastest_first: list[float]) -> float:
        return fastest_first[-1]

    def _problem_of(self, link: LinkPlan) -> str | None:
        too_narrow = super()._problem_of(link)
        if too_narrow:
            return too_narrow
        if link.island_gbps and link.island_gbps < self.gbps_per_island:
            return (
                f"at a round trip of {link.rtt_ms:g} ms, network.streams={self.spec.network.streams} carries "
                f"{link.island_gbps:.3g} Gbit/s, and an island needs {self.gbps_per_island:.3g}. {self._cost(link)} "
                "Use more streams or larger socket buffers, raise method.period, or compress more"
            )
        return None if self._is_merge_slow else self._lateness(link)

    def _lateness(self, link: LinkPlan) -> str | None:
        if not 0 < self.overlap_seconds < link.round_seconds:
            return None
        return (
            f"one takes {link.round_seconds:.2g} s, and method.overlap={self.spec.method.overlap} allows "
            f"{self.overlap_seconds:.2g} s. {self._cost(link)} {self._longer_overlap(link)}, or compress more"
        )

    def _longer_overlap(self, link: LinkPlan) -> str:
        return f"Raise method.overlap to {math.ceil(link.round_seconds / self.step_seconds)}"

    def _link(self, link: DeclaredLink, islands: int, ring: float) -> LinkPlan:
        rate = link.gbps or math.inf
        needed = islands * self.gbps_per_island
        round_trip = (link.rtt_ms or 0) / 1e3
        hosts = (each.shape.hosts for each in self.spec.islands if self.spec.link_of(each.pool) == link)
        ways = max(self._shards, min(hosts, default=1))  # pairs of a host and a shard, each with streams of its own
        share_gbps = link.island_gbps and link.island_gbps / ways
        streams = ways * stream_count(self.spec.network, round_trip, -(-self.sizes.encoded // ways), share_gbps)
        of_streams = streams * self._window_bytes / round_trip / GIGABIT_BYTES if round_trip else math.inf
        alone = min(of_streams, link.island_gbps or math.inf)
        spare = self._spare_gbps(link.gbps, islands, alone)
        copy = 4 * self.parameters / GIGABIT_BYTES / spare if spare > 0 else None
        rejoin = None if copy is None else self.spec.plan.start_seconds + copy
        both_ways = self.sizes.contribution + self.sizes.update
        seconds = round_trip + both_ways / GIGABIT_BYTES / min(rate / islands, alone) + self.merge_seconds
        plan = link.name, islands, link.gbps, needed, ring, seconds, rejoin, link.rtt_ms
        whole = LinkPlan(*plan, None if link.name == SYNCER else streams, alone if alone < math.inf else None)
        replay = copy and min(copy, self.replay_share(whole) * self.restart_seconds)
        return replace(whole, replay_seconds=replay)


class DecoupledTraffic(SynchronousTraffic):
    """The same messages, but no step waits for them. An island that is late for a round loses that work instead."""

    exposed_seconds = 0.0

    @property
    def islands_per_round(self) -> int:
        late = sum(link.islands for link in self.links() if not self._keeps_up(link))
        return max(self.spec.failure.quorum, self.islands - late)

    def seconds_per_step(self, pool: str) -> float:
        return self.step_times[pool]

    def _pace(self, fastest_first: list[float]) -> float:
        return fastest_first[self.spec.failure.quorum - 1]

    def _times(self, link: LinkPlan) -> LinkTimes:
        return LinkTimes((link.rtt_ms or 0) / 1e3, *[self.transfer_seconds(link)] * 2)

    def _keeps_up(self, link: LinkPlan) -> bool:
        period = self.spec.method.period * self.step_seconds
        return period_for(self.spec.method, self._times(link)) <= period and not self._is_grace_too_short

    @property
    def _is_grace_too_short(self) -> bool:
        """It is what the quickest answer leaves of the overlap, and islands answer up to a step apart."""
        quickest = min(self._times(link).answer for link in self.links() if link.name != SYNCER)
        spare = max(1, self.spec.method.overlap_steps - 1) * self.step_seconds
        return self.islands > self.spec.failure.quorum and quickest > spare

    def _cost(self, link: LinkPlan | None = None) -> str:
        return "Rounds will be late, or go without some islands."

    def _lateness(self, link: LinkPlan) -> str | None:
        problem = super()._lateness(link)
        if problem or not self._is_grace_too_short:
            return problem
        return (
            f"one takes {link.round_seconds:.2g} s, and what is left of method.overlap={self.spec.method.overlap} is "
            f"too short to wait for every island. {self._cost(link)} {self._longer_overlap(link)}"
        )

    def _longer_overlap(self, link: LinkPlan) -> str:
        return "Use method.overlap=auto"


class LinkFollowingTraffic(DecoupledTraffic):
    """Under `method.overlap=auto`."""

    @functools.cached_property
    def _schedule(self) -> LinkSchedule:
        links = self.links()
        card = max((self.transfer_seconds(link) for link in links if link.name == SYNCER), default=0.0)
        times = [
            LinkTimes(self._times(link).round_trip, *[max(card, self.transfer_seconds(link))] * 2)
            for link in links
            for _ in range(link.islands if link.name != SYNCER else 0)
        ]
        return LinkSchedule.of(self.spec.method, self.spec.failure, self.step_seconds, times)

    @property
    def overlap_seconds(self) -> float:
        slowest = max(link.round_seconds for link in self.links() if self._keeps_up(link))
        return slowest + self.spec.method.overlap_steps * self.step_seconds

    @property
    def period_steps(self) -> float:
        return round(self._schedule.period / self.step_seconds, 1)

    def _keeps_up(self, link: LinkPlan) -> bool:
        return period_for(self.spec.method, self._times(link)) <= self._schedule.longest_period

    def _cost(self, link: LinkPlan | None = None) -> str:
        if link and self._keeps_up(link):
            return f"The period will stretch to {self.period_steps:.0f} steps."
        return super()._cost()

    def _lateness(self, link: LinkPlan) -> str | None:
        if period_for(self.spec.method, self._times(link)) <= self.spec.method.period * self.step_seconds:
            return None
        return f"one takes {link.round_seconds:.2g} s. {self._cost(link)} {self._way_out}"


def traffic_model(method: Method) -> type[Traffic]:
    if method.is_synchronous:
        return SynchronousTraffic if method.has_syncer else Traffic
    return LinkFollowingTraffic if method.follows_links else DecoupledTraffic
