"""A lifeline is a pipe from a process's parent. When it closes, the parent is gone, and the process ends too."""

import os
import signal
import threading
import time
from collections.abc import Callable

GRACE_SECONDS = 10


def hold(descriptor: int, on_loss: Callable[[], None]) -> None:
    """`on_loss` starts a clean exit. If that takes too long, the process and its helpers are killed."""

    def watch() -> None:
        os.read(descriptor, 1)
        deadline = time.monotonic() + GRACE_SECONDS
        on_loss()
        time.sleep(max(0, deadline - time.monotonic()))
        # Only a group of our own making may be killed whole.
        os.kill(-os.getpid() if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)

    os.set_inheritable(descriptor, False)
    threading.Thread(target=watch, name="lifeline", daemon=True).start()
