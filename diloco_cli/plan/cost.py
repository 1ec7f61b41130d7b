"""What a run's checkpoints move and occupy, and what the run costs at the user's own prices."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from diloco_cli.plan import memory
from diloco_cli.plan.schema import Bill, CheckpointPlan, RunCost
from diloco_cli.plan.traffic import GIGABIT_BYTES, Traffic
from diloco_cli.simulate.incidents import DAY_SECONDS
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Mesh, Pool

_SYNCER_BYTES_PER_PARAMETER = 12  # the model, its momentum and its rounding error
_CLOUD_STORAGE_SOFT_DELETE_DAYS = 7  # of a new bucket
_MONTH_DAYS = 30


class Costing:
    """Of a run that takes `seconds`."""

    def __init__(self, traffic: Traffic, seconds: float) -> None:
        self._spec = traffic.spec
        self._traffic = traffic
        self._seconds = seconds
        self._fleet = traffic.fleet
        self._islands = Counter({name: pool.count for name, pool in self._spec.pools.items()})
        self._islands[self._spec.islands[0].pool] += len(self._spec.islands) - self._spec.active_slots
        self._model_bytes = 4 * traffic.parameters
        self._optimizer_bytes = _optimizer_bytes(self._spec)

    def checkpoints(self) -> CheckpointPlan:
        return self._checkpoints(self._seconds, self._spec.method.has_syncer)

    def cost(self) -> RunCost | None:
        """None if the spec names no price."""
        spec = self._spec
        traffic = self._traffic
        if not self._is_priced:
            return None
        own = self._with_syncer() if spec.method.has_syncer else self._data_parallel()
        baseline = self._data_parallel() if traffic.islands > 1 else own
        return RunCost(own.seconds, own.compute, own.egress, own.storage, own.total, data_parallel=baseline)

    def assumptions(self) -> Iterator[str]:
        if self._is_priced and (unset := [key for key, price in self._prices().items() if price is None]):
            yield f"The cost takes what has no price to be free: {', '.join(unset)}."

    def _with_syncer(self) -> Bill:
        spec = self._spec
        traffic = self._traffic
        fleet = self._fleet
        checkpoints = self.checkpoints()
        steps = self._seconds / (traffic.step_seconds + traffic.exposed_seconds)
        rounds = steps * spec.method.fragments / traffic.period_steps
        up = rounds * traffic.sizes.contribution
        down = rounds * traffic.sizes.update
        saved = checkpoints.gbps_per_island * GIGABIT_BYTES * self._seconds
        of_syncer = (fleet and fleet.syncer_egress_price_per_gb) or 0
        egress = sum(
            pool.count * ((up + saved) * (pool.egress_price_per_gb or 0) + down * of_syncer)
            for pool in spec.pools.values()
            if pool.region is None or traffic.is_away(pool)
        )
        hourly = sum(count * (spec.pools[name].price_per_hour or 0) for name, count in self._islands.items())
        of_machines = spec.topology.syncer_shards * ((fleet and fleet.syncer_price_per_hour) or 0)
        return self._bill(self._seconds, hourly + of_machines, egress, checkpoints)

    def _data_parallel(self) -> Bill:
        """On the same machines and links, but for the syncer and the standbys."""
        spec = self._spec
        pools = self._spec.pools
        ring = Traffic(spec, self._traffic.layout, self._traffic.step_times)
        sequences = sum(pool.count * spec.shape_of(pool).batch_size for pool in pools.values())
        steps = spec.budget / (sequences * spec.train.seq_len)
        seconds = steps * (ring.step_seconds + ring.exposed_seconds)
        places: dict[str, Pool] = {pool.region or name: pool for name, pool in pools.items()}
        sent = steps * ring.ring_gbps(len(places)) * GIGABIT_BYTES * ring.step_seconds
        egress = sum(sent * (pool.egress_price_per_gb or 0) for pool in places.values())
        hourly = sum(pool.count * (pool.price_per_hour or 0) for pool in pools.values())
        return self._bill(seconds, hourly, egress, self._checkpoints(seconds, has_syncer=False))

    def _bill(self, seconds: float, hourly: float, priced_bytes: float, checkpoints: CheckpointPlan) -> Bill:
        byte_days = checkpoints.stored_bytes * seconds / DAY_SECONDS
        byte_days += checkpoints.written_bytes * self._soft_delete_days
        storage = byte_days / 1e9 / _MONTH_DAYS * (self._spec.plan.storage_price_per_gb_month or 0)
        compute = hourly * seconds / 3600
        egress = priced_bytes / 1e9
        return Bill(seconds, compute, egress, storage, compute + egress + storage)

    def _checkpoints(self, seconds: float, has_syncer: bool) -> CheckpointPlan:
        """A save is taken to need no time, so these are upper bounds."""
        spec = self._spec
        traffic = self._traffic
        settings = self._spec.checkpoint
        of_island = self._optimizer_bytes + self._model_bytes * (spec.method.is_synchronous or not has_syncer)
        if not has_syncer:
            whole = of_island
            of_island = of_island // traffic.islands
        else:
            of_island *= spec.platform.hosts_share_files  # where an island saves on its own disk
            whole = _SYNCER_BYTES_PER_PARAMETER * traffic.parameters + traffic.islands * of_island
        milestones = spec.budget // settings.milestone_tokens if settings.milestone_tokens else 0
        count = 1 + int(seconds / max(settings.every_seconds, traffic.step_seconds))
        count += milestones + (spec.eval.count if settings.keep_best else 0)
        kept = min(count, settings.keep + settings.keep_best + milestones + 1)  # and one that is being written
        lingering = min(1, self._soft_delete_days * DAY_SECONDS / seconds) * (count - kept)
        gbps = count * of_island / GIGABIT_BYTES / seconds
        away = count * of_island * sum(pool.count for pool in spec.pools.values() if traffic.is_away(pool))
        return CheckpointPlan(count, whole, gbps, count * whole, away, kept * whole, int(lingering * whole))

    @property
    def _soft_delete_days(self) -> float:
        spec = self._spec
        if spec.plan.soft_delete_days is not None:
            return spec.plan.soft_delete_days
        is_in_cloud_storage = spec.run.dir.startswith("gs://") if spec.run.dir else spec.platform.implies_cloud_storage
        return _CLOUD_STORAGE_SOFT_DELETE_DAYS * is_in_cloud_storage

    @property
    def _is_priced(self) -> bool:
        return any(price is not None for price in self._prices().values())

    def _prices(self) -> dict[str, float | None]:
        prices = {
            f"topology.pools.{name}.{key}": getattr(pool, key)
            for name, pool in (self._fleet.pools if self._fleet else {}).items()
            for key in ("price_per_hour", "egress_price_per_gb")
        }
        if self._fleet and self._spec.method.has_syncer:
            prices["topology.syncer_price_per_hour"] = self._fleet.syncer_price_per_hour
            prices["topology.syncer_egress_price_per_gb"] = self._fleet.syncer_egress_price_per_gb
        return prices | {"plan.storage_price_per_gb_month": self._spec.plan.storage_price_per_gb_month}


def _optimizer_bytes(spec: RunSpec) -> int:
    unsharded = dataclasses.replace(spec.islands[0].shape, mesh=Mesh.of())
    return memory.estimate(spec, unsharded, spec.weights()).optimizer
