"""What this machine tells others to reach it by."""

import contextlib
import ipaddress
import socket
from pathlib import Path

import psutil

from diloco_cli.spec.sections import Network, is_loopback

_ROUTES = Path("/proc/net/route")


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def advertised_host(network: Network) -> str:
    """The machine's name, if that leads to it. A user's certificate is for a name in any case."""
    if network.advertise or not network.listens_everywhere:
        return network.advertise or network.host
    return socket.gethostname() if network.certificate or _named_addresses() else own_address()


def own_address() -> str:
    """The one that its name leads to, or else that of its default route. Loopback only if it has no other."""
    named = _named_addresses()
    routed = _default_interfaces()
    states = psutil.net_if_stats()
    candidates = [
        (each.address not in named, interface not in routed, each.address)
        for interface, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and (interface not in states or states[interface].isup)
        if not is_loopback(each.address) and not ipaddress.ip_address(each.address).is_link_local
    ]
    return min(candidates, key=lambda each: each[:2])[-1] if candidates else "127.0.0.1"


def _named_addresses() -> list[str]:
    """Debian and Ubuntu give a machine's own name the address 127.0.1.1, which is of no use to another."""
    with contextlib.suppress(OSError, UnicodeError):
        return [each for each in socket.gethostbyname_ex(socket.gethostname())[2] if not is_loopback(each)]
    return []


def _default_interfaces() -> list[str]:
    rows = (line.split() for line in _ROUTES.read_text().splitlines()[1:]) if _ROUTES.exists() else ()
    return [interface for interface, destination, *_ in rows if not int(destination, 16)]
