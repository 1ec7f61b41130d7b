"""An island's end: keeps a stream to the current syncer open, from threads of its own."""

import contextlib
import itertools
import threading
from collections.abc import Callable

import grpc
from msgspec import Struct

from diloco_cli.protocol.messages import Ping, ToIsland
from diloco_cli.transport import channel
from diloco_cli.transport.framing import Decoder, FramingError, Inbox, Outbox, Sizes
from diloco_cli.transport.security import Security

_RETRY_SECONDS = 0.2
_SUCCESSOR_POLL_SECONDS = 0.5


class Target(Struct, frozen=True):
    epoch: int
    address: str  # as the syncer advertises it
    dial: str  # the same, unless the way there is through a proxy


class Opened(Struct, frozen=True):
    connection: int
    outbox: Outbox


class Arrived(Struct, frozen=True):
    connection: int
    message: ToIsland


class Dropped(Struct, frozen=True):
    reason: str


class Link(contextlib.AbstractContextManager["Link"]):
    def __init__(
        self, find_syncer: Callable[[], Target | None], security: Security, sizes: Sizes, heartbeat_seconds: float
    ) -> None:
        self._find_syncer, self._security, self._sizes = find_syncer, security, sizes
        self._heartbeat_seconds = heartbeat_seconds
        self._inbox = Inbox[Opened | Arrived | Dropped | Exception](sizes.backlog)
        self._closing = threading.Event()
        self._current: tuple[Target, grpc.RpcContext] | None = None
        self._threads = [
            threading.Thread(target=self._report_errors, args=[job], name="link", daemon=True)
            for job in (self._stay_connected, self._follow_successors)
        ]
        for thread in self._threads:
            thread.start()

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
        if self._current:
            self._current[1].cancel()
        for thread in self._threads:
            thread.join(self._heartbeat_seconds)

    def _report_errors(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self._inbox.put(error)

    def _stay_connected(self) -> None:
        for connection in itertools.count():
            if target := self._find_syncer():
                self._inbox.put(Dropped(self._converse(connection, target)))
            if self._closing.wait(_RETRY_SECONDS):
                return

    def _follow_successors(self) -> None:
        """A frozen syncer keeps its connections open. Once it has a successor, they are not worth waiting on."""
        while not self._closing.wait(_SUCCESSOR_POLL_SECONDS):
            if (current := self._current) and self._find_syncer() not in (None, current[0]):
                current[1].cancel()

    def _converse(self, connection: int, target: Target) -> str:
        """Carries one stream to its end, and says why it ended."""
        outbox, decoder = Outbox(self._sizes), Decoder[ToIsland](ToIsland, self._sizes)
        with self._dial(target) as opened, contextlib.closing(outbox):
            exchange: grpc.StreamStreamMultiCallable[bytes, bytes] = opened.stream_stream(channel.PATH)
            metadata = ((channel.TOKEN_KEY, self._security.token),)
            call = exchange(outbox.chunks(self._heartbeat_seconds / 4), metadata=metadata)
            self._current = target, call
            if self._closing.is_set():
                call.cancel()
            try:
                if channel.ACCEPTED_KEY in dict(call.initial_metadata() or ()):
                    self._inbox.put(Opened(connection, outbox))
                for chunk in call:
                    for message in decoder.feed(chunk):
                        if isinstance(message, Ping):
                            outbox.send(message)
                        else:
                            self._inbox.put(Arrived(connection, message), self._sizes.weight(message))
            except FramingError as error:
                return f"the syncer sent {error}"
            except grpc.RpcError:
                if call.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise channel.refusal(target.dial, call) from None
                return str(call.details())
        return "the syncer closed the connection"

    def _dial(self, target: Target) -> grpc.Channel:
        return channel.dial(target.dial, target.address, self._security, self._heartbeat_seconds)
