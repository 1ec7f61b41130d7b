"""A TCP relay on loopback that stands for one island's link. It can delay, limit, break or silence its connections."""

import asyncio
import contextlib
import functools
import math
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from diloco_cli.spec.hardware import TCP_WINDOW_BYTES
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Topology
from diloco_cli.store.history.progress import Progress

_READ_BYTES = 2**14  # the turn of one connection on the link
_HELD_READS = 1024  # of one connection in one direction
_SHORTEST_SLEEP = 0.002
_SEGMENT_BYTES = 1400


class Bottleneck:
    """A rate each way, which any connections of any relays may share."""

    def __init__(self, mbps: float | None = None) -> None:
        self._bytes_per_second = mbps * 1e6 / 8 if mbps else math.inf
        self._busy_until = {"up": 0.0, "down": 0.0}
        self._lock = threading.Lock()

    def pass_through(self, size: int, direction: str, now: float) -> float:
        """Returns when the last byte has."""
        with self._lock:
            self._busy_until[direction] = max(now, self._busy_until[direction]) + size / self._bytes_per_second
            return self._busy_until[direction]


class FarEnd(NamedTuple):
    address: Callable[[], str]
    link: Bottleneck = Bottleneck()


def syncer_ends(spec: RunSpec, coordinator: Callable[[], str], progress: Progress) -> list[FarEnd]:
    """The coordinator and then each shard, wherever they are at the time of a connection."""

    def of_shard(name: str) -> str:
        shard = progress.shards.get(name)
        return shard.address if shard else ""

    addresses: list[Callable[[], str]] = [coordinator, *(functools.partial(of_shard, name) for name in spec.shards)]
    return [FarEnd(each, Bottleneck(spec.topology.syncer_mbps)) for each in addresses]


class TcpProxy:
    def __init__(self, ends: Sequence[FarEnd], rtt_ms: float | None = None, mbps: float | None = None) -> None:
        """All connections share `mbps` each way. Each also moves one window in a round trip, as TCP would."""
        self._link = Bottleneck(mbps)
        self._round_trip = (rtt_ms or 0) / 1e3
        self._cut_until = self._mute_until = self._delay_until = self._delay = 0.0
        self._relays: set[asyncio.Task[None]] = set()
        listeners = {self._like_a_real_link(socket.create_server(("127.0.0.1", 0))): end for end in ends}
        self._loop = asyncio.new_event_loop()
        self._accepting = self._loop.create_task(self._serve(listeners))
        self.addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in listeners]  # by far end
        self.carried = {"up": 0, "down": 0}  # bytes
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._accepting], daemon=True)
        self._thread.start()

    @classmethod
    def shaped_by(cls, topology: Topology, ends: Sequence[FarEnd]) -> Self:
        return cls(ends, topology.link_rtt_ms, topology.link_mbps)

    def cut(self, seconds: float) -> None:
        """Breaks every connection, and each new one for a while."""
        self._cut_until = time.monotonic() + seconds
        self._loop.call_soon_threadsafe(lambda: [relay.cancel() for relay in self._relays])

    def mute(self, seconds: float) -> None:
        """Connections stay open, and nothing gets through: as when every packet is dropped, and TCP retries."""
        self._mute_until = time.monotonic() + seconds

    def delay(self, each_way: float, seconds: float) -> None:
        self._delay, self._delay_until = each_way, time.monotonic() + seconds

    def mend(self) -> None:
        self._cut_until = self._mute_until = self._delay_until = 0.0

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._accepting.cancel)
        self._thread.join()
        self._loop.close()

    def _like_a_real_link(self, end: socket.socket) -> socket.socket:
        """With loopback's huge segments, the kernel would take megabytes from a sender that a slow link holds back."""
        end.setblocking(False)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SEGMENT_BYTES)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * _READ_BYTES)
        return end

    async def _serve(self, listeners: dict[socket.socket, FarEnd]) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            async with asyncio.TaskGroup() as tasks:
                for listener, end in listeners.items():
                    tasks.create_task(self._accept(listener, end, tasks))

    async def _accept(self, listener: socket.socket, end: FarEnd, tasks: asyncio.TaskGroup) -> None:
        with listener:
            while True:
                client, _ = await self._loop.sock_accept(listener)
                relay = tasks.create_task(self._relay(client, end))
                self._relays.add(relay)
                relay.add_done_callback(self._relays.discard)

    async def _relay(self, client: socket.socket, end: FarEnd) -> None:
        host, _, port = end.address().rpartition(":")
        with client:
            if time.monotonic() < self._cut_until or not port:
                return
            try:
                family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
                with self._like_a_real_link(socket.socket(family)) as server:
                    await self._loop.sock_connect(server, address)
                    async with asyncio.TaskGroup() as tasks:
                        for source, sink, direction in ((client, server, "up"), (server, client, "down")):
                            line = asyncio.Queue[tuple[float, bytes]](_HELD_READS)
                            tasks.create_task(self._enter(source, line, direction, end))
                            tasks.create_task(self._leave(line, sink, direction))
            except* OSError:
                pass

    async def _enter(
        self, source: socket.socket, line: asyncio.Queue[tuple[float, bytes]], direction: str, end: FarEnd
    ) -> None:
        """Puts what it reads on the line, with the time at which it arrives. The end of the stream takes as long."""
        window_opens = 0.0
        data = None
        while data != b"":
            try:
                data = await self._loop.sock_recv(source, _READ_BYTES)
            except ConnectionResetError:
                data = b""
            now = time.monotonic()
            one_way = self._round_trip / 2 + (self._delay if now < self._delay_until else 0)
            sent = max(each.pass_through(len(data), direction, now) for each in (self._link, end.link))
            window_opens = max(now, window_opens) + 2 * one_way * len(data) / TCP_WINDOW_BYTES
            await line.put((sent + one_way, data))
            pause = max(sent, window_opens) - now - _SHORTEST_SLEEP
            await asyncio.sleep(max(0.0, pause))

    async def _leave(self, line: asyncio.Queue[tuple[float, bytes]], sink: socket.socket, direction: str) -> None:
        data = None
        while data != b"":
            arrival, data = await line.get()
            while (wait := max(arrival, self._mute_until) - time.monotonic()) > 0:
                await asyncio.sleep(min(wait, 0.05))
            self.carried[direction] += len(data)
            # What is sent to an end that has gone is lost, while what that end sent last is still on its way.
            with contextlib.suppress(OSError):
                await self._loop.sock_sendall(sink, data) if data else sink.shutdown(socket.SHUT_WR)
