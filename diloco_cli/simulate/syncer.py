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

Note = Callable[[str, dict[str, Any]], None]
Listener = Callable[[m.ToIsland | None], None]  # None: the connection has ended
_SAVE_SECONDS = 1.0


class SimulatedSyncer:
    """The role, through all the processes that fill it, and the checkpoints that they leave."""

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

    @property
    def deadline(self) -> float:
        return max(self._coordinator.deadline, self.frozen_until) if self._coordinator else math.inf

    @property
    def is_up(self) -> bool:
        return self._coordinator is not None

    def start(self) -> None:
        restored = self._take_over()
        self._shard = SyncerShard(self.settings)
        self._coordinator = COORDINATORS[self.settings.method.name](
            self.settings, self._epoch, restored, self._queue.now, self._scenario.sizes.bounds
        )
        self._protocol = CoordinatorWithShard(self._coordinator, self._shard)
        if self._killed_at is not None:
            self._coordinator.recoveries.syncer_replaced(self._killed_at, self._queue.now, self._queue.now)

    def kill(self) -> None:
        self._coordinator, self._killed_at = None, self._queue.now
        for number in list(self._connections):
            self._disconnect(number)

    def accept(self, connection: SimulatedConnection, listener: Listener) -> None:
        self._connections[connection.number] = connection, listener

    def say(self, connection: SimulatedConnection, message: m.ToSyncer) -> None:
        self._network.send(connection, "up", message, self._later(*as_received(connection.number, message)))

    def sever(self, connection: SimulatedConnection) -> None:
        self._queue.after(0, self._later(act.Closed(connection.number, "connection closed")))
        self._disconnect(connection.number)

    def hears_from(self, connection: SimulatedConnection) -> None:
        if (
            connection.is_open
            and self._queue.now >= self._network.link_faults[connection.hardware.island.name].mute_until
        ):
            self._queue.after(0, self._later(act.Received(connection.number, m.Heartbeat())))

    def time_link(self, connection: SimulatedConnection) -> None:
        sent = self._queue.now
        ping = m.Ping(0)

        def returned() -> None:
            times = act.LinkTimes(self._queue.now - sent, *connection.payload_seconds.values())
            self._later(act.LinkTimed(connection.number, times))()

        self._network.send(connection, "down", ping, lambda: self._network.send(connection, "up", ping, returned))

    def wake(self, *events: SyncerEvent) -> None:
        for action in self._protocol.handle(events, self._queue.now):
            match action:
                case act.Send(number, message) if number in self._connections:
                    connection, listener = self._connections[number]
                    self._network.send(
                        connection, "down", message, functools.partial(listener, cast(m.ToIsland, message))
                    )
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
        """Hands the events to this process, if it is then still there."""
        coordinator = self._coordinator

        def deliver() -> None:
            if self._queue.now < self.frozen_until:
                self._queue.at(self.frozen_until, deliver)
            elif coordinator and coordinator is self._coordinator:
                self.wake(*events)

        return deliver

    def _disconnect(self, number: int) -> None:
        if number in self._connections:
            connection, listener = self._connections.pop(number)
            connection.is_open = False
            self._queue.at(max(self._queue.now, connection.arrives["down"]), listener, None)

    # What a model would do

    def _take_over(self) -> RestoredState:
        """Begins the next epoch."""
        self._epoch += 1
        return self._saved

    def _count_replacement(self) -> None:
        self._saved = dataclasses.replace(self._saved, interventions=self._saved.interventions.with_replacement())

    def _note_evaluation(self, tokens: int) -> None:
        self._saved = dataclasses.replace(self._saved, evaluated_tokens=tokens)

    def _roll_back(self, order: act.RollBack) -> None:
        raise AssertionError("with no model, nothing diverges")

    def _do(self, job: Job) -> JobResult:
        rows = HeldRows(m.NO_PAYLOAD, 0)
        if isinstance(job, MergeJob):
            return MergeResult(rows, m.NO_PAYLOAD, MergeSums())
        return rows if isinstance(job, LoadJob) else None

    def _publish(self, action: act.FinishCheckpoint) -> act.Checkpointed:
        if action.state:
            older = {
                island: name for island, name in self._saved.optimizer_states.items() if island not in action.islands
            }
            saved = older | dict.fromkeys(action.islands, action.name)
            self._saved = dataclasses.replace(
                self._saved,
                checkpoint=action.name,
                state=action.state,
                revisions=action.revisions,
                optimizer_states=saved,
            )
            self.snapshots = {key: snapshot for key, snapshot in self.snapshots.items() if key[0] >= action.name}
        return act.Checkpointed(None, self._saved.optimizer_states)
