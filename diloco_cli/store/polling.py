"""Lets a loop that must not wait for a request keep an eye on something in the run's directory."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from diloco_cli.errors import StorageError
from diloco_cli.store.location import Disk, Location

T = TypeVar("T")


@contextlib.contextmanager
def polling(place: Location, look: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Gives a function that returns what `look` last saw. A disk is quick enough to be asked each time."""
    if isinstance(place, Disk):
        yield look
        return
    seen, ended = look(), threading.Event()

    def keep_looking() -> None:
        nonlocal seen
        while not ended.wait(place.poll_seconds):
            with contextlib.suppress(StorageError):
                seen = look()

    threading.Thread(target=keep_looking, name="polling", daemon=True).start()
    try:
        yield lambda: seen
    finally:
        ended.set()
