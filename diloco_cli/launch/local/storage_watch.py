"""Whether the directory of a local run is still there, and can be read and written."""

import math
import time
from collections.abc import Callable

from diloco_cli.errors import DirectoryGone, StorageError
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import Disk

_POLLS_PER_PROBE = 40


class StorageWatch:
    """Paces a supervisor's looks at the run's directory, and waits out a full disk or a bucket's outage."""

    def __init__(self, run: RunDirectory, outage_seconds: float, say: Callable[[str], None]) -> None:
        self._run = run
        self._outage_seconds = outage_seconds
        self._say = say
        self._next_look = 0.0
        self._next_probe = 0.0
        self._out_of_order_since = math.inf

    @property
    def is_out_of_order(self) -> bool:
        return self._out_of_order_since < math.inf

    def look(self, read: Callable[[], None], is_urgent: bool) -> str | None:
        """Calls `read` if that is due, and tries a write now and then. Returns the reason to fail the run, if any."""
        now = time.monotonic()
        if now < self._next_look and not is_urgent:
            return None
        poll_seconds = self._run.path.poll_seconds
        self._next_look = now + poll_seconds
        try:
            self._run.path.guard()
            read()
            if now >= self._next_probe or self.is_out_of_order:
                self._next_probe = now + _POLLS_PER_PROBE * poll_seconds
                self._run.check_writable()
        except StorageError as error:
            return self._wait_out(error, now)
        self._out_of_order_since = math.inf
        return None

    def _wait_out(self, error: StorageError, now: float) -> str | None:
        """Returns the error's text once it has lasted too long. A bucket that is recovering can deny having the run."""
        is_overdue = now - self._out_of_order_since >= self._outage_seconds
        if isinstance(error, DirectoryGone) and (is_overdue or isinstance(self._run.path, Disk)):
            raise error
        if not self.is_out_of_order:
            self._out_of_order_since = now
            self._say(f"{error}. The run waits up to {self._outage_seconds:g} s for that.")
        return str(error) if is_overdue else None
