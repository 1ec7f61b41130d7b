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
from diloco_cli.transport.sizes import MAX_INLINE_BYTES, Sizes
from diloco_cli.transport.striping import Chunk, RateMeter, Reassembler, Striper

_STALL_POLL_SECONDS = 0.25
_SILENT_HEARTBEATS = 3  # longer than TCP takes to give up a dead data stream, which is then replaced
_ROUND_TRIPS = 20  # of which the quickest is taken to have met no queue
_RECENT_ROUND_TRIPS = 3


class Connection(Generic[M]):
    """`deliver` gets each message that arrives, one at a time. It may raise FramingError to drop the connection."""

    def __init__(
        self, accepted: Any, sizes: Sizes, heartbeat_seconds: float, meter: RateMeter, deliver: Callable[[M], None]
    ) -> None:
        self.sizes = sizes
        self._heartbeat_seconds = heartbeat_seconds
        self._payload_bytes = sizes.contribution if accepted is m.ToIsland else sizes.update  # that this end sends
        self._deliver: Callable[[M], None] = deliver
        self._decoder: Decoder[M] = Decoder(accepted, sizes)
        self._reassembler: Reassembler[M] = Reassembler(sizes)
        self._receiving = threading.Lock()
        self._sending = threading.RLock()
        self._has_messages = threading.Condition(self._sending)
        self._has_chunks = threading.Condition(self._sending)
        self._messages: list[m.Message] = []
        self._messages_weight = 0
        self._is_due = False
        self._acks: dict[int, int] = {}  # by stream, yet to be sent
        self._meter = meter
        self._striper = Striper(meter)
        self._round_trips: deque[float] = deque(maxlen=_ROUND_TRIPS)
        self.closed = threading.Event()
        self.failure: str | None = None
        self.bytes_sent = self.bytes_received = 0

    @classmethod
    def none(cls, sizes: Sizes) -> Self:
        """Stands in before the first connection. Like any closed one, it drops what it is given."""
        closed = cls(m.ToIsland, sizes, math.inf, RateMeter(), lambda _: None)
        closed.close()
        return closed

    @property
    def unsent(self) -> int:
        """How many payloads wait for room on the link."""
        with self._sending:
            inline = sum(bool(self.sizes.payload(each)) and not self.sizes.is_striped(each) for each in self._messages)
            return inline + self._striper.unsent

    @property
    def payload_seconds(self) -> float:
        """For how long a round's payload from this end occupies the link. Zero unless that has been timed."""
        with self._sending:
            return self._meter.seconds_per_byte * self._payload_bytes if self._payload_bytes > MAX_INLINE_BYTES else 0.0

    @property
    def round_trip(self) -> float:
        """The quickest of the last few, since a busy machine only ever adds to one."""
        return min(list(self._round_trips)[-_RECENT_ROUND_TRIPS:], default=0.0)

    @property
    def idle_round_trip(self) -> float:
        return min(self._round_trips, default=0.0)

    def timed(self, round_trip: float) -> None:
        self._round_trips.append(round_trip)
        self._striper.round_trip = self.idle_round_trip

    def send(self, message: m.Message, more: bool = False) -> None:
        """Never waits: a peer that falls too far behind is cut off.

        With `more`, it leaves with the next message or at `flush`. Each write wakes several threads at either end.
        """
        with self._sending:
            now = time.monotonic()
            timeout = _SILENT_HEARTBEATS * self._heartbeat_seconds
            if self._messages_weight + self._striper.held_bytes + self.sizes.weight(message) > self.sizes.backlog:
                self.fail("it fell too far behind")
            elif self._striper.silent_seconds(now) > timeout:
                self.fail(f"its data streams carried nothing for {timeout:g} s")
            if self.closed.is_set():
                return
            self._messages.append(message)
            self._messages_weight += self.sizes.weight(message)
            if not more:
                self.flush()
            if isinstance(message, m.WithPayload) and self.sizes.is_striped(message):
                self._messages_weight -= len(message.payload)
                self._striper.add(message, now)
                self._has_chunks.notify_all()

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
        with self._sending:
            if not self.closed.is_set():
                self.failure = reason
                self._messages = []
                self.close()

    # The control stream

    def control_output(self, with_heartbeats: bool) -> Iterator[bytes]:
        interval = self._heartbeat_seconds / 4
        last_heartbeat = time.monotonic()
        while True:
            with self._sending:
                timeout = last_heartbeat + interval - time.monotonic() if with_heartbeats else None
                self._has_messages.wait_for(lambda: self._is_due or self._acks or self.closed.is_set(), timeout)
                if self.closed.is_set() and not self._messages:
                    return
                batch = [*(m.Ack(*each) for each in self._acks.items()), *self._messages]
                self._acks = {}
                self._messages = []
                self._messages_weight = 0
                self._is_due = False
            if with_heartbeats and time.monotonic() >= last_heartbeat + interval:
                batch.append(m.Heartbeat())
                last_heartbeat = time.monotonic()
            for encoded in to_chunks(batch):
                self.bytes_sent += len(encoded)
                yield encoded

    def control_input(self, encoded: Iterable[bytes], pinged: Callable[[m.Ping], None]) -> None:
        for each in encoded:
            self.bytes_received += len(each)
            for message in self._decoder.feed(each):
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
        """Opens the stream at once, so that its input may end before the first chunk is asked for."""
        with self._sending:
            self._striper.open(stream)
        return iter(lambda: self._next_chunk(stream), b"")

    def data_input(self, stream: int, encoded: Iterable[bytes]) -> None:
        """When it ends, the chunks that the stream has not delivered go to the others."""
        try:
            for count, each in enumerate(encoded, 1):
                with self._sending:
                    self._acks[stream] = count
                    self._has_messages.notify()
                with self._receiving:
                    self.bytes_received += len((chunk := Chunk.decode(each)).data)
                    self._hand_over(self._reassembler.place(chunk))
        except FramingError as error:
            self.fail(f"it sent {error}")
        finally:
            with self._sending:
                self._striper.lose(stream)
                self._has_chunks.notify_all()

    def _next_chunk(self, stream: int) -> bytes:
        """Empty once the stream has ended."""
        with self._sending:
            while self._striper.is_open(stream) and not self.closed.is_set():
                chunk = self._striper.take(stream, time.monotonic())
                if chunk:
                    self.bytes_sent += len(chunk.data)
                    break
                self._has_chunks.wait(_STALL_POLL_SECONDS if self._striper.held_bytes else None)
            else:
                return b""
        return chunk.encode()

    def _hand_over(self, messages: list[M]) -> None:
        for message in messages:
            self._deliver(message)
