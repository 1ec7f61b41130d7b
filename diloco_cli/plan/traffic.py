"""What a run sends over its links, and how long that takes beside its steps.

These are the models of the methods whose steps wait. `decoupled_traffic` builds on them.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.integers import ceil_div
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.plan import memory
from diloco_cli.plan.schema import Fragments, LinkPlan, ShardPlan
from diloco_cli.plan.syncer_machines import SyncerMachines
from diloco_cli.spec.algorithm import OUTER_STEP_COST
from diloco_cli.spec.hardware import GIB, GIGABIT_BYTES, TCP_WINDOW_BYTES
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER, DeclaredLink, Fleet
from diloco_cli.spec.weights import FLOAT32_BYTES
from diloco_cli.transport.sizes import Sizes
from diloco_cli.transport.striping import stream_count
from diloco_cli.wording import size, span


class Traffic:
    """The traffic of `method=data_parallel`: an all-reduce in every step. It is also the other methods' baseline."""

    _way_out = "Use DiLoCo"  # the advice for a link that is too slow

    def __init__(self, spec: RunSpec, layout: Layout, step_times: Mapping[str, float]) -> None:
        """Takes the seconds of a step for each pool, as `step_times`."""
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
        """The time that a round may take without being noticed."""
        return self.step_seconds * self.spec.method.overlap_steps

    @property
    def period_steps(self) -> float:
        return self.spec.method.period

    @property
    def islands_per_round(self) -> int:
        return self.islands

    @property
    def exposed_seconds(self) -> float:
        """The time that each step waits for the network, on average."""
        slowest_round = max(link.round_seconds for link in self.links())
        return max(0.0, slowest_round - self.step_seconds)

    def seconds_per_step(self, pool: str) -> float:
        return self.step_seconds + self.exposed_seconds

    def steps_in(self, seconds: float) -> float:
        """Returns how many steps the island that sets the pace takes in that time."""
        return seconds / (self.step_seconds + self.exposed_seconds)

    def island_bytes(self, steps: float) -> tuple[float, float]:
        """Returns the bytes that an island sends to the syncer in that many steps, and those that it receives."""
        rounds = steps * self.sizes.fragments / self.period_steps
        return rounds * self.sizes.contribution, rounds * self.sizes.update

    def ring_gbps(self, members: int) -> float:
        """Returns the rate that each member of a ring needs, to all-reduce float32 gradients within one step."""
        return 2 * (members - 1) / members * FLOAT32_BYTES * self.parameters / GIGABIT_BYTES / self.step_seconds

    def links(self) -> list[LinkPlan]:
        """Returns a plan for each link that the pools declare."""
        islands_by_link = Counter[DeclaredLink]()
        for name, pool in self.spec.pools.items():
            islands_by_link[self.spec.link_of(name)] += pool.count
        ring_members = len(islands_by_link) if len(islands_by_link) > 1 else self.islands
        ring_gbps = self.ring_gbps(ring_members)
        return [self._link(link, islands, ring_gbps) for link, islands in islands_by_link.items()]

    def shards(self) -> ShardPlan | None:
        return None

    def replay_share(self, link: LinkPlan) -> float:
        """Returns the seconds in which an island catches up from its own anchors, for each second that it was away."""
        return math.inf

    def cross_region_bytes(self, steps: float) -> int:
        """Returns the bytes that training sends between regions in that many steps."""
        regions = len({pool.region for pool in self.spec.pools.values()})
        return int(2 * (regions - 1) * FLOAT32_BYTES * self.parameters * steps)

    def warnings(self) -> Iterator[str]:
        for link in self.links():
            problem = self._problem_of(link)
            if problem:
                where = "The syncer's network card" if link.name == SYNCER else f"The link of {link.name}"
                yield f"{where} cannot hide a round: {problem}."

    def transfer_seconds(self, link: LinkPlan) -> float:
        """Returns the time for one payload in one direction, while all the link's islands send theirs."""
        gbps = min((link.gbps or math.inf) / link.islands, link.island_gbps or math.inf)
        return self.sizes.encoded / GIGABIT_BYTES / gbps

    def _problem_of(self, link: LinkPlan) -> str | None:
        """Returns why the link cannot hide a round, with what follows and what to do, or None if it can."""
        if not link.gbps or link.needed_gbps <= link.gbps:
            return None
        problem = f"it has {link.gbps:g} Gbit/s, and the run needs {link.needed_gbps:.3g} there"
        return f"{problem}. {self._consequence(link)} {self._way_out}"

    def _consequence(self, link: LinkPlan | None = None) -> str:
        """Returns a sentence on what follows from a link, or a syncer, that is too slow."""
        return "Steps will wait."

    def _link(self, link: DeclaredLink, islands: int, ring_gbps: float) -> LinkPlan:
        seconds = ring_gbps / link.gbps * self.step_seconds if link.gbps else 0.0
        return LinkPlan(
            link.name,
            islands,
            link.gbps,
            needed_gbps=ring_gbps,
            data_parallel_gbps=ring_gbps,
            round_seconds=seconds,
            rejoin_seconds=None,
            rtt_ms=link.rtt_ms,
        )


class SynchronousTraffic(Traffic):
    """The traffic of fragments that go to the syncer and back, where steps wait for a round that is late."""

    _way_out = "Raise method.period or the batch size, or compress more"

    def __init__(self, spec: RunSpec, layout: Layout, step_times: Mapping[str, float]) -> None:
        super().__init__(spec, layout, step_times)
        active_islands = spec.islands[: spec.active_slots]
        self.step_seconds = self._pace(sorted(step_times[island.pool] for island in active_islands))
        self.sizes = Sizes.of(Payloads.of(spec, layout))
        self.fragments = Fragments(
            count=self.sizes.fragments,
            largest=max(layout.parameters),
            mean=self.parameters / self.sizes.fragments,
            encoded_bytes=self.sizes.encoded,
            contribution_bytes=self.sizes.contribution,
            update_bytes=self.sizes.update,
        )
        self._interval_seconds = self.step_seconds * spec.method.period / self.sizes.fragments  # between two rounds
        self.gbps_per_island = self.sizes.encoded / GIGABIT_BYTES / self._interval_seconds
        self._window_bytes = spec.plan.window_bytes or TCP_WINDOW_BYTES

        self._syncer = SyncerMachines(spec)
        self.merge_seconds = self._syncer.merge_seconds(layout.size)
        self.syncer_bytes = memory.syncer_bytes(spec, self.sizes.exact, self.sizes.update)
        # The islands of a local topology read it from this machine's disk.
        self._base_bytes = memory.initial_model_bytes(spec, spec.weights()) if self.fleet else 0
        self.assumptions += [
            f"Each of the syncer's {self._syncer.cores} cores merges {spec.plan.merge_rate:.2g} values a second "
            f"(plan.merge_rate). The outer step costs as much as {OUTER_STEP_COST} contributions.",
            f"A replacement starts in {spec.plan.start_seconds:g} s (plan.start_seconds), and then gets an exact "
            "copy over what the rounds leave of its link. Reading the checkpoint at the same time is not counted.",
            f"An island that crashes starts again on its hosts in {self.restart_seconds:g} s (plan.restart_seconds), "
            "and replays the updates that it missed.",
        ]
        slowest_base = max(link.base_seconds for link in self.links())
        if slowest_base:
            self.assumptions.append(
                f"A new island first fetches the {size(self._base_bytes)} of init.source over its link, in up to "
                f"{span(slowest_base)}. A rejoin counts that; the run's time leaves it out of the first start."
            )
        if any(link.rtt_ms for link in self.links()):
            self.assumptions.append(
                f"A TCP connection moves {self._window_bytes / 1e6:.2g} MB in a round trip (plan.window_bytes), "
                "and loses no packets."
            )

    @property
    def _merge_allowance(self) -> float:
        """The seconds that a merge may take without holding anything up."""
        return min(self.overlap_seconds, self._interval_seconds)

    @property
    def _is_merge_slow(self) -> bool:
        return 0 < self._merge_allowance < self.merge_seconds

    @property
    def exposed_seconds(self) -> float:
        """The time that each step waits on average, for rounds that are late or for a link that is overloaded."""
        method = self.spec.method
        slowest_round = max(link.round_seconds for link in self.links())
        waits_per_step = min(method.fragments / method.period, 1 / max(1, method.overlap_steps))
        for_late_rounds = (slowest_round - self.overlap_seconds) * waits_per_step
        highest_load = max(self.transfer_seconds(link) for link in self.links()) / self._interval_seconds
        for_overload = (highest_load - 1) * self.step_seconds
        return max(0.0, for_late_rounds, for_overload)

    def links(self) -> list[LinkPlan]:
        """Returns a plan for each link of the pools, and one for the syncer's network cards if their rate is known."""
        links = super().links()
        gbps = self._syncer.gbps
        if gbps < math.inf:
            cards = DeclaredLink(SYNCER, gbps, island_gbps=gbps, rtt_ms=None)
            links.append(self._link(cards, self.islands, ring_gbps=0.0))
        return links

    def shards(self) -> ShardPlan:
        """Returns what each of the syncer's shards needs, and the fewest shards that its machines allow."""
        count = self._syncer.count
        exact = self.sizes.exact
        update = self.sizes.update
        needed_gbps = self.islands * self.gbps_per_island
        allowed_seconds = self._merge_allowance or math.inf
        advised = self._syncer.fewest_needed(exact, update, needed_gbps, self.merge_seconds, allowed_seconds)
        return ShardPlan(count, memory.shard_bytes(self.spec, exact, update, count), needed_gbps / count, advised)

    def replay_share(self, link: LinkPlan) -> float:
        """Returns the seconds in which an island replays the updates of each second that it was away.

        Rounds go on while it replays, so it gains on them only by what they leave of the link.
        """
        spare = self._spare_gbps(link.gbps, link.islands, link.island_gbps)
        is_possible = spare > 0 and self.spec.checkpoint.anchors_dir and self.sizes.bounds.updates_worth_replaying
        if not is_possible:
            return math.inf
        update_gbps = self.gbps_per_island * self.sizes.update / self.sizes.encoded
        return update_gbps / spare

    def _spare_gbps(self, link_gbps: float | None, islands: int, island_gbps: float | None) -> float:
        """Returns the rate that the rounds leave for one island's catching up."""
        spare_on_link = (link_gbps or math.inf) - islands * self.gbps_per_island
        spare_of_island = (island_gbps or math.inf) - self.gbps_per_island
        return min(spare_on_link, spare_of_island)

    def cross_region_bytes(self, steps: float) -> int:
        return int(self.spec.islands_away * sum(self.island_bytes(steps)))

    def warnings(self) -> Iterator[str]:
        if self._is_merge_slow:
            yield (
                f"The syncer cannot hide a round: a merge takes {self.merge_seconds:.2g} s on {self._syncer.cores} "
                f"cores, and a step {self.step_seconds:.2g} s. {self._consequence()} "
                "Give it more cores, or raise method.period."
            )
        shards = self.shards()
        if shards.bytes > self._syncer.memory_bytes:
            yield (
                f"The syncer does not fit: a machine needs up to {shards.bytes / GIB:.0f} GiB, and has "
                f"{self._syncer.memory_bytes / GIB:g}. Use topology.syncer_shards={shards.advised}."
            )
        yield from super().warnings()

    def _pace(self, fastest_first: list[float]) -> float:
        """Returns the step time that sets the pace of the rounds, out of all the islands' step times."""
        return fastest_first[-1]

    def _problem_of(self, link: LinkPlan) -> str | None:
        too_narrow = super()._problem_of(link)
        if too_narrow:
            return too_narrow
        if link.island_gbps and link.island_gbps < self.gbps_per_island:
            return (
                f"at a round trip of {link.rtt_ms:g} ms, network.streams={self.spec.network.streams} carries "
                f"{link.island_gbps:.3g} Gbit/s, and an island needs {self.gbps_per_island:.3g}. "
                f"{self._consequence(link)} "
                "Use more streams or larger socket buffers, raise method.period, or compress more"
            )
        return None if self._is_merge_slow else self._lateness(link)

    def _lateness(self, link: LinkPlan) -> str | None:
        """Returns the problem of a link on which a round takes too long, or None if it is in time."""
        if not 0 < self.overlap_seconds < link.round_seconds:
            return None
        return (
            f"one takes {link.round_seconds:.2g} s, and method.overlap={self.spec.method.overlap} allows "
            f"{self.overlap_seconds:.2g} s. {self._consequence(link)} {self._longer_overlap(link)}, or compress more"
        )

    def _longer_overlap(self, link: LinkPlan) -> str:
        """Returns the advice that gives a round on this link enough time."""
        return f"Raise method.overlap to {math.ceil(link.round_seconds / self.step_seconds)}"

    def _link(self, link: DeclaredLink, islands: int, ring_gbps: float) -> LinkPlan:
        round_trip = (link.rtt_ms or 0) / 1e3
        streams = self._streams(link, round_trip)
        streams_gbps = streams * self._window_bytes / round_trip / GIGABIT_BYTES if round_trip else math.inf
        alone_gbps = min(streams_gbps, link.island_gbps or math.inf)  # for an island that has the link to itself

        shared_gbps = min((link.gbps or math.inf) / islands, alone_gbps)
        bytes_both_ways = self.sizes.contribution + self.sizes.update
        round_seconds = round_trip + bytes_both_ways / GIGABIT_BYTES / shared_gbps + self.merge_seconds

        spare_gbps = self._spare_gbps(link.gbps, islands, alone_gbps)
        copy_seconds = FLOAT32_BYTES * self.parameters / GIGABIT_BYTES / spare_gbps if spare_gbps > 0 else None
        base_seconds = self._base_bytes / GIGABIT_BYTES / spare_gbps if spare_gbps > 0 else 0.0
        plan = LinkPlan(
            link.name,
            islands,
            link.gbps,
            needed_gbps=islands * self.gbps_per_island,
            data_parallel_gbps=ring_gbps,
            round_seconds=round_seconds,
            rejoin_seconds=None if copy_seconds is None else self.spec.plan.start_seconds + base_seconds + copy_seconds,
            rtt_ms=link.rtt_ms,
            streams=None if link.name == SYNCER else streams,
            island_gbps=alone_gbps if alone_gbps < math.inf else None,
            base_seconds=base_seconds,
        )
        replay_seconds = copy_seconds and min(copy_seconds, self.replay_share(plan) * self.restart_seconds)
        return replace(plan, replay_seconds=replay_seconds)

    def _streams(self, link: DeclaredLink, round_trip: float) -> int:
        """Returns the number of data streams that each island on the link has."""
        host_counts = (island.shape.hosts for island in self.spec.islands if self.spec.link_of(island.pool) == link)
        # A pair is a host and a shard, and has streams of its own.
        pairs = max(self._syncer.count, min(host_counts, default=1))
        pair_gbps = link.island_gbps and link.island_gbps / pairs
        pair_bytes = ceil_div(self.sizes.encoded, pairs)
        return pairs * stream_count(self.spec.network, round_trip, pair_bytes, pair_gbps)
