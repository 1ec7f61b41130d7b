"""The machines of a run's syncer: how fast they merge and send, and how many of them the run needs."""

import math

from diloco_cli.machine import usable_cores
from diloco_cli.plan import memory
from diloco_cli.spec.algorithm import OUTER_STEP_COST
from diloco_cli.spec.hardware import GIB
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import MAX_SHARDS, Fleet


class SyncerMachines:
    """Holds what the topology declares of the machines of the syncer's shards. What it leaves out sets no limit."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        fleet = spec.topology if isinstance(spec.topology, Fleet) else None
        self._declared_cores = fleet.syncer_cores if fleet else None
        memory_gib = fleet.syncer_memory_gib if fleet else None
        self._card_gbps = spec.topology.syncer_card_gbps or math.inf
        self.count = spec.topology.syncer_shards
        self.memory_bytes = GIB * (memory_gib or math.inf)  # of each machine
        # These two are of all machines together. Undeclared cores are taken to be those of this machine.
        self.cores = self._declared_cores * self.count if self._declared_cores else usable_cores()
        self.gbps = self._card_gbps * self.count

    def merge_seconds(self, values: int) -> float:
        """Returns the time to merge so many values from each island, and to take the outer step."""
        spec = self._spec
        return (spec.declared_islands + OUTER_STEP_COST) * values / (spec.plan.merge_rate * self.cores)

    def fewest_needed(self, exact: int, update: int, gbps: float, merge_seconds: float, allowed_seconds: float) -> int:
        """Returns the fewest such machines that hold the model, carry `gbps` and merge within `allowed_seconds`.

        `exact` and `update` are the bytes of a fragment's payloads, and `merge_seconds` is on the present machines.
        """

        def is_enough(count: int) -> bool:
            seconds = merge_seconds * (self.count / count) if self._declared_cores else 0
            has_memory = memory.shard_bytes(self._spec, exact, update, count) <= self.memory_bytes
            has_bandwidth = gbps / count <= self._card_gbps
            return has_memory and has_bandwidth and seconds <= allowed_seconds

        return next(filter(is_enough, range(1, MAX_SHARDS + 1)), MAX_SHARDS)
