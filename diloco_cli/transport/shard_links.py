"""A shard's end of its connections to the islands' hosts. To the protocol, the hosts of an island look like one."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.algorithm.portions import Portion
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import Closed, LinkTimed, LinkTimes, Received, RowsReceived
from diloco_cli.spec.sections import Network
from diloco_cli.transport.channel import Caller
from diloco_cli.transport.inbox import Inbox
from diloco_cli.transport.pieces import Assembler, cut, format_of
from diloco_cli.transport.security import Security
from diloco_cli.transport.server import Server
from diloco_cli.transport.sizes import HEADER_WEIGHT, Sizes


class _Host(NamedTuple):
    """The far end of one connection."""

    island: int  # the number of the island's connection to the coordinator
    piece: Portion  # the rows that the host and this shard both hold


@dataclass
class _IslandHosts:
    """The hosts of one island that have connected so far."""

    assembler: Assembler
    pieces: dict[int, Portion] = field(default_factory=dict)  # by connection
    times: dict[int, LinkTimes] = field(default_factory=dict)  # by connection
    sent: list[m.Update | m.Copy] = field(default_factory=list)  # kept for the hosts that have yet to connect
    has_overflowed: bool = False  # too much was sent to keep, so a host that connects late is turned away


class ShardLinks:
    """Cuts a shard's payloads into a piece for each host, and joins the pieces that the hosts send.

    The coordinator's process has one of these too, with its own shard's rows or with none. There, an island's first
    host makes one connection for both the coordinator and the shard, and its headers go into the inbox as they come.
    """

    def __init__(
        self,
        payloads: Payloads,
        inbox: Inbox[object],
        network: Network,
        security: Security,
        heartbeat_seconds: float,
        file_service: Callable[[bytes], bytes] = lambda _: b"",
    ) -> None:
        self._payloads = payloads
        self._inbox = inbox
        self._sizes = Sizes.of(payloads)
        self._hosts: dict[int, _Host] = {}  # by connection
        self._islands = defaultdict[int, _IslandHosts](lambda: _IslandHosts(Assembler(payloads)))
        self._lock = threading.Lock()
        self.server = Server(
            network, security, self._accept, heartbeat_seconds, self._deliver, file_service, connected=self._greet
        )

    def send(self, island: int, message: m.Update | m.Copy) -> None:
        """Sends each host of an island its piece of a payload of the shard's rows."""
        with self._lock:
            hosts = self._islands[island]
            for connection, piece in hosts.pieces.items():
                self.server.send(connection, cut(message, self._payloads, piece))
            if not self._is_complete(hosts):
                self._keep_for_late_hosts(hosts, message)

    def _keep_for_late_hosts(self, hosts: _IslandHosts, message: m.Update | m.Copy) -> None:
        if sum(map(self._sizes.weight, hosts.sent)) > self._sizes.backlog:
            hosts.has_overflowed = True
        hosts.sent = [] if hosts.has_overflowed else [*hosts.sent, message]

    def forget(self, island: int | None = None) -> None:
        """Disconnects the hosts of that island, or of all islands, and drops what was kept for them."""
        with self._lock:
            islands = list(self._islands) if island is None else [island]
            for number in islands:
                hosts = self._islands.pop(number, None)
                if hosts:
                    for connection in hosts.pieces:
                        self.server.disconnect(connection)

    def _is_complete(self, hosts: _IslandHosts) -> bool:
        """Returns whether the hosts that have connected hold all of the shard's rows between them."""
        return sum(piece.size for piece in hosts.pieces.values()) >= self._payloads.portion.size

    def _accept(self, connection: int, caller: Caller) -> Sizes:
        """Notes the island and the rows of a new connection, and returns the sizes of its payloads."""
        portion = self._payloads.portion
        piece = portion & Portion(portion.layout, caller.rows)
        island = connection if caller.connection is None else caller.connection
        self._hosts[connection] = _Host(island, piece)
        return Sizes.of(self._payloads.on(piece))

    def _greet(self, connection: int) -> None:
        """Adds a host to its island, and sends it what it has missed. The server calls this once it can send."""
        with self._lock:
            island, piece = self._hosts[connection]
            hosts = self._islands[island]
            hosts.pieces[connection] = piece
            for message in hosts.sent:
                self.server.send(connection, cut(message, self._payloads, piece))
            if hosts.has_overflowed:
                self.server.disconnect(connection)
            if self._is_complete(hosts):
                hosts.sent = []

    def _deliver(self, event: Received | LinkTimed | Closed) -> None:
        """Turns an event of one host into events of its island, and puts those into the inbox.

        Of messages and of a connection's end, only those of the island's connection to the coordinator are passed on.
        """
        if event.connection not in self._hosts:  # a data stream has outlasted its connection
            return
        island, piece = self._hosts[event.connection]
        speaks_for_island = event.connection == island
        hosts = self._islands.get(island)
        match event:
            case Received(_, message) if isinstance(message, m.Contribution | m.Copy) and m.has_payload(message):
                if hosts and piece.size:
                    self._add_piece(island, hosts, message, piece)
                event = Received(island, m.without_payload(message))
            case LinkTimed(connection, times) if hosts:
                hosts.times = hosts.times | {connection: times}  # a new dict, since other threads may be reading it
                event = LinkTimed(island, times.slowed_by(hosts.times.values()))
                # One host reports the times for all, even at a shard that has no connection of the coordinator's.
                reporter = island if island in hosts.pieces else min(hosts.times)
                speaks_for_island = connection == reporter
            case Closed(connection):
                self._hosts.pop(connection)
                self.forget(island)
        if speaks_for_island:
            self._inbox.put(event, HEADER_WEIGHT if isinstance(event, Received) else 0)

    def _add_piece(self, island: int, hosts: _IslandHosts, message: m.Contribution | m.Copy, piece: Portion) -> None:
        """Adds a host's piece to its payload, and hands the payload to the shard if that completes it."""
        whole = hosts.assembler.add(message, piece)
        if whole:
            peak = format_of(whole, self._payloads).peak(whole.payload)
            self._inbox.put(RowsReceived(island, whole, peak), self._sizes.weight(whole))
