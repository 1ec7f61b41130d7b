"""The address that this machine gives to others, so that they can reach it."""

import contextlib
import ipaddress
import socket
from pathlib import Path

import psutil

from diloco_cli.spec.sections import Network, is_loopback

_ROUTES = Path("/proc/net/route")


def with_port(host: str, port: int) -> str:
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    return f"[{host}]:{port}" if is_bare_ipv6 else f"{host}:{port}"


def advertised_host(network: Network) -> str:
    """Returns the host name or address at which others should dial this machine."""
    if network.advertise:
        return network.advertise
    if not network.listens_everywhere:
        return network.host
    # The machine's name is used if it leads to the machine. A user's certificate is for a name in any case.
    if network.certificate or _named_addresses():
        return socket.gethostname()
    return own_address()


def own_address() -> str:
    """Returns the IPv4 address that the machine's name leads to, or else that of its default route.

    It is the loopback address only if the machine has no other.
    """
    named = _named_addresses()
    routed = _default_interfaces()

    def preference(candidate: tuple[str, str]) -> tuple[bool, bool]:
        interface, address = candidate
        return address in named, interface in routed

    candidates = _usable_addresses()
    if not candidates:
        return "127.0.0.1"
    _, address = max(candidates, key=preference)
    return address


def _usable_addresses() -> list[tuple[str, str]]:
    """Returns the interface and address of each IPv4 address that another machine could dial."""
    states = psutil.net_if_stats()
    usable = []
    for interface, entries in psutil.net_if_addrs().items():
        if interface in states and not states[interface].isup:
            continue
        for address in [entry.address for entry in entries if entry.family == socket.AF_INET]:
            if not is_loopback(address) and not ipaddress.ip_address(address).is_link_local:
                usable.append((interface, address))
    return usable


def _named_addresses() -> list[str]:
    """Returns the addresses that the machine's own name resolves to, apart from loopback ones.

    Debian and Ubuntu give that name the address 127.0.1.1, which is of no use to another machine.
    """
    with contextlib.suppress(OSError, UnicodeError):
        _, _, addresses = socket.gethostbyname_ex(socket.gethostname())
        return [address for address in addresses if not is_loopback(address)]
    return []


def _default_interfaces() -> list[str]:
    """Returns the interfaces that have a default route, which is one to the destination 0. Only Linux lists them."""
    if not _ROUTES.exists():
        return []
    rows = [line.split() for line in _ROUTES.read_text().splitlines()[1:]]  # the first line is a heading
    return [interface for interface, destination, *_ in rows if int(destination, 16) == 0]
