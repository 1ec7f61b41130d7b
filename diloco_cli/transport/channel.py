"""What both ends of the gRPC service agree on."""

import grpc
import msgspec

from diloco_cli.errors import DilocoError, InputError
from diloco_cli.spec.sections import is_loopback
from diloco_cli.transport.security import Security

SERVICE = "diloco.v1.Syncer"
METHOD = "Exchange"
PATH = f"/{SERVICE}/{METHOD}"
DATA_METHOD = "Data"
DATA_PATH = f"/{SERVICE}/{DATA_METHOD}"
FILES_METHOD = "Files"
TOKEN_KEY = "diloco-token"
ACCEPTED_KEY = "diloco-accepted"  # holds the connection's number, by which its data streams find it
STREAM_KEY = "diloco-stream"
CALLER_KEY = "diloco-caller-bin"
FIRST_EPOCH_KEY = "diloco-first-epoch"  # of the syncer that the caller wants
_PING_BEHIND_PAYLOADS_MS = 600_000


class Caller(msgspec.Struct, frozen=True):
    """What a server has to know of a connection before its first message."""

    rows: tuple[tuple[int, int, int], ...] = ()  # the spans of each fragment that the host holds
    island: str | None = None
    connection: int | None = None  # the number of the island's connection to the coordinator, unless this is it


def options(heartbeat_seconds: float, carries_payloads: bool = True) -> list[tuple[str, int]]:
    """Returns the gRPC options for either end of a channel.

    No channel is given up for a silence shorter than the heartbeat deadline. On a channel without payloads, a ping
    shows a dead peer soon after that. With payloads, a ping waits behind all that the socket's buffer holds, which on
    a slow link can take minutes. A dead peer then shows by its heartbeats, its acknowledgements or a call's deadline.
    """
    deadline_ms = max(400, int(heartbeat_seconds * 1000))
    ping_interval_ms = deadline_ms // 4
    return [
        ("grpc.keepalive_time_ms", ping_interval_ms),
        ("grpc.keepalive_timeout_ms", deadline_ms),  # gRPC also makes this the socket's TCP_USER_TIMEOUT
        ("grpc.http2.ping_timeout_ms", _PING_BEHIND_PAYLOADS_MS if carries_payloads else deadline_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", ping_interval_ms // 2),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.so_reuseport", 0),  # otherwise two syncers could share a port
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),  # retries would buffer all that is sent
        ("grpc.use_local_subchannel_pool", 1),  # otherwise channels would share a TCP connection and its back-off
    ]


def dial(
    address: str, advertised: str, security: Security, heartbeat_seconds: float, carries_payloads: bool = True
) -> grpc.Channel:
    """Opens a channel to `address`, whose server is known by the address `advertised`. Only loopback may lack TLS."""
    settings = options(heartbeat_seconds, carries_payloads)
    if security.authority:
        server_name = ("grpc.ssl_target_name_override", security.server_name(advertised))
        credentials = grpc.ssl_channel_credentials(security.authority)
        return grpc.secure_channel(address, credentials, [*settings, server_name])
    host, _, _ = address.rpartition(":")
    if not (address.startswith("unix:") or is_loopback(host)):
        raise InputError(
            f"{address} is not on loopback, so it needs TLS: a run with another network.host, and its certificate.pem."
        )
    return grpc.insecure_channel(address, settings)


def refusal(address: str, call: grpc.Call | grpc.RpcError) -> DilocoError:
    """Returns the error to raise when the server has rejected a call's token."""
    return DilocoError(f"The syncer at {address} refused this process: {call.details()}.")
