"""The real coordinator, with no model behind it."""

import functools
import math
from collections.abc import Callable
from typing import Any

from diloco_cli.protocol import actions as fx
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.protocol.settings import Rules
from diloco_cli.protocol.state import Inheritance, Place
from diloco_cli.simulate.event_queue import Agenda
from diloco_cli.simulate.network import Connection, Network
from diloco_cli.simulate.scenario import Scenario

Note = Callable[[str, dict[str, Any]], None]
Listener = Callable[[m.ToIsland | None], None]  # None: the connection has ended
_SAVE_SECONDS = 1.0
_MERGED = fx.Merged(m.NO_PAYLOAD, 0, m.NO_PAYLOAD, 0.0)


class VirtualSyncer:
    """The role, through all the processes that fill it, and the checkpoints that they leave."""

    def __init__(self, scenario: Scenario, agenda: Agenda, network: Network, record: Note, tape: Note) -> None:
        self._scenario, self._agenda, self._network, self._record, self._tape = scenario, agenda, network, record, tape
        self.rules, self._epoch, self._saved = Rules.of(scenario.spec), 0, Inheritance()
        self._connections: dict[int, tuple[Connection, Listener]] = {}
        self._pinned: tuple[m.Copy, ...] | None = None
        self.places: dict[tuple[str, str], Place] = {}  # by checkpoint and island
        self.frozen_until = 0.0
        self.end: fx.End | None = None
        self._coordinator: Coordinator | None = None

    @property
    def deadline(self) -> float:
        return max(self._coordinator.deadline, self.frozen_until) if self._coordinator else math.inf

    @property
    def is_up(self) -> bool:
        return self._coordinator is not None

    def start(self) -> None:
        self._epoch += 1
        saved, in_transit = self._saved, self._scenario.sizes.copies_in_transit
        inherited = Inheritance(saved.checkpoint, saved.memory, dict(saved.fragments), saved.moments)
        self._coordinator = Coordinator(self.rules, self._epoch, inherited, self._agenda.now, in_transit)

    def kill(self) -> None:
        self._coordinator = None
        for number in list(self._connections):
            self._disconnect(number)

    def accept(self, connection: Connection, listener: Listener) -> None:
        self._connections[connection.number] = connection, listener

    def say(self, connection: Connection, message: m.ToSyncer) -> None:
        self._network.send(connection, "up", message, self._later(fx.Received(connection.number, message)))

    def sever(self, connection: Connection) -> None:
        self._agenda.after(0, self._later(fx.Closed(connection.number, "connection closed")))
        self._disconnect(connection.number)

    def hears_from(self, connection: Connection) -> None:
        """It waits behind no payload, since each part of a long transfer is a sign of life too."""
        if connection.is_open and self._agenda.now >= self._network.weather[connection.unit.island.name].mute_until:
            self._agenda.after(0, self._later(fx.Received(connection.number, m.Heartbeat())))

    def time_link(self, connection: Connection) -> None:
        sent, ping = self._agenda.now, m.Ping(0)

        def returned() -> None:
            self._later(fx.LinkTimed(connection.number, self._agenda.now - sent))()

        self._network.send(connection, "down", ping, lambda: self._network.send(connection, "up", ping, returned))

    def wake(self, *events: fx.Event) -> None:
        assert self._coordinator is not None
        for action in self._coordinator.handle(events, self._agenda.now):
            match action:
                case fx.Send(number, message) if number in self._connections:
                    connection, listener = self._connections[number]
                    self._network.send(connection, "down", message, functools.partial(listener, message))
                case fx.Disconnect(number):
                    self._disconnect(number)
                case fx.Merge():
                    self._agenda.after(self._scenario.merge_seconds, self._later(_MERGED))
                case fx.BeginCheckpoint(pinned=pinned):
                    self._pinned = pinned
                case fx.FinishCheckpoint():
                    self._agenda.after(_SAVE_SECONDS, self._later(self._publish(action, self._coordinator)))
                case fx.Record(event, fields):
                    self._record(event, fields)
                case fx.Tape(event, fields):
                    self._tape(event, fields)
                case fx.End():
                    self.end = action

    def _later(self, event: fx.Event) -> Callable[[], None]:
        """Hands the event to this process, if it is then still there."""
        coordinator = self._coordinator

        def deliver() -> None:
            if self._agenda.now < self.frozen_until:
                self._agenda.at(self.frozen_until, deliver)
            elif coordinator and coordinator is self._coordinator:
                self.wake(event)

        return deliver

    def _disconnect(self, number: int) -> None:
        if number in self._connections:
            connection, listener = self._connections.pop(number)
            connection.is_open = False
            self._agenda.at(max(self._agenda.now, connection.arrives["down"]), listener, None)

    def _publish(self, action: fx.FinishCheckpoint, coordinator: Coordinator) -> fx.Checkpointed:
        if action.memory:
            older = {island: name for island, name in self._saved.moments.items() if island not in action.islands}
            fragments = dict(enumerate(self._pinned or coordinator.copies.snapshot()))
            self._saved = Inheritance(
                action.name, action.memory, fragments, older | dict.fromkeys(action.islands, action.name)
            )
            self.places = {key: place for key, place in self.places.items() if key[0] >= action.name}
        return fx.Checkpointed(None, self._saved.moments)
