"""What a run sends over its links, and how long that takes beside its steps: one model for each kind of method."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from diloco_cli.algorithm.codecs import CODECS
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.plan.schema import Fragments, LinkPlan
from diloco_cli.spec.hardware import usable_cores
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Fleet
from diloco_cli.transport.framing import Sizes

GIGABIT_BYTES = 1e9 / 8
_OUTER_STEP_COST = 9  # in contributions
_SYNCER_BASE_BYTES = 600 * 10**6


class Traffic:
    """Of `method=data_parallel`, which is also the baseline of the others: an all-reduce in every step."""

    _cost, _way_out = "Steps will wait.", "Use DiLoCo"

    def __init__(self, spec: RunSpec, layout: Layout, step_times: Mapping[str, float]) -> None:
        """`step_times` is by pool."""
        self.spec, self.layout, self.step_times, self.parameters = spec, layout, step_times, sum(layout.parameters)
        self.islands = sum(pool.count for pool in spec.pools.values())
        self.step_seconds = max(step_times.values())  # of the island that sets the pace
        self.gbps_per_island = self.ring_gbps(self.islands)
        self.sizes, self.fragments = Sizes(0, 0, 0), Fragments(0, 0, 0, 0)
        self.merge_seconds, self.syncer_bytes = 0.0, 0
        self.assumptions = [
            "Data-parallel all-reduces float32 gradients within each step, in a ring that crosses each link once."
        ]

    @property
    def overlap_seconds(self) -> float:
        return self.step_seconds * self.spec.method.overlap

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
        islands, rates = Counter[str](), {}
        for name, pool in self.spec.pools.items():
            islands[pool.region or name] += pool.count
            rates[pool.region or name] = pool.link_gbps
        ring = self.ring_gbps(len(islands) if len(islands) > 1 else self.islands)
        return [self._link(name, count, rates[name], ring) for name, count in islands.items()]

    def cross_region_bytes(self, steps: float) -> int:
        return int(2 * (len({pool.region for pool in self.spec.pools.values()}) - 1) * 4 * self.parameters * steps)

    def warnings(self) -> Iterator[str]:
        for link in self.links():
            if link.gbps and (problem := self._problem_of(link, link.gbps)):
                where = "The syncer's network card" if link.name == "syncer" else f"The link of {link.name}"
                yield f"{where} cannot hide a round: {problem}."

    def _problem_of(self, link: LinkPlan, gbps: float) -> str | None:
        problem = f"it has {gbps:g} Gbit/s, and the run needs {link.needed_gbps:.3g} there"
        return f"{problem}. {self._cost} {self._way_out}" if link.needed_gbps > gbps else None

    def _link(self, name: str, islands: int, gbps: float | None, ring: float) -> LinkPlan:
        return LinkPlan(name, islands, gbps, ring, ring, ring / gbps * self.step_seconds if gbps else 0.0, None)


class SynchronousTraffic(Traffic):
    """Fragments go to the syncer and back, and steps wait for a round that is late."""

    _way_out = "Raise method.period or the batch size, or compress more"

    def __init__(self, spec: RunSpec, layout: Layout, step_times: Mapping[str, float]) -> None:
        super().__init__(spec, layout, step_times)
        self.step_seconds = self._pace(sorted(step_times[each.pool] for each in spec.islands[: spec.active_slots]))
        self.sizes = Sizes.of(layout, CODECS[spec.compression.codec])
        count, encoded, exact = self.sizes.fragments, self.sizes.encoded, self.sizes.exact
        self.fragments = Fragments(count, max(layout.parameters), self.parameters / count, encoded)
        interval_seconds = self.step_seconds * spec.method.period / count
        self.gbps_per_island = encoded / GIGABIT_BYTES / interval_seconds
        self._cores = (spec.topology.syncer_cores if isinstance(spec.topology, Fleet) else None) or usable_cores()
        self.merge_seconds = (self.islands + _OUTER_STEP_COST) * layout.size / (spec.plan.merge_rate * self._cores)
        self._is_merge_slow = 0 < min(self.overlap_seconds, interval_seconds) < self.merge_seconds
        # The model, momentum and rounding error; a cycle of updates; and the rounds that are being merged.
        payloads = min(exact // 3, encoded) * count + encoded * spec.active_slots * 2
        self.syncer_bytes = _SYNCER_BASE_BYTES + 3 * exact * (count + 1) + payloads
        self.assumptions += [
            f"Each of the syncer's {self._cores} cores merges {spec.plan.merge_rate:.2g} values a second "
            f"(plan.merge_rate). The outer step costs as much as {_OUTER_STEP_COST} contributions.",
            f"A replacement starts in {spec.plan.start_seconds:g} s (plan.start_seconds), and then gets an exact "
            "copy over what the rounds leave of its link.",
        ]

    @property
    def exposed_seconds(self) -> float:
        slowest, method = max(link.round_seconds for link in self.links()), self.spec.method
        busiest = max(link.needed_gbps / (link.gbps or math.inf) for link in self.links())
        late = (slowest - self.overlap_seconds) * min(method.fragments / method.period, 1 / max(1, method.overlap))
        return max(0.0, late, (busiest - 1) * self.step_seconds)

    def links(self) -> list[LinkPlan]:
        card = self.spec.topology.syncer_gbps if isinstance(self.spec.topology, Fleet) else None
        return super().links() + ([self._link("syncer", self.islands, card, 0.0)] if card else [])

    def cross_region_bytes(self, steps: float) -> int:
        rounds = steps * self.spec.method.fragments / self.spec.method.period
        away = sum(
            pool.count for pool in self.spec.pools.values() if pool.region not in (None, self.spec.syncer_region)
        )
        return int(away * 2 * self.sizes.encoded * rounds)

    def warnings(self) -> Iterator[str]:
        if self._is_merge_slow:
            yield (
                f"The syncer cannot hide a round: a merge takes {self.merge_seconds:.2g} s on {self._cores} cores, "
                f"and a step {self.step_seconds:.2g} s. {self._cost} Give it more cores, or raise method.period."
            )
        yield from super().warnings()

    def _pace(self, fastest_first: list[float]) -> float:
        return fastest_first[-1]

    def _problem_of(self, link: LinkPlan, gbps: float) -> str | None:
        if link.needed_gbps > gbps or self._is_merge_slow or not 0 < self.overlap_seconds < link.round_seconds:
            return super()._problem_of(link, gbps)
        return (
            f"one takes {link.round_seconds:.2g} s, and method.overlap={self.spec.method.overlap} allows "
            f"{self.overlap_seconds:.2g} s. {self._cost} Raise method.overlap to "
            f"{math.ceil(link.round_seconds / self.step_seconds)}, or compress more"
        )

    def _link(self, name: str, islands: int, gbps: float | None, ring: float) -> LinkPlan:
        rate, needed = gbps or math.inf, islands * self.gbps_per_island
        one_way = islands * self.sizes.encoded / GIGABIT_BYTES / rate
        # An exact copy gets what the rounds leave of the link.
        copy = 4 * self.parameters / GIGABIT_BYTES / (rate - needed) if rate > needed else None
        rejoin = None if copy is None else self.spec.plan.start_seconds + copy
        return LinkPlan(name, islands, gbps, needed, ring, 2 * one_way + self.merge_seconds, rejoin)


class DecoupledTraffic(SynchronousTraffic):
    """The same messages, but no step waits for them."""

    _cost, exposed_seconds = "Rounds will be late, or go without some islands.", 0.0

    def seconds_per_step(self, pool: str) -> float:
        return self.step_times[pool]

    def _pace(self, fastest_first: list[float]) -> float:
        return fastest_first[self.spec.failure.quorum - 1]


TRAFFIC_MODELS = {
    "decoupled": DecoupledTraffic,
    "streaming": SynchronousTraffic,
    "diloco": SynchronousTraffic,
    "data_parallel": Traffic,
}
