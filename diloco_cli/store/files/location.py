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
    """Returns a hidden, random name.

    A process id would not be unique, since containers and hosts can share a folder.
    """
    return f".{stem}.{secrets.token_hex(6)}"


@dataclass(frozen=True)
class Location(ABC):
    """The place of a file or a folder, which need not exist.

    Every failure is raised as a StorageError. A file's absence is not a failure.
    """

    path: str
    # The guard is called before each change, here or anywhere below, and forbids the change by raising.
    guard: Callable[[], None] = field(default=lambda: None, compare=False, repr=False, kw_only=True)
    poll_seconds: ClassVar[float] = 1.0  # between two polls, where each poll is a request

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Self:
        """Returns the location of that name inside this folder.

        Names come from stored files and from other machines, so one that leads out of this folder is refused.
        """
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
        """Gives a path or URL at which another library can read this folder, or a copy of it."""
        return contextlib.nullcontext(absolute(self.path))

    def crc32(self) -> int:
        checksum = 0
        offset = 0
        while chunk := self.read(offset, offset + _CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
            offset += len(chunk)
            if len(chunk) < _CHECKSUM_CHUNK_BYTES:
                break
        return checksum

    @abstractmethod
    def files(self, name: str) -> dict[str, int]:
        """Returns the size of the file `name`, or of each file anywhere in the folder `name`, by its path from here."""

    @abstractmethod
    def read(self, start: int = 0, end: int | None = None) -> bytes | None:
        """Returns the bytes from `start` to `end`, or None if there is no such file."""

    @abstractmethod
    def entries(self) -> dict[str, int]:
        """Returns the names of what is directly inside this folder, with each file's size."""

    @abstractmethod
    def write(self, content: bytes, private: bool = False, durable: bool = True) -> None:
        """Replaces the file's content. Readers see all of the new content or none of it.

        On a disk, a `private` file is closed to other users, and a `durable` one is synced before it appears.
        """

    @abstractmethod
    def create(self, content: bytes) -> bool:
        """Writes the file unless it exists.

        Returns True for exactly one of those who try, whose contents must differ.
        """

    @abstractmethod
    def extend(self, offset: int, content: bytes) -> None:
        """Puts `content` after the first `offset` bytes of a file that has one writer. Safe to repeat."""

    @abstractmethod
    def remove(self) -> None:
        """Removes a file, or a folder with all that is in it."""


class Disk(Location):
    """A place on this machine's file system.

    The methods that run at every step do without pathlib, which takes longer than the system calls do.
    """

    poll_seconds = 0.05

    def __fspath__(self) -> str:
        return self.path

    def read(self, start: int = 0, end: int | None = None) -> bytes | None:
        with as_storage_error(self, "read"), if_present(), open(self.path, "rb") as file:  # noqa: PTH123
            file.seek(start)
            return file.read(-1 if end is None else end - start)
        return None

    def entries(self) -> dict[str, int]:
        sizes = {}
        with as_storage_error(self, "read"), if_present(), os.scandir(self.path) as entries:
            for entry in entries:
                with if_present():
                    sizes[entry.name] = entry.stat(follow_symlinks=entry.is_file()).st_size  # a link may dangle
        return sizes

    def files(self, name: str) -> dict[str, int]:
        with as_storage_error(self / name, "read"), if_present():  # a live run may be pruning the folder
            top = Path(self, name)
            paths = [top, *top.rglob("*")]
            return {path.relative_to(self).as_posix(): path.stat().st_size for path in paths if path.is_file()}
        return {}

    def write(self, content: bytes, private: bool = False, durable: bool = True) -> None:
        with self._written_beside(content, 0o600 if private else 0o666, durable) as partial:
            partial.replace(self)

    def create(self, content: bytes) -> bool:
        with self._written_beside(content, 0o666, durable=True) as partial, contextlib.suppress(FileExistsError):
            try:
                os.link(partial, self)
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                Path(self).touch(exist_ok=False)  # without hard links, an empty file claims the name
                partial.replace(self)
            return True
        return False

    def extend(self, offset: int, content: bytes) -> None:
        self.guard()
        with as_storage_error(posixpath.dirname(self.path), "written"), open(self.path, "r+b") as file:  # noqa: PTH123
            file.seek(offset)
            file.write(content)

    def remove(self) -> None:
        self.guard()
        with as_storage_error(self, "removed"), if_present():
            if Path(self).is_dir():
                shutil.rmtree(self)
            else:
                Path(self).unlink()

    @contextlib.contextmanager
    def _written_beside(self, content: bytes, mode: int, durable: bool) -> Iterator[Path]:
        """Writes the content to a temporary file in the same folder, gives its path, and removes it afterwards."""
        self.guard()
        partial = Path(self).with_name(temporary_name(self.name))
        try:
            with as_storage_error(partial.parent, "written"):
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
    """Returns a context that ends silently if a file or folder turns out not to exist."""
    return contextlib.suppress(FileNotFoundError, NotADirectoryError)


@contextlib.contextmanager
def as_storage_error(path: object, action: str) -> Iterator[None]:
    """Turns an OSError of the block into a StorageError, which says that `path` cannot be `action`."""
    try:
        yield
    except OSError as error:
        raise StorageError(path, error, action) from None
