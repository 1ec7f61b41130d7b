"""What both ends of the one gRPC stream agree on."""

SERVICE = "diloco.v1.Syncer"
METHOD = "Exchange"
PATH = f"/{SERVICE}/{METHOD}"
TOKEN_KEY = "diloco-token"
ACCEPTED_KEY = "diloco-accepted"


def options(heartbeat_seconds: float) -> list[tuple[str, int]]:
    """Either end notices a dead peer within about the heartbeat deadline."""
    half_ms = max(100, int(heartbeat_seconds * 500))
    return [
        ("grpc.keepalive_time_ms", half_ms),
        ("grpc.keepalive_timeout_ms", half_ms),
        ("grpc.http2.ping_timeout_ms", half_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", half_ms // 2),
        ("grpc.so_reuseport", 0),  # or two syncers could share a port
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),  # which would buffer what is sent
        ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits the back-off of the last
    ]
