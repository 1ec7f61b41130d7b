"""The listening end, of the coordinator or of a shard. It turns what happens on its connections into events."""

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
from diloco_cli.spec.hardware import GIGABIT_BYTES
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
_SHORTEST_ROUND_TRIP = 1e-6  # in seconds, since zero stands for a round trip that has not been measured

Deliver = Callable[[Received | LinkTimed | Closed], None]


class IslandTraffic(NamedTuple):
    """The bytes that one connection has carried since it was last reported, and the state of its link."""

    island: str
    bytes_up: int
    bytes_down: int
    round_trip_seconds: float | None
    gbps: float | None  # the rate of an upload, while a payload is on its way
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
        self._has_said_hello = False
        self._times = LinkTimes()
        self._last_round_trip = 0.0
        self._reported_up = 0
        self._reported_down = 0

    def ping(self) -> None:
        self.connection.send(Ping(time.monotonic(), self._last_round_trip))

    def new_traffic(self) -> IslandTraffic | None:
        """Returns the traffic since the last call, or None if there was none or the peer is not an island."""
        bytes_up = self.connection.bytes_received - self._reported_up
        bytes_down = self.connection.bytes_sent - self._reported_down
        self._reported_up += bytes_up
        self._reported_down += bytes_down
        if not self._island or not (bytes_up or bytes_down):
            return None
        gbps = self._sizes.contribution / self._times.upload / GIGABIT_BYTES if self._times.upload else None
        round_trip = self._times.round_trip or None
        return IslandTraffic(self._island, bytes_up, bytes_down, round_trip, gbps, len(self.streams))

    def read_control(self, encoded: Iterator[bytes]) -> None:
        """Reads the control stream to its end, and then reports the connection as closed."""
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
        if isinstance(message, Hello) and not self._has_said_hello:
            self._has_said_hello = True
            # The coordinator ignores the times of a connection until its `Hello`, so they are reported again.
            if self._last_round_trip:
                self._deliver(LinkTimed(self._number, self._times))

    def _echoed(self, ping: Ping) -> None:
        """Takes a ping that has come back, and reports the link's times."""
        is_first = not self._last_round_trip
        self._last_round_trip = max(_SHORTEST_ROUND_TRIP, time.monotonic() - ping.sent)
        self.connection.timed(self._last_round_trip)
        self._times = LinkTimes(self.connection.round_trip, ping.upload_seconds, self.connection.payload_seconds)
        self._deliver(LinkTimed(self._number, self._times))
        if is_first:
            self.ping()  # this tells the island the round trip, by which it opens its data streams


class Server:
    """A gRPC server that numbers its connections, and passes their events to `deliver`.

    `accept` gives the sizes of a new connection's payloads, and `connected` is called once the connection can be sent
    on. All callbacks run on the streams' own threads.
    """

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
        self.first_epoch = 0  # a coordinator sets it once it holds the leader lease
        # The numbers start at random, so that a data stream meant for an earlier syncer finds no connection here.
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
        """Queues a message as `Connection.send` does, or drops it if the connection is gone."""
        peer = self._peers.get(connection)
        if peer:
            peer.connection.send(message, more)

    def disconnect(self, connection: int) -> None:
        peer = self._peers.get(connection)
        if peer:
            peer.connection.close()

    def ping(self) -> int:
        """Pings every connection, and returns how many there are."""
        peers = list(self._peers.values())
        for peer in peers:
            peer.ping()
        return len(peers)

    def new_traffic(self) -> Iterator[IslandTraffic]:
        """Yields each island's traffic since the last call, and forgets the connections that have ended."""
        for connection, peer in list(self._peers.items()):
            if peer.ended:
                del self._peers[connection]
            traffic = peer.new_traffic()
            if traffic:
                yield traffic

    def close(self, grace_seconds: float) -> None:
        for connection in list(self._peers):
            self.disconnect(connection)
        self._server.stop(grace_seconds).wait()

    def _listen(self, address: str, security: Security) -> int:
        """Binds the address, with TLS if there is a key and a certificate, and returns the port."""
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

    def _check_epoch(self, context: grpc.ServicerContext) -> None:
        """Turns away a caller that wants this address's previous syncer.

        It would hang up on seeing the leader lease change hands, and then count as lost.
        """
        wanted = int(dict(context.invocation_metadata()).get(channel.FIRST_EPOCH_KEY, 0))
        if wanted not in (0, self.first_epoch):
            context.abort(grpc.StatusCode.UNAVAILABLE, "a new syncer is taking over")

    def _files(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        self._check_token(context)
        return self._file_service(request)

    def _exchange(self, encoded: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Serves a new connection's control stream. A thread reads its input, and gRPC writes what this returns."""
        self._check_token(context)
        self._check_epoch(context)
        number = next(self._numbers)
        encoded_caller = dict(context.invocation_metadata()).get(channel.CALLER_KEY)
        caller = msgspec.msgpack.decode(encoded_caller, type=Caller) if isinstance(encoded_caller, bytes) else Caller()
        sizes = self._accept(number, caller)
        peer = _Peer(number, caller.island, sizes, self._heartbeat_seconds, self._deliver)
        self._peers[number] = peer
        self._connected(number)

        threading.Thread(target=peer.read_control, args=[encoded], name="receive", daemon=True).start()
        context.send_initial_metadata(((channel.ACCEPTED_KEY, str(number)),))
        peer.ping()
        return peer.connection.control_output(with_heartbeats=False)

    def _data(self, encoded: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Serves a data stream of an existing connection, in the same way as `_exchange`."""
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
