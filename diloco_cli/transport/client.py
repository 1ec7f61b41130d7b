"""An island's end: keeps a connection to the current syncer open, from threads of its own."""

import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterator

import grpc
from msgspec import Struct

from diloco_cli.protocol.messages import Ping, ToIsland, ToSyncer
from diloco_cli.spec.sections import Network
from diloco_cli.transport import channel
from diloco_cli.transport.connection import Connection
from diloco_cli.transport.framing import FramingError, Sizes
from diloco_cli.transport.inbox import Inbox
from diloco_cli.transport.security import Security
from diloco_cli.transport.striping import RateMeter, stream_count

_RETRY_SECONDS = 0.2
_SUCCESSOR_POLL_SECONDS = 0.5


class Target(Struct, frozen=True):
    epoch: int
    address: str  # as the syncer advertises it
    dial: str  # the same, unless the way there is through a proxy


class Opened(Struct, frozen=True):
    number: int
    connection: Connection[ToIsland]


class Arrived(Struct, frozen=True):
    number: int  # of its connection
    message: ToIsland


class Dropped(Struct, frozen=True):
    reason: str


class Link(contextlib.AbstractContextManager["Link"]):
    def __init__(
        self,
        find_syncer: Callable[[], Target | None],
        network: Network,
        security: Security,
        sizes: Sizes,
        heartbeat_seconds: float,
        declared_gbps: float | None = None,
    ) -> None:
        self._find_syncer, self._network, self._security, self._sizes = find_syncer, network, security, sizes
        self._heartbeat_seconds, self._declared_gbps = heartbeat_seconds, declared_gbps
        self._inbox = Inbox[Opened | Arrived | Dropped | Exception](sizes.backlog)
        self._unready = queue.SimpleQueue[tuple[Connection[ToIsland], Callable[[], ToSyncer]] | None]()
        self._meter = RateMeter()  # it outlasts a connection, so that a new syncer learns at once who is well connected
        self._closing = threading.Event()
        self._current: tuple[Target, grpc.RpcContext] | None = None
        self._threads = list(map(self._start, (self._stay_connected, self._follow_successors, self._send_once_ready)))

    @property
    def unready(self) -> int:
        return self._unready.qsize()

    def send_when_ready(self, connection: Connection[ToIsland], message: Callable[[], ToSyncer]) -> None:
        """For a message whose payload is still on a device. Neither the caller nor other messages wait for it."""
        self._unready.put((connection, message))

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
        self._unready.put(None)
        if self._current:
            self._current[1].cancel()
        for thread in self._threads:
            thread.join(self._heartbeat_seconds)

    def _start(self, job: Callable[[], None]) -> threading.Thread:
        def report_errors() -> None:
            try:
                job()
            except Exception as error:
                self._inbox.put(error)

        (thread := threading.Thread(target=report_errors, name="link", daemon=True)).start()
        return thread

    def _send_once_ready(self) -> None:
        for connection, message in iter(self._unready.get, None):
            connection.send(message())

    def _stay_connected(self) -> None:
        for number in itertools.count():
            if target := self._find_syncer():
                self._inbox.put(Dropped(self._converse(number, target)))
            if self._closing.wait(_RETRY_SECONDS):
                return

    def _follow_successors(self) -> None:
        """A frozen syncer keeps its connections open. Once it has a successor, they are not worth waiting on."""
        while not self._closing.wait(_SUCCESSOR_POLL_SECONDS):
            if (current := self._current) and self._find_syncer() not in (None, current[0]):
                current[1].cancel()

    def _converse(self, number: int, target: Target) -> str:
        """Carries one connection to its end, and says why it ended."""

        def deliver(message: ToIsland) -> None:
            self._inbox.put(Arrived(number, message), self._sizes.weight(message))

        connection = Connection[ToIsland](ToIsland, self._sizes, self._heartbeat_seconds, self._meter, deliver)
        with self._dial(target) as opened, contextlib.closing(connection):
            exchange: grpc.StreamStreamMultiCallable[bytes, bytes] = opened.stream_stream(channel.PATH)
            token = channel.TOKEN_KEY, self._security.token
            call = exchange(connection.control_output(with_heartbeats=True), metadata=(token,))
            self._current = target, call
            if self._closing.is_set():
                call.cancel()
            try:
                if name := dict(call.initial_metadata() or ()).get(channel.ACCEPTED_KEY):
                    self._inbox.put(Opened(number, connection))
                metadata = token, (channel.ACCEPTED_KEY, str(name))
                streams = _DataStreams(connection, functools.partial(self._dial, target), metadata, self._start)
                with contextlib.closing(streams):
                    connection.control_input(call, functools.partial(self._echo, connection, streams))
            except FramingError as error:
                return f"the syncer sent {error}"
            except grpc.RpcError:
                if call.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise channel.refusal(target.dial, call) from None
                return str(call.details())
        return connection.failure or "the syncer closed the connection"

    def _echo(self, connection: Connection[ToIsland], streams: "_DataStreams", ping: Ping) -> None:
        connection.send(Ping(ping.sent, upload_seconds=connection.payload_seconds))
        if ping.round_trip:
            connection.timed(ping.round_trip)
        streams.grow_to(
            stream_count(self._network, connection.idle_round_trip, self._sizes.encoded, self._declared_gbps)
        )

    def _dial(self, target: Target) -> grpc.Channel:
        return channel.dial(target.dial, target.address, self._security, self._heartbeat_seconds)


class _DataStreams:
    """Those of one connection. Each is opened again whenever it breaks."""

    def __init__(
        self,
        connection: Connection[ToIsland],
        dial: Callable[[], grpc.Channel],
        metadata: tuple[tuple[str, str], ...],
        start: Callable[[Callable[[], None]], threading.Thread],
    ) -> None:
        self._connection, self._dial, self._metadata, self._start = connection, dial, metadata, start
        self._numbers = itertools.count()
        self._threads: list[threading.Thread] = []
        self._calls: set[grpc.RpcContext] = set()

    def grow_to(self, count: int) -> None:
        self._threads += [self._start(self._keep_open) for _ in range(count - len(self._threads))]

    def close(self) -> None:
        self._connection.close()
        for call in list(self._calls):
            call.cancel()
        for thread in self._threads:
            thread.join()

    def _keep_open(self) -> None:
        while not self._connection.closed.is_set():
            with self._dial() as opened, contextlib.suppress(grpc.RpcError):
                self._carry(opened, next(self._numbers))
            self._connection.closed.wait(_RETRY_SECONDS)

    def _carry(self, opened: grpc.Channel, stream: int) -> None:
        is_accepted, chunks = threading.Event(), self._connection.data_output(stream)

        def once_accepted() -> Iterator[bytes]:
            """Chunks must not wait in a stream that is still connecting, while others could carry them."""
            is_accepted.wait()
            yield from chunks

        exchange: grpc.StreamStreamMultiCallable[bytes, bytes] = opened.stream_stream(channel.DATA_PATH)
        self._calls.add(
            call := exchange(once_accepted(), metadata=(*self._metadata, (channel.STREAM_KEY, str(stream))))
        )
        try:
            if self._connection.closed.is_set():
                call.cancel()
            call.initial_metadata()
            is_accepted.set()
            self._connection.data_input(stream, call)
        finally:
            self._calls.discard(call)
