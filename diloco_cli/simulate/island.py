"""One incarnation of an island: the real participant, with no model. `virtual.training_island` adds one."""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.methods import PARTICIPANTS
from diloco_cli.protocol.participant import tasks
from diloco_cli.protocol.participant.identity import identity
from diloco_cli.protocol.participant.participant import Step
from diloco_cli.simulate.event_queue import EventQueue
from diloco_cli.simulate.network import SimulatedConnection, SimulatedNetwork
from diloco_cli.simulate.scenario import IslandHardware, Scenario
from diloco_cli.simulate.syncer import SimulatedSyncer
from diloco_cli.spec.faults import Corruption

_RETRY_SECONDS = 0.2
_PING_SECONDS = 0.5
_STEPS_PER_PING = 5

StepOutcome = Callable[[], dict[str, Any]]  # waits for the step, and gives the fields of its event


@dataclass(frozen=True)
class Environment:
    scenario: Scenario
    queue: EventQueue
    network: SimulatedNetwork
    syncer: SimulatedSyncer
    numbers: Iterator[int]  # of incarnations and connections
    stepped: Callable[["SimulatedIsland", float, dict[str, Any]], None]  # with the step's seconds and its other fields
    dismissed: Callable[["SimulatedIsland"], None]


class SimulatedIsland:
    def __init__(
        self,
        hardware: IslandHardware,
        share: float,
        environment: Environment,
        predecessor: "SimulatedIsland | None" = None,
    ) -> None:
        """The `predecessor` has run on the same hosts, and has left its anchors there."""
        self.hardware = hardware
        self.share = share
        self._environment = environment
        self._queue = environment.queue
        self._syncer = environment.syncer
        self._spec = environment.scenario.spec
        incarnation = next(environment.numbers)
        shape = hardware.island.shape
        least = shape.mesh.batch_shards * shape.microbatches
        shape = dataclasses.replace(shape, batch_size=least * max(1, round(share * shape.batch_size / least)))
        self._shape = self._spec.computing(shape)
        self._started_at = self._queue.now
        hello = identity(
            self._spec,
            dataclasses.replace(hardware.island, shape=self._shape),
            incarnation,
            (),
            environment.scenario.sizes.contribution,
        )
        hello = msgspec.structs.replace(hello, devices=round(hardware.chips * share))
        method = self._spec.method
        if predecessor and self._spec.checkpoint.anchors_dir:
            hello = msgspec.structs.replace(hello, saved_anchors=self._inherit(predecessor))
        self.protocol = PARTICIPANTS[method.name](self._syncer.settings, hello, self._build_model())
        self._random = random.Random(f"{self._spec.seed} {incarnation}")
        self._inbox: list[tuple[SimulatedConnection, m.ToIsland | None]] = []
        self._is_stepping = False
        self.is_alive = True
        self.is_paused = False
        self.frozen_until = self.slow_until = self._suspended = 0.0
        self.slowdown = self.chaos_slowdown = 1.0
        self.corruption: Corruption | None = None
        self.corrupt_until = 0.0
        self.connection = SimulatedConnection(-1, hardware, is_open=False)
        self._connect()
        self._heartbeat()
        self._ping()

    def kill(self, is_noticed: bool) -> None:
        """Hardware that fails closes no connection."""
        self.is_alive = False
        if is_noticed:
            self._syncer.sever(self.connection)

    def pause(self, seconds: float) -> None:
        """A step that is under way ends that much later."""
        self.is_paused = True
        self._suspended += seconds if self._is_stepping else 0

    def boundary(self) -> None:
        if self._is_stepping or self.is_paused or not self.is_alive:
            return
        if self._queue.now < self.frozen_until:
            self._queue.at(self.frozen_until, self.boundary)
            return
        inbox = self._inbox
        self._inbox = []
        for connection, message in inbox:
            if message is None:
                self._syncer.say(
                    connection, self.protocol.connect(connection.number, self._queue.now - self._started_at)
                )
            else:
                self._carry_out(self.protocol.receive(connection.number, message))
        self._carry_out(self.protocol.answer(self._environment.network.unsent(self.connection)))
        if self.is_alive and not self.protocol.obstacle():
            self._begin_step()

    def _begin_step(self) -> None:
        planned = self.protocol.begin_step(self.corruption if self._queue.now < self.corrupt_until else None)
        slowdown = self.slowdown * (self.chaos_slowdown if self._queue.now < self.slow_until else 1)
        luck = max(0.1, self._random.gauss(1, self._spec.chaos.jitter or self._spec.simulate.jitter))
        seconds = self.hardware.step_seconds * slowdown * luck * len(planned.positions) / self._shape.batch_size
        self._is_stepping = True
        self._queue.after(seconds, self._end_step, seconds, self._start(planned))

    def _end_step(self, seconds: float, outcome: StepOutcome) -> None:
        suspended = self._suspended
        if suspended:
            self._suspended = 0.0
            self._queue.after(suspended, self._end_step, seconds, outcome)
        elif (frozen := self.frozen_until - self._queue.now) > 0:
            self._queue.after(frozen, self._end_step, seconds + frozen, outcome)
        elif self.is_alive:
            self._is_stepping = False
            fields = outcome()
            self._environment.stepped(self, seconds, fields)
            self._carry_out(self.protocol.end_step(seconds, fields))
            self.boundary()

    def _connect(self) -> None:
        link_faults = self._environment.network.link_faults[self.hardware.island.name]
        if not self.is_alive:
            return
        if not self._syncer.is_up or self._queue.now < max(link_faults.cut_until, self.frozen_until):
            self._queue.after(_RETRY_SECONDS, self._connect)
            return
        self.connection = SimulatedConnection(next(self._environment.numbers), self.hardware)
        self._syncer.accept(self.connection, functools.partial(self._arrive, self.connection))
        self._inbox.append((self.connection, None))
        self._queue.after(0, self.boundary)

    def _arrive(self, connection: SimulatedConnection, message: m.ToIsland | None) -> None:
        if message is None:
            self._queue.after(_RETRY_SECONDS, self._connect)
        else:
            self._inbox.append((connection, message))
            self.boundary()

    def _heartbeat(self) -> None:
        if self.is_alive:
            self._queue.after(self._spec.failure.heartbeat_seconds / 4, self._heartbeat)
        if self.is_alive and self._queue.now >= self.frozen_until:
            self._syncer.hears_from(self.connection)
            if not self._is_stepping:
                self._syncer.say(self.connection, m.Paused())

    def _ping(self) -> None:
        """Less often than a real syncer does when steps are long, which only delays what it learns by a few rounds."""
        if self.is_alive:
            often = max(_PING_SECONDS, _STEPS_PER_PING * self.hardware.step_seconds)
            self._queue.after(min(often, self._spec.failure.heartbeat_seconds / 4), self._ping)
        if self.is_alive and self._queue.now >= self.frozen_until:
            self._syncer.time_link(self.connection)

    def _carry_out(self, to_do: list[tasks.Task]) -> None:
        for task in to_do:
            self._do(task)

    # What a model would do

    def _build_model(self) -> list[int]:
        """Returns its anchors' checksums."""
        return [0] * self._spec.method.fragments

    def _inherit(self, predecessor: Any) -> tuple[m.Revision | None, ...]:
        return tuple(predecessor.protocol.anchors)

    def _start(self, step: Step) -> StepOutcome:
        """No task is carried out until the step has ended."""
        return lambda: {"tokens": len(step.positions) * self._spec.train.seq_len}

    def _do(self, task: tasks.Task) -> None:
        match task:
            case tasks.Store(checkpoint, snapshot):
                self._syncer.snapshots |= {(checkpoint, self.hardware.island.name): snapshot} if snapshot else {}
                self._syncer.say(self.connection, m.Saved(checkpoint))
            case tasks.Restore(None):
                self.protocol.warm_up()
            case tasks.Restore(m.SavedOptimizer() as saved):
                snapshot = self._syncer.snapshots[saved.checkpoint, saved.island] if saved.is_snapshot else None
                self.protocol.restored(saved, snapshot)
                for contribution in self.protocol.in_flight.values():
                    self._syncer.say(self.connection, contribution)
            case tasks.Overwrite() | m.Reload() | tasks.Restore() | m.Reset():
                pass
            case m.ReadCheckpoint():
                raise AssertionError("it has not offered to")
            case m.Evaluate(ticket):
                self._syncer.say(self.connection, m.Evaluated(ticket, 0.0))
            case m.Exit():
                self._environment.dismissed(self)
            case _:
                self._syncer.say(self.connection, task)
