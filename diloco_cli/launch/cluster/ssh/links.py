"""Measures the links that a run's pools do not declare, so that `method.period=auto` can suit them.

It times bytes that each host echoes over SSH, which takes the same way as the rounds will, and needs no install.
"""

import math
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from diloco_cli.errors import DilocoError
from diloco_cli.launch.cluster.ssh.machine import at_once
from diloco_cli.spec.hardware import GIGABIT_BYTES
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.ssh.client import connect

_PINGS = 3
_FIRST_BYTES = 2**15
_MOST_BYTES = 2**26
_ENOUGH_SECONDS = 1  # for one echo, beyond its round trip
_TIMEOUT_SECONDS = 60
# SSH keeps at most 2 MB on its way, where the rounds open more connections. A rate near that is SSH's, not the link's.
_TRUSTED_BYTES_IN_FLIGHT = 2**19
_TRUSTED_GBPS = 1  # above this, the cipher may be the limit


class Link(NamedTuple):
    rtt_ms: float
    gbps: float | None  # in the slower direction; None: more than SSH can show


def with_links_measured(spec: RunSpec) -> RunSpec:
    """Returns the spec with `rtt_ms` and `link_gbps` in each pool that is to be measured, and says what it has found.

    All hosts are measured at once, since they will also share this machine's own link.
    """
    pools = {name: spec.pools[name] for name in spec.pools_to_measure}
    hosts = list(dict.fromkeys(host for pool in pools.values() for host in pool.machines))
    by_host = dict(zip(hosts, at_once(lambda host: measure(host, connect(host, "cat")), hosts), strict=True))
    link_names = {name: spec.link_of(name).name for name in pools}
    for name in pools:
        sharers = [pool for other, pool in pools.items() if link_names[other] == link_names[name]]
        links = [by_host[host] for pool in sharers for host in pool.machines]
        rtt_ms = round(max(link.rtt_ms for link in links), 1)
        rates = [link.gbps for link in links if link.gbps]
        gbps = float(f"{min(rates) * len(links):.2g}") if rates else None
        rate = f"{gbps:g} Gbit/s" if gbps else "more bandwidth than SSH can measure"
        print(f"The link of pool {name} has a round trip of {rtt_ms:g} ms, and {rate}.")
        spec = spec.with_pool_values(name, rtt_ms=rtt_ms, link_gbps=gbps)
    return spec


def measure(host: str, process: "subprocess.Popen[bytes]") -> Link:
    """Returns the link to a host, and ends the process, which has to write out whatever it reads."""
    with process:
        deadline = threading.Timer(_TIMEOUT_SECONDS, process.kill)
        deadline.start()
        try:
            return _timed(process)
        except EOFError:
            raise DilocoError(
                f"The link to {host} broke off while it was measured. Set its pool's rtt_ms and link_gbps instead."
            ) from None
        finally:
            deadline.cancel()
            process.kill()


def _timed(process: "subprocess.Popen[bytes]") -> Link:
    _echo_seconds(process, 1)  # this one waits for the echo to start
    round_trip = min(_echo_seconds(process, 1) for _ in range(_PINGS))
    size = _FIRST_BYTES
    seconds = _echo_seconds(process, size) - round_trip
    while seconds < _ENOUGH_SECONDS and size < _MOST_BYTES:
        size *= 2
        seconds = _echo_seconds(process, size) - round_trip
    bytes_per_second = size / seconds if seconds > 0 else math.inf
    gbps = bytes_per_second / GIGABIT_BYTES
    is_the_links_own = gbps < _TRUSTED_GBPS and bytes_per_second * round_trip < _TRUSTED_BYTES_IN_FLIGHT
    return Link(1e3 * round_trip, gbps if is_the_links_own else None)


def _echo_seconds(process: "subprocess.Popen[bytes]", size: int) -> float:
    """Sends that many bytes and a mark, and returns the seconds until the mark is back.

    The bytes are random, in case SSH compresses.
    """
    assert process.stdin and process.stdout
    mark = os.urandom(16)
    payload = os.urandom(size) + mark
    began = time.monotonic()
    with ThreadPoolExecutor(1, "echo") as sender:
        sender.submit(_write_all, process.stdin.fileno(), payload)
        tail = b""
        while not tail.endswith(mark):
            received = os.read(process.stdout.fileno(), 2**16)
            if not received:
                raise EOFError
            tail = tail[-len(mark) :] + received
    return time.monotonic() - began


def _write_all(descriptor: int, payload: bytes) -> None:
    with open(descriptor, "wb", closefd=False) as pipe:
        pipe.write(payload)
