"""Signals as a list that a loop can look at."""

import contextlib
import signal
from collections.abc import Iterator

from diloco_cli.errors import REGROUP_EXIT_CODE, REPLACE_EXIT_CODE

PREEMPTION_EXIT_CODES = (REGROUP_EXIT_CODE, REPLACE_EXIT_CODE, 128 + signal.SIGTERM)


@contextlib.contextmanager
def catching_stops() -> Iterator[list[signal.Signals]]:
    """Gives a list to which each SIGINT, SIGTERM or SIGHUP is appended, in place of ending the process."""
    caught: list[signal.Signals] = []

    def catch(number: int, _frame: object) -> None:
        caught.append(signal.Signals(number))

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, SIGHUP is meant to stay ignored
        numbers.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, catch) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
