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

_READ_BYTES = 2**14  # how much one connection may put on the link in one turn
_HELD_READS = 1024  # how many reads may be on their way, for one connection in one direction
_SHORTEST_SLEEP = 0.002
_LONGEST_SLEEP = 0.05  # so that the early end of a mute is noticed
_SEGMENT_BYTES = 1400

_Line = asyncio.Queue[tuple[float, bytes]]  # the data that is on its way in one direction, with its time of arrival


class Bottleneck:
    """A limit on the rate in each direction, which any connections of any relays may share."""

    def __init__(self, mbps: float | None = None) -> None:
        self._bytes_per_second = mbps * 1e6 / 8 if mbps else math.inf
        self._busy_until = {"up": 0.0, "down": 0.0}
        self._lock = threading.Lock()

    def pass_through(self, size: int, direction: str, now: float) -> float:
        """Queues `size` bytes behind those that are already waiting, and returns when the last of them has passed."""
        with self._lock:
            self._busy_until[direction] = max(now, self._busy_until[direction]) + size / self._bytes_per_second
            return self._busy_until[direction]


class FarEnd(NamedTuple):
    """A server that a proxy relays to, with the limit of that server's own link."""

    address: Callable[[], str]
    link: Bottleneck = Bottleneck()


def syncer_ends(spec: RunSpec, coordinator: Callable[[], str], progress: Progress) -> list[FarEnd]:
    """Returns the far ends of the coordinator and then each shard. Each connection looks their addresses up anew."""

    def address_of_shard(name: str) -> str:
        shard = progress.shards.get(name)
        return shard.address if shard else ""

    addresses: list[Callable[[], str]] = [
        coordinator,
        *(functools.partial(address_of_shard, name) for name in spec.shards),
    ]
    return [FarEnd(address, Bottleneck(spec.topology.syncer_mbps)) for address in addresses]


class TcpProxy:
    """Listens on one port for each far end, and relays its connections on a thread of its own."""

    def __init__(self, ends: Sequence[FarEnd], rtt_ms: float | None = None, mbps: float | None = None) -> None:
        """All connections share `mbps` each way. Each also moves one window in a round trip, as TCP would."""
        self._link = Bottleneck(mbps)
        self._round_trip = (rtt_ms or 0) / 1e3
        self._cut_until = 0.0
        self._mute_until = 0.0
        self._delay_until = 0.0
        self._delay = 0.0
        self._relays: set[asyncio.Task[None]] = set()
        listeners = {self._like_a_real_link(socket.create_server(("127.0.0.1", 0))): end for end in ends}
        self._loop = asyncio.new_event_loop()
        self._accepting = self._loop.create_task(self._serve(listeners))
        self.addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]  # by far end
        self.carried = {"up": 0, "down": 0}  # bytes
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._accepting], daemon=True)
        self._thread.start()

    @classmethod
    def shaped_by(cls, topology: Topology, ends: Sequence[FarEnd]) -> Self:
        return cls(ends, topology.link_rtt_ms, topology.link_mbps)

    def cut(self, seconds: float) -> None:
        """Breaks every connection, and each new one for a while."""
        self._cut_until = time.monotonic() + seconds
        self._loop.call_soon_threadsafe(self._cancel_relays)

    def mute(self, seconds: float) -> None:
        """Lets nothing through for a while, but keeps connections open, as when packets are dropped and TCP retries."""
        self._mute_until = time.monotonic() + seconds

    def delay(self, each_way: float, seconds: float) -> None:
        """Adds `each_way` seconds of latency in each direction, for the next `seconds`."""
        self._delay = each_way
        self._delay_until = time.monotonic() + seconds

    def mend(self) -> None:
        """Ends any cut, mute or delay."""
        self._cut_until = 0.0
        self._mute_until = 0.0
        self._delay_until = 0.0

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._accepting.cancel)
        self._thread.join()
        self._loop.close()

    def _cancel_relays(self) -> None:
        for relay in self._relays:
            relay.cancel()

    def _like_a_real_link(self, end: socket.socket) -> socket.socket:
        """Gives a socket small segments and a small buffer, and returns it.

        With loopback's huge segments, the kernel would take megabytes from a sender that a slow link holds back.
        """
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
        """Connects a client to the far end, and carries data both ways. During a cut, it closes the client at once."""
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
                            line = _Line(_HELD_READS)
                            tasks.create_task(self._put_on_line(source, line, direction, end))
                            tasks.create_task(self._take_off_line(line, sink, direction))
            except* OSError:
                pass

    async def _put_on_line(self, source: socket.socket, line: _Line, direction: str, end: FarEnd) -> None:
        """Reads from `source`, and puts the data on the line with its time of arrival.

        The end of the stream is an empty read, and takes as long to arrive as data does.
        """
        window_opens = 0.0
        data = None
        while data != b"":
            try:
                data = await self._loop.sock_recv(source, _READ_BYTES)
            except ConnectionResetError:
                data = b""
            now = time.monotonic()
            one_way = self._round_trip / 2 + (self._delay if now < self._delay_until else 0)
            sent = max(link.pass_through(len(data), direction, now) for link in (self._link, end.link))
            window_opens = max(now, window_opens) + 2 * one_way * len(data) / TCP_WINDOW_BYTES
            await line.put((sent + one_way, data))

            # The next read waits until both the link and TCP's window have room again.
            pause = max(sent, window_opens) - now - _SHORTEST_SLEEP
            await asyncio.sleep(max(0.0, pause))

    async def _take_off_line(self, line: _Line, sink: socket.socket, direction: str) -> None:
        """Hands the data on the line to `sink` as it arrives, and holds it back while the link is muted."""
        data = None
        while data != b"":
            arrival, data = await line.get()
            while (wait := max(arrival, self._mute_until) - time.monotonic()) > 0:
                await asyncio.sleep(min(wait, _LONGEST_SLEEP))
            self.carried[direction] += len(data)
            # What is sent to an end that has gone is lost, while what that end sent last is still on its way.
            with contextlib.suppress(OSError):
                if data:
                    await self._loop.sock_sendall(sink, data)
                else:
                    sink.shutdown(socket.SHUT_WR)
