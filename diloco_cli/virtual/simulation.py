"""The protocol's simulation, with models in its islands and its syncer, and a record in the run's directory."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from diloco_cli.errors import DilocoError, TokensLost
from diloco_cli.protocol.actions import Stop
from diloco_cli.report.peaks import peaks
from diloco_cli.simulate.island import SimulatedIsland
from diloco_cli.simulate.network import Direction
from diloco_cli.simulate.protocol_level import ProtocolSimulation
from diloco_cli.simulate.scenario import IslandHardware, Scenario
from diloco_cli.simulate.syncer import Note
from diloco_cli.spec.prices import prices_at_launch
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.digest import read_progress
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.history.summary import end_run
from diloco_cli.store.history.tape import open_tape
from diloco_cli.virtual.training_island import SharedParts, TrainingIsland
from diloco_cli.virtual.training_syncer import TrainingSyncer

_TRAFFIC_EVENTS = 200  # about how many traffic events each island gets over the whole budget


class TrainingSimulation(ProtocolSimulation):
    """Runs the simulation with islands and a syncer that really train, and writes what a real run would."""

    def __init__(
        self, run: RunDirectory, scenario: Scenario, origin: float, stop_requested: Callable[[], Stop | None]
    ) -> None:
        """Virtual time starts at `origin`."""
        self._run = run
        self._origin = origin
        self._stop_requested = stop_requested
        self._shared = SharedParts(run, scenario.spec)
        self._lease = contextlib.ExitStack()
        self._reported = defaultdict[str, Counter[Direction]](Counter)  # by island: the bytes that are in events
        self._peaks = peaks(scenario.spec)
        self._traffic_due = 0.0  # in tokens
        super().__init__(scenario, self._write_tape, read_progress(run, scenario.spec))

    def train(self) -> None:
        """Simulates the run until it ends, and records the end."""
        run = self._run
        spec = self._spec
        with (
            self._lease,
            self._shared.step_threads,
            open_tape(run, spec) as self._tape,
            EventWriter(run.events, "virtual", self._now) as self._events,
        ):
            try:
                self.run()
                assert self._syncer.end is not None, "it has no horizon"
                stop: Stop = self._syncer.end
            except DilocoError as error:
                stop = Stop("failed", str(error).rstrip("."))
            self._record_traffic()
            end_run(run, spec, self._events, stop, **self._training_syncer.figures())

    def _now(self) -> float:
        return self._origin + self._queue.now

    def _new_syncer(self, scenario: Scenario, tape: Note) -> TrainingSyncer:
        self._training_syncer = TrainingSyncer(
            self._run, self._lease, scenario, self._queue, self._network, self._record, tape
        )
        return self._training_syncer

    def _new_island(
        self, hardware: IslandHardware, share: float, predecessor: SimulatedIsland | None
    ) -> TrainingIsland:
        return TrainingIsland(self._shared, self._record, hardware, share, self._environment, predecessor)

    def _turn(self) -> None:
        """Takes a turn of the simulation, and has the syncer stop the run on request or if its tokens are lost."""
        self._training_syncer.leadership.check()
        stop = self._stop_requested() if self._syncer.is_up else None
        if stop:
            self._syncer.wake(stop)
        if self._syncer.end:
            return
        try:
            super()._turn()
        except TokensLost as error:
            if not self._syncer.is_up:
                raise
            self._syncer.wake(Stop("failed", error.reason))

    def _record(self, event: str, fields: dict[str, Any]) -> None:
        if self._progress.tokens >= self._traffic_due or event == "eval":
            self._record_traffic()
        if event == "launched":
            fields = fields | {"prices": prices_at_launch(self._spec)}
        elif event == "island_started":
            fields = fields | {"peak": self._peaks[fields["island"]]}
        self._events.record(event, **fields)
        super()._record(event, fields)

    def _record_traffic(self) -> None:
        """Records the bytes that each island's link has carried since its last traffic event."""
        self._traffic_due = self._progress.tokens + self._budget / _TRAFFIC_EVENTS
        for name, carried in self._network.carried.items():
            unreported = carried - self._reported[name]
            if unreported:
                self._reported[name] += unreported
                self._events.record("traffic", island=name, bytes_up=unreported["up"], bytes_down=unreported["down"])

    def _write_tape(self, event: str, fields: dict[str, Any]) -> None:
        self._tape.note(event, fields)
