"""Locks between the processes of one machine. A holder's death releases its lock."""

import contextlib
import fcntl
import sys
import time
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Tries to take the lock without waiting, and gives whether it did. The lock is held until the context ends."""
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        if not _acquire(file.fileno(), fcntl.LOCK_EX):
            time.sleep(0.01)  # `is_locked` holds it for an instant, and must not be mistaken for an owner
        yield _acquire(file.fileno(), fcntl.LOCK_EX)


@contextlib.contextmanager
def waiting_for(path: Path) -> Iterator[None]:
    """Holds the lock, and says so if it has to wait for it. It is for work that one does on everyone's behalf."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        if not _acquire(file.fileno(), fcntl.LOCK_EX):
            print(f"Waiting for another process that is writing {path.parent}.", file=sys.stderr)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def is_locked(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open() as file:
        return not _acquire(file.fileno(), fcntl.LOCK_SH)
    return False


@contextlib.contextmanager
def first_goes_alone(path: Path, timeout_seconds: float) -> Iterator[None]:
    """Lets the first process run the block alone. The others go together once it is done, dead or out of time."""
    with try_lock(path) as is_first:
        deadline = time.monotonic() + timeout_seconds
        while not is_first and is_locked(path) and time.monotonic() < deadline:
            time.sleep(0.05)
        yield


def _acquire(descriptor: int, kind: int) -> bool:
    """Takes the lock if that needs no waiting, and says whether it did."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
