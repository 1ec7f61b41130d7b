"""Records who uses an entry of the token or compile cache, so that `diloco cache prune` leaves it alone.

A process holds a shared lock on the entry until it exits. A run may outlive its launcher, so it also leaves a claim
there: a file that names its directory.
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
_held: dict[str, IO[str]] = {}  # by folder: the lock file that this process keeps open


def is_token_entry(folder: str) -> bool:
    """Says whether the folder is an entry of the token cache. Such an entry is named by the digest of its recipe."""
    return bool(re.fullmatch(r"[0-9a-f]{16}", posixpath.basename(folder)))


def hold(folder: str) -> None:
    """Keeps the entry from being pruned until this process exits, and marks it as just used.

    A cache that this user cannot write to is only read, and is not held.
    """
    if is_url(folder):
        return
    with contextlib.suppress(OSError):
        path = Path(folder, _LOCK)
        # The entry may be pruned while this process waits for the lock, and is then made and locked again.
        while not (folder in _held and _is_still_at(_held[folder], path)):
            path.parent.mkdir(parents=True, exist_ok=True)
            _held[folder] = path.open("a+")
            fcntl.flock(_held[folder], fcntl.LOCK_SH)
        path.touch()


def claim(spec: RunSpec) -> None:
    """Holds the cache entries that a run uses, and leaves a claim in each.

    The run must have its directory and tokens.
    """
    folders = list(filter(is_token_entry, spec.data.prepared + spec.data.eval_prepared))
    if spec.compile_cache and not spec.platform.runs_in_containers:
        folders.append(absolute(spec.compile_cache))

    run_dir = os.fsencode(str(spec.run.dir))
    claim_name = _CLAIM_PREFIX + hashlib.sha256(run_dir).hexdigest()[:16]
    for folder in folders:
        if is_url(folder):
            continue
        hold(folder)
        with contextlib.suppress(StorageError):
            (Disk(folder) / claim_name).write(run_dir, durable=False)


def record_sources(folder: str, listings: dict[str, str]) -> None:
    """Notes what the tokens are made from, since a run that was moved cannot be asked."""
    if not is_url(folder):
        with contextlib.suppress(StorageError):  # a cache that this user cannot write to is only read
            write_document(Disk(folder) / _SOURCES, "sources", {"listings": listings})


def recorded_sources(folder: Path) -> dict[str, str] | None:
    """Returns the listings that `record_sources` noted in the entry, or None if it has none."""
    document = read_if_intact(Disk(str(folder)) / _SOURCES, "sources")
    return document["listings"] if document else None


def claims(folder: Path) -> dict[Path, str]:
    """Returns each claim file in the entry, with the directory of the run that it names."""
    return {path: os.fsdecode(path.read_bytes()) for path in sorted(folder.glob(f"{_CLAIM_PREFIX}*"))}


def last_used(folder: Path) -> float:
    """Returns the time at which the entry was last held, or else that at which its folder last changed."""
    lock = folder / _LOCK
    stamped = lock if lock.exists() else folder
    return stamped.stat().st_mtime


@contextlib.contextmanager
def alone_with(folder: Path) -> Iterator[bool]:
    """Gives True if no process holds the entry. In that case, none can hold it until the context ends."""
    used = last_used(folder)
    path = folder / _LOCK
    with path.open("a+") as file:
        os.utime(path, (used, used))  # creating the lock file must not count as a use
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def _is_still_at(file: IO[str], path: Path) -> bool:
    """Says whether the open file is still the one at this path."""
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())
