"""A simulated island with a real model. Only a step takes virtual time."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import jax
from msgspec.structs import replace

from diloco_cli.data.order import DataOrder
from diloco_cli.inference.tasks.during_run import benchmarks_for
from diloco_cli.island.anchors import Anchors
from diloco_cli.island.model import Checksum, IslandModel, Reply
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant import tasks
from diloco_cli.protocol.participant.participant import Step
from diloco_cli.simulate.island import Environment, SimulatedIsland, StepOutcome
from diloco_cli.simulate.scenario import IslandHardware
from diloco_cli.simulate.syncer import Note
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.store.directory import RunDirectory
from diloco_cli.train.compile_cache import compiler, once
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.state import TrainState
from diloco_cli.train.trainer import Trainer, TrainingData
from diloco_cli.weights.initial import InitialModel


class SharedParts:
    """Holds what all islands share: data, threads, and for each shape its programs and first weights."""

    def __init__(self, run: RunDirectory, spec: RunSpec) -> None:
        self.run = run
        self._spec = spec
        self.data = TrainingData.of(run, spec, DataOrder.of(spec))
        self.starting_state = functools.cache(self._starting_state)
        # Steps run beside the protocol's work. A small one does not fill a CPU, and an accelerator's memory is scarce.
        self.step_threads = ThreadPoolExecutor(2 if jax.default_backend() == "cpu" else 1, "step")

    def _starting_state(self, shape: Shape) -> TrainState:
        spec = self._spec
        mesh = build_mesh(shape)
        initial = InitialModel(self.run.initial_model, spec)
        read_weights = initial.read if spec.init.source and initial.is_staged else None
        return TrainState(spec, shape, mesh, read_weights, once(compiler(spec, shape, mesh)))


class TrainingIsland(SimulatedIsland):
    """A simulated island that trains a real model, and is that model's `Surroundings`.

    Payloads travel inside their messages, and only steps take virtual time.
    """

    def __init__(
        self,
        shared: SharedParts,
        record: Note,
        hardware: IslandHardware,
        share: float,
        environment: Environment,
        predecessor: SimulatedIsland | None,
    ) -> None:
        self._shared = shared
        self._record = record
        self._name = hardware.island.name
        super().__init__(hardware, share, environment, predecessor)
        self._model = IslandModel(self._name, self._trainer, self._anchors, self.protocol, surroundings=self)

    def _build_model(self) -> list[int]:
        state = self._shared.starting_state(self._shape).replica()
        hosts = Hosts(self._shape.batch_size)
        self._anchors = Anchors(self._spec, state, hosts)
        self._trainer = Trainer(self._shared.run, self._spec, self._name, state, hosts, self._shared.data)
        self._trainer.benchmarks = benchmarks_for(self._shared.run, self._spec, self._trainer, self.record)
        self._trainer.evaluated_model = self._anchors.global_model
        return [self._anchors.checksum(fragment) for fragment in range(self._anchors.layout.count)]

    def _inherit(self, predecessor: "TrainingIsland") -> tuple[m.Revision | None, ...]:
        fragments = range(predecessor._anchors.layout.count)
        self._inherited = {fragment: predecessor._anchors.copy(fragment) for fragment in fragments}
        return super()._inherit(predecessor)

    def _start(self, step: Step) -> StepOutcome:
        stepping = self._shared.step_threads.submit(
            self._trainer.untimed_step, step.positions, step.upcoming, step.rate, step.corruption
        )
        return stepping.result

    def _carry_out(self, to_do: list[tasks.Task]) -> None:
        """Carries the tasks out to their end, since checksums and evaluations take no virtual time."""
        self._model.carry_out(to_do)
        self._model.verify_anchors()
        while self._model.is_evaluating:
            self._model.evaluate_next_batch()
        if self._model.dismissal:
            self._environment.dismissed(self)

    # The model's surroundings

    def send(self, message: m.ToSyncer) -> None:
        self._syncer.say(self.connection, message)

    def reply_later(self) -> Reply:
        return functools.partial(self._syncer.say, self.connection)

    def contribute(self, header: m.Contribution) -> None:
        fetch = self._anchors.contribution(self._anchors.layout.fragment_of(header.round))
        self.send(replace(header, **fetch()._asdict()))

    def upload(self, header: m.Copy) -> None:
        fetch = self._anchors.copy(header.fragment)
        self.send(replace(header, payload=fetch()))

    def resend(self, saved: m.SavedOptimizer, in_flight: Sequence[m.Contribution]) -> None:
        for contribution in in_flight:
            self.send(contribution)

    def overwrite(self, task: tasks.Overwrite) -> Checksum:
        return self._anchors.overwrite(task.fragment, task.is_exact, task.kept, task.is_merged, payload=task.payload)

    def reload(self, fragment: int) -> Checksum:
        fetch = self._inherited.pop(fragment)
        return self._anchors.overwrite(fragment, is_exact=True, payload=fetch())

    def read_checkpoint(self, order: m.ReadCheckpoint) -> None:
        raise AssertionError("a virtual island does not offer to read checkpoints")

    def finish_save(self) -> None:
        """Nothing is left to do, since the one process of a virtual run writes all its events."""

    def when_saved(self, saving: Future[None], then: Callable[[Future[None]], None]) -> None:
        wait([saving])
        then(saving)

    def record(self, event: str, **fields: object) -> None:
        self._record(event, {"island": self._name, **fields})
