"""Islands that share a machine take turns to compile, so that all but the first find the cache filled."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

_POLL_SECONDS = 0.05


@contextlib.contextmanager
def first_to_compile(lock: Path, patience_seconds: float) -> Iterator[None]:
    """The first to arrive goes alone. The others go together once it is done, dead, or out of time."""
    with lock.open("a") as file:
        if not _try_lock(file.fileno(), fcntl.LOCK_EX):
            deadline = time.monotonic() + patience_seconds
            while not _try_lock(file.fileno(), fcntl.LOCK_SH) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            fcntl.flock(file, fcntl.LOCK_UN)
        yield


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
