"""Finds the files that a user's patterns name, on this machine or behind a URL such as gs://."""

import contextlib
import glob
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from diloco_cli.errors import InputError
from diloco_cli.spec.data import BYTES
from diloco_cli.spec.keys import Fact, S
from diloco_cli.store.location import absolute, filesystem, is_url

_VERSION_FIELDS = ("generation", "etag", "ETag", "md5Hash", "mtime", "created")


class File(NamedTuple):
    path: str
    size: int
    version: str  # changes when the file does

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        try:
            with filesystem(self.path).open(self.path, "rb") as stream:
                yield stream
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror or error}.") from None


def absolute_pattern(pattern: str) -> str:
    """The working directory's own name is never a glob."""
    path = Path(pattern).expanduser()
    return absolute(pattern) if is_url(pattern) or path.exists() else str(Path(glob.escape(str(Path.cwd())), path))


def expand(pattern: str) -> list[File]:
    """A name that exists is taken as it is, even with `[` in it. A folder is all that is in it but hidden files."""
    if is_url(pattern):
        return _expand_url(pattern)
    matches = [pattern] if Path(pattern).exists() else _glob(pattern)
    inside = (name for match in matches if Path(match).is_dir() for name in _glob(f"{glob.escape(match)}/**"))
    return [local_file(path) for path in sorted({*map(Path, matches), *map(Path, inside)}) if path.is_file()]


def _glob(pattern: str) -> list[str]:
    return glob.glob(pattern, recursive=True)  # noqa: PTH207 - Path.glob takes no absolute pattern


def local_file(path: Path) -> File:
    status = path.stat()
    return File(str(path), status.st_size, str(status.st_mtime_ns))


def _expand_url(pattern: str) -> list[File]:
    store, protocol = filesystem(pattern), pattern.partition("://")[0]
    try:
        found = store.glob(pattern, detail=True) if glob.has_magic(pattern) else store.find(pattern, detail=True)
        for folder in [name for name, about in found.items() if about["type"] == "directory" and "**" not in pattern]:
            found |= store.find(folder, detail=True)
    except FileNotFoundError:
        return []
    except Exception as error:  # each store has errors of its own
        raise InputError(f"{pattern} cannot be listed: {error}") from None
    return [
        File(
            f"{protocol}://{name.lstrip('/')}",
            about["size"],
            str(next((about[field] for field in _VERSION_FIELDS if field in about), "")),
        )
        for name, about in sorted(found.items())
        if about["type"] == "file" and not posixpath.basename(name).startswith(".")
    ]


def with_absolute_paths(section: S) -> S:
    changes: dict[str, object] = {}
    resolvers = {Fact.PATH: absolute, Fact.PATH_PATTERN: absolute_pattern, Fact.PATH_OR_HUB_NAME: _if_here}
    for fact, resolve in resolvers.items():
        for key in section.keys_with(fact):
            if (value := getattr(section, key)) and (key, value) != ("tokenizer", BYTES):
                changes[key] = tuple(map(resolve, value)) if isinstance(value, tuple) else resolve(value)
    return section.model_copy(update=changes)


def _if_here(name: str) -> str:
    return absolute(name) if Path(name).expanduser().exists() else name
