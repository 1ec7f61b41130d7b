"""`ssh://HOST/PATH`: a disk of another machine. A path that begins with `/~/` is in the home folder there.

Run as a program on that machine, this answers calls with `Disk`'s own methods.
"""

import contextlib
import functools
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from diloco_cli.errors import StorageError
from diloco_cli.spec.platforms import host_and_path
from diloco_cli.store.files.location import Disk, Location
from diloco_cli.store.ssh.client import FAILURE_EXIT_CODE, INSTALLS, Unreachable, connect, last_errors, why_unreachable

_GREETING = b"diloco files 1\n"
_LENGTH = struct.Struct("!Q")
_CHUNK_BYTES = 2**26
_NOT_FOUND_EXIT_CODE = 127


class SshDisk(Location):
    """A place on another machine's disk. Each method has `Disk`'s method of the same name called there."""

    poll_seconds = 0.5

    def read(self, start: int = 0, end: int | None = None) -> bytes | None:
        return self._call("read", "read", start, end)

    def entries(self) -> dict[str, int]:
        return self._call("read", "entries")

    def files(self, name: str) -> dict[str, int]:
        return self._call("read", "files", name)

    def crc32(self) -> int:
        return self._call("read", "crc32")

    def write(self, content: bytes, private: bool = False, durable: bool = True) -> None:
        self._call("written", "write", content, private, durable)

    def create(self, content: bytes) -> bool:
        return self._call("written", "create", content)

    def extend(self, offset: int, content: bytes) -> None:
        self._call("written", "extend", offset, content)

    def remove(self) -> None:
        self._call("removed", "remove")

    @contextlib.contextmanager
    def for_libraries(self) -> Iterator[str]:
        """Copies the folder to this machine, and gives the path of the copy."""
        with tempfile.TemporaryDirectory() as scratch:
            for name, size in self.parent.files(self.name).items():
                copy = Path(Disk(scratch) / name)
                copy.parent.mkdir(parents=True, exist_ok=True)
                with copy.open("wb") as file:
                    for start in range(0, size, _CHUNK_BYTES):
                        file.write((self.parent / name).read(start, start + _CHUNK_BYTES) or b"")
            yield str(Path(scratch, self.name))

    def _call(self, action: str, method: str, *arguments: object) -> Any:
        """Calls a method of `Disk` on the host. `action` completes "cannot be ..." if that fails."""
        host, path = host_and_path(self.path)
        result, error = _session(host).call(path, method, arguments)
        if error:
            raise StorageError(self, error, action)
        return result


class _Session:
    """One connection, which is made again after it has broken. The far end exits when this process does."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._turn = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, path: str, method: str, arguments: tuple[object, ...]) -> tuple[Any, str | None]:
        """Returns the method's result and None, or else None and the reason why there is no result."""
        with self._turn:
            try:
                process = self._process
                if process is None or process.poll() is not None:
                    process = self._connect()
                assert process.stdin and process.stdout
                _send(process.stdin, (path, method, arguments))
                return _receive(process.stdout)
            except Unreachable as error:
                return None, str(error).rstrip(".")
            except (EOFError, BrokenPipeError):
                return None, self._why_broken()
            except KeyboardInterrupt:  # the next caller would get this one's answer
                if self._process:
                    self._process.kill()
                    self._process.wait()
                raise

    def _connect(self) -> subprocess.Popen[bytes]:
        """Starts this module on the host, and waits for its greeting."""
        process = connect(self._host, f"~/{INSTALLS}/current/bin/python -P -m {__name__}", outlasts_ctrl_c=True)
        self._process = process
        if not any(line.endswith(_GREETING) for line in process.stdout or ()):
            raise EOFError
        return process

    def _why_broken(self) -> str:
        """Waits for ssh to exit, and explains the failure from its exit code and its errors."""
        assert self._process
        errors = last_errors(self._process)
        code = self._process.returncode
        if code == _NOT_FOUND_EXIT_CODE:
            command = f"diloco doctor platform=ssh platform.syncer_host={self._host}"
            return f"diloco is not installed on {self._host}. `{command}` installs it"
        if code == FAILURE_EXIT_CODE:
            return why_unreachable(self._host, errors)
        last_line = errors.strip().rpartition("\n")[2]
        return last_line or f"ssh exited with code {code}"


_session = functools.cache(_Session)  # one for each host


def _send(stream: IO[bytes], message: object) -> None:
    content = msgspec.msgpack.encode(message)
    stream.writelines([_LENGTH.pack(len(content)), content])
    stream.flush()


def _receive(stream: IO[bytes]) -> Any:
    def read_exactly(size: int) -> bytes:
        content = stream.read(size)
        if len(content) < size:
            raise EOFError
        return content

    (length,) = _LENGTH.unpack(read_exactly(_LENGTH.size))
    return msgspec.msgpack.decode(read_exactly(length))


def _serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    """Answers the requests of `_Session.call` on the far machine, until the connection ends."""
    answers.write(_GREETING)
    answers.flush()
    with contextlib.suppress(EOFError):
        while True:
            path, method, arguments = _receive(requests)
            try:
                file = Disk(str(Path(path).expanduser()))
                result = getattr(file, method)(*arguments)
                _send(answers, (result, None))
            except StorageError as error:
                reason = str(error).rpartition(": ")[2]
                _send(answers, (None, reason))


if __name__ == "__main__":
    _serve(sys.stdin.buffer, sys.stdout.buffer)
