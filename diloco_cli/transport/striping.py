"""Payloads as chunks over several data streams, each a TCP connection of its own. Nothing here does I/O.

One TCP connection moves one window of bytes in each round trip, so a long link needs several. A payload's header goes
on the control stream, and the nth header of a striped message belongs to transfer n. The receiver acknowledges chunks
on the control stream. Those of a data stream that breaks or stalls are sent again on the others.
"""

import heapq
import math
import struct
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Self

import msgspec
import numpy as np

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.ordering import DeliveryQueue, M, may_overtake
from diloco_cli.spec.hardware import TCP_WINDOW_BYTES
from diloco_cli.spec.sections import MAX_STREAMS, Network
from diloco_cli.transport.framing import CHUNK_BYTES, FramingError
from diloco_cli.transport.sizes import Sizes

_MOST_GBPS = 4  # of one island, which is about what a core can feed to gRPC
_HEADROOM = 2  # over a declared rate. Far more streams than a link can fill overflow its queue, and carry less
_MIN_CHUNK_BYTES = 2**16
_BUNCH_SECONDS = 0.01
_CHUNK_HEADER = struct.Struct("<QQI")


def chunk_bytes(size: int) -> int:
    """Small enough that a payload can use every stream."""
    return min(max(-(-size // MAX_STREAMS), _MIN_CHUNK_BYTES), CHUNK_BYTES)


def chunk_count(size: int) -> int:
    return -(-size // chunk_bytes(size))


def stream_count(network: Network, round_trip: float, payload_bytes: int, link_gbps: float | None = None) -> int:
    """More streams than a payload has chunks would stand idle, and TCP shrinks the window of an idle connection."""
    if network.streams != "auto":
        return network.streams
    gbps = min(_MOST_GBPS, _HEADROOM * (link_gbps or math.inf))
    needed = math.ceil(gbps * 1e9 / 8 * round_trip / TCP_WINDOW_BYTES)
    return max(1, min(needed, chunk_count(payload_bytes), MAX_STREAMS))


class Chunk(NamedTuple):
    transfer: int
    size: int  # of the whole payload
    number: int
    data: memoryview

    def encode(self) -> bytes:
        return b"".join((_CHUNK_HEADER.pack(self.transfer, self.size, self.number), self.data))

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        if len(encoded) < _CHUNK_HEADER.size:
            raise FramingError(f"a chunk of {len(encoded)} bytes, which is less than its header")
        transfer, size, number = _CHUNK_HEADER.unpack_from(encoded)
        return cls(transfer, size, number, memoryview(encoded)[_CHUNK_HEADER.size :])


def _part(payload: memoryview, number: int) -> memoryview:
    length = chunk_bytes(len(payload))
    return payload[number * length : (number + 1) * length]


class RateMeter:
    """The rate at which the last few transfers were delivered. The slowest is left out, as a likely hiccup."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque(maxlen=12)
        self._last = -math.inf

    def add(self, seconds: float, size: int, now: float) -> None:
        """After a lost packet, acknowledgements come in a bunch. Its transfers make one sample, with the wait."""
        before = self._samples.pop() if now - self._last < _BUNCH_SECONDS else (0.0, 0)
        self._samples.append((before[0] + seconds, before[1] + size))
        self._last = now

    @property
    def seconds_per_byte(self) -> float:
        usual = sorted(self._samples, key=lambda sample: sample[0] / sample[1])[:-1]
        return sum(seconds for seconds, _ in usual) / sum(size for _, size in usual) if usual else 0.0


@dataclass(eq=False)
class _Transfer:
    number: int
    message: m.WithPayload
    queued: float
    unsent: list[int]  # a heap of chunk numbers
    unacknowledged: set[int]


class _SentChunk(NamedTuple):
    transfer: _Transfer
    number: int


@dataclass
class _Stream:
    in_flight: deque[_SentChunk] = field(default_factory=deque)
    acknowledged: int = 0
    waiting_since: float = 0.0  # for its next acknowledgement
    is_stalled: bool = False


class Striper:
    """The sending end. Each stream takes a chunk whenever it has room for one, so a faster stream carries more."""

    def __init__(self, meter: RateMeter) -> None:
        self._meter = meter
        self._transfers: dict[int, _Transfer] = {}  # that are not yet wholly acknowledged
        self._streams: dict[int, _Stream] = {}
        self._count = 0
        self._usual_wait: float | None = None  # about the longest recent wait for an acknowledgement
        self._last_ack = -math.inf
        self._busy_seconds = 0.0
        self._busy_bytes = 0  # since a transfer last ended
        self.round_trip = 0.0
        self.held_bytes = 0

    @property
    def unsent(self) -> int:
        """The payloads that no stream has had room for yet."""
        return sum(bool(transfer.unsent) for transfer in self._transfers.values())

    def is_open(self, stream: int) -> bool:
        return stream in self._streams

    def silent_seconds(self, now: float) -> float:
        """How long it has waited for any acknowledgement."""
        oldest = next(iter(self._transfers.values()), None)
        return now - max(self._last_ack, oldest.queued) if oldest else 0.0

    def add(self, message: m.WithPayload, now: float) -> None:
        numbers = range(chunk_count(len(message.payload)))
        self._transfers[self._count] = _Transfer(self._count, message, now, list(numbers), set(numbers))
        self._count += 1
        self.held_bytes += len(message.payload)

    def open(self, stream: int) -> None:
        self._streams[stream] = _Stream()

    def lose(self, stream: int) -> None:
        lost = self._streams.pop(stream, None)
        if lost:
            self._send_again(lost)

    def take(self, stream: int, now: float) -> Chunk | None:
        """The next chunk for this stream, if there is one."""
        self._find_stalls(now)
        own = self._streams[stream]
        if own.is_stalled or not (transfer := self._most_urgent()):
            return None
        number = heapq.heappop(transfer.unsent)
        payload = transfer.message.payload
        own.waiting_since = own.waiting_since if own.in_flight else now
        own.in_flight.append(_SentChunk(transfer, number))
        return Chunk(transfer.number, len(payload), number, _part(payload, number))

    def acknowledge(self, ack: m.Ack, now: float) -> None:
        stream = self._streams.get(ack.stream)
        while stream and stream.in_flight and stream.acknowledged < ack.chunks:
            self._usual_wait = max(now - stream.waiting_since, 0.95 * (self._usual_wait or 0.0))
            stream.acknowledged = stream.acknowledged + 1
            stream.waiting_since = now
            self._delivered(stream.in_flight.popleft(), now)
            stream.is_stalled &= bool(stream.in_flight)

    def _most_urgent(self) -> _Transfer | None:
        """Rounds go before copies, except before a copy that they need."""
        waiting = [transfer for transfer in self._transfers.values() if transfer.unsent]
        first = min(waiting, key=lambda transfer: isinstance(transfer.message, m.Copy), default=None)
        return first and next(each for each in waiting if not may_overtake(first.message, each.message))

    def _find_stalls(self, now: float) -> None:
        if self._usual_wait is None:
            return
        timeout = 1 + 4 * max(self._usual_wait, self.round_trip)
        for stream in self._streams.values():
            if stream.in_flight and not stream.is_stalled and now - stream.waiting_since > timeout:
                stream.is_stalled = True
                self._send_again(stream)

    def _send_again(self, stream: _Stream) -> None:
        for transfer, number in stream.in_flight:
            if number in transfer.unacknowledged and number not in transfer.unsent:
                heapq.heappush(transfer.unsent, number)

    def _delivered(self, chunk: _SentChunk, now: float) -> None:
        transfer, number = chunk
        if number not in transfer.unacknowledged:
            return
        # No acknowledgement can come in the first round trip, however fast the link is.
        busy_since = max(self._last_ack, next(iter(self._transfers.values())).queued + self.round_trip)
        self._busy_seconds += max(0.0, now - busy_since)
        self._busy_bytes += len(_part(transfer.message.payload, number))
        self._last_ack = now
        transfer.unacknowledged.remove(number)
        if number in transfer.unsent:
            transfer.unsent = sorted(set(transfer.unsent) - {number})
        if not transfer.unacknowledged:
            del self._transfers[transfer.number]
            self.held_bytes -= len(transfer.message.payload)
            self._meter.add(self._busy_seconds, self._busy_bytes, now)
            self._busy_seconds = 0.0
            self._busy_bytes = 0
            # A stalled stream may never answer, and must not keep the payload alive.
            transfer.message = m.without_payload(transfer.message)


class _Buffer:
    def __init__(self, size: int) -> None:
        self.payload = np.empty(size, np.uint8).data
        self.missing = set(range(chunk_count(size)))


class Reassembler(Generic[M]):
    """The receiving end. Chunks may come in any order, twice, or before their header. A message comes out whole."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._buffers: dict[int, _Buffer] = {}  # by transfer, until it is given out
        self._waiting = DeliveryQueue[M]()
        self._transfers: dict[int, int] = {}  # by the identity of a striped message that waits
        self._announced = 0

    def announce(self, message: M) -> list[M]:
        """Takes the control stream's next message. Returns those that are now ready."""
        if self._sizes.is_striped(message):
            self._buffer(self._announced, self._sizes.payload(message))
            self._transfers[id(message)], self._announced = self._announced, self._announced + 1
        self._waiting.add(message)
        self._check_bound()
        return self._release()

    def place(self, chunk: Chunk) -> list[M]:
        if chunk.transfer < self._announced and chunk.transfer not in self._buffers:
            return []
        buffer = self._buffer(chunk.transfer, chunk.size)
        if chunk.number not in buffer.missing:
            return []
        if len(chunk.data) != len(place := _part(buffer.payload, chunk.number)):
            raise FramingError(f"a chunk of {len(chunk.data):,} bytes, where {len(place):,} belong")
        place[:] = chunk.data
        buffer.missing.remove(chunk.number)
        return [] if buffer.missing else self._release()

    def _buffer(self, transfer: int, size: int) -> _Buffer:
        if transfer not in self._buffers and size in (self._sizes.contribution, self._sizes.update, self._sizes.exact):
            self._buffers[transfer] = _Buffer(size)
            self._check_bound()
        if transfer not in self._buffers or len(self._buffers[transfer].payload) != size:
            raise FramingError(f"a payload of {size:,} bytes, which is not the size of its message")
        return self._buffers[transfer]

    def _check_bound(self) -> None:
        """The sender's own bound leaves out what has been acknowledged, and waits here for an earlier payload."""
        held = sum(len(buffer.payload) for buffer in self._buffers.values())
        held += sum(self._sizes.weight(message) for message in self._waiting if id(message) not in self._transfers)
        if held > 2 * self._sizes.backlog:
            raise FramingError(f"{held:,} bytes that wait for a payload which has not come")

    def _release(self) -> list[M]:
        def is_whole(message: M) -> bool:
            return id(message) not in self._transfers or not self._buffers[self._transfers[id(message)]].missing

        def completed(message: M) -> M:
            transfer = self._transfers.pop(id(message), None)
            if transfer is None:
                return message
            return msgspec.structs.replace(message, payload=self._buffers.pop(transfer).payload)

        return list(map(completed, self._waiting.release(is_whole)))
