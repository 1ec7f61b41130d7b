"""Messages as a stream of bytes: a length, a MessagePack header, then any payload, raw.

A payload's size is never sent. It follows from the header and the spec, so a peer cannot make us allocate more.
"""

import struct
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import msgspec
import numpy as np

from diloco_cli.algorithm.codecs import CODECS, Codec
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.messages import Heartbeat

CHUNK_BYTES = 2**20  # well under gRPC's limit of 4 MiB a message
MAX_HEADER_BYTES = 2**20

_LENGTH = struct.Struct("<I")
_WITH_PAYLOAD = (m.Contribution, m.Update, m.Copy)

Message = m.ToSyncer | m.ToIsland
M = TypeVar("M", m.ToSyncer, m.ToIsland)


class FramingError(Exception):
    """The peer sent something that is not a message of this run."""


@dataclass(frozen=True)
class Sizes:
    fragments: int
    encoded: int  # bytes of a contribution or an update
    exact: int  # bytes of a copy

    @classmethod
    def of(cls, layout: Layout, codec: Codec) -> Self:
        return cls(layout.count, codec.payload_size(layout.size), CODECS["none"].payload_size(layout.size))

    def payload(self, message: Message) -> int:
        match message:
            case m.Copy(base=base):
                return self.encoded if base else self.exact
            case m.Contribution(steps=steps) if steps:
                return self.encoded
            case m.Update(revision=revision) if revision:
                return self.encoded
        return 0

    def weight(self, message: Message) -> int:
        """Roughly the memory that a message takes while it is queued."""
        return 512 + self.payload(message)

    @property
    def copies_in_transit(self) -> int:
        """Two keep a link busy. Small ones go in larger batches, since each batch waits for a step boundary."""
        return max(2, 4 * 2**20 // self.exact)

    @property
    def backlog(self) -> int:
        """The bound on a queue: a cycle of updates behind the copies in transit, and more for small models."""
        return 16 * 2**20 + (self.fragments + 2) * self.encoded + 3 * self.exact


def to_chunks(messages: Iterable[Message]) -> Iterator[bytes]:
    """Small messages share a chunk; large ones span several."""
    chunk = bytearray()
    for message in messages:
        payload = m.NO_PAYLOAD
        if isinstance(message, _WITH_PAYLOAD):
            payload, message = message.payload, msgspec.structs.replace(message, payload=m.NO_PAYLOAD)
        header = msgspec.msgpack.encode(message)
        for part in (memoryview(_LENGTH.pack(len(header)) + header), payload):
            while len(chunk) + len(part) >= CHUNK_BYTES:
                room = CHUNK_BYTES - len(chunk)
                yield b"".join((chunk, part[:room]))
                chunk, part = bytearray(), part[room:]
            chunk += part
    if chunk:
        yield bytes(chunk)


class Decoder(Generic[M]):
    """Takes chunks cut anywhere, and gives out a message only once all of it has come."""

    def __init__(self, accepted: Any, sizes: Sizes) -> None:
        self._headers: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(accepted)
        self._sizes = sizes
        self._complete: list[M] = []
        self._parser = self._parse()
        self._unfilled = next(self._parser)

    def feed(self, chunk: bytes) -> list[M]:
        rest = memoryview(chunk)
        while rest:
            count = min(len(rest), len(self._unfilled))
            self._unfilled[:count] = rest[:count]
            rest, self._unfilled = rest[count:], self._unfilled[count:]
            while not self._unfilled:
                self._unfilled = next(self._parser)
        complete, self._complete = self._complete, []
        return complete

    def _parse(self) -> Generator[memoryview, None, None]:
        """Yields each buffer that has to be filled next."""
        while True:
            yield (prefix := memoryview(bytearray(_LENGTH.size)))
            (length,) = _LENGTH.unpack(prefix)
            if length > MAX_HEADER_BYTES:
                raise FramingError(f"a header of {length:,} bytes, where the limit is {MAX_HEADER_BYTES:,}")
            yield (header := memoryview(bytearray(length)))
            message = self._decode(header)
            if isinstance(message, _WITH_PAYLOAD):
                yield (payload := np.empty(self._sizes.payload(message), np.uint8).data)
                message = msgspec.structs.replace(message, payload=payload)
            self._complete.append(message)

    def _decode(self, header: memoryview) -> M:
        try:
            message = self._headers.decode(header)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise FramingError(f"a malformed message: {error}") from None
        if (fragment := getattr(message, "fragment", 0)) >= self._sizes.fragments:
            raise FramingError(f"fragment {fragment} of a model that has {self._sizes.fragments}")
        return message


T = TypeVar("T")


class Inbox(Generic[T]):
    """When it is full, `put` waits, and so in turn does the peer."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: list[T] = []
        self._weight = 0
        self._closed = False
        self._changed = threading.Condition()

    def put(self, item: T, weight: int = 0) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or not weight or self._weight < self._capacity)
            if not self._closed:
                self._items.append(item)
                self._weight += weight
                self._changed.notify_all()

    def take(self, timeout: float) -> list[T]:
        """Everything that has arrived, waiting up to `timeout` for the first."""
        with self._changed:
            self._changed.wait_for(lambda: self._items, max(0.0, timeout))
            items, self._items, self._weight = self._items, [], 0
            self._changed.notify_all()
            return items

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


class Outbox:
    """What waits to be sent on one connection. `send` never waits: a peer that falls too far behind is cut off."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._items: deque[tuple[Message, Callable[[], Message] | None]] = deque()
        self._weight = 0
        self._closed = False
        self._changed = threading.Condition()
        self.overflowed = False
        self.payloads = 0  # queued or on their way out

    def send(self, message: Message, complete: Callable[[], Message] | None = None) -> None:
        """If given, `complete` makes the message to send. It runs on the network thread, and may wait for a device."""
        with self._changed:
            if self._closed:
                return
            if self._weight + self._sizes.weight(message) > self._sizes.backlog:
                self.overflowed = self._closed = True
                self._items.clear()
            else:
                self._items.append((message, complete))
                self._count(message, +1)
            self._changed.notify()

    def close(self) -> None:
        """Ends the stream after what is already queued."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def chunks(self, heartbeat_seconds: float | None = None) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._items or self._closed, heartbeat_seconds)
                if self._closed and not self._items:
                    return
                is_idle = not self._items
            yield from to_chunks([Heartbeat()] if is_idle else self._drain())

    def _drain(self) -> Iterator[Message]:
        while True:
            with self._changed:
                if not self._items:
                    return
                message, complete = self._items.popleft()
            yield complete() if complete else message
            with self._changed:
                self._count(message, -1)

    def _count(self, message: Message, sign: int) -> None:
        self._weight += sign * self._sizes.weight(message)
        self.payloads += sign * bool(self._sizes.payload(message))
