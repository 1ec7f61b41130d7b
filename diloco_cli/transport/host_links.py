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

# A broken connection to a shard is reported only after this long. If the shard has died, that ends the island's
# connection to the coordinator meanwhile, and must not be taken for the island's fault.
_GRACE_SECONDS = 1


class _ShardConnection(NamedTuple):
    piece: Portion
    connection: Connection[Any]


class _WholePayload(NamedTuple):
    fragment: int
    payload: memoryview
    is_in_order: bool  # its header took its turn on the connection, unlike that of a read from storage


class HostLinks:
    """Cuts the host's payloads into a piece for each shard, and joins the pieces that the shards send."""

    def __init__(self, payloads: Payloads, inbox: Inbox[Any]) -> None:
        """Takes the formats of the host's own rows. The inbox is woken whenever a payload has arrived whole."""
        self._payloads = payloads
        self._inbox = inbox
        self._assembler = Assembler(payloads)
        self._bound = 2 * Sizes.of(payloads).backlog
        self._lock = threading.Lock()
        self._connections: dict[int, _ShardConnection] = {}  # by shard
        self._calls: list[Call] = []
        self._whole: dict[int, _WholePayload] = {}  # by transfer
        self._failure: tuple[float, str] | None = None  # when the first connection ended, and why

    def use(self, shard: int, piece: Portion, connection: Connection[Any]) -> None:
        """Uses an existing connection for a shard. The caller has to pass the pieces that arrive on it to `receive`."""
        self._connections[shard] = _ShardConnection(piece, connection)

    def dial(
        self, shard: int, piece: Portion, dialling: Dialling, target: Target, caller: Caller, meter: RateMeter
    ) -> None:
        """Connects to a shard with which the host shares the rows of `piece`, from a new thread."""
        sizes = Sizes.of(self._payloads.on(piece))
        deliver = functools.partial(self._deliver, shard)
        connection = Connection(m.ToIsland, sizes, dialling.heartbeat_seconds, meter, deliver)
        self.use(shard, piece, connection)
        call = Call(dialling, target, caller, connection, self._inbox.start)
        self._calls.append(call)

        def carry() -> None:
            reason = call.run()
            self._fail(f"the connection to the shard at {target.dial} ended: {reason}")

        self._inbox.start(carry)

    def close(self) -> None:
        for call in self._calls:
            call.cancel()

    @property
    def failure(self) -> str | None:
        """Why a connection to a shard has ended, once `_GRACE_SECONDS` have passed since it did."""
        if self._failure is None:
            return None
        failed_at, reason = self._failure
        return reason if time.monotonic() - failed_at >= _GRACE_SECONDS else None

    @property
    def unsent(self) -> int:
        """How many payloads wait for room on the connection that is furthest behind."""
        return max((shard.connection.unsent for shard in self._connections.values()), default=0)

    def send(self, message: m.Contribution | m.Copy) -> None:
        """Sends each shard its piece of a payload of the host's own rows. A copy goes only to the shards it names."""
        for shard, (piece, connection) in self._connections.items():
            if not isinstance(message, m.Copy) or shard in message.shards:
                connection.send(cut(message, self._payloads, piece))

    def receive(self, shard: int, message: m.Update | m.Copy) -> bool:
        """Takes a shard's piece of a payload, and returns whether that completes the payload."""
        whole = self._assembler.add(message, self._connections[shard].piece)
        if whole is None:
            return False
        layout = self._payloads.portion.layout
        fragment = whole.fragment if isinstance(whole, m.Copy) else layout.fragment_of(whole.round)
        self.put(whole.transfer, fragment, whole.payload, is_in_order=True)
        return True

    def put(self, transfer: int, fragment: int, payload: memoryview, is_in_order: bool = False) -> None:
        """Keeps a whole payload until it is taken."""
        with self._lock:
            self._whole[transfer] = _WholePayload(fragment, payload, is_in_order)

    def has(self, transfer: int) -> bool:
        """Returns whether a transfer's payload can be taken. A host that holds no rows needs none."""
        return transfer in self._whole or not self._payloads.portion.size

    def take(self, transfer: int) -> memoryview:
        """Removes and returns a payload.

        Earlier ones of its fragment are dropped, as the island had no use for them.
        """
        if not self._payloads.portion.size:
            return m.NO_PAYLOAD
        with self._lock:
            taken = self._whole.pop(transfer)
            if taken.is_in_order:
                self._whole = {
                    number: held
                    for number, held in self._whole.items()
                    if held.fragment != taken.fragment or number > transfer
                }
        return taken.payload

    def _deliver(self, shard: int, message: m.Message) -> None:
        """Takes a message from a dialled shard, or drops that connection if too many payloads are waiting."""
        with self._lock:
            held_bytes = sum(len(whole.payload) for whole in self._whole.values())
        if held_bytes + self._assembler.held_bytes > self._bound:
            self._connections[shard].connection.fail("this host fell too far behind")
        elif isinstance(message, m.Update | m.Copy):
            is_whole = self.receive(shard, message)
            if is_whole:
                self._inbox.wake()

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or (time.monotonic(), reason)
