"""A shaped link is never quicker than it is told to be. How close it comes is for the benchmarks to say."""

import contextlib
import socket
import threading
import time

import pytest

from diloco_cli.launch.chaos.tcp_proxy import FarEnd, TcpProxy

CONTENT = bytes(range(256)) * 1000


def echo(listener):
    with listener.accept()[0] as end:
        while data := end.recv(2**16):
            end.sendall(data)


@pytest.mark.parametrize(("shape", "least_seconds"), [({"rtt_ms": 200}, 0.2), ({"mbps": 8}, 0.25)], ids=str)
def test_it_carries_every_byte_and_the_end_of_the_stream(shape, least_seconds):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=echo, args=[listener]).start()
        proxy = TcpProxy([FarEnd(lambda: f"127.0.0.1:{listener.getsockname()[1]}")], **shape)
        with contextlib.closing(proxy), socket.create_connection(proxy.addresses[0].split(":")) as end:
            began = time.monotonic()
            end.sendall(CONTENT)
            end.shutdown(socket.SHUT_WR)
            assert b"".join(iter(lambda: end.recv(2**16), b"")) == CONTENT
            assert time.monotonic() - began >= least_seconds
