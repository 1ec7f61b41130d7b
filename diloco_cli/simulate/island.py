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
from diloco_cli.protocol.settings import LEAST_PING_SECONDS, REDIAL_SECONDS
from diloco_cli.simulate.event_queue import EventQueue
from diloco_cli.simulate.network import SimulatedConnection, SimulatedNetwork
from diloco_cli.simulate.scenario import IslandHardware, Scenario
from diloco_cli.simulate.syncer import SimulatedSyncer
from diloco_cli.spec.faults import Corruption
from diloco_cli.spec.topology import Shape

_STEPS_PER_PING = 5
_LEAST_JITTER_FACTOR = 0.1  # so that no draw makes a step take no time

StepOutcome = Callable[[], dict[str, Any]]  # waits for the step, and gives the fields of its event


@dataclass(frozen=True)
class Environment:
    """The parts of the simulation that all islands share, and the callbacks by which they report to it."""

    scenario: Scenario
    queue: EventQueue
    network: SimulatedNetwork
    syncer: SimulatedSyncer
    numbers: Iterator[int]  # hands out the numbers of incarnations and connections
    stepped: Callable[["SimulatedIsland", float, dict[str, Any]], None]  # gets the step's seconds and its other fields
    dismissed: Callable[["SimulatedIsland"], None]


class SimulatedIsland:
    """Drives a participant in virtual time. Subclasses add a model by overriding the methods at the end."""

    def __init__(
        self,
        hardware: IslandHardware,
        share: float,
        environment: Environment,
        predecessor: "SimulatedIsland | None" = None,
    ) -> None:
        """Starts an island on a `share` of the hardware's chips.

        The `predecessor`, if there is one, has run on the same hosts, and has left its anchors there.
        """
        self.hardware = hardware
        self.share = share
        self._environment = environment
        self._queue = environment.queue
        self._syncer = environment.syncer
        self._spec = environment.scenario.spec
        self._shape = self._spec.computing(_with_share_of_batch(hardware.island.shape, share))
        self._started_at = self._queue.now

        incarnation = next(environment.numbers)
        hello = self._hello(incarnation, predecessor)
        self.protocol = PARTICIPANTS[self._spec.method.name](self._syncer.settings, hello, self._build_model())
        self._random = random.Random(f"{self._spec.seed} {incarnation}")
        # What waits for the next step boundary. None in place of a message says that the connection has just opened.
        self._inbox: list[tuple[SimulatedConnection, m.ToIsland | None]] = []
        self._is_stepping = False

        # What incidents have done to the hardware.
        self.is_alive = True
        self.is_paused = False
        self.slowdown = 1.0
        self._suspended_seconds = 0.0  # by which pauses delay the end of the present step

        # What chaos has done to the island.
        self.frozen_until = 0.0
        self.chaos_slowdown = 1.0
        self.slow_until = 0.0
        self.corruption: Corruption | None = None
        self.corrupt_until = 0.0
        self.connection = SimulatedConnection(-1, hardware, is_open=False)
        self._connect()
        self._heartbeat()
        self._ping()

    def kill(self, is_noticed: bool) -> None:
        """Ends the island. Its connection closes only if the end `is_noticed`: hardware that fails closes none."""
        self.is_alive = False
        if is_noticed:
            self._syncer.sever(self.connection)

    def pause(self, seconds: float) -> None:
        """Holds the island still until `is_paused` is cleared. A step that is under way ends `seconds` later."""
        self.is_paused = True
        if self._is_stepping:
            self._suspended_seconds += seconds

    def boundary(self) -> None:
        """Does what an island does between two steps: deals with its messages, answers, and begins a step if it may.

        It does nothing during a step or a pause, and waits for the end of a freeze.
        """
        if self._is_stepping or self.is_paused or not self.is_alive:
            return
        if self._queue.now < self.frozen_until:
            self._queue.at(self.frozen_until, self.boundary)
            return

        inbox = self._inbox
        self._inbox = []
        for connection, message in inbox:
            if message is None:
                hello = self.protocol.connect(connection.number, age=self._queue.now - self._started_at)
                self._syncer.say(connection, hello)
            else:
                self._carry_out(self.protocol.receive(connection.number, message))
        self._carry_out(self.protocol.answer(self._environment.network.unsent(self.connection)))
        if self.is_alive and not self.protocol.obstacle():
            self._begin_step()

    def _hello(self, incarnation: int, predecessor: "SimulatedIsland | None") -> m.Hello:
        """Returns what the island says of itself on each connection."""
        island = dataclasses.replace(self.hardware.island, shape=self._shape)
        host_names = ()
        hello = identity(self._spec, island, incarnation, host_names, self._environment.scenario.sizes.contribution)
        hello = msgspec.structs.replace(hello, devices=round(self.hardware.chips * self.share))
        if predecessor and self._spec.checkpoint.anchors_dir:
            hello = msgspec.structs.replace(hello, saved_anchors=self._inherit(predecessor))
        return hello

    def _begin_step(self) -> None:
        """Starts the step that the participant plans, draws its length, and schedules its end."""
        now = self._queue.now
        planned = self.protocol.begin_step(self.corruption if now < self.corrupt_until else None)

        slowdown = self.slowdown
        if now < self.slow_until:
            slowdown *= self.chaos_slowdown
        jitter = self._spec.chaos.jitter or self._spec.simulate.jitter
        jitter_factor = max(_LEAST_JITTER_FACTOR, self._random.gauss(1, jitter))
        full_batch_seconds = self.hardware.step_seconds * slowdown * jitter_factor
        seconds = full_batch_seconds * len(planned.positions) / self._shape.batch_size

        self._is_stepping = True
        self._queue.after(seconds, self._end_step, seconds, self._start(planned))

    def _end_step(self, seconds: float, outcome: StepOutcome) -> None:
        """Reports the step, or puts its end off. A freeze counts towards the step's `seconds`, and a pause does not."""
        suspended_seconds = self._suspended_seconds
        frozen_seconds = self.frozen_until - self._queue.now
        if suspended_seconds:
            self._suspended_seconds = 0.0
            self._queue.after(suspended_seconds, self._end_step, seconds, outcome)
        elif frozen_seconds > 0:
            self._queue.after(frozen_seconds, self._end_step, seconds + frozen_seconds, outcome)
        elif self.is_alive:
            self._is_stepping = False
            fields = outcome()
            self._environment.stepped(self, seconds, fields)
            self._carry_out(self.protocol.end_step(seconds, fields))
            self.boundary()

    def _connect(self) -> None:
        """Opens a new connection, or tries again soon if the syncer is down, the link cut or the island frozen."""
        link_faults = self._environment.network.link_faults[self.hardware.island.name]
        if not self.is_alive:
            return
        if not self._syncer.is_up or self._queue.now < max(link_faults.cut_until, self.frozen_until):
            self._queue.after(REDIAL_SECONDS, self._connect)
            return
        self.connection = SimulatedConnection(next(self._environment.numbers), self.hardware)
        self._syncer.accept(self.connection, functools.partial(self._arrive, self.connection))
        self._inbox.append((self.connection, None))
        self._queue.after(0, self.boundary)

    def _arrive(self, connection: SimulatedConnection, message: m.ToIsland | None) -> None:
        """Takes a message from the syncer. None says that the connection has ended, and a new one is needed."""
        if message is None:
            self._queue.after(REDIAL_SECONDS, self._connect)
        else:
            self._inbox.append((connection, message))
            self.boundary()

    def _heartbeat(self) -> None:
        """Shows the syncer that the island is alive, unless it is frozen, and schedules the next heartbeat."""
        if not self.is_alive:
            return
        self._queue.after(self._spec.failure.heartbeat_seconds / 4, self._heartbeat)
        if self._queue.now >= self.frozen_until:
            self._syncer.hears_from(self.connection)
            if not self._is_stepping:
                self._syncer.say(self.connection, m.Paused())

    def _ping(self) -> None:
        """Has the syncer time the link, and schedules the next ping.

        When steps are long, it pings less often than a real syncer does, which only delays what the syncer learns by a
        few rounds.
        """
        if not self.is_alive:
            return
        interval = max(LEAST_PING_SECONDS, _STEPS_PER_PING * self.hardware.step_seconds)
        self._queue.after(min(interval, self._spec.failure.heartbeat_seconds / 4), self._ping)
        if self._queue.now >= self.frozen_until:
            self._syncer.time_link(self.connection)

    def _carry_out(self, to_do: list[tasks.Task]) -> None:
        for task in to_do:
            self._do(task)

    # What a model would do

    def _build_model(self) -> list[int]:
        """Builds the model, and returns the checksums of its anchors."""
        return [0] * self._spec.method.fragments

    def _inherit(self, predecessor: Any) -> tuple[m.Revision | None, ...]:
        """Takes over the anchors that the predecessor has left, and returns their revisions."""
        return tuple(predecessor.protocol.anchors)

    def _start(self, step: Step) -> StepOutcome:
        """Starts computing a step. No task is carried out until the step has ended."""
        return lambda: {"tokens": len(step.positions) * self._spec.train.seq_len}

    def _do(self, task: tasks.Task) -> None:
        """Carries out one task as far as the protocol can tell, with no model behind it."""
        match task:
            case tasks.Store(checkpoint, snapshot):
                if snapshot:
                    self._syncer.snapshots[checkpoint, self.hardware.island.name] = snapshot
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


def _with_share_of_batch(shape: Shape, share: float) -> Shape:
    """Returns the shape with about that share of its batch, in a size that still divides evenly over the mesh."""
    smallest_batch = shape.mesh.batch_shards * shape.microbatches
    multiple = max(1, round(share * shape.batch_size / smallest_batch))
    return dataclasses.replace(shape, batch_size=smallest_batch * multiple)
