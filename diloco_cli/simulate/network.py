"""Connections in virtual time. Each delivers in order, and those that are busy on one link share it equally."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from diloco_cli.simulate.event_queue import EventQueue
from diloco_cli.simulate.scenario import IslandHardware, Scenario
from diloco_cli.transport.framing import Message

Direction = Literal["up", "down"]


@dataclass
class LinkFaults:
    """What chaos has done to one island's way to the syncer."""

    cut_until: float = 0.0
    mute_until: float = 0.0
    slow_until: float = 0.0
    delay: float = 0.0


@dataclass(eq=False)
class Connection:
    number: int
    hardware: IslandHardware
    is_open: bool = True
    arrives: dict[Direction, float] = field(default_factory=lambda: {"up": 0.0, "down": 0.0})
    payloads_leave: list[float] = field(default_factory=list)  # upwards


class VirtualNetwork:
    def __init__(self, scenario: Scenario, queue: EventQueue) -> None:
        self._sizes, self._latency, self._queue = scenario.sizes, scenario.spec.simulate.latency_seconds, queue
        self._busy_until = defaultdict[tuple[str, Direction], dict[Connection, float]](dict)
        self.link_faults = defaultdict[str, LinkFaults](LinkFaults)
        self.carried = {"up": 0, "down": 0}

    def send(self, connection: Connection, direction: Direction, message: Message, deliver: Callable[[], None]) -> None:
        if not connection.is_open:
            return
        now, size = self._queue.now, self._sizes.payload(message)
        link_faults = self.link_faults[connection.hardware.island.name]
        leaves = max(now, link_faults.mute_until)
        if size:
            key = connection.hardware.link, direction
            busy = self._busy_until[key] = {each: until for each, until in self._busy_until[key].items() if until > now}
            sharing = len(busy.keys() | {connection})
            leaves = max(leaves, busy.get(connection, now)) + size * sharing / connection.hardware.bytes_per_second
            busy[connection] = leaves
            self.carried[direction] += size
            if direction == "up":
                connection.payloads_leave.append(leaves)
        latency = self._latency + (link_faults.delay if now < link_faults.slow_until else 0)
        connection.arrives[direction] = max(connection.arrives[direction], leaves + latency)
        self._queue.at(connection.arrives[direction], deliver)

    def unsent(self, connection: Connection) -> int:
        connection.payloads_leave = [time for time in connection.payloads_leave if time > self._queue.now]
        return len(connection.payloads_leave)
