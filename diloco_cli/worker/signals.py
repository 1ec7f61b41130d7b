"""Signals as a list that a loop can look at."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from diloco_cli.errors import REGROUP_EXIT_CODE, REPLACE_EXIT_CODE

PREEMPTION_EXIT_CODES = (REGROUP_EXIT_CODE, REPLACE_EXIT_CODE, 128 + signal.SIGTERM)


@contextlib.contextmanager
def catching_stops() -> Iterator[list[signal.Signals]]:
    caught: list[signal.Signals] = []
    # Under nohup, SIGHUP is meant to stay ignored.
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    numbers = [signal.SIGINT, signal.SIGTERM, *hangup]
    previous = {n: signal.signal(n, lambda number, _: caught.append(signal.Signals(number))) for n in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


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
