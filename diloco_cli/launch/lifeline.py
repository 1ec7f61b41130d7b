"""Ends a child when its parent dies, however it dies: the parent holds the only write end of a pipe."""

import os
import signal
import threading
import time

GRACE_SECONDS = 10


def hold(descriptor: int) -> None:
    def watch() -> None:
        os.read(descriptor, 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os.killpg(0, signal.SIGKILL)

    os.set_inheritable(descriptor, False)
    threading.Thread(target=watch, name="lifeline", daemon=True).start()
