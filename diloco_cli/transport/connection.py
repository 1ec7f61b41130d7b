"""Either end of one connection to the coordinator or a shard: a control stream, and data streams that come and go.

Each stream has a thread that iterates over its output, and another that feeds it its input.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.ordering import M
from diloco_cli.transport.framing import Decoder, FramingError, to_chunks
from diloco_cli.transport.sizes import ALWAYS_INLINE_BYTES, Sizes
from diloco_cli.transport.striping import Chunk, RateMeter, Reassembler, Striper

_STALL_POLL_SECONDS = 0.25
_HEARTBEATS_PER_DEADLINE = 4
# The heartbeat deadlines for which the data streams may carry nothing. That is longer than TCP takes to give up a
# dead stream, which is then replaced.
_SILENT_HEARTBEATS = 3
_ROUND_TRIPS = 20  # how many are kept. The quickest of them is taken to have met no queue
_RECENT_ROUND_TRIPS = 3


class Connection(Generic[M]):
    """Queues the messages to send, and puts together those that arrive. It does no I/O itself.

    `accepted` is the type of the messages that may arrive. `deliver` gets each of them, one at a time, and may raise
    FramingError to drop the connection.
    """

    def __init__(
        self, accepted: Any, sizes: Sizes, heartbeat_seconds: float, meter: RateMeter, deliver: Callable[[M], None]
    ) -> None:
        self.sizes = sizes
        self._heartbeat_seconds = heartbeat_seconds
        is_island = accepted is m.ToIsland
        self._payload_bytes = sizes.contribution if is_island else sizes.update  # what this end sends in a round

        # The receiving side
        self._deliver: Callable[[M], None] = deliver
        self._decoder: Decoder[M] = Decoder(accepted, sizes)
        self._reassembler: Reassembler[M] = Reassembler(sizes)
        self._receiving = threading.Lock()

        # The sending side
        self._sending = threading.RLock()
        self._has_messages = threading.Condition(self._sending)
        self._has_chunks = threading.Condition(self._sending)
        self._messages: list[m.Message] = []  # queued for the control stream
        self._messages_weight = 0  # the memory that they take, apart from the payloads that the striper counts
        self._is_due = False  # the queued messages have been flushed, and are to be written
        self._acks: dict[int, int] = {}  # by stream: the count of chunks that has yet to be acknowledged
        self._meter = meter
        self._striper = Striper(meter)

        self._round_trips: deque[float] = deque(maxlen=_ROUND_TRIPS)
        self.closed = threading.Event()
        self.failure: str | None = None
        self.bytes_sent = 0
        self.bytes_received = 0

    @classmethod
    def none(cls, sizes: Sizes) -> Self:
        """Returns a closed connection, to stand in before the first one. Like any closed one, it drops all messages."""
        closed = cls(m.ToIsland, sizes, math.inf, RateMeter(), lambda _: None)
        closed.close()
        return closed

    @property
    def unsent(self) -> int:
        """How many payloads wait for room on the link."""
        with self._sending:
            inline = sum(isinstance(message, m.WithPayload) and bool(message.payload) for message in self._messages)
            return inline + self._striper.unsent

    @property
    def payload_seconds(self) -> float:
        """How long a round's payload from this end occupies the link. It is zero unless that has been timed."""
        with self._sending:
            is_timed = self._payload_bytes > ALWAYS_INLINE_BYTES
            return self._meter.seconds_per_byte * self._payload_bytes if is_timed else 0.0

    @property
    def round_trip(self) -> float:
        """The quickest of the last few round trips, since a busy machine only ever makes one slower."""
        return min(list(self._round_trips)[-_RECENT_ROUND_TRIPS:], default=0.0)

    @property
    def idle_round_trip(self) -> float:
        """The round trip when nothing is queued on the link."""
        return min(self._round_trips, default=0.0)

    def timed(self, round_trip: float) -> None:
        self._round_trips.append(round_trip)
        self._striper.round_trip = self.idle_round_trip

    def send(self, message: m.Message, more: bool = False) -> None:
        """Queues a message. It never waits: a peer that falls too far behind is cut off instead.

        With `more`, the message leaves with the next one or at `flush`. That saves a write, and each write wakes
        several threads at either end.
        """
        with self._sending:
            now = time.monotonic()
            timeout = _SILENT_HEARTBEATS * self._heartbeat_seconds
            weight = self.sizes.weight(message)
            if self._messages_weight + self._striper.held_bytes + weight > self.sizes.backlog:
                self.fail("it fell too far behind")
            elif self._striper.silent_seconds(now) > timeout:
                self.fail(f"its data streams carried nothing for {timeout:g} s")
            if self.closed.is_set():
                return

            is_bulky = self.sizes.is_bulky(message)
            if isinstance(message, m.WithPayload) and is_bulky and not self._striper.lets_skip(message):
                weight -= len(message.payload)  # the striper counts it
                self._striper.add(message, now)
                self._has_chunks.notify_all()
                message = m.without_payload(message)
            self._messages.append(message)
            self._messages_weight += weight
            if not more:
                self.flush()

    def flush(self) -> None:
        with self._sending:
            if self._messages and not self._is_due:
                self._is_due = True
                self._has_messages.notify()

    def close(self) -> None:
        """Ends the control stream after what is already queued, and the data streams at once."""
        with self._sending:
            self.closed.set()
            self._has_messages.notify()
            self._has_chunks.notify_all()

    def fail(self, reason: str) -> None:
        """Closes the connection and drops what is queued. The first reason is kept in `failure`."""
        with self._sending:
            if not self.closed.is_set():
                self.failure = reason
                self._messages = []
                self.close()

    # The control stream

    def control_output(self, with_heartbeats: bool) -> Iterator[bytes]:
        """Yields the bytes to write to the control stream, waiting for messages, until the connection is closed."""
        interval = self._heartbeat_seconds / _HEARTBEATS_PER_DEADLINE
        last_heartbeat = time.monotonic()
        while True:
            with self._sending:
                timeout = last_heartbeat + interval - time.monotonic() if with_heartbeats else None
                self._has_messages.wait_for(lambda: self._is_due or self._acks or self.closed.is_set(), timeout)
                if self.closed.is_set() and not self._messages:
                    return
                batch = self._take_batch()
            if with_heartbeats and time.monotonic() >= last_heartbeat + interval:
                batch.append(m.Heartbeat())
                last_heartbeat = time.monotonic()
            for encoded in to_chunks(batch):
                self.bytes_sent += len(encoded)
                yield encoded

    def _take_batch(self) -> list[m.Message]:
        """Removes and returns the queued acknowledgements and messages. The caller holds `_sending`."""
        batch: list[m.Message] = [m.Ack(stream, chunks) for stream, chunks in self._acks.items()]
        batch += self._messages
        self._acks = {}
        self._messages = []
        self._messages_weight = 0
        self._is_due = False
        return batch

    def control_input(self, encoded: Iterable[bytes], pinged: Callable[[m.Ping], None]) -> None:
        """Reads the control stream to its end. Pings go to `pinged`, and other messages are delivered once whole."""
        for chunk in encoded:
            self.bytes_received += len(chunk)
            for message in self._decoder.feed(chunk):
                if isinstance(message, m.Ping):
                    pinged(message)
                elif isinstance(message, m.Ack):
                    with self._sending:
                        self._striper.acknowledge(message, time.monotonic())
                else:
                    with self._receiving:
                        self._hand_over(self._reassembler.announce(message))

    # The data streams

    def data_output(self, stream: int) -> Iterator[bytes]:
        """Returns an iterator over the chunks to write to a data stream.

        It is no generator: the stream is opened at once, since its input may end before the first chunk is asked for.
        """
        with self._sending:
            self._striper.open(stream)
        return iter(lambda: self._next_chunk(stream), b"")

    def data_input(self, stream: int, encoded: Iterable[bytes]) -> None:
        """Reads a data stream to its end. Then the chunks that it has not delivered are sent on the other streams."""
        try:
            for count, encoded_chunk in enumerate(encoded, start=1):
                with self._sending:
                    self._acks[stream] = count
                    self._has_messages.notify()
                with self._receiving:
                    chunk = Chunk.decode(encoded_chunk)
                    self.bytes_received += len(chunk.data)
                    self._hand_over(self._reassembler.place(chunk))
        except FramingError as error:
            self.fail(f"it sent {error}")
        finally:
            with self._sending:
                self._striper.lose(stream)
                self._has_chunks.notify_all()

    def _next_chunk(self, stream: int) -> bytes:
        """Waits for the next chunk to send on a stream, and returns it encoded. Returns no bytes once it has ended."""
        chunk = self._wait_for_chunk(stream)
        return chunk.encode() if chunk else b""  # outside the lock, since encoding copies the chunk

    def _wait_for_chunk(self, stream: int) -> Chunk | None:
        with self._sending:
            while self._striper.is_open(stream) and not self.closed.is_set():
                chunk = self._striper.take(stream, time.monotonic())
                if chunk:
                    self.bytes_sent += len(chunk.data)
                    return chunk
                # While chunks are in flight another stream may stall, and nothing would signal that.
                self._has_chunks.wait(_STALL_POLL_SECONDS if self._striper.held_bytes else None)
            return None

    def _hand_over(self, messages: list[M]) -> None:
        for message in messages:
            self._deliver(message)
