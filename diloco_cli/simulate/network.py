"""Connections in virtual time. Those that are busy on one link share it equally, as far as their windows allow."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from diloco_cli.protocol.messages import Message
from diloco_cli.protocol.ordering import may_overtake
from diloco_cli.simulate.event_queue import EventQueue
from diloco_cli.simulate.scenario import IslandHardware, Scenario

Direction = Literal["up", "down"]


@dataclass
class LinkFaults:
    """What chaos has done to one island's way to the syncer."""

    cut_until: float = 0.0
    mute_until: float = 0.0
    slow_until: float = 0.0
    delay: float = 0.0


@dataclass(eq=False)
class SimulatedConnection:
    number: int
    hardware: IslandHardware
    is_open: bool = True
    arrives: dict[Direction, float] = field(default_factory=lambda: {"up": 0.0, "down": 0.0})  # the last header
    late: dict[Direction, list[tuple[float, Message]]] = field(default_factory=lambda: {"up": [], "down": []})
    payload_seconds: dict[Direction, float] = field(default_factory=lambda: {"up": 0.0, "down": 0.0})
    payloads_leave: list[float] = field(default_factory=list)  # upwards


class SimulatedNetwork:
    def __init__(self, scenario: Scenario, queue: EventQueue) -> None:
        self._sizes = scenario.sizes
        self._queue = queue
        self._busy_until = defaultdict[tuple[str, Direction], dict[SimulatedConnection, float]](dict)
        self.link_faults = defaultdict[str, LinkFaults](LinkFaults)
        self.carried = defaultdict[str, Counter[Direction]](Counter)  # bytes, by island

    def send(
        self, connection: SimulatedConnection, direction: Direction, message: Message, deliver: Callable[[], None]
    ) -> None:
        if not connection.is_open:
            return
        now = self._queue.now
        link_faults = self.link_faults[connection.hardware.island.name]
        latency = connection.hardware.round_trip / 2 + (link_faults.delay if now < link_faults.slow_until else 0)
        ready = max(now, link_faults.mute_until)
        size = self._sizes.payload(message)
        leaves = self._transmit(connection, direction, size, ready) if size else ready
        header_leaves = ready if self._sizes.is_striped(message) else leaves
        header = connection.arrives[direction] = max(connection.arrives[direction], header_leaves + latency)
        late = connection.late[direction] = [each for each in connection.late[direction] if each[0] >= header]
        arrives = max(header, leaves + latency, *(time for time, earlier in late if not may_overtake(message, earlier)))
        if arrives > header:
            late.append((arrives, message))
        self._queue.at(arrives, deliver)

    def _transmit(self, connection: SimulatedConnection, direction: Direction, size: int, ready: float) -> float:
        """Returns when the payload's last byte leaves."""
        now = self._queue.now
        hardware = connection.hardware
        key = (connection.hardware.link, direction)
        busy = self._busy_until[key] = {each: until for each, until in self._busy_until[key].items() if until > now}
        rate = min(hardware.bytes_per_second / len(busy.keys() | {connection}), hardware.stream_bytes_per_second)
        leaves = busy[connection] = max(ready, busy.get(connection, now)) + size / rate
        connection.payload_seconds[direction] = (
            self._sizes.contribution if direction == "up" else self._sizes.update
        ) / rate
        self.carried[hardware.island.name][direction] += size
        if direction == "up":
            connection.payloads_leave.append(leaves)
        return leaves

    def unsent(self, connection: SimulatedConnection) -> int:
        connection.payloads_leave = [time for time in connection.payloads_leave if time > self._queue.now]
        return len(connection.payloads_leave)
