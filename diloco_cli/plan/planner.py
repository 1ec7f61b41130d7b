"""From a spec to its plan. It compiles nothing."""

import dataclasses
import math
from collections.abc import Iterator

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.machine import usable_memory
from diloco_cli.plan import advice, memory, remedies, scenarios
from diloco_cli.plan.budget import with_epoch_measured
from diloco_cli.plan.cost import Costing
from diloco_cli.plan.decoupled_traffic import DecoupledTraffic, LinkFollowingTraffic
from diloco_cli.plan.period import chosen_period
from diloco_cli.plan.schema import Plan, PoolPlan, SyncingPlan
from diloco_cli.plan.step_time import StepTime
from diloco_cli.plan.traffic import SynchronousTraffic, Traffic
from diloco_cli.simulate.scenario import Scenario
from diloco_cli.spec.algorithm import Method
from diloco_cli.spec.hardware import GIB
from diloco_cli.spec.kernels import attention_kernels
from diloco_cli.spec.prices import egress_price
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.spec.weights import parameters_in, trained

_WORTH_EVENING = 0.05  # the least fall in the ratio of the pools' step times for which other batch sizes are advised


class Planner:
    """Estimates a run's memory, time, traffic and cost."""

    def __init__(self, spec: RunSpec) -> None:
        spec = with_epoch_measured(spec)
        self.spec = spec
        self.weights = spec.weights()
        self.step_time = StepTime(spec, self.weights)
        self._trained = parameters_in(trained(self.weights))
        self._frozen = parameters_in(self.weights) - self._trained
        self.shapes = {island.pool: island.shape for island in spec.islands}
        step_times = {name: self.step_time.seconds(shape) for name, shape in self.shapes.items()}
        layout = Layout.of(self.weights, spec.method.fragments)
        self.traffic = _traffic_model(spec.method)(spec, layout, step_times)

    def plan(self) -> Plan:
        spec = self.spec
        traffic = self.traffic
        pools = [self._pool(name, shape) for name, shape in self.shapes.items()]
        sequences_per_second = sum(pool.count * pool.batch_size / traffic.seconds_per_step(pool.name) for pool in pools)
        seconds = spec.budget / (sequences_per_second * spec.train.seq_len)
        steps = traffic.steps_in(seconds)
        chips = sum(island.shape.chips for island in spec.islands)
        costing = Costing(traffic, seconds)
        cost = costing.cost()
        return Plan(
            parameters=self._frozen or self._trained,
            active_parameters=self.step_time.active_frozen or self.step_time.active_trained,
            trained_parameters=self._trained,
            budget=spec.budget,
            fits=all(pool.fits for pool in pools),
            pools=pools,
            fragments=traffic.fragments,
            syncer_bytes=traffic.syncer_bytes,
            merge_seconds=traffic.merge_seconds,
            overlap_seconds=traffic.overlap_seconds,
            period_steps=traffic.period_steps,
            islands_per_round=traffic.islands_per_round,
            gbps_per_island=traffic.gbps_per_island,
            data_parallel_gbps_per_island=traffic.ring_gbps(traffic.islands),
            links=traffic.links(),
            seconds=seconds,
            goodput=scenarios.expected_goodput(self.scenario()),
            chip_hours=chips * seconds / 3600,
            cross_region_bytes=traffic.cross_region_bytes(steps),
            assumptions=[*self._assumptions(), *traffic.assumptions, *costing.assumptions()],
            even_batch_sizes=self._even_batch_sizes(),
            warnings=[*traffic.warnings(), *self._mesh_warnings(), *costing.cap_warnings(cost)],
            remedies=[self.remedy(pool, pool.bytes_per_device) for pool in pools if not pool.fits],
            syncing=self._syncing(steps),
            shards=traffic.shards(),
            checkpoints=costing.checkpoints(),
            cost=cost,
        )

    def scenario(self) -> Scenario:
        """Returns the run as the simulator takes it."""
        scenario = scenarios.scenario(self.traffic)
        if self.spec.method.has_syncer:
            return scenario
        return scenarios.as_data_parallel(scenario, self.traffic, is_elastic=False)

    def remedy(self, pool: PoolPlan, needed: int, according_to: str = "the estimate") -> str:
        """Says that a pool does not fit, since a device needs `needed` bytes, and what to change.

        Where `needed` is a compiler's figure above the estimate, the alternatives are taken to be underestimated as
        much.
        """
        budget = pool.capacity_bytes * min(1, pool.bytes_per_device / needed)
        is_on_cpu = pool.accelerator.startswith("cpu")
        shared = f" (its share of this machine's {usable_memory() / GIB:.1f})" if is_on_cpu else ""
        return (
            f"Pool {pool.name} does not fit: by {according_to} a device needs {needed / GIB:.1f} GiB, and has "
            f"{pool.capacity_bytes / GIB:.1f}{shared}. {remedies.remedy(self.spec, pool.name, budget)}"
        )

    def _syncing(self, steps: float) -> SyncingPlan | None:
        """Returns what the period comes to over that many steps, or None for a run without a syncer."""
        spec = self.spec
        if not spec.method.has_syncer:
            return None
        bytes_up, bytes_down = self.traffic.island_bytes(steps)
        auto = chosen_period(spec, self.weights)
        return SyncingPlan(
            cycles=math.ceil(steps / self.traffic.period_steps),
            bytes=int(spec.declared_islands * (bytes_up + bytes_down)),
            egress=egress_price(spec, bytes_up, bytes_down),
            auto_period=auto.steps,
            auto_reason=auto.reason,
        )

    def _mesh_warnings(self) -> Iterator[str]:
        for name, shape in self.shapes.items():
            yield from advice.mesh_warnings(name, shape, self.weights)

    def _pool(self, name: str, shape: Shape) -> PoolPlan:
        spec = self.spec
        pool = spec.pools[name]
        estimate = memory.estimate(spec, shape, self.weights)
        capacity = memory.capacity(spec, shape, self.traffic.syncer_bytes)
        return PoolPlan(
            name=name,
            count=min(pool.count, spec.active_slots),
            accelerator=pool.accelerator,
            slices=shape.slices,
            hosts=shape.hosts,
            devices=shape.devices,
            region=pool.region if spec.method.has_syncer else None,
            mesh=shape.mesh.shown,
            batch_size=shape.batch_size,
            microbatches=shape.microbatches,
            attention=attention_kernels.choose(spec, shape),
            attention_note=attention_kernels.why_not_faster(spec, shape),
            compute_dtype=shape.compute_dtype,
            remat=shape.remat,
            max_logits=shape.max_logits,
            offload_anchors=shape.offload_anchors,
            host_bytes=memory.host_bytes(spec, shape, self.weights),
            step_seconds=self.step_time.seconds(shape),
            memory=estimate._asdict(),
            bytes_per_device=sum(estimate),
            capacity_bytes=capacity,
            fits=sum(estimate) <= capacity,
        )

    def _even_batch_sizes(self) -> dict[str, int]:
        """Returns the batch sizes, by pool, that would even out the step times. It is empty if that gains little.

        It tries each pool as the one that stays, and takes the evenest outcome that fits, with the fewest changes.
        """

        def matching(shape: Shape, seconds: float) -> Shape:
            """Returns the shape with the batch size whose step comes closest to that time."""
            unit = shape.mesh.batch_shards * shape.microbatches
            units = round(shape.batch_size * seconds / self.step_time.seconds(shape) / unit)
            return dataclasses.replace(shape, batch_size=unit * max(1, units))

        def fits(shape: Shape) -> bool:
            needed = sum(memory.estimate(self.spec, shape, self.weights))
            return needed <= memory.capacity(self.spec, shape, self.traffic.syncer_bytes)

        def spread(shapes: dict[str, Shape]) -> float:
            times = list(map(self.step_time.seconds, shapes.values()))
            return max(times) / min(times)

        def merit(shapes: dict[str, Shape]) -> tuple[float, int]:
            changes = sum(shape != self.shapes[name] for name, shape in shapes.items())
            return round(spread(shapes), 2), changes

        targets = map(self.step_time.seconds, self.shapes.values())
        options = ({name: matching(shape, target) for name, shape in self.shapes.items()} for target in targets)
        fitting = (shapes for shapes in options if all(map(fits, shapes.values())))
        best = min(fitting, key=merit, default=self.shapes)
        if spread(best) > spread(self.shapes) - _WORTH_EVENING:
            return {}
        return {name: shape.batch_size for name, shape in best.items() if shape != self.shapes[name]}

    def _assumptions(self) -> Iterator[str]:
        days = self.spec.simulate.chip_mtbf_days
        fails = f"fails every {days:g} days" if days else "never fails"
        yield f"Steps reach {self.spec.plan.mfu:.0%} of the chips' peak (plan.mfu). Time and cost leave faults out."
        yield f"For goodput, a chip {fails} (simulate.chip_mtbf_days)."
        sharers = max(memory.sharing(self.spec, shape) for shape in self.shapes.values())
        if sharers > 1:
            yield (
                f"With platform=local, up to {sharers} islands share each GPU's memory and speed. To plan for machines "
                "of their own, choose another platform."
            )
        if any(shape.chip.platform == "cpu" for shape in self.shapes.values()):
            yield "On a CPU, times leave out start-up and the cost of syncing, so a small run takes far longer."


def _traffic_model(method: Method) -> type[Traffic]:
    """Returns the class that estimates this method's traffic."""
    if method.is_synchronous:
        return SynchronousTraffic if method.has_syncer else Traffic
    return LinkFollowingTraffic if method.follows_links else DecoupledTraffic
