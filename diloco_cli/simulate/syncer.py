"""The real coordinator and one shard, with no model behind it. `virtual.training_syncer` adds a model."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, cast

from diloco_cli.protocol import actions as act
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.protocol.methods import COORDINATORS
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.shard.in_process import CoordinatorWithShard, SyncerEvent, as_received
from diloco_cli.protocol.shard.jobs import HeldRows, Job, JobDone, JobResult, LoadJob, MergeJob, MergeResult
from diloco_cli.protocol.shard.messages import MergeSums
from diloco_cli.protocol.shard.shard import SyncerShard
from diloco_cli.protocol.state import IslandSnapshot, RestoredState
from diloco_cli.simulate.event_queue import EventQueue
from diloco_cli.simulate.network import SimulatedConnection, SimulatedNetwork
from diloco_cli.simulate.scenario import Scenario

Note = Callable[[str, dict[str, Any]], None]  # takes the name and the fields of an event
Listener = Callable[[m.ToIsland | None], None]  # takes a message, or None once the connection has ended
_SAVE_SECONDS = 1.0
# A turn of the coordinator looks at every island. So with more islands than this, it takes their messages in batches,
# as a busy syncer does. Otherwise the time to simulate would grow with the square of their number.
_MOST_ISLANDS_UNBATCHED = 16
_BATCHES_PER_STEP = 30


class SimulatedSyncer:
    """Stands for the syncer's role through all the processes that fill it, and holds the checkpoints that they leave.

    Subclasses add a model by overriding the methods at the end.
    """

    def __init__(
        self, scenario: Scenario, queue: EventQueue, network: SimulatedNetwork, record: Note, tape: Note
    ) -> None:
        self._scenario = scenario
        self._queue = queue
        self._network = network
        self._record = record
        self._tape = tape
        self.settings = ProtocolSettings(scenario.spec)
        self._epoch = 0
        self._saved = RestoredState()
        self._connections: dict[int, tuple[SimulatedConnection, Listener]] = {}
        self.snapshots: dict[tuple[str, str], IslandSnapshot] = {}  # by checkpoint and island
        self.frozen_until = 0.0
        self._killed_at: float | None = None
        self.end: act.End | None = None
        self._coordinator: Coordinator | None = None
        self._batch_seconds = 0.0
        if len(scenario.active) > _MOST_ISLANDS_UNBATCHED:
            self._batch_seconds = min(unit.step_seconds for unit in scenario.active) / _BATCHES_PER_STEP
        self._batch: list[SyncerEvent] = []
        self._batch_due = math.inf

    @property
    def deadline(self) -> float:
        """The time at which the syncer has to be woken, even if nothing arrives."""
        if self._coordinator is None:
            return math.inf
        return max(min(self._coordinator.deadline, self._batch_due), self.frozen_until)

    @property
    def is_up(self) -> bool:
        return self._coordinator is not None

    def start(self) -> None:
        """Starts a new syncer process, in the next epoch and from the last checkpoint."""
        restored = self._take_over()
        self._shard = SyncerShard(self.settings)
        now = self._queue.now
        coordinator_class = COORDINATORS[self.settings.method.name]
        self._coordinator = coordinator_class(self.settings, self._epoch, restored, now, self._scenario.sizes.bounds)
        self._protocol = CoordinatorWithShard(self._coordinator, self._shard)
        if self._killed_at is not None:
            self._coordinator.recoveries.syncer_replaced(self._killed_at, now, now)

    def kill(self) -> None:
        self._coordinator = None
        self._killed_at = self._queue.now
        self._take_batch()
        for number in list(self._connections):
            self._disconnect(number)

    def accept(self, connection: SimulatedConnection, listener: Listener) -> None:
        """Takes a new connection. `listener` gets all that the syncer sends on it."""
        self._connections[connection.number] = connection, listener

    def say(self, connection: SimulatedConnection, message: m.ToSyncer) -> None:
        """Sends an island's message over the network to this syncer."""
        events = as_received(connection.number, message)
        self._network.send(connection, "up", message, self._later(*events))

    def sever(self, connection: SimulatedConnection) -> None:
        """Closes a connection from outside, in such a way that both of its ends notice."""
        self._queue.after(0, self._later(act.Closed(connection.number, "connection closed")))
        self._disconnect(connection.number)

    def hears_from(self, connection: SimulatedConnection) -> None:
        """Delivers an island's heartbeat at once, unless its connection is closed or muted."""
        if not connection.is_open:
            return
        link_faults = self._network.link_faults[connection.hardware.island.name]
        if self._queue.now >= link_faults.mute_until:
            self._queue.after(0, self._later(act.Received(connection.number, m.Heartbeat())))

    def time_link(self, connection: SimulatedConnection) -> None:
        """Sends a ping to the island and back, and then tells the coordinator how fast the link is."""
        sent_at = self._queue.now
        ping = m.Ping(0)

        def reached_island() -> None:
            self._network.send(connection, "up", ping, returned)

        def returned() -> None:
            round_trip = self._queue.now - sent_at
            times = act.LinkTimes(round_trip, connection.payload_seconds["up"], connection.payload_seconds["down"])
            deliver = self._later(act.LinkTimed(connection.number, times))
            deliver()

        self._network.send(connection, "down", ping, reached_island)

    def wake(self, *events: SyncerEvent) -> None:
        """Hands the events to the coordinator and its shard, and carries out the actions that they return."""
        for action in self._protocol.handle([*self._take_batch(), *events], self._queue.now):
            match action:
                case act.Send(number, message) if number in self._connections:
                    connection, listener = self._connections[number]
                    deliver = functools.partial(listener, cast(m.ToIsland, message))
                    self._network.send(connection, "down", message, deliver)
                case act.Disconnect(number):
                    self._disconnect(number)
                case _ if isinstance(action, Job):
                    seconds = self._scenario.merge_seconds if isinstance(action, MergeJob) else 0
                    self._queue.after(seconds, self._later(JobDone(action, self._do(action))))
                case act.FinishCheckpoint():
                    self._queue.after(_SAVE_SECONDS, self._later(self._publish(action)))
                case act.Record(event, fields):
                    self._record(event, fields)
                case act.WriteTape(event, fields):
                    self._tape(event, fields)
                case act.CountReplacement():
                    self._count_replacement()
                case act.NoteEvaluation(tokens):
                    self._note_evaluation(tokens)
                case act.RollBack():
                    self._roll_back(action)
                case act.NextEpoch(damage=damage):
                    self.end = act.End("failed", f"the checkpoint cannot be loaded: {damage}")
                case act.End():
                    self.end = action

    def _later(self, *events: SyncerEvent) -> Callable[[], None]:
        """Returns a function that hands the events to the present syncer process.

        The function waits for the end of a freeze, and does nothing if that process is gone by then.
        """
        coordinator = self._coordinator

        def deliver() -> None:
            if self._queue.now < self.frozen_until:
                self._queue.at(self.frozen_until, deliver)
            elif coordinator and coordinator is self._coordinator:
                self._arrive(events)

        return deliver

    def _arrive(self, events: tuple[SyncerEvent, ...]) -> None:
        if self._batch_seconds:
            self._batch += events
            self._batch_due = min(self._batch_due, self._queue.now + self._batch_seconds)
        else:
            self.wake(*events)

    def _take_batch(self) -> list[SyncerEvent]:
        """Returns the events that wait for the coordinator's next turn, and forgets them."""
        batch, self._batch = self._batch, []
        self._batch_due = math.inf
        return batch

    def _disconnect(self, number: int) -> None:
        """Closes a connection. The island learns of it after the last header that is already on its way."""
        if number in self._connections:
            connection, listener = self._connections.pop(number)
            connection.is_open = False
            self._queue.at(max(self._queue.now, connection.arrives["down"]), listener, None)

    # What a model would do

    def _take_over(self) -> RestoredState:
        """Begins the next epoch, and returns the state that it starts from."""
        self._epoch += 1
        return self._saved

    def _count_replacement(self) -> None:
        self._saved = dataclasses.replace(self._saved, interventions=self._saved.interventions.with_replacement())

    def _note_evaluation(self, tokens: int) -> None:
        self._saved = dataclasses.replace(self._saved, evaluated_tokens=tokens)

    def _roll_back(self, order: act.RollBack) -> None:
        raise AssertionError("with no model, nothing diverges")

    def _do(self, job: Job) -> JobResult:
        """Returns the result of a shard's job, with empty payloads."""
        rows = HeldRows(m.NO_PAYLOAD, 0)
        if isinstance(job, MergeJob):
            return MergeResult(rows, m.NO_PAYLOAD, MergeSums())
        return rows if isinstance(job, LoadJob) else None

    def _publish(self, action: act.FinishCheckpoint) -> act.Checkpointed:
        """Makes a finished checkpoint the one that the next syncer starts from, and forgets older snapshots."""
        if action.state:
            # An island that is not in this checkpoint keeps its optimizer state in an older one.
            in_older_checkpoints = {
                island: name for island, name in self._saved.optimizer_states.items() if island not in action.islands
            }
            optimizer_states = in_older_checkpoints | dict.fromkeys(action.islands, action.name)
            self._saved = dataclasses.replace(
                self._saved,
                checkpoint=action.name,
                state=action.state,
                revisions=action.revisions,
                optimizer_states=optimizer_states,
            )
            self.snapshots = {
                (checkpoint, island): snapshot
                for (checkpoint, island), snapshot in self.snapshots.items()
                if checkpoint >= action.name
            }
        return act.Checkpointed(None, self._saved.optimizer_states)
