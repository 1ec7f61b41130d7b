"""A file or a folder, with the operations that a disk, an object store and another machine all offer."""

import contextlib
import errno
import os
import posixpath
import secrets
import shutil
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

from diloco_cli.errors import InputError, StorageError

_CHECKSUM_CHUNK_BYTES = 2**23
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


def temporary_name(stem: str) -> str:
    """Hidden. A process id would not be unique, since containers and hosts can share a folder."""
    return f".{stem}.{secrets.token_hex(6)}"


@dataclass(frozen=True)
class Location(ABC):
    """Every failure is a StorageError. Being absent is none."""

    path: str
    # It is called before each change, here or anywhere below, and forbids the change by raising.
    guard: Callable[[], None] = field(default=lambda: None, compare=False, repr=False, kw_only=True)
    poll_seconds: ClassVar[float] = 1.0  # between two polls of it, when each is a request

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Self:
        """Names come from stored files and from other machines, so one that leads out of this folder is refused."""
        if name.startswith("/") or ".." in name.split("/"):
            raise InputError(f"{name!r} is not a name inside {self}, so whatever lists it is damaged or was forged.")
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return replace(self, path=posixpath.dirname(self.path))

    def for_libraries(self) -> contextlib.AbstractContextManager[str]:
        """A path or URL at which another library can read this folder, or a copy of it."""
        return contextlib.nullcontext(absolute(self.path))

    def crc32(self) -> int:
        checksum = offset = 0
        while chunk := self.read(offset, offset + _CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
            offset = offset + len(chunk)
            if len(chunk) < _CHECKSUM_CHUNK_BYTES:
                break
        return checksum

    @abstractmethod
    def files(self, name: str) -> dict[str, int]:
        """The size of the file of that name, or of each file anywhere in that folder, by its path from here."""

    @abstractmethod
    def read(self, start: int = 0, end: int | None = None) -> bytes | None:
        """None if there is no such file."""

    @abstractmethod
    def entries(self) -> dict[str, int]:
        """What is directly inside a folder, with each file's size."""

    @abstractmethod
    def write(self, content: bytes, private: bool = False, durable: bool = True) -> None:
        """Readers see all of it or nothing."""

    @abstractmethod
    def create(self, content: bytes) -> bool:
        """As `write`, but True for exactly one of those who create a file. Their contents must differ."""

    @abstractmethod
    def extend(self, offset: int, content: bytes) -> None:
        """Puts `content` after the first `offset` bytes of a file that has one writer. Safe to repeat."""

    @abstractmethod
    def remove(self) -> None:
        """A file, or a folder with all that is in it."""


class Disk(Location):
    """What runs at every step does without pathlib, which takes longer than the system calls do."""

    poll_seconds = 0.05

    def __fspath__(self) -> str:
        return self.path

    def read(self, start: int = 0, end: int | None = None) -> bytes | None:
        with _reporting(self, "read"), if_present(), open(self.path, "rb") as file:  # noqa: PTH123
            file.seek(start)
            return file.read(-1 if end is None else end - start)
        return None

    def entries(self) -> dict[str, int]:
        sizes = {}
        with _reporting(self, "read"), if_present(), os.scandir(self.path) as entries:
            for entry in entries:
                with if_present():
                    sizes[entry.name] = entry.stat(follow_symlinks=entry.is_file()).st_size  # a link may dangle
        return sizes

    def files(self, name: str) -> dict[str, int]:
        with _reporting(self / name, "read"), if_present():  # a live run may be pruning it
            found = filter(Path.is_file, (Path(self, name), *Path(self, name).rglob("*")))
            return {path.relative_to(self).as_posix(): path.stat().st_size for path in found}
        return {}

    def write(self, content: bytes, private: bool = False, durable: bool = True) -> None:
        with self._beside(content, 0o600 if private else 0o666, durable) as partial:
            partial.replace(self)

    def create(self, content: bytes) -> bool:
        with self._beside(content, 0o666, durable=True) as partial, contextlib.suppress(FileExistsError):
            try:
                os.link(partial, self)
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                Path(self).touch(exist_ok=False)
                partial.replace(self)
            return True
        return False

    def extend(self, offset: int, content: bytes) -> None:
        self.guard()
        with _reporting(posixpath.dirname(self.path), "written"), open(self.path, "r+b") as file:  # noqa: PTH123
            file.seek(offset)
            file.write(content)

    def remove(self) -> None:
        self.guard()
        with _reporting(self, "removed"), if_present():
            shutil.rmtree(self) if Path(self).is_dir() else Path(self).unlink()

    @contextlib.contextmanager
    def _beside(self, content: bytes, mode: int, durable: bool) -> Iterator[Path]:
        self.guard()
        partial = Path(self).with_name(temporary_name(self.name))
        try:
            with _reporting(partial.parent, "written"):
                partial.parent.mkdir(parents=True, exist_ok=True)
                with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                    file.write(content)
                    file.flush()
                    if durable:
                        os.fsync(file.fileno())
                yield partial
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def is_url(path: str) -> bool:
    return "://" in path


def absolute(path: str) -> str:
    return path if is_url(path) else str(Path(path).expanduser().absolute())


def if_present() -> contextlib.suppress:
    return contextlib.suppress(FileNotFoundError, NotADirectoryError)


@contextlib.contextmanager
def _reporting(path: object, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(path, error, action) from None
