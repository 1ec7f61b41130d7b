"""The control stream's bytes: for each message a length and a MessagePack header.

A payload follows its header, unless it takes the data streams (`striping`). Its size follows from the header and the
spec, so a peer cannot make us allocate more.
"""

import struct
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Generic

import msgspec
import numpy as np

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.messages import Message
from diloco_cli.protocol.ordering import M
from diloco_cli.transport.sizes import MAX_INLINE_BYTES, Sizes

CHUNK_BYTES = 2**20  # well under gRPC's limit of 4 MiB a message
MAX_HEADER_BYTES = 2**20

_LENGTH = struct.Struct("<I")
_PAYLOAD_FOLLOWS = 2**30  # a flag that is added to the header's length


class FramingError(Exception):
    """The peer sent something that is not a message of this run."""


def to_chunks(messages: Iterable[Message]) -> Iterator[bytes]:
    """Encodes messages into chunks of at most `CHUNK_BYTES`.

    Small messages share a chunk, and large ones span several.
    """
    chunk = bytearray()
    for message in messages:
        payload = m.NO_PAYLOAD
        if isinstance(message, m.WithPayload):
            payload = message.payload
            message = m.without_payload(message)
        header = msgspec.msgpack.encode(message)
        prefix = _LENGTH.pack(len(header) | (_PAYLOAD_FOLLOWS if payload else 0))
        for part in (memoryview(prefix + header), payload):
            while len(chunk) + len(part) >= CHUNK_BYTES:
                room = CHUNK_BYTES - len(chunk)
                yield b"".join((chunk, part[:room]))
                chunk = bytearray()
                part = part[room:]
            chunk += part
    if chunk:
        yield bytes(chunk)


class Decoder(Generic[M]):
    """Takes chunks that are cut anywhere, and gives out whole messages. A striped message still lacks its payload."""

    def __init__(self, accepted: Any, sizes: Sizes) -> None:
        self._headers: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(accepted)
        self._sizes = sizes
        self._complete: list[M] = []
        self._parser = self._parse()
        self._unfilled = next(self._parser)  # the rest of the buffer that the parser is waiting for

    def feed(self, chunk: bytes) -> list[M]:
        """Takes the next chunk, and returns the messages that it completes."""
        rest = memoryview(chunk)
        while rest:
            count = min(len(rest), len(self._unfilled))
            self._unfilled[:count] = rest[:count]
            rest = rest[count:]
            self._unfilled = self._unfilled[count:]
            while not self._unfilled:
                self._unfilled = next(self._parser)
        complete = self._complete
        self._complete = []
        return complete

    def _parse(self) -> Generator[memoryview, None, None]:
        """Yields each buffer that has to be filled next. `feed` resumes it once that buffer is full."""
        while True:
            prefix = memoryview(bytearray(_LENGTH.size))
            yield prefix
            (flagged_length,) = _LENGTH.unpack(prefix)
            length = flagged_length & ~_PAYLOAD_FOLLOWS
            if length > MAX_HEADER_BYTES:
                raise FramingError(f"a header of {length:,} bytes, where the limit is {MAX_HEADER_BYTES:,}")

            header = memoryview(bytearray(length))
            yield header
            message = self._decode(header)

            if flagged_length & _PAYLOAD_FOLLOWS:
                size = self._sizes.payload(message)
                if not 0 < size <= MAX_INLINE_BYTES:
                    raise FramingError(f"a payload of {size:,} bytes on the control stream")
                payload = np.empty(size, np.uint8).data
                yield payload
                message = msgspec.structs.replace(message, payload=payload)
            self._complete.append(message)

    def _decode(self, header: memoryview) -> M:
        try:
            message = self._headers.decode(header)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise FramingError(f"a malformed message: {error}") from None
        fragment = getattr(message, "fragment", 0)
        if fragment >= self._sizes.fragments:
            raise FramingError(f"fragment {fragment} of a model that has {self._sizes.fragments}")
        return message
