"""One host's connections to the shards that share rows with it, for as long as its island has one connection."""

import functools
import threading
import time
from typing import Any, NamedTuple

from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.algorithm.portions import Portion
from diloco_cli.protocol import messages as m
from diloco_cli.transport.call import Call, Dialling, Target
from diloco_cli.transport.channel import Caller
from diloco_cli.transport.connection import Connection
from diloco_cli.transport.inbox import Inbox
from diloco_cli.transport.pieces import Assembler, cut
from diloco_cli.transport.sizes import Sizes
from diloco_cli.transport.striping import RateMeter

# A shard's death ends the island's connection anyway, and should not be taken for the island's fault.
_GRACE_SECONDS = 1


class _ShardConnection(NamedTuple):
    piece: Portion
    connection: Connection[Any]


class _WholePayload(NamedTuple):
    fragment: int
    payload: memoryview
    is_in_order: bool  # its header took its turn on the connection, as that of a read from storage does not


class HostLinks:
    def __init__(self, payloads: Payloads, inbox: Inbox[Any]) -> None:
        """`payloads` are of the host's own rows. The inbox is woken whenever one of them is whole."""
        self._payloads = payloads
        self._inbox = inbox
        self._assembler = Assembler(payloads)
        self._bound = 2 * Sizes.of(payloads).backlog
        self._lock = threading.Lock()
        self._connections: dict[int, _ShardConnection] = {}  # by shard
        self._calls: list[Call] = []
        self._whole: dict[int, _WholePayload] = {}  # by transfer
        self._failure: tuple[float, str] | None = None

    def use(self, shard: int, piece: Portion, connection: Connection[Any]) -> None:
        """A connection that is there already. Its pieces have to be passed to `receive`."""
        self._connections[shard] = _ShardConnection(piece, connection)

    def dial(
        self, shard: int, piece: Portion, dialling: Dialling, target: Target, caller: Caller, meter: RateMeter
    ) -> None:
        def carry() -> None:
            self._fail(f"the connection to the shard at {target.dial} ended: {call.run()}")

        sizes = Sizes.of(self._payloads.on(piece))
        deliver = functools.partial(self._deliver, shard)
        connection = Connection(m.ToIsland, sizes, dialling.heartbeat_seconds, meter, deliver)
        self.use(shard, piece, connection)
        call = Call(dialling, target, caller, connection, self._inbox.start)
        self._calls.append(call)
        self._inbox.start(carry)

    def close(self) -> None:
        for call in self._calls:
            call.cancel()

    @property
    def failure(self) -> str | None:
        return self._failure[1] if self._failure and time.monotonic() - self._failure[0] >= _GRACE_SECONDS else None

    @property
    def unsent(self) -> int:
        return max((each.connection.unsent for each in self._connections.values()), default=0)

    def send(self, message: m.Contribution | m.Copy) -> None:
        """With the host's own rows."""
        wanted = message.shards if isinstance(message, m.Copy) else self._connections
        for piece, connection in (each for shard, each in self._connections.items() if shard in wanted):
            connection.send(cut(message, self._payloads, piece))

    def receive(self, shard: int, message: m.Update | m.Copy) -> bool:
        """Returns whether that completes its payload."""
        whole = self._assembler.add(message, self._connections[shard].piece)
        if whole:
            fragment = (
                whole.fragment if isinstance(whole, m.Copy) else self._payloads.portion.layout.fragment_of(whole.round)
            )
            self.put(whole.transfer, fragment, whole.payload, is_in_order=True)
        return whole is not None

    def put(self, transfer: int, fragment: int, payload: memoryview, is_in_order: bool = False) -> None:
        with self._lock:
            self._whole[transfer] = _WholePayload(fragment, payload, is_in_order)

    def has(self, transfer: int) -> bool:
        return transfer in self._whole or not self._payloads.portion.size

    def take(self, transfer: int) -> memoryview:
        """Earlier payloads of that fragment are dropped: the island has had no use for them."""
        if not self._payloads.portion.size:
            return m.NO_PAYLOAD
        with self._lock:
            fragment, payload, is_in_order = self._whole.pop(transfer)
            if is_in_order:
                self._whole = {n: each for n, each in self._whole.items() if each.fragment != fragment or n > transfer}
        return payload

    def _deliver(self, shard: int, message: m.Message) -> None:
        with self._lock:
            held = sum(len(each.payload) for each in self._whole.values())
        if held + self._assembler.held_bytes > self._bound:
            self._connections[shard].connection.fail("this host fell too far behind")
        elif isinstance(message, m.Update | m.Copy) and self.receive(shard, message):
            self._inbox.wake()

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or (time.monotonic(), reason)
