"""`method=data_parallel` in virtual time: one device takes the whole batch, and each step as long as the plan says."""

from collections.abc import Callable
from typing import Any

from diloco_cli.inference.tasks.during_run import benchmarks_for
from diloco_cli.island.data_parallel import DataParallel
from diloco_cli.protocol.actions import RollBack, Stop
from diloco_cli.report.peaks import peak_of
from diloco_cli.simulate.scenario import Scenario
from diloco_cli.spec.prices import prices_at_launch
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.leader_lease import Leadership
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.trainer import Trainer
from diloco_cli.virtual.training_island import SharedParts


class _SteppedEventWriter(EventWriter):
    """Stamps events with a virtual time, which moves on with each step that it records."""

    def __init__(self, run: RunDirectory, origin: float, step_seconds: float) -> None:
        self._now = origin
        self._step_seconds = step_seconds
        super().__init__(run.events, "virtual", lambda: self._now)

    def record(self, event: str, **fields: Any) -> None:
        if event == "step":
            self._now += self._step_seconds
            # The times that were measured on the real device mean nothing in virtual time.
            fields = {key: value for key, value in fields.items() if not key.endswith("seconds")}
            fields["seconds"] = self._step_seconds
        super().record(event, **fields)


def train_as_one(
    run: RunDirectory, scenario: Scenario, origin: float, stop_requested: Callable[[], Stop | None]
) -> None:
    """Trains the run on one device until it ends. Virtual time starts at `origin`."""
    spec = scenario.spec.with_values("train", min_step_seconds=0)
    (hardware,) = scenario.units
    name = hardware.island.name
    shape = spec.computing(hardware.island.shape)
    shared = SharedParts(run, spec)
    starting_state = shared.starting_state(shape)
    step_seconds = hardware.step_seconds + scenario.exposed_seconds
    with _SteppedEventWriter(run, origin, step_seconds) as events:
        events.record("launched", islands=[name], seats=1, devices=shape.devices, prices=prices_at_launch(spec))
        events.record("island_started", island=name, pids=[], peak=peak_of(spec, hardware.island))
        outcome: Stop | RollBack | None = None
        while not isinstance(outcome, Stop):  # after a rollback, a new trainer goes on
            trainer = Trainer(run, spec, name, starting_state.replica(), Hosts(shape.batch_size), shared.data)
            trainer.benchmarks = benchmarks_for(run, spec, trainer, events.record)
            with Leadership.of(run, spec.failure) as leadership:
                outcome = DataParallel(run, spec, name, trainer, events, leadership).train(stop_requested)
