"""Signals as a list that a loop can look at."""

import contextlib
import signal
from collections.abc import Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ABORT_SIGNAL = signal.SIGUSR1  # tells the syncer to save, and end the run as failed


@contextlib.contextmanager
def catching(*numbers: signal.Signals) -> Iterator[list[signal.Signals]]:
    caught: list[signal.Signals] = []
    # Under nohup, SIGHUP is meant to stay ignored.
    wanted = [n for n in numbers if not (n == signal.SIGHUP and signal.getsignal(n) == signal.SIG_IGN)]
    previous = {n: signal.signal(n, lambda number, _: caught.append(signal.Signals(number))) for n in wanted}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
