"""Connections in virtual time. Each delivers in order, and those that are busy on one link share it equally."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from diloco_cli.simulate.event_queue import Agenda
from diloco_cli.simulate.scenario import Scenario, Unit
from diloco_cli.transport.framing import Message

Direction = Literal["up", "down"]


@dataclass
class Weather:
    """What chaos has done to one island's way to the syncer."""

    cut_until: float = 0.0
    mute_until: float = 0.0
    slow_until: float = 0.0
    delay: float = 0.0


@dataclass(eq=False)
class Connection:
    number: int
    unit: Unit
    is_open: bool = True
    arrives: dict[Direction, float] = field(default_factory=lambda: {"up": 0.0, "down": 0.0})
    payloads_leave: list[float] = field(default_factory=list)  # upwards


class Network:
    def __init__(self, scenario: Scenario, agenda: Agenda) -> None:
        self._sizes, self._latency, self._agenda = scenario.sizes, scenario.spec.simulate.latency_seconds, agenda
        self._busy_until = defaultdict[tuple[str, Direction], dict[Connection, float]](dict)
        self.weather = defaultdict[str, Weather](Weather)
        self.carried = {"up": 0, "down": 0}

    def send(self, connection: Connection, direction: Direction, message: Message, deliver: Callable[[], None]) -> None:
        if not connection.is_open:
            return
        now, weather, size = self._agenda.now, self.weather[connection.unit.island.name], self._sizes.payload(message)
        leaves = max(now, weather.mute_until)
        if size:
            key = connection.unit.link, direction
            busy = self._busy_until[key] = {each: until for each, until in self._busy_until[key].items() if until > now}
            sharing = len(busy.keys() | {connection})
            leaves = max(leaves, busy.get(connection, now)) + size * sharing / connection.unit.bytes_per_second
            busy[connection] = leaves
            self.carried[direction] += size
            if direction == "up":
                connection.payloads_leave.append(leaves)
        latency = self._latency + (weather.delay if now < weather.slow_until else 0)
        connection.arrives[direction] = max(connection.arrives[direction], leaves + latency)
        self._agenda.at(connection.arrives[direction], deliver)

    def unsent(self, connection: Connection) -> int:
        connection.payloads_leave = [time for time in connection.payloads_leave if time > self._agenda.now]
        return len(connection.payloads_leave)
