"""The syncer's end: one stream per island, turned into events."""

import hmac
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import grpc

from diloco_cli.errors import DilocoError
from diloco_cli.protocol.actions import Closed, LinkTimed, Received
from diloco_cli.protocol.messages import Heartbeat, Hello, Ping, ToIsland, ToSyncer
from diloco_cli.spec.sections import Network
from diloco_cli.transport import channel
from diloco_cli.transport.framing import CHUNK_BYTES, Decoder, FramingError, Outbox, Sizes
from diloco_cli.transport.security import Security, advertised_host

MAX_CONNECTIONS = 1024


class IslandTraffic(NamedTuple):
    island: str
    bytes_up: int
    bytes_down: int
    round_trip_seconds: float | None
    gbps: float | None  # upwards, while a message of several chunks was on its way


@dataclass
class _Stream:
    outbox: Outbox
    island: str | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    reported: tuple[int, int] = (0, 0)
    round_trip: float | None = None
    timed: tuple[int, float] = (0, 0.0)  # bytes and seconds, of chunks that went on with a long message
    ended: bool = False


class Server:
    """`deliver` is called on each stream's own thread. It may raise FramingError to drop the connection."""

    def __init__(
        self,
        network: Network,
        security: Security,
        sizes: Sizes,
        heartbeat_seconds: float,
        deliver: Callable[[Received | LinkTimed | Closed], None],
        file_service: Callable[[bytes], bytes] = lambda _: b"",
    ) -> None:
        self._token, self._sizes, self._deliver, self._file_service = security.token, sizes, deliver, file_service
        self._numbers = itertools.count()
        self._streams: dict[int, _Stream] = {}
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            channel.METHOD: grpc.stream_stream_rpc_method_handler(self._exchange),
            channel.FILES_METHOD: grpc.unary_unary_rpc_method_handler(self._files),
        }
        self._server = grpc.server(
            ThreadPoolExecutor(MAX_CONNECTIONS, thread_name_prefix="send"),
            handlers=[grpc.method_handlers_generic_handler(channel.SERVICE, methods)],
            options=channel.options(heartbeat_seconds),
            maximum_concurrent_rpcs=MAX_CONNECTIONS,
        )
        self.address = _address(advertised_host(network), self._listen(_address(network.host, network.port), security))
        self._server.start()

    def send(self, connection: int, message: ToIsland) -> None:
        if stream := self._streams.get(connection):
            stream.outbox.send(message)

    def disconnect(self, connection: int) -> None:
        if stream := self._streams.get(connection):
            stream.outbox.close()

    def ping(self) -> None:
        for stream in list(self._streams.values()):
            stream.outbox.send(Ping(time.monotonic()))

    def new_traffic(self) -> Iterator[IslandTraffic]:
        """Of each island, since the last call."""
        for connection, stream in list(self._streams.items()):
            if stream.ended:
                del self._streams[connection]
            (up, down), stream.reported = stream.reported, (stream.bytes_up, stream.bytes_down)
            if stream.island and stream.reported != (up, down):
                (size, seconds), stream.timed = stream.timed, (0, 0.0)
                gbps = 8 * size / seconds / 1e9 if seconds else None
                yield IslandTraffic(
                    stream.island, stream.reported[0] - up, stream.reported[1] - down, stream.round_trip, gbps
                )

    def close(self, grace_seconds: float) -> None:
        for connection in list(self._streams):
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

    def _exchange(self, chunks: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._check_token(context)
        context.send_initial_metadata(((channel.ACCEPTED_KEY, "1"),))
        connection = next(self._numbers)
        stream = self._streams[connection] = _Stream(Outbox(self._sizes))
        threading.Thread(target=self._read, args=(connection, stream, chunks), name="receive", daemon=True).start()
        for chunk in stream.outbox.chunks():
            stream.bytes_down += len(chunk)
            yield chunk

    def _read(self, connection: int, stream: _Stream, chunks: Iterator[bytes]) -> None:
        decoder = Decoder[ToSyncer](ToSyncer, self._sizes)
        reason, awaited_since = "connection closed", None
        try:
            for chunk in chunks:
                stream.bytes_up += len(chunk)
                if awaited_since is not None:
                    stream.timed = stream.timed[0] + len(chunk), stream.timed[1] + time.monotonic() - awaited_since
                awaited_since = time.monotonic() if len(chunk) == CHUNK_BYTES else None
                # Part of a long transfer is a sign of life too.
                for message in decoder.feed(chunk) or [Heartbeat()]:
                    if isinstance(message, Ping):
                        stream.round_trip = max(0.0, time.monotonic() - message.sent)
                        self._deliver(LinkTimed(connection, stream.round_trip))
                        continue
                    if isinstance(message, Hello):
                        stream.island = stream.island or message.island
                    self._deliver(Received(connection, message))
        except FramingError as error:
            reason = f"it sent {error}"
        except grpc.RpcError:
            pass
        finally:
            stream.outbox.close()
            stream.ended = True
            self._deliver(Closed(connection, "it fell too far behind" if stream.outbox.overflowed else reason))


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
