"""Signals as a list that a loop can look at."""

import contextlib
import signal
from collections.abc import Iterator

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
