"""An island's end: keeps a stream to the syncer open, from a thread of its own."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from diloco_cli.errors import DilocoError
from diloco_cli.sync.messages import ToIsland
from diloco_cli.transport import channel
from diloco_cli.transport.queues import Inbox, Outbox
from diloco_cli.transport.wire import Decoder, Sizes, WireError

_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Opened:
    connection: int
    outbox: Outbox


@dataclass(frozen=True)
class Arrived:
    connection: int
    message: ToIsland


@dataclass(frozen=True)
class Dropped:
    reason: str


class Link(contextlib.AbstractContextManager["Link"]):
    def __init__(
        self, find_syncer: Callable[[], str | None], token: str, sizes: Sizes, heartbeat_seconds: float
    ) -> None:
        self._find_syncer, self._token, self._sizes = find_syncer, token, sizes
        self._heartbeat_seconds = heartbeat_seconds
        self._inbox = Inbox[Opened | Arrived | Dropped | Exception](sizes.backlog)
        self._closing = threading.Event()
        self._channel: grpc.Channel | None = None
        self._thread = threading.Thread(target=self._stay_connected, name="link", daemon=True)
        self._thread.start()

    def poll(self, timeout: float) -> list[Opened | Arrived | Dropped]:
        events = []
        for event in self._inbox.take(timeout):
            if isinstance(event, Exception):
                raise event
            events.append(event)
        return events

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._inbox.close()
        if self._channel:
            self._channel.close()
        self._thread.join(self._heartbeat_seconds)

    def _stay_connected(self) -> None:
        try:
            for connection in itertools.count():
                if address := self._find_syncer():
                    self._inbox.put(Dropped(self._converse(connection, address)))
                if self._closing.wait(_RETRY_SECONDS):
                    return
        except Exception as error:
            self._inbox.put(error)

    def _converse(self, connection: int, address: str) -> str:
        """Carries one stream to its end, and says why it ended."""
        outbox, decoder = Outbox(self._sizes), Decoder[ToIsland](ToIsland, self._sizes)
        options = channel.options(self._heartbeat_seconds)
        with grpc.insecure_channel(address, options) as self._channel, contextlib.closing(outbox):
            exchange: grpc.StreamStreamMultiCallable[bytes, bytes] = self._channel.stream_stream(channel.PATH)
            call = exchange(outbox.chunks(self._heartbeat_seconds / 4), metadata=((channel.TOKEN_KEY, self._token),))
            try:
                if channel.ACCEPTED_KEY in dict(call.initial_metadata() or ()):
                    self._inbox.put(Opened(connection, outbox))
                for chunk in call:
                    for message in decoder.feed(chunk):
                        self._inbox.put(Arrived(connection, message), self._sizes.weight(message))
            except WireError as error:
                return f"the syncer sent {error}"
            except grpc.RpcError:
                if call.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise DilocoError(f"The syncer at {address} refused this island: {call.details()}.") from None
                return str(call.details())
        return "the syncer closed the connection"
