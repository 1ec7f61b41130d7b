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
    """The faults that chaos has injected into one island's link to the syncer."""

    cut_until: float = 0.0
    mute_until: float = 0.0
    slow_until: float = 0.0
    delay: float = 0.0


@dataclass(eq=False)
class SimulatedConnection:
    """One connection between an island and the syncer, with what is on its way in each direction."""

    number: int
    hardware: IslandHardware
    is_open: bool = True
    # When the last header arrives.
    arrives: dict[Direction, float] = field(default_factory=lambda: {"up": 0.0, "down": 0.0})
    # The messages that are whole only after their header has arrived, with the time at which they are.
    late: dict[Direction, list[tuple[float, Message]]] = field(default_factory=lambda: {"up": [], "down": []})
    # How long a contribution or an update takes at the latest rate.
    payload_seconds: dict[Direction, float] = field(default_factory=lambda: {"up": 0.0, "down": 0.0})
    # When each of the island's payloads has left it.
    payloads_leave: list[float] = field(default_factory=list)


class SimulatedNetwork:
    """Works out when each message arrives, from latency, bandwidth, faults and the rules of ordering."""

    def __init__(self, scenario: Scenario, queue: EventQueue) -> None:
        self._sizes = scenario.sizes
        self._queue = queue
        # By link and direction: the time until which each connection has something to transmit.
        self._busy_until = defaultdict[tuple[str, Direction], dict[SimulatedConnection, float]](dict)
        self.link_faults = defaultdict[str, LinkFaults](LinkFaults)
        self.carried = defaultdict[str, Counter[Direction]](Counter)  # bytes, by island

    def send(
        self, connection: SimulatedConnection, direction: Direction, message: Message, deliver: Callable[[], None]
    ) -> None:
        """Schedules `deliver` for the time at which the whole message has arrived. A closed connection drops it."""
        if not connection.is_open:
            return
        now = self._queue.now
        link_faults = self.link_faults[connection.hardware.island.name]
        latency = connection.hardware.round_trip / 2
        if now < link_faults.slow_until:
            latency += link_faults.delay

        ready = max(now, link_faults.mute_until)
        size = self._sizes.payload(message)
        payload_leaves = self._transmit(connection, direction, size, ready) if size else ready

        # Headers keep their order. That of a striped message does not wait for its payload.
        header_leaves = ready if self._sizes.is_bulky(message) else payload_leaves
        header_arrives = max(connection.arrives[direction], header_leaves + latency)
        connection.arrives[direction] = header_arrives

        # The message also waits for the earlier ones that are still incomplete, unless it may overtake them.
        late = [(time, earlier) for time, earlier in connection.late[direction] if time >= header_arrives]
        connection.late[direction] = late
        held_until = [time for time, earlier in late if not may_overtake(message, earlier)]
        arrives = max(header_arrives, payload_leaves + latency, *held_until)
        if arrives > header_arrives:
            late.append((arrives, message))
        self._queue.at(arrives, deliver)

    def _transmit(self, connection: SimulatedConnection, direction: Direction, size: int, ready: float) -> float:
        """Queues a payload of `size` bytes that can start at the time `ready`. Returns when its last byte leaves."""
        now = self._queue.now
        hardware = connection.hardware
        lane = (hardware.link, direction)
        busy_until = {sharer: until for sharer, until in self._busy_until[lane].items() if until > now}
        self._busy_until[lane] = busy_until

        sharers = len(busy_until.keys() | {connection})
        rate = min(hardware.bytes_per_second / sharers, hardware.stream_bytes_per_second)
        leaves = max(ready, busy_until.get(connection, now)) + size / rate
        busy_until[connection] = leaves

        usual_size = self._sizes.contribution if direction == "up" else self._sizes.update
        connection.payload_seconds[direction] = usual_size / rate
        self.carried[hardware.island.name][direction] += size
        if direction == "up":
            connection.payloads_leave.append(leaves)
        return leaves

    def unsent(self, connection: SimulatedConnection) -> int:
        """Returns how many payloads have yet to leave the island."""
        connection.payloads_leave = [time for time in connection.payloads_leave if time > self._queue.now]
        return len(connection.payloads_leave)
