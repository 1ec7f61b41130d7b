"""Ends a process that is frozen or stuck, where no supervisor would. Imports little, since it is also a program.

The process keeps the time of a file at the deadline for its next heartbeat. Run with a process
id, this kills that process once the deadline has passed. Run without, it is a liveness probe for a container.
"""

import contextlib
import math
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from diloco_cli.errors import log_cause

ARGUMENTS = ("-P", "-m", "diloco_cli.worker.watchdog")
_LOOK_SECONDS = 0.5


class Watchdog(contextlib.AbstractContextManager["Watchdog"]):
    """Unless it is entered, nothing watches it."""

    def __init__(self, frozen_seconds: float) -> None:
        self.expect(math.inf, frozen_seconds)

    def expect(self, stuck_seconds: float, frozen_seconds: float) -> None:
        """From now on: the longest time between two beats, and the longest for which no thread runs at all."""
        self.beat()
        self._stuck_seconds = stuck_seconds
        self._frozen_seconds = frozen_seconds

    def beat(self) -> None:
        self._last_beat = time.monotonic()

    def __enter__(self) -> "Watchdog":
        self._file, self._ended = _file_of(os.getpid()), threading.Event()
        self._file.touch()
        self._extend_deadline()
        command = [sys.executable, *ARGUMENTS, str(os.getpid())]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        threading.Thread(target=self._keep_extending, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._process.communicate()

    def _extend_deadline(self) -> None:
        deadline = min(self._last_beat + self._stuck_seconds, time.monotonic() + self._frozen_seconds)
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._file, (deadline, deadline))

    def _keep_extending(self) -> None:
        while not self._ended.wait(_LOOK_SECONDS):
            self._extend_deadline()


def _file_of(pid: int | str) -> Path:
    return Path(tempfile.gettempdir(), f"diloco-pulse-{pid}")


def _is_overdue(file: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return file.stat().st_mtime < time.monotonic()
    return False


def _watch(pid: int) -> None:
    """Standard input closes when the process ends. If both were suspended together, it gets time to wake."""
    misses = 0
    while misses < 3 and not select.select([sys.stdin], [], [], _LOOK_SECONDS)[0]:
        misses = misses + 1 if _is_overdue(_file_of(pid)) else 0
    _file_of(pid).unlink(missing_ok=True)
    if misses == 3:
        log_cause("The process is frozen or stuck, and is killed.")
        os.kill(pid, signal.SIGKILL)


def main() -> None:
    if sys.argv[1:]:
        _watch(int(sys.argv[1]))
    elif any(map(_is_overdue, _file_of("*").parent.glob(_file_of("*").name))):
        sys.exit("The process is frozen or stuck.")


if __name__ == "__main__":
    main()
