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
    island: int  # the number of the island's connection to the coordinator
    piece: Portion


@dataclass
class _IslandHosts:
    assembler: Assembler
    pieces: dict[int, Portion] = field(default_factory=dict)  # by connection
    times: dict[int, LinkTimes] = field(default_factory=dict)
    sent: list[m.Update | m.Copy] = field(default_factory=list)  # for hosts that have yet to connect
    has_overflowed: bool = False


class ShardLinks:
    """The coordinator's process has them too, with its own shard's rows or with none.

    There, an island's first host makes one connection for both purposes, whose headers go into the inbox as they come.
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
            network, security, self._accept, heartbeat_seconds, self._deliver, file_service, self._greet
        )

    def send(self, island: int, message: m.Update | m.Copy) -> None:
        """With the shard's rows."""
        with self._lock:
            hosts = self._islands[island]
            for connection, piece in hosts.pieces.items():
                self.server.send(connection, cut(message, self._payloads, piece))
            if not self._is_complete(hosts):
                hosts.has_overflowed |= sum(map(self._sizes.weight, hosts.sent)) > self._sizes.backlog
                hosts.sent = [] if hosts.has_overflowed else [*hosts.sent, message]

    def forget(self, island: int | None = None) -> None:
        """That island, or all."""
        with self._lock:
            for each in list(self._islands) if island is None else [island]:
                for connection in self._islands.pop(each).pieces if each in self._islands else ():
                    self.server.disconnect(connection)

    def _is_complete(self, hosts: _IslandHosts) -> bool:
        return sum(piece.size for piece in hosts.pieces.values()) >= self._payloads.portion.size

    def _accept(self, connection: int, caller: Caller) -> Sizes:
        own = self._payloads.portion
        piece = own & Portion(own.layout, caller.rows)
        self._hosts[connection] = _Host(connection if caller.connection is None else caller.connection, piece)
        return Sizes.of(self._payloads.on(piece))

    def _greet(self, connection: int) -> None:
        """Once the server can send on it."""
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
        if event.connection not in self._hosts:  # a data stream has outlasted it
            return
        island, piece = self._hosts[event.connection]
        is_first = island == event.connection
        hosts = self._islands.get(island)
        match event:
            case Received(_, message) if isinstance(message, m.Contribution | m.Copy) and m.has_payload(message):
                if hosts and piece.size and (whole := hosts.assembler.add(message, piece)):
                    peak = format_of(whole, self._payloads).peak(whole.payload)
                    self._inbox.put(RowsReceived(island, whole, peak), self._sizes.weight(whole))
                event = Received(island, m.without_payload(message))
            case LinkTimed(connection, times) if hosts:
                hosts.times = hosts.times | {connection: times}
                event = LinkTimed(island, times.slowed_by(hosts.times.values()))
                is_first = connection == (island if island in hosts.pieces else min(hosts.times))  # one speaks for all
            case Closed(connection):
                self._hosts.pop(connection)
                self.forget(island)
        if is_first:
            self._inbox.put(event, HEADER_WEIGHT if isinstance(event, Received) else 0)
