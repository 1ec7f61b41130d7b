"""Lets a loop that must not wait for a request keep an eye on something in the run's directory."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from diloco_cli.errors import StorageError
from diloco_cli.store.location import Disk, Location

T = TypeVar("T")


@contextlib.contextmanager
def polling(place: Location, read: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Gives a function that returns what `read` last gave. A disk is quick enough to be asked each time."""
    if isinstance(place, Disk):
        yield read
        return
    latest, ended = read(), threading.Event()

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
