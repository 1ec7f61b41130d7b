"""Finds the files that a user's patterns name, on this machine or behind a URL such as gs:// or s3://."""

import contextlib
import glob
import hashlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from diloco_cli.errors import InputError, as_bad_input
from diloco_cli.spec.data import BYTES
from diloco_cli.spec.keys import Fact, S
from diloco_cli.spec.sections import is_task_file
from diloco_cli.store.buckets.failures import reporting
from diloco_cli.store.buckets.object_stores import filesystem
from diloco_cli.store.files.location import absolute, is_url

_VERSION_FIELDS = ("generation", "etag", "ETag", "md5Hash", "mtime", "created")
_REQUESTS_AT_ONCE = 32
_REMOTE_BLOCK_BYTES = 2**23  # s3fs would fetch 50 MB for a look at the first bytes

T = TypeVar("T")
R = TypeVar("R")


class File(NamedTuple):
    """A file that a pattern matched, on this machine or behind a URL."""

    path: str
    size: int
    version: str  # changes when the file does

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Opens the file for reading. An OSError, also one from within the block, becomes an InputError."""
        try:
            with as_bad_input(), _open(self.path) as stream:
                yield stream
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror or error}.") from None


class _RemoteFile(io.RawIOBase):
    """A file in an object store, open for reading.

    It fails with a StorageError, since decompressors and Arrow would take an OSError for damage to the file.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        store = filesystem(url)
        with reporting(url, "read"):
            self._file = store.open(url, "rb", block_size=_REMOTE_BLOCK_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with reporting(self._url, "read"):
            return self._file.readinto(buffer)


def _open(path: str) -> BinaryIO:
    return io.BufferedReader(_RemoteFile(path)) if is_url(path) else Path(path).open("rb")


def for_each_file(request: Callable[[T], R], files: Iterable[T]) -> list[R]:
    """Makes a small request for each of many files, several at once, since each may be a round trip to a store."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "files") as threads:
        return list(threads.map(request, files))


def absolute_pattern(pattern: str) -> str:
    """Makes a pattern absolute. The working directory's own name is escaped, so that it never acts as a glob."""
    path = Path(pattern).expanduser()
    if is_url(pattern) or path.exists():
        return absolute(pattern)
    return str(Path(glob.escape(str(Path.cwd())), path))


def expand(pattern: str) -> list[File]:
    """Returns the files that a pattern names, sorted.

    A name that exists is taken as it is, even with `[` in it. A folder stands for all that is in it but hidden files.
    """
    if is_url(pattern):
        return _expand_url(pattern)
    matches = [pattern] if Path(pattern).exists() else _glob(pattern)
    paths = set(map(Path, matches))
    for match in matches:
        if Path(match).is_dir():
            paths.update(map(Path, _glob(f"{glob.escape(match)}/**")))
    return [local_file(path) for path in sorted(paths) if path.is_file()]


def digest(found: Sequence[File]) -> str:
    """Returns a digest that changes when one of the files does, or when one comes or goes."""
    return hashlib.sha256(repr(list(map(tuple, found))).encode()).hexdigest()[:16]


def _glob(pattern: str) -> list[str]:
    return glob.glob(pattern, recursive=True)  # noqa: PTH207 - Path.glob takes no absolute pattern


def local_file(path: Path) -> File:
    status = path.stat()
    return File(str(path), status.st_size, str(status.st_mtime_ns))


def _expand_url(pattern: str) -> list[File]:
    protocol = pattern.partition("://")[0]
    found = {}
    with as_bad_input():
        store = filesystem(pattern)
        with reporting(pattern, "listed"), contextlib.suppress(FileNotFoundError):
            found = _matches(store, pattern)
    return [
        File(f"{protocol}://{name.lstrip('/')}", details["size"], _version_in(details))
        for name, details in sorted(found.items())
        if details["type"] == "file" and not _is_hidden(name, pattern)
    ]


def _version_in(details: dict[str, Any]) -> str:
    """Returns an object's version, from the first of the usual fields that its store provides."""
    return str(next((details[field] for field in _VERSION_FIELDS if field in details), ""))


def _is_hidden(path: str, pattern: str) -> bool:
    """Applies the rule of `glob` on a disk: a name that begins with a dot is found only if the pattern has that dot."""
    return f"/{path}".count("/.") > pattern.count("/.")


def _matches(store: Any, pattern: str) -> dict[str, Any]:
    """Returns fsspec's details, by name, of what the pattern matches and of all that is in the matching folders."""
    found = store.glob(pattern, detail=True) if glob.has_magic(pattern) else store.find(pattern, detail=True)
    folders = [name for name, details in found.items() if details["type"] == "directory"]
    if "**" not in pattern:  # a recursive pattern has looked into the folders already
        for folder in folders:
            found |= store.find(folder, detail=True)
    return found


def with_absolute_paths(section: S) -> S:
    """Returns a copy of a config section in which every path and pattern is absolute."""
    changes: dict[str, object] = {}
    resolvers = {
        Fact.PATH: absolute,
        Fact.PATH_PATTERN: absolute_pattern,
        Fact.PATH_OR_HUB_NAME: _absolute_if_local,
        Fact.PATH_OR_TASK_NAME: lambda task: absolute(task) if is_task_file(task) else task,
    }
    for fact, resolve in resolvers.items():
        for key in section.keys_with(fact):
            value = getattr(section, key)
            is_built_in_tokenizer = key == "tokenizer" and value == BYTES
            if value and not is_built_in_tokenizer:
                changes[key] = tuple(map(resolve, value)) if isinstance(value, tuple) else resolve(value)
    return section.model_copy(update=changes)


def _absolute_if_local(name: str) -> str:
    """Makes the name absolute if such a path exists. Any other name is left for the hub."""
    return absolute(name) if Path(name).expanduser().exists() else name
