"""What a run's checkpoints move and occupy, and what the run costs at the user's own prices."""

from collections import Counter
from collections.abc import Iterator

from diloco_cli.plan import memory
from diloco_cli.plan.schema import Bill, CheckpointPlan, RunCost
from diloco_cli.plan.traffic import Traffic
from diloco_cli.simulate.incidents import DAY_SECONDS
from diloco_cli.spec.hardware import GIGABIT_BYTES
from diloco_cli.spec.prices import egress_price, hourly_price_of_pools, syncer_price
from diloco_cli.spec.topology import Pool
from diloco_cli.store.history.caps import reached_cap
from diloco_cli.store.history.meter import Reading

_SYNCER_BYTES_PER_PARAMETER = 12  # the model, its momentum and its rounding error
_CLOUD_STORAGE_SOFT_DELETE_DAYS = 7  # of a new bucket
_MONTH_DAYS = 30


class Costing:
    """Estimates the checkpoints and the cost of a run that takes `seconds`."""

    def __init__(self, traffic: Traffic, seconds: float) -> None:
        self._spec = traffic.spec
        self._traffic = traffic
        self._seconds = seconds
        self._fleet = traffic.fleet
        self._islands_by_pool = Counter({name: pool.count for name, pool in self._spec.pools.items()})
        standbys = len(self._spec.islands) - self._spec.active_slots
        self._islands_by_pool[self._spec.islands[0].pool] += standbys

    def checkpoints(self) -> CheckpointPlan:
        return self._checkpoints(self._seconds, self._spec.method.has_syncer)

    def cost(self) -> RunCost | None:
        """Returns the run's bill beside that of data-parallel training, or None if the spec names no price."""
        if not self._is_priced:
            return None
        bill = self._bill_with_syncer() if self._spec.method.has_syncer else self._data_parallel_bill()
        baseline = self._data_parallel_bill() if self._traffic.islands > 1 else bill
        return RunCost(bill.seconds, bill.compute, bill.egress, bill.storage, bill.total, data_parallel=baseline)

    def assumptions(self) -> Iterator[str]:
        unset = [key for key, price in self._prices().items() if price is None]
        if self._is_priced and unset:
            yield f"The cost takes what has no price to be free: {', '.join(unset)}."

    def cap_warnings(self, cost: RunCost | None) -> Iterator[str]:
        """Yields a warning if a cap would stop the run before its learning rate has decayed."""
        spent = Reading(self._seconds / 3600, cost.total - cost.storage if cost else None)
        reason = reached_cap(self._spec, spent)
        if reason:
            yield f"The run will stop short of its budget, when {reason}. To end on a decayed rate, lower the budget."

    def _bill_with_syncer(self) -> Bill:
        spec = self._spec
        traffic = self._traffic
        checkpoints = self.checkpoints()

        # These bytes are each island's, over the whole run.
        bytes_up, bytes_down = traffic.island_bytes(traffic.steps_in(self._seconds))
        bytes_saved = checkpoints.gbps_per_island * GIGABIT_BYTES * self._seconds
        egress = egress_price(spec, bytes_up + bytes_saved, bytes_down)

        islands_hourly = sum(
            count * (spec.pools[name].price_per_hour or 0) for name, count in self._islands_by_pool.items()
        )
        return self._bill(self._seconds, islands_hourly + syncer_price(spec).per_hour, egress, checkpoints)

    def _data_parallel_bill(self) -> Bill:
        """Returns the bill of data-parallel training on the same machines and links, without syncer or standbys."""
        spec = self._spec
        pools = self._spec.pools
        ring = Traffic(spec, self._traffic.layout, self._traffic.step_times)
        sequences = sum(pool.count * spec.shape_of(pool).batch_size for pool in pools.values())
        steps = spec.budget / (sequences * spec.train.seq_len)
        seconds = steps * (ring.step_seconds + ring.exposed_seconds)
        places: dict[str, Pool] = {pool.region or name: pool for name, pool in pools.items()}
        bytes_from_each_place = steps * ring.ring_gbps(len(places)) * GIGABIT_BYTES * ring.step_seconds
        priced_bytes = sum(bytes_from_each_place * (pool.egress_price_per_gb or 0) for pool in places.values())
        hourly = hourly_price_of_pools(spec)
        return self._bill(seconds, hourly, priced_bytes / 1e9, self._checkpoints(seconds, has_syncer=False))

    def _bill(self, seconds: float, hourly: float, egress: float, checkpoints: CheckpointPlan) -> Bill:
        byte_days = checkpoints.stored_bytes * seconds / DAY_SECONDS
        byte_days += checkpoints.written_bytes * self._soft_delete_days
        storage = byte_days / 1e9 / _MONTH_DAYS * (self._spec.plan.storage_price_per_gb_month or 0)
        compute = hourly * seconds / 3600
        return Bill(seconds, compute, egress, storage, compute + egress + storage)

    def _checkpoints(self, seconds: float, has_syncer: bool) -> CheckpointPlan:
        """Plans the checkpoints of a run of that length. A save is taken to need no time, so these are upper bounds."""
        spec = self._spec
        traffic = self._traffic
        settings = spec.checkpoint
        island_bytes, total_bytes = self._bytes_of_a_checkpoint(has_syncer)

        milestones = spec.budget // settings.milestone_tokens if settings.milestone_tokens else 0
        on_schedule = 1 + int(seconds / max(settings.every_seconds, traffic.step_seconds))
        at_evaluations = spec.eval.count if settings.keep_best else 0
        count = on_schedule + milestones + at_evaluations
        kept = min(count, settings.keep + settings.keep_best + milestones + 1)  # and one that is being written
        soft_deleted = min(1, self._soft_delete_days * DAY_SECONDS / seconds) * (count - kept)
        return CheckpointPlan(
            count=count,
            bytes=total_bytes,
            gbps_per_island=count * island_bytes / GIGABIT_BYTES / seconds,
            written_bytes=count * total_bytes,
            cross_region_bytes=count * island_bytes * spec.islands_away,
            stored_bytes=kept * total_bytes,
            soft_deleted_bytes=int(soft_deleted * total_bytes),
        )

    def _bytes_of_a_checkpoint(self, has_syncer: bool) -> tuple[int, int]:
        """Returns what each island writes to the run's directory for one checkpoint, and the checkpoint's size."""
        spec = self._spec
        islands = self._traffic.islands
        if not has_syncer:
            total_bytes = memory.island_checkpoint_bytes(spec, with_parameters=True)
            return total_bytes // islands, total_bytes
        island_bytes = 0  # unless hosts share files, an island saves on its own disk
        if spec.platform.hosts_share_files:
            island_bytes = memory.island_checkpoint_bytes(spec, with_parameters=spec.method.is_synchronous)
        return island_bytes, _SYNCER_BYTES_PER_PARAMETER * self._traffic.parameters + islands * island_bytes

    @property
    def _soft_delete_days(self) -> float:
        """The days for which the storage goes on billing what has been deleted."""
        spec = self._spec
        if spec.plan.soft_delete_days is not None:
            return spec.plan.soft_delete_days
        is_in_cloud_storage = spec.run.dir.startswith("gs://") if spec.run.dir else spec.platform.implies_cloud_storage
        return _CLOUD_STORAGE_SOFT_DELETE_DAYS if is_in_cloud_storage else 0

    @property
    def _is_priced(self) -> bool:
        return any(price is not None for price in self._prices().values())

    def _prices(self) -> dict[str, float | None]:
        """Returns every price that applies to the run, by its key. One that is not set is None."""
        prices = {
            f"topology.pools.{name}.{key}": getattr(pool, key)
            for name, pool in (self._fleet.pools if self._fleet else {}).items()
            for key in ("price_per_hour", "egress_price_per_gb")
        }
        if self._fleet and self._spec.method.has_syncer:
            prices["topology.syncer_price_per_hour"] = self._fleet.syncer_price_per_hour
            prices["topology.syncer_egress_price_per_gb"] = self._fleet.syncer_egress_price_per_gb
        return prices | {"plan.storage_price_per_gb_month": self._spec.plan.storage_price_per_gb_month}
