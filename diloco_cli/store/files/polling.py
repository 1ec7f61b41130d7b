"""Asking a store again and again: in the background, or until it answers."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from diloco_cli.errors import StorageError
from diloco_cli.store.files.location import Disk, Location

T = TypeVar("T")
_RETRY_SECONDS = 0.5


@contextlib.contextmanager
def polling(place: Location, read: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Gives a function that returns what `read` last gave, while a thread keeps calling `read`.

    A disk is quick enough to be asked each time, and gets no thread.
    """
    if isinstance(place, Disk):
        yield read
        return
    latest = read()
    ended = threading.Event()

    def keep_polling() -> None:
        nonlocal latest
        while not ended.wait(place.poll_seconds):
            with contextlib.suppress(StorageError):
                latest = read()

    threading.Thread(target=keep_polling, name="polling", daemon=True).start()
    try:
        yield lambda: latest
    finally:
        ended.set()


def retrying(ask: Callable[[], T], timeout_seconds: float, passing: type[StorageError] = StorageError) -> T:
    """Calls `ask` until it returns or the time is up.

    It retries errors of the type `passing`, and warns at the first.
    """
    deadline = time.monotonic() + timeout_seconds
    has_warned = False
    while True:
        try:
            return ask()
        except passing as error:
            if time.monotonic() >= deadline:
                raise
            if not has_warned:
                print(f"Warning: {error}. It is tried again for up to {timeout_seconds:g} s.", file=sys.stderr)
            has_warned = True
        time.sleep(_RETRY_SECONDS)
