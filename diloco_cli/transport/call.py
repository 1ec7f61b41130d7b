"""The dialling end of one connection, from its first byte to its last."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import grpc
import msgspec

from diloco_cli.algorithm.portions import Portion
from diloco_cli.protocol.messages import Ping
from diloco_cli.protocol.settings import REDIAL_SECONDS
from diloco_cli.spec.sections import Network
from diloco_cli.transport import channel
from diloco_cli.transport.channel import Caller
from diloco_cli.transport.connection import Connection
from diloco_cli.transport.framing import FramingError
from diloco_cli.transport.security import Security
from diloco_cli.transport.striping import stream_count

StartThread = Callable[[Callable[[], None]], threading.Thread]


class Target(msgspec.Struct, frozen=True):
    """A coordinator or a shard to connect to."""

    first_epoch: int  # tells a successor from its predecessor, where both have one address. Zero stands for any
    address: str  # the address that it advertises
    dial: str  # the address to dial, which differs only if the way there is through a proxy


@dataclass(frozen=True)
class Dialling:
    """How a process makes its connections."""

    network: Network
    security: Security
    heartbeat_seconds: float
    declared_gbps: float | None = None

    def for_piece(self, piece: Portion) -> "Dialling":
        """Returns the settings for a connection that carries only these rows, and so gets only a share of the link."""
        if not self.declared_gbps:
            return self
        return replace(self, declared_gbps=self.declared_gbps * piece.size / piece.layout.size)


class Call:
    """Carries a `Connection` over gRPC: one call for its control stream, and more for its data streams."""

    def __init__(
        self, dialling: Dialling, target: Target, caller: Caller, connection: Connection[Any], start: StartThread
    ) -> None:
        self.target = target
        self.connection = connection
        self._dialling = dialling
        self._caller = caller
        self._start = start
        self._call: grpc.RpcContext | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        """Makes `run` return, even if it has not begun yet. Any thread may call this."""
        self._is_cancelled = True
        if self._call:
            self._call.cancel()

    def run(self, accepted: Callable[[], None] = lambda: None) -> str:
        """Carries the connection until it ends, and returns why it did. Calls `accepted` once the server accepts it."""
        connection = self.connection
        token = (channel.TOKEN_KEY, self._dialling.security.token)
        with self._dial(carries_payloads=False) as opened, contextlib.closing(connection):
            exchange: grpc.StreamStreamMultiCallable[bytes, bytes] = opened.stream_stream(channel.PATH)
            caller = (channel.CALLER_KEY, msgspec.msgpack.encode(self._caller))
            wanted = (channel.FIRST_EPOCH_KEY, str(self.target.first_epoch))
            call = exchange(connection.control_output(with_heartbeats=True), metadata=(token, caller, wanted))
            self._call = call
            if self._is_cancelled:
                call.cancel()

            try:
                name = dict(call.initial_metadata() or ()).get(channel.ACCEPTED_KEY)
                if name:
                    accepted()
                data_metadata = (token, (channel.ACCEPTED_KEY, str(name)))
                streams = _DataStreams(connection, self._dial, data_metadata, self._start)
                with contextlib.closing(streams):
                    connection.control_input(call, pinged=functools.partial(self._echo, streams))
            except FramingError as error:
                return f"the syncer sent {error}"
            except grpc.RpcError:
                if call.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise channel.refusal(self.target.dial, call) from None
                return connection.failure or str(call.details())
        return connection.failure or "the syncer closed the connection"

    def _echo(self, streams: "_DataStreams", ping: Ping) -> None:
        """Sends a ping back, and opens as many data streams as the measured round trip calls for."""
        connection = self.connection
        connection.send(Ping(ping.sent, upload_seconds=connection.payload_seconds))
        if ping.round_trip:
            connection.timed(ping.round_trip)
        carries_payloads = connection.sizes.exact > 0
        if carries_payloads:
            count = stream_count(
                self._dialling.network,
                connection.idle_round_trip,
                connection.sizes.encoded,
                self._dialling.declared_gbps,
            )
            streams.grow_to(count)

    def _dial(self, carries_payloads: bool = True) -> grpc.Channel:
        target = self.target
        dialling = self._dialling
        return channel.dial(
            target.dial, target.address, dialling.security, dialling.heartbeat_seconds, carries_payloads
        )


class _DataStreams:
    """The data streams of one connection. Each has a thread, which opens it again whenever it breaks."""

    def __init__(
        self,
        connection: Connection[Any],
        dial: Callable[[], grpc.Channel],
        metadata: tuple[tuple[str, str], ...],
        start: StartThread,
    ) -> None:
        self._connection = connection
        self._dial = dial
        self._metadata = metadata
        self._start = start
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
            self._connection.closed.wait(REDIAL_SECONDS)

    def _carry(self, opened: grpc.Channel, stream: int) -> None:
        """Carries one data stream until it ends."""
        is_accepted = threading.Event()
        chunks = self._connection.data_output(stream)

        def once_accepted() -> Iterator[bytes]:
            # Chunks must not wait in a stream that is still connecting, while others could carry them.
            is_accepted.wait()
            yield from chunks

        exchange: grpc.StreamStreamMultiCallable[bytes, bytes] = opened.stream_stream(channel.DATA_PATH)
        call = exchange(once_accepted(), metadata=(*self._metadata, (channel.STREAM_KEY, str(stream))))
        self._calls.add(call)
        try:
            if self._connection.closed.is_set():
                call.cancel()
            call.initial_metadata()  # waits for the server to accept the stream
            is_accepted.set()
            self._connection.data_input(stream, call)
        finally:
            self._calls.discard(call)
