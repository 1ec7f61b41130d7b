"""Who uses an entry of the token or compile cache, so that `diloco cache prune` leaves it alone.

A process holds a shared lock on the entry until it exits. A run may outlive its launcher, so it also leaves its name.
"""

import contextlib
import fcntl
import hashlib
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from diloco_cli.errors import StorageError
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.files.formats import read_if_intact, write_document
from diloco_cli.store.files.location import Disk, absolute, is_url

_LOCK = ".in-use"
_CLAIM_PREFIX = ".run-"
_SOURCES = ".sources"
_held: dict[str, IO[str]] = {}


def is_token_entry(folder: str) -> bool:
    """Those are named by their recipe."""
    return bool(re.fullmatch(r"[0-9a-f]{16}", posixpath.basename(folder)))


def hold(folder: str) -> None:
    """A cache that this user cannot write to is only read."""
    if is_url(folder):
        return
    with contextlib.suppress(OSError):
        path = Path(folder, _LOCK)
        while not (folder in _held and _is_still_at(_held[folder], path)):  # it may be pruned while we wait
            path.parent.mkdir(parents=True, exist_ok=True)
            _held[folder] = path.open("a+")
            fcntl.flock(_held[folder], fcntl.LOCK_SH)
        path.touch()


def claim(spec: RunSpec) -> None:
    """For a run that has its directory and its tokens."""
    folders = list(filter(is_token_entry, spec.data.prepared + spec.data.eval_prepared))
    if spec.compile_cache and not spec.platform.runs_in_containers:
        folders.append(absolute(spec.compile_cache))
    run = os.fsencode(str(spec.run.dir))
    for folder in (each for each in folders if not is_url(each)):
        hold(folder)
        with contextlib.suppress(StorageError):
            (Disk(folder) / f"{_CLAIM_PREFIX}{hashlib.sha256(run).hexdigest()[:16]}").write(run, durable=False)


def record_sources(folder: str, listings: dict[str, str]) -> None:
    """Notes what the tokens are made from, since a run that was moved cannot be asked."""
    if not is_url(folder):
        with contextlib.suppress(StorageError):  # a cache that this user cannot write to is only read
            write_document(Disk(folder) / _SOURCES, "sources", {"listings": listings})


def recorded_sources(folder: Path) -> dict[str, str] | None:
    document = read_if_intact(Disk(str(folder)) / _SOURCES, "sources")
    return document["listings"] if document else None


def claims(folder: Path) -> dict[Path, str]:
    """Each file, with the directory of the run that it names."""
    return {path: os.fsdecode(path.read_bytes()) for path in sorted(folder.glob(f"{_CLAIM_PREFIX}*"))}


def last_used(folder: Path) -> float:
    return (folder / _LOCK if (folder / _LOCK).exists() else folder).stat().st_mtime


@contextlib.contextmanager
def alone_with(folder: Path) -> Iterator[bool]:
    """Whether no process holds it. If so, none can until the context ends."""
    used = last_used(folder)
    path = folder / _LOCK
    with path.open("a+") as file:
        os.utime(path, (used, used))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def _is_still_at(file: IO[str], path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())
