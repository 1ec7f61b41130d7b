"""Ends a process that is frozen or stuck, where no supervisor would. Imports little, since it is also a program.

The watched process keeps the modification time of its *pulse file* at the deadline for its next heartbeat. Run with a
process id, this program kills that process once the deadline has passed. Run without one, it is a liveness probe for a
container.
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
_MISSES_TO_KILL = 3  # in a row, so that a process that was suspended together with its watchdog gets time to wake


class Watchdog(contextlib.AbstractContextManager["Watchdog"]):
    """The watched process's side. Entering it starts the program that watches; until then, it has no effect."""

    def __init__(self, frozen_seconds: float) -> None:
        self.expect(math.inf, frozen_seconds)

    def expect(self, stuck_seconds: float, frozen_seconds: float) -> None:
        """Counts as a beat, and sets the limits from here on.

        `stuck_seconds` is the longest time between two beats, and `frozen_seconds` the longest for which no thread runs
        at all.
        """
        self.beat()
        self._stuck_seconds = stuck_seconds
        self._frozen_seconds = frozen_seconds

    def beat(self) -> None:
        self._last_beat = time.monotonic()

    def __enter__(self) -> "Watchdog":
        self._file = _pulse_file(os.getpid())
        self._ended = threading.Event()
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


def _pulse_file(pid: int | str) -> Path:
    return Path(tempfile.gettempdir(), f"diloco-pulse-{pid}")


def _is_overdue(file: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return file.stat().st_mtime < time.monotonic()
    return False


def _watch(pid: int) -> None:
    """Kills the process if it stays overdue. Returns when it ends, which shows by standard input closing."""
    misses = 0
    while misses < _MISSES_TO_KILL:
        has_ended, _, _ = select.select([sys.stdin], [], [], _LOOK_SECONDS)
        if has_ended:
            break
        misses = misses + 1 if _is_overdue(_pulse_file(pid)) else 0
    _pulse_file(pid).unlink(missing_ok=True)
    if misses == _MISSES_TO_KILL:
        log_cause("The process is frozen or stuck, and is killed.")
        os.kill(pid, signal.SIGKILL)


def main() -> None:
    """Watches the process that the command line names, or else fails if any process of this machine is overdue."""
    if sys.argv[1:]:
        _watch(int(sys.argv[1]))
        return
    pattern = _pulse_file("*")
    if any(_is_overdue(file) for file in pattern.parent.glob(pattern.name)):
        sys.exit("The process is frozen or stuck.")


if __name__ == "__main__":
    main()
