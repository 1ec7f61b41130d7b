"""From a spec to its plan. It compiles nothing."""

import dataclasses
from collections.abc import Iterator

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.machine import usable_cores, usable_memory
from diloco_cli.plan import advice, memory, remedies, scenarios
from diloco_cli.plan.budget import with_epoch_measured
from diloco_cli.plan.cost import Costing
from diloco_cli.plan.schema import Plan, PoolPlan
from diloco_cli.plan.traffic import traffic_model
from diloco_cli.simulate.scenario import Scenario
from diloco_cli.spec.hardware import GIB
from diloco_cli.spec.kernels import attention_kernels
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.spec.weights import trained

_WORTH_EVENING = 0.05  # the least fall in the ratio of the pools' step times for which other batch sizes are advised


class Planner:
    """Estimates a run's memory, time, traffic and cost."""

    def __init__(self, spec: RunSpec) -> None:
        spec = with_epoch_measured(spec)
        self._spec = spec
        self.weights = spec.weights()
        # These count parameters. The active ones are those that a token uses.
        self._trained = sum(weight.size for weight in trained(self.weights))
        self._frozen = sum(weight.size for weight in self.weights) - self._trained
        self._active_trained = sum(map(spec.active_size, trained(self.weights)))
        self._active_frozen = sum(map(spec.active_size, self.weights)) - self._active_trained
        self.shapes = {island.pool: island.shape for island in spec.islands}
        step_times = {name: self._step_seconds(shape) for name, shape in self.shapes.items()}
        layout = Layout.of(self.weights, spec.method.fragments)
        self.traffic = traffic_model(spec.method)(spec, layout, step_times)

    def plan(self) -> Plan:
        spec = self._spec
        traffic = self.traffic
        pools = [self._pool(name, shape) for name, shape in self.shapes.items()]
        sequences_per_second = sum(pool.count * pool.batch_size / traffic.seconds_per_step(pool.name) for pool in pools)
        seconds = spec.budget / (sequences_per_second * spec.train.seq_len)
        steps = seconds / (traffic.step_seconds + traffic.exposed_seconds)
        chips = sum(island.shape.chips for island in spec.islands)
        costing = Costing(traffic, seconds)
        return Plan(
            parameters=self._frozen or self._trained,
            active_parameters=self._active_frozen or self._active_trained,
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
            warnings=[*traffic.warnings(), *self._mesh_warnings()],
            remedies=[self.remedy(pool, pool.bytes_per_device) for pool in pools if not pool.fits],
            shards=traffic.shards(),
            checkpoints=costing.checkpoints(),
            cost=costing.cost(),
        )

    def scenario(self) -> Scenario:
        """Returns the run as the simulator takes it."""
        scenario = scenarios.scenario(self.traffic)
        if self._spec.method.has_syncer:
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
            f"{pool.capacity_bytes / GIB:.1f}{shared}. {remedies.remedy(self._spec, pool.name, budget)}"
        )

    def _mesh_warnings(self) -> Iterator[str]:
        for name, shape in self.shapes.items():
            yield from advice.mesh_warnings(name, shape, self.weights)

    def _pool(self, name: str, shape: Shape) -> PoolPlan:
        spec = self._spec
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
            step_seconds=self._step_seconds(shape),
            memory=estimate._asdict(),
            bytes_per_device=sum(estimate),
            capacity_bytes=capacity,
            fits=sum(estimate) <= capacity,
        )

    def peak_tokens_per_second(self, shape: Shape) -> float:
        """Returns the tokens that one island would train on in a second, at the whole peak of its chips."""
        spec = self._spec
        length = spec.train.seq_len
        flops_per_token = 6.0 * self._active_trained + 4.0 * self._active_frozen  # a frozen weight needs no gradient
        for layer in spec.model.architecture().attention_layers():
            window = min(layer.window or length, length)
            flops_per_token += 12 * layer.heads * layer.head_size * window * (1 - window / length / 2)
        chips = shape.chips / memory.sharing(spec, shape)
        if shape.chip.platform == "cpu":
            chips = usable_cores() / spec.active_slots
        return chips * shape.chip.teraflops * 1e12 / flops_per_token

    def _step_seconds(self, shape: Shape) -> float:
        spec = self._spec
        tokens_per_second = self.peak_tokens_per_second(shape) * spec.plan.mfu
        compute_seconds = shape.batch_size * spec.train.seq_len / tokens_per_second
        return spec.simulate.step_seconds or max(compute_seconds, spec.train.min_step_seconds)

    def _even_batch_sizes(self) -> dict[str, int]:
        """Returns the batch sizes, by pool, that would even out the step times. It is empty if that gains little.

        It tries each pool as the one that stays, and takes the evenest outcome that fits, with the fewest changes.
        """

        def matching(shape: Shape, seconds: float) -> Shape:
            """Returns the shape with the batch size whose step comes closest to that time."""
            unit = shape.mesh.batch_shards * shape.microbatches
            units = round(shape.batch_size * seconds / self._step_seconds(shape) / unit)
            return dataclasses.replace(shape, batch_size=unit * max(1, units))

        def fits(shape: Shape) -> bool:
            needed = sum(memory.estimate(self._spec, shape, self.weights))
            return needed <= memory.capacity(self._spec, shape, self.traffic.syncer_bytes)

        def spread(shapes: dict[str, Shape]) -> float:
            times = list(map(self._step_seconds, shapes.values()))
            return max(times) / min(times)

        def merit(shapes: dict[str, Shape]) -> tuple[float, int]:
            changes = sum(shape != self.shapes[name] for name, shape in shapes.items())
            return round(spread(shapes), 2), changes

        targets = map(self._step_seconds, self.shapes.values())
        options = ({name: matching(shape, target) for name, shape in self.shapes.items()} for target in targets)
        fitting = (shapes for shapes in options if all(map(fits, shapes.values())))
        best = min(fitting, key=merit, default=self.shapes)
        if spread(best) > spread(self.shapes) - _WORTH_EVENING:
            return {}
        return {name: shape.batch_size for name, shape in best.items() if shape != self.shapes[name]}

    def _assumptions(self) -> Iterator[str]:
        days = self._spec.simulate.chip_mtbf_days
        fails = f"fails every {days:g} days" if days else "never fails"
        yield f"Steps reach {self._spec.plan.mfu:.0%} of the chips' peak (plan.mfu). Time and cost leave faults out."
        yield f"For goodput, a chip {fails} (simulate.chip_mtbf_days)."
        if any(shape.chip.platform == "cpu" for shape in self.shapes.values()):
            yield "On a CPU, times leave out start-up and the cost of syncing, so a small run takes far longer."
