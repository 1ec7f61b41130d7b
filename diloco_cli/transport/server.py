"""The listening end, of the coordinator or a shard: connections, turned into events."""

import contextlib
import hmac
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
import msgspec

from diloco_cli.errors import DilocoError
from diloco_cli.protocol.actions import Closed, LinkTimed, LinkTimes, Received
from diloco_cli.protocol.messages import Hello, Message, Ping
from diloco_cli.protocol.shard.messages import ToCoordinator
from diloco_cli.spec.sections import MAX_STREAMS, Network
from diloco_cli.transport import channel
from diloco_cli.transport.addresses import advertised_host, with_port
from diloco_cli.transport.channel import Caller
from diloco_cli.transport.connection import Connection
from diloco_cli.transport.framing import FramingError
from diloco_cli.transport.security import Security
from diloco_cli.transport.sizes import Sizes
from diloco_cli.transport.striping import RateMeter

_MAX_ISLANDS = 1024
_MAX_CALLS = _MAX_ISLANDS * (1 + MAX_STREAMS)

Deliver = Callable[[Received | LinkTimed | Closed], None]


class IslandTraffic(NamedTuple):
    island: str
    bytes_up: int
    bytes_down: int
    round_trip_seconds: float | None
    gbps: float | None  # upwards, while a payload is on its way
    streams: int


class _Peer:
    """One connection, and what is known of the island at its other end."""

    def __init__(
        self, number: int, island: str | None, sizes: Sizes, heartbeat_seconds: float, deliver: Deliver
    ) -> None:
        self._number = number
        self._sizes = sizes
        self._deliver = deliver
        self.connection = Connection[ToCoordinator](ToCoordinator, sizes, heartbeat_seconds, RateMeter(), self._receive)
        self.streams: set[int] = set()
        self.ended = False
        self._island = island
        self._has_spoken = False
        self._times = LinkTimes()
        self._last_round_trip = 0.0
        self._reported = 0, 0

    def ping(self) -> None:
        self.connection.send(Ping(time.monotonic(), self._last_round_trip))

    def new_traffic(self) -> IslandTraffic | None:
        (up, down) = self._reported
        self._reported = (self.connection.bytes_received, self.connection.bytes_sent)
        if not self._island or self._reported == (up, down):
            return None
        gbps = 8 * self._sizes.contribution / self._times.upload / 1e9 if self._times.upload else None
        moved = self._reported[0] - up, self._reported[1] - down
        return IslandTraffic(self._island, *moved, self._times.round_trip or None, gbps, len(self.streams))

    def read_control(self, encoded: Iterator[bytes]) -> None:
        reason = "connection closed"
        try:
            self.connection.control_input(encoded, self._echoed)
        except FramingError as error:
            reason = f"it sent {error}"
        except grpc.RpcError:
            pass
        finally:
            self.connection.close()
            self.ended = True
            self._deliver(Closed(self._number, self.connection.failure or reason))

    def read_data(self, stream: int, encoded: Iterator[bytes]) -> None:
        self.streams.add(stream)
        with contextlib.suppress(grpc.RpcError):
            self.connection.data_input(stream, encoded)
        self.streams.discard(stream)

    def _receive(self, message: ToCoordinator) -> None:
        self._deliver(Received(self._number, message))
        if isinstance(message, Hello) and not self._has_spoken:
            self._has_spoken = True
            if self._last_round_trip:
                self._deliver(LinkTimed(self._number, self._times))

    def _echoed(self, ping: Ping) -> None:
        is_first = not self._last_round_trip
        self._last_round_trip = max(1e-6, time.monotonic() - ping.sent)
        self.connection.timed(self._last_round_trip)
        self._times = LinkTimes(self.connection.round_trip, ping.upload_seconds, self.connection.payload_seconds)
        self._deliver(LinkTimed(self._number, self._times))
        if is_first:
            self.ping()  # the island opens its data streams by the round trip


class Server:
    """Its callbacks run on the streams' own threads. `accept` gives the sizes of a new connection's payloads."""

    def __init__(
        self,
        network: Network,
        security: Security,
        accept: Callable[[int, Caller], Sizes],
        heartbeat_seconds: float,
        deliver: Deliver,
        file_service: Callable[[bytes], bytes] = lambda _: b"",
        connected: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._token = security.token
        self._accept = accept
        self._deliver = deliver
        self._file_service = file_service
        self._heartbeat_seconds = heartbeat_seconds
        self._connected = connected
        # Random, so that a data stream that was meant for an earlier syncer finds no connection here.
        self._numbers = itertools.count(secrets.randbits(48))
        self._peers: dict[int, _Peer] = {}
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            channel.METHOD: grpc.stream_stream_rpc_method_handler(self._exchange),
            channel.DATA_METHOD: grpc.stream_stream_rpc_method_handler(self._data),
            channel.FILES_METHOD: grpc.unary_unary_rpc_method_handler(self._files),
        }
        self._server = grpc.server(
            ThreadPoolExecutor(_MAX_CALLS, thread_name_prefix="send"),
            handlers=[grpc.method_handlers_generic_handler(channel.SERVICE, methods)],
            options=channel.options(heartbeat_seconds),
            maximum_concurrent_rpcs=_MAX_CALLS,
        )
        port = self._listen(with_port(network.host, network.port), security)
        self.address = with_port(advertised_host(network), port)
        self._server.start()

    def send(self, connection: int, message: Message, more: bool = False) -> None:
        peer = self._peers.get(connection)
        if peer:
            peer.connection.send(message, more)

    def disconnect(self, connection: int) -> None:
        peer = self._peers.get(connection)
        if peer:
            peer.connection.close()

    def ping(self) -> int:
        """Returns how many connections there are."""
        peers = list(self._peers.values())
        for peer in peers:
            peer.ping()
        return len(peers)

    def new_traffic(self) -> Iterator[IslandTraffic]:
        """Of each island, since the last call."""
        for connection, peer in list(self._peers.items()):
            if peer.ended:
                del self._peers[connection]
            yield from filter(None, [peer.new_traffic()])

    def close(self, grace_seconds: float) -> None:
        for connection in list(self._peers):
            self.disconnect(connection)
        self._server.stop(grace_seconds).wait()

    def _listen(self, address: str, security: Security) -> int:
        try:
            if not (security.key and security.certificate):
                return self._server.add_insecure_port(address)
            pair = security.key, security.certificate
            return self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        except RuntimeError:
            raise DilocoError(
                f"The syncer cannot listen on {address}. Is network.host an address of this machine, "
                "and network.port free?"
            ) from None

    def _check_token(self, context: grpc.ServicerContext) -> None:
        offered = dict(context.invocation_metadata()).get(channel.TOKEN_KEY, "")
        if not hmac.compare_digest(str(offered).encode(), self._token.encode()):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the run's token is missing or wrong")

    def _files(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        self._check_token(context)
        return self._file_service(request)

    def _exchange(self, encoded: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._check_token(context)
        number = next(self._numbers)
        described = dict(context.invocation_metadata()).get(channel.CALLER_KEY)
        caller = msgspec.msgpack.decode(described, type=Caller) if isinstance(described, bytes) else Caller()
        sizes = self._accept(number, caller)
        peer = self._peers[number] = _Peer(number, caller.island, sizes, self._heartbeat_seconds, self._deliver)
        self._connected(number)
        threading.Thread(target=peer.read_control, args=[encoded], name="receive", daemon=True).start()
        context.send_initial_metadata(((channel.ACCEPTED_KEY, str(number)),))
        peer.ping()
        return peer.connection.control_output(with_heartbeats=False)

    def _data(self, encoded: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._check_token(context)
        metadata = dict(context.invocation_metadata())
        number = int(metadata[channel.ACCEPTED_KEY])
        stream = int(metadata[channel.STREAM_KEY])
        peer = self._peers.get(number)
        if not peer:
            context.abort(grpc.StatusCode.NOT_FOUND, "its connection has ended")
        chunks = peer.connection.data_output(stream)
        threading.Thread(target=peer.read_data, args=[stream, encoded], name="receive", daemon=True).start()
        context.send_initial_metadata(())
        return chunks
