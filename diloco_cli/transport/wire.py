"""Messages as a stream of bytes: a length, a MessagePack header, then any payload, raw.

A payload's size is never sent. It follows from the header and the spec, so a peer cannot make us allocate more.
"""

import struct
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import msgspec
import numpy as np

from diloco_cli.sync import messages as m
from diloco_cli.sync.codecs import CODECS, Codec
from diloco_cli.sync.layout import Layout

CHUNK_BYTES = 2**20  # well under gRPC's limit of 4 MiB a message
MAX_HEADER_BYTES = 2**20

_LENGTH = struct.Struct("<I")
_WITH_PAYLOAD = (m.Contribution, m.Update, m.Copy)

Message = m.ToSyncer | m.ToIsland
M = TypeVar("M", m.ToSyncer, m.ToIsland)


class WireError(Exception):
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
            case m.Update(stamp=stamp) if stamp:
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
                raise WireError(f"a header of {length:,} bytes, where the limit is {MAX_HEADER_BYTES:,}")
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
            raise WireError(f"a malformed message: {error}") from None
        if (fragment := getattr(message, "fragment", 0)) >= self._sizes.fragments:
            raise WireError(f"fragment {fragment} of a model that has {self._sizes.fragments}")
        return message
