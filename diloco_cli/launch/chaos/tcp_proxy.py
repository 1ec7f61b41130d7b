"""A TCP relay on loopback, between an island and the syncer, whose connections can be broken, silenced or slowed."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable


class TcpProxy:
    def __init__(self, destination: Callable[[], str]) -> None:
        self._destination = destination
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets: set[socket.socket] = set()
        self._cut_until = self._mute_until = self._delay_until = self._delay = 0.0
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.carried = {"up": 0, "down": 0}  # bytes
        threading.Thread(target=self._accept, name="relay", daemon=True).start()

    def cut(self, seconds: float) -> None:
        """Breaks every connection, and each new one for a while."""
        self._cut_until = time.monotonic() + seconds
        for each in list(self._sockets):
            _shut(each)

    def mute(self, seconds: float) -> None:
        """Connections stay open, and nothing gets through: as when every packet is dropped, and TCP retries."""
        self._mute_until = time.monotonic() + seconds

    def delay(self, each_way: float, seconds: float) -> None:
        self._delay, self._delay_until = each_way, time.monotonic() + seconds

    def mend(self) -> None:
        self._cut_until = self._mute_until = self._delay_until = 0.0

    def close(self) -> None:
        self.cut(float("inf"))
        _shut(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], name="relay", daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        host, _, port = self._destination().rpartition(":")
        with contextlib.suppress(OSError), client:
            if time.monotonic() < self._cut_until or not port:
                return
            with socket.create_connection((host.strip("[]"), int(port))) as server:
                self._sockets |= {client, server}
                down = threading.Thread(target=self._carry, args=[server, client, "down"], name="relay", daemon=True)
                down.start()
                self._carry(client, server, "up")
                down.join()
                self._sockets -= {client, server}

    def _carry(self, source: socket.socket, sink: socket.socket, direction: str) -> None:
        try:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                data = source.recv(2**16)
                if time.monotonic() < self._delay_until:
                    time.sleep(self._delay)
                while time.monotonic() < self._mute_until:
                    time.sleep(0.02)
                if not data:
                    sink.shutdown(socket.SHUT_WR)
                    return
                self.carried[direction] += len(data)
                sink.sendall(data)
        except OSError:
            _shut(source)
            _shut(sink)


def _shut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
