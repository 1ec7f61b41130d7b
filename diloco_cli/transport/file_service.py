"""The run's directory by way of the syncer, for an island that cannot reach it.

Such an island may read what it needs to start and the rows that it trains on, and write its own events.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NoReturn

import grpc
import msgspec

from diloco_cli import clock
from diloco_cli.errors import DilocoError, OutageError, StorageError, TokensLost
from diloco_cli.protocol.messages import Natural
from diloco_cli.store.files.location import Location
from diloco_cli.transport import channel
from diloco_cli.transport.framing import CHUNK_BYTES
from diloco_cli.transport.security import Security

_TIMEOUT_SECONDS = 20
_FILE = r"\w[\w.-]*"
_FOLDER = r"init|(backup/)?tokenizer|checkpoints/[\d-]+"
_OWN_EVENTS = r"events/island-\d+\.\d+\.jsonl"
# For each action, a pattern of the paths that an island may name.
_ALLOWED = {
    "read": rf"spec\.yaml|summary\.json|held_out\.npy|(backup|joins|{_FOLDER})/{_FILE}",
    "entries": rf"events|checkpoints|{_FOLDER}",
    "create": _OWN_EVENTS,
    "extend": _OWN_EVENTS,
    "echo": "",
    "rows": "",
}


class _FileRequest(msgspec.Struct, frozen=True):
    action: Literal["read", "entries", "create", "extend", "echo", "rows"]
    name: str
    offset: Natural = 0
    content: bytes = b""


class _FileReply(msgspec.Struct, frozen=True):
    content: bytes | None = None
    entries: dict[str, int] = msgspec.field(default_factory=dict)
    created: bool = False
    error: str | None = None
    is_outage: bool = False  # the error may pass
    # The run's time, for an island that cannot see the leader lease.
    time: float = msgspec.field(default_factory=clock.now)


class FileService:
    """The syncer's end. It is called with an encoded request, and returns the encoded reply."""

    def __init__(self, run: Location, rows: Callable[[int], bytes]) -> None:
        """`rows` returns the group of training sequences that has a number."""
        self._run = run
        self._rows = rows

    def __call__(self, request: bytes) -> bytes:
        try:
            reply = self._serve(msgspec.msgpack.decode(request, type=_FileRequest))
        except (DilocoError, msgspec.DecodeError) as error:
            reply = _FileReply(error=str(error), is_outage=isinstance(error, OutageError))
        return msgspec.msgpack.encode(reply)

    def _serve(self, request: _FileRequest) -> _FileReply:
        if not re.fullmatch(_ALLOWED[request.action], request.name, re.ASCII):
            return _FileReply(error="the syncer does not allow an island that")
        place = self._run / request.name
        match request.action:
            case "rows":
                return _FileReply(content=self._rows(request.offset))
            case "echo":
                return _FileReply(content=bytes(min(request.offset, CHUNK_BYTES)))
            case "read":
                return _FileReply(content=place.read(request.offset, request.offset + CHUNK_BYTES))
            case "entries":
                return _FileReply(entries=place.entries())
            case "create":
                return _FileReply(created=place.create(request.content))
            case "extend":
                place.extend(request.offset, request.content)
                return _FileReply()


@dataclass(frozen=True)
class RemoteLocation(Location):
    """An island's end: a path in the run's directory, which it reaches through the syncer."""

    address: str
    token: str = field(repr=False)
    connection: grpc.Channel = field(repr=False)

    @classmethod
    def root(cls, address: str, security: Security) -> "RemoteLocation":
        """Returns the directory of the run whose syncer is at `address`."""
        return cls("", address, security.token, channel.dial(address, address, security, _TIMEOUT_SECONDS))

    def __str__(self) -> str:
        return f"{self.path or 'the run'} at {self.address}"

    def read(self, start: int = 0, end: int | None = None) -> bytes | None:
        content = bytearray()
        while True:
            chunk = self._ask(_FileRequest("read", self.path, start + len(content)), "read").content
            if chunk is None:  # there is no such file
                return None
            content += chunk
            is_end_of_file = len(chunk) < CHUNK_BYTES
            has_enough = end is not None and start + len(content) >= end
            if is_end_of_file or has_enough:
                return bytes(content if end is None else content[: end - start])

    def entries(self) -> dict[str, int]:
        return self._ask(_FileRequest("entries", self.path), "read").entries

    def files(self, name: str) -> NoReturn:
        raise StorageError(self, "the syncer lists one folder at a time", "read")

    def create(self, content: bytes) -> bool:
        return self._ask(_FileRequest("create", self.path, content=content), "written").created

    def extend(self, offset: int, content: bytes) -> None:
        self._ask(_FileRequest("extend", self.path, offset, content), "written")

    def rows(self, group: int) -> bytes:
        """Returns a group of training sequences."""
        try:
            return self._ask(_FileRequest("rows", "", offset=group), "read").content or b""
        except OutageError:
            raise
        except StorageError as error:
            raise TokensLost(f"The syncer cannot read the run's tokens: {error.reason}") from None

    def echo(self, bytes_up: int, bytes_down: int) -> None:
        """Sends and receives so many bytes, for timing the link. Each number is at most a chunk's size."""
        self._ask(_FileRequest("echo", "", offset=bytes_down, content=bytes(bytes_up)), "read")

    def write(self, content: bytes, private: bool = False, durable: bool = True) -> NoReturn:
        raise StorageError(self, "through the syncer, an island can only add its events")

    def remove(self) -> NoReturn:
        raise StorageError(self, "through the syncer, an island can only add its events", "removed")

    def _ask(self, request: _FileRequest, action: str) -> _FileReply:
        """Sends a request and returns the reply. `action` is the word for an error message, "read" or "written"."""
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self.connection.unary_unary(
            f"/{channel.SERVICE}/{channel.FILES_METHOD}"
        )
        try:
            answer = call(msgspec.msgpack.encode(request), _TIMEOUT_SECONDS, ((channel.TOKEN_KEY, self.token),))
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise channel.refusal(self.address, error) from None
            raise OutageError(self, str(error.details()), action) from None
        reply = msgspec.msgpack.decode(answer, type=_FileReply)
        clock.catch_up(reply.time)
        if reply.error:
            kind = OutageError if reply.is_outage else StorageError
            raise kind(self, reply.error, action)
        return reply
