"""Ends a process when its parent is gone, or its run's directory.

The parent holds the other end of the *parent pipe* and never writes to it, so the pipe closes only when it dies.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

from diloco_cli.errors import DirectoryGone, InputError, StorageError, log_cause
from diloco_cli.store.files.location import Disk, Location

GRACE_SECONDS = 10


def end_with_parent(descriptor: int, on_loss: Callable[[], None]) -> None:
    """Starts a thread that calls `on_loss` once the parent pipe closes.

    `on_loss` has to start a clean exit. If that takes too long, the process and its helpers are killed.
    """

    def watch() -> None:
        os.read(descriptor, 1)  # blocks until the pipe closes
        deadline = time.monotonic() + GRACE_SECONDS
        on_loss()
        time.sleep(max(0, deadline - time.monotonic()))
        # Only a group of our own making may be killed whole.
        pid = os.getpid()
        leads_group = os.getpgrp() == pid
        os.kill(-pid if leads_group else pid, signal.SIGKILL)

    os.set_inheritable(descriptor, False)
    threading.Thread(target=watch, name="parent", daemon=True).start()


def end_with_directory(directory: Location, outage_seconds: float) -> None:
    """Ends this process once its run's pinned directory is gone, with the code that is never restarted.

    An object store that is recovering can deny having a file, so it gets `outage_seconds` to find the directory again.
    """
    patience_seconds = 0 if isinstance(directory, Disk) else outage_seconds

    def watch() -> None:
        last_seen = time.monotonic()
        while True:
            time.sleep(5 * directory.poll_seconds)
            with contextlib.suppress(StorageError):
                try:
                    directory.guard()
                    last_seen = time.monotonic()
                except DirectoryGone as error:
                    if time.monotonic() - last_seen >= patience_seconds:
                        log_cause(error)
                        os._exit(InputError.exit_code)

    threading.Thread(target=watch, name="directory", daemon=True).start()
