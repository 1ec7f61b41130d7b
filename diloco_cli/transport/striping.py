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

from diloco_cli.algorithm.integers import ceil_div
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.ordering import DeliveryQueue, M, may_overtake
from diloco_cli.spec.hardware import GIGABIT_BYTES, TCP_WINDOW_BYTES
from diloco_cli.spec.sections import MAX_STREAMS, Network
from diloco_cli.transport.framing import CHUNK_BYTES, FramingError
from diloco_cli.transport.sizes import MAX_INLINE_BYTES, Sizes

_MOST_GBPS = 4  # the most that one island is expected to send, which is about what a core can feed to gRPC
# Streams are opened for this many times a declared rate. Far more than a link can fill would overflow its queue, and
# carry less.
_HEADROOM = 2
_MIN_CHUNK_BYTES = 2**16
_CHUNK_HEADER = struct.Struct("<QQI")  # the transfer, the payload's size and the chunk's number

# After a transfer, later payloads may skip the data streams until they add up to this many seconds of its rate.
_INLINE_SECONDS = 1

_RATE_SAMPLES = 12
_BUNCH_SECONDS = 0.01  # transfers that end closer together than this make one sample of the rate

# A stream has stalled once it has waited for an acknowledgement for this long, plus this many usual waits.
_STALL_SECONDS = 1
_STALL_WAITS = 4
_WAIT_DECAY = 0.95  # the factor by which each acknowledgement lets the usual wait shrink


def chunk_bytes(size: int) -> int:
    """Returns the size of the chunks of a payload. Within bounds, it is small enough for them to use every stream."""
    per_stream = ceil_div(size, MAX_STREAMS)
    return min(max(per_stream, _MIN_CHUNK_BYTES), CHUNK_BYTES)


def chunk_count(size: int) -> int:
    return ceil_div(size, chunk_bytes(size))


def stream_count(network: Network, round_trip: float, payload_bytes: int, link_gbps: float | None = None) -> int:
    """Returns how many data streams it takes to fill a link that has this round trip.

    It is never more than a payload has chunks. The rest would stand idle, and TCP shrinks the window of an idle
    connection.
    """
    if network.streams != "auto":
        return network.streams
    gbps = min(_MOST_GBPS, _HEADROOM * (link_gbps or math.inf))
    bytes_in_flight = gbps * GIGABIT_BYTES * round_trip
    needed = math.ceil(bytes_in_flight / TCP_WINDOW_BYTES)
    return max(1, min(needed, chunk_count(payload_bytes), MAX_STREAMS))


class Chunk(NamedTuple):
    """A part of a payload, as it goes over a data stream."""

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
    """Returns a view of the bytes of a payload's chunk."""
    length = chunk_bytes(len(payload))
    return payload[number * length : (number + 1) * length]


class _RateSample(NamedTuple):
    seconds: float
    size: int


class RateMeter:
    """Measures the rate at which the last few transfers were delivered."""

    def __init__(self) -> None:
        self._samples: deque[_RateSample] = deque(maxlen=_RATE_SAMPLES)
        self._last_added = -math.inf

    def add(self, seconds: float, size: int, now: float) -> None:
        """Notes that `size` bytes were delivered in `seconds`."""
        # After a lost packet, acknowledgements come in a bunch. Their transfers make one sample, with the wait.
        if now - self._last_added < _BUNCH_SECONDS:
            earlier = self._samples.pop()
            seconds += earlier.seconds
            size += earlier.size
        self._samples.append(_RateSample(seconds, size))
        self._last_added = now

    @property
    def seconds_per_byte(self) -> float:
        """The mean without the slowest sample, which is likely a hiccup. It is zero until there are two samples."""
        fastest_first = sorted(self._samples, key=lambda sample: sample.seconds / sample.size)
        usual = fastest_first[:-1]
        if not usual:
            return 0.0
        return sum(sample.seconds for sample in usual) / sum(sample.size for sample in usual)


@dataclass(eq=False)
class _Transfer:
    """A payload that is being sent."""

    number: int
    message: m.WithPayload
    queued: float  # when it was added
    unsent: list[int]  # a heap of chunk numbers
    unacknowledged: set[int]


class _SentChunk(NamedTuple):
    transfer: _Transfer
    number: int


@dataclass
class _Stream:
    """The sending end's view of one data stream."""

    in_flight: deque[_SentChunk] = field(default_factory=deque)
    acknowledged: int = 0  # how many of its chunks
    waiting_since: float = 0.0  # when it began to wait for its next acknowledgement
    is_stalled: bool = False


class Striper:
    """The sending end. Each stream takes a chunk whenever it has room for one, so a faster stream carries more."""

    def __init__(self, meter: RateMeter) -> None:
        self._meter = meter
        self._transfers: dict[int, _Transfer] = {}  # those that are not yet wholly acknowledged, oldest first
        self._streams: dict[int, _Stream] = {}
        self._count = 0
        self._usual_wait: float | None = None  # about the longest recent wait for an acknowledgement
        self._last_ack = -math.inf
        # For the meter: how long the link has been busy since a transfer last ended, and what it has delivered.
        self._busy_seconds = 0.0
        self._busy_bytes = 0
        self._inline_bytes = 0.0  # how many may still skip the data streams
        self.round_trip = 0.0
        self.held_bytes = 0

    @property
    def unsent(self) -> int:
        """How many payloads have chunks that no stream has had room for yet."""
        return sum(bool(transfer.unsent) for transfer in self._transfers.values())

    def is_open(self, stream: int) -> bool:
        return stream in self._streams

    def silent_seconds(self, now: float) -> float:
        """Returns how long payloads have been waiting without any acknowledgement."""
        oldest = next(iter(self._transfers.values()), None)
        return now - max(self._last_ack, oldest.queued) if oldest else 0.0

    def lets_skip(self, message: m.WithPayload) -> bool:
        """Returns whether a round's payload may follow its header, and if so counts it.

        A small payload's chunks and acknowledgements cost several times the CPU time of one write. But only they show
        the link's rate, so every few payloads one has to be a transfer again.
        """
        size = len(message.payload)
        if isinstance(message, m.Copy) or self._transfers or size > self._inline_bytes:
            return False
        self._inline_bytes -= size
        return True

    def add(self, message: m.WithPayload, now: float) -> None:
        numbers = range(chunk_count(len(message.payload)))
        self._transfers[self._count] = _Transfer(self._count, message, now, list(numbers), set(numbers))
        self._count += 1
        self.held_bytes += len(message.payload)

    def open(self, stream: int) -> None:
        self._streams[stream] = _Stream()

    def lose(self, stream: int) -> None:
        """Forgets a stream that has ended, and leaves its chunks in flight to the other streams."""
        lost = self._streams.pop(stream, None)
        if lost:
            self._send_again(lost)

    def take(self, stream: int, now: float) -> Chunk | None:
        """Returns the next chunk to send on this stream, or None if there is none or the stream has stalled."""
        self._find_stalls(now)
        carrier = self._streams[stream]
        if carrier.is_stalled:
            return None
        transfer = self._most_urgent()
        if transfer is None:
            return None

        number = heapq.heappop(transfer.unsent)
        if not carrier.in_flight:
            carrier.waiting_since = now
        carrier.in_flight.append(_SentChunk(transfer, number))
        payload = transfer.message.payload
        return Chunk(transfer.number, len(payload), number, _part(payload, number))

    def acknowledge(self, ack: m.Ack, now: float) -> None:
        """Counts a stream's chunks as delivered. A stalled stream is used again once all of its chunks are."""
        stream = self._streams.get(ack.stream)
        if stream is None:
            return
        while stream.in_flight and stream.acknowledged < ack.chunks:
            self._usual_wait = max(now - stream.waiting_since, _WAIT_DECAY * (self._usual_wait or 0.0))
            stream.acknowledged += 1
            stream.waiting_since = now
            self._delivered(stream.in_flight.popleft(), now)
            if not stream.in_flight:
                stream.is_stalled = False

    def _most_urgent(self) -> _Transfer | None:
        """Returns the transfer whose chunks go next. Rounds go before copies, except before a copy that they need."""
        waiting = [transfer for transfer in self._transfers.values() if transfer.unsent]
        if not waiting:
            return None
        of_rounds = [transfer for transfer in waiting if not isinstance(transfer.message, m.Copy)]
        wanted = of_rounds[0] if of_rounds else waiting[0]
        # No message may overtake itself, so this finds `wanted` unless an earlier transfer has to go first.
        return next(transfer for transfer in waiting if not may_overtake(wanted.message, transfer.message))

    def _find_stalls(self, now: float) -> None:
        """Marks the streams that have waited far longer than usual as stalled, and has their chunks sent again."""
        if self._usual_wait is None:
            return
        timeout = _STALL_SECONDS + _STALL_WAITS * max(self._usual_wait, self.round_trip)
        for stream in self._streams.values():
            if stream.in_flight and not stream.is_stalled and now - stream.waiting_since > timeout:
                stream.is_stalled = True
                self._send_again(stream)

    def _send_again(self, stream: _Stream) -> None:
        for transfer, number in stream.in_flight:
            if number in transfer.unacknowledged and number not in transfer.unsent:
                heapq.heappush(transfer.unsent, number)

    def _delivered(self, chunk: _SentChunk, now: float) -> None:
        """Counts a chunk as delivered, unless another stream has delivered it first."""
        transfer, number = chunk
        if number not in transfer.unacknowledged:
            return
        # No acknowledgement can come in the first round trip, however fast the link is.
        oldest = next(iter(self._transfers.values()))
        busy_since = max(self._last_ack, oldest.queued + self.round_trip)
        self._busy_seconds += max(0.0, now - busy_since)
        self._busy_bytes += len(_part(transfer.message.payload, number))
        self._last_ack = now

        transfer.unacknowledged.remove(number)
        if number in transfer.unsent:  # it was to be sent again
            transfer.unsent = sorted(set(transfer.unsent) - {number})
        if not transfer.unacknowledged:
            self._finish(transfer, now)

    def _finish(self, transfer: _Transfer, now: float) -> None:
        """Forgets a transfer whose chunks have all been delivered, and gives the meter a sample."""
        del self._transfers[transfer.number]
        size = len(transfer.message.payload)
        self.held_bytes -= size
        self._meter.add(self._busy_seconds, self._busy_bytes, now)
        self._busy_seconds = 0.0
        self._busy_bytes = 0
        if self._meter.seconds_per_byte and now > transfer.queued:
            self._inline_bytes = min(MAX_INLINE_BYTES, _INLINE_SECONDS * size / (now - transfer.queued))
        # A stalled stream may never answer, and must not keep the payload alive.
        transfer.message = m.without_payload(transfer.message)


class _Buffer:
    """A payload that is being received, with the numbers of the chunks that it lacks."""

    def __init__(self, size: int) -> None:
        self.payload = np.empty(size, np.uint8).data
        self.missing = set(range(chunk_count(size)))


class Reassembler(Generic[M]):
    """The receiving end. It gives out whole messages. Chunks may come in any order, twice, or before their header."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._buffers: dict[int, _Buffer] = {}  # by transfer, until it is given out
        self._waiting = DeliveryQueue[M]()
        self._transfers: dict[int, int] = {}  # the transfer of each striped message that waits, by the message's `id`
        self._announced = 0  # how many headers of striped messages have come

    def announce(self, message: M) -> list[M]:
        """Takes the control stream's next message, and returns the messages that are now ready."""
        if self._sizes.lacks_payload(message):
            self._buffer(self._announced, self._sizes.payload(message))
            self._transfers[id(message)] = self._announced
            self._announced += 1
        self._waiting.add(message)
        self._check_bound()
        return self._release()

    def place(self, chunk: Chunk) -> list[M]:
        """Copies a chunk into its payload, unless it is a repeat, and returns the messages that are now ready."""
        is_given_out = chunk.transfer < self._announced and chunk.transfer not in self._buffers
        if is_given_out:
            return []
        buffer = self._buffer(chunk.transfer, chunk.size)
        if chunk.number not in buffer.missing:
            return []
        place = _part(buffer.payload, chunk.number)
        if len(chunk.data) != len(place):
            raise FramingError(f"a chunk of {len(chunk.data):,} bytes, where {len(place):,} belong")
        place[:] = chunk.data
        buffer.missing.remove(chunk.number)
        return [] if buffer.missing else self._release()

    def _buffer(self, transfer: int, size: int) -> _Buffer:
        """Returns a transfer's buffer, making it if need be.

        Raises unless `size` is right, and one that the run has.
        """
        if transfer not in self._buffers and size in (self._sizes.contribution, self._sizes.update, self._sizes.exact):
            self._buffers[transfer] = _Buffer(size)
            self._check_bound()
        if transfer not in self._buffers or len(self._buffers[transfer].payload) != size:
            raise FramingError(f"a payload of {size:,} bytes, which is not the size of its message")
        return self._buffers[transfer]

    def _check_bound(self) -> None:
        """Raises if too much is held here.

        The sender's own bound does not cover this, since it leaves out what has been acknowledged but waits here for an
        earlier payload.
        """
        held = sum(len(buffer.payload) for buffer in self._buffers.values())
        held += sum(self._sizes.weight(message) for message in self._waiting if id(message) not in self._transfers)
        if held > 2 * self._sizes.backlog:
            raise FramingError(f"{held:,} bytes that wait for a payload which has not come")

    def _release(self) -> list[M]:
        """Returns the messages that are whole and whose turn it is, with their payloads."""

        def is_whole(message: M) -> bool:
            transfer = self._transfers.get(id(message))
            return transfer is None or not self._buffers[transfer].missing

        def with_payload(message: M) -> M:
            transfer = self._transfers.pop(id(message), None)
            if transfer is None:
                return message
            return msgspec.structs.replace(message, payload=self._buffers.pop(transfer).payload)

        return [with_payload(message) for message in self._waiting.release(is_whole)]
