"""What a run sends over its links, and how long that takes beside its steps."""

import math
from collections import Counter
from dataclasses import dataclass

from diloco_cli.plan.schema import LinkPlan
from diloco_cli.spec.hardware import usable_cores
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Fleet

GIGABIT_BYTES = 1e9 / 8
OUTER_STEP_COST = 9  # in contributions


@dataclass(frozen=True)
class Traffic:
    spec: RunSpec
    parameters: int
    fragment_values: int
    encoded_bytes: int
    step_seconds: float  # of the island that sets the pace of rounds

    @property
    def islands(self) -> int:
        return sum(pool.count for pool in self.spec.pools.values())

    @property
    def syncer_cores(self) -> int:
        declared = self.spec.topology.syncer_cores if isinstance(self.spec.topology, Fleet) else None
        return declared or usable_cores()

    @property
    def merge_seconds(self) -> float:
        values = (self.islands + OUTER_STEP_COST) * self.fragment_values
        return values / (self.spec.plan.merge_rate * self.syncer_cores)

    @property
    def interval_seconds(self) -> float:
        """From one round to the next."""
        return self.step_seconds * self.spec.method.period / self.spec.method.fragments

    @property
    def overlap_seconds(self) -> float:
        return self.step_seconds * self.spec.method.overlap

    @property
    def gbps_per_island(self) -> float:
        if not self.spec.method.has_syncer:
            return self.ring_gbps(self.islands)
        return self.encoded_bytes / GIGABIT_BYTES / self.interval_seconds

    def ring_gbps(self, members: int) -> float:
        """To all-reduce float32 gradients within one step."""
        return 2 * (members - 1) / members * 4 * self.parameters / GIGABIT_BYTES / self.step_seconds

    def links(self) -> list[LinkPlan]:
        islands, rates = Counter[str](), {}
        for name, pool in self.spec.pools.items():
            islands[pool.region or name] += pool.count
            rates[pool.region or name] = pool.link_gbps
        ring = self.ring_gbps(len(islands) if len(islands) > 1 else self.islands)
        if not self.spec.method.has_syncer:
            seconds = {name: ring / rate * self.step_seconds if rate else 0.0 for name, rate in rates.items()}
            return [LinkPlan(name, islands[name], rates[name], ring, ring, seconds[name], None) for name in islands]
        links = [self._link(name, count, rates[name], ring) for name, count in islands.items()]
        if isinstance(self.spec.topology, Fleet) and self.spec.topology.syncer_gbps:
            links.append(self._link("syncer", self.islands, self.spec.topology.syncer_gbps, 0.0))
        return links

    @property
    def exposed_seconds(self) -> float:
        """What each step waits for the network, on average."""
        slowest, method = max(link.round_seconds for link in self.links()), self.spec.method
        if not method.has_syncer:
            return max(0.0, slowest - self.step_seconds)
        if not method.is_synchronous:
            return 0.0
        busiest = max(link.needed_gbps / (link.gbps or math.inf) for link in self.links())
        late = (slowest - self.overlap_seconds) * min(method.fragments / method.period, 1 / max(1, method.overlap))
        return max(0.0, late, (busiest - 1) * self.step_seconds)

    def cross_region_bytes(self, steps: float) -> int:
        pools = self.spec.pools.values()
        if not self.spec.method.has_syncer:
            return int(2 * (len({pool.region for pool in pools}) - 1) * 4 * self.parameters * steps)
        rounds = steps * self.spec.method.fragments / self.spec.method.period
        away = sum(pool.count for pool in pools if pool.region not in (None, self.spec.syncer_region))
        return int(away * 2 * self.encoded_bytes * rounds)

    def _link(self, name: str, islands: int, gbps: float | None, data_parallel_gbps: float) -> LinkPlan:
        rate, needed = gbps or math.inf, islands * self.gbps_per_island
        one_way = islands * self.encoded_bytes / GIGABIT_BYTES / rate
        # An exact copy gets what the rounds leave of the link.
        copy = 4 * self.parameters / GIGABIT_BYTES / (rate - needed) if rate > needed else None
        rejoin = None if copy is None else self.spec.plan.start_seconds + copy
        return LinkPlan(name, islands, gbps, needed, data_parallel_gbps, 2 * one_way + self.merge_seconds, rejoin)
