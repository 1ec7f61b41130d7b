"""Runs a pod's command, and waits before it passes a failure on, since JobSet restarts a failed job at once.

Without the wait, a short outage would use up all of `failure.max_restarts`. This is a program, and imports little. Its
arguments are `failure.backoff_seconds`, the number of restarts so far, and the command.
"""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from diloco_cli.errors import InputError
from diloco_cli.worker.restart_rule import MAX_BACKOFF_SECONDS, RestartRule
from diloco_cli.worker.signals import PREEMPTION_EXIT_CODES

ARGUMENTS = ("-P", "-m", "diloco_cli.worker.pod_backoff")
_UNDELAYED_EXIT_CODES = 0, InputError.exit_code, *PREEMPTION_EXIT_CODES  # none of them uses up a restart
_CREDENTIALS_SECONDS = 10


def delay_after(code: int, ran_seconds: float, restarts: int, backoff_seconds: float) -> float:
    """Returns the seconds to wait after the command has exited with that code.

    A pod cannot know how the pods before it ended, so one that dies in start-up takes them all to have done so.
    """
    if code in _UNDELAYED_EXIT_CODES:
        return 0
    rule = RestartRule(max_restarts=None, backoff_seconds=backoff_seconds)
    for _ in range(restarts):
        rule.delay_after_exit(was_preempted=False, was_working=False)
    return rule.delay_after_exit(was_preempted=False, was_working=ran_seconds > MAX_BACKOFF_SECONDS) or 0


def _run(command: Sequence[str]) -> tuple[int, bool]:
    """Runs the command, and passes SIGTERM on. Returns the exit code as a shell would, and whether SIGTERM came."""
    process = None
    was_terminated = False

    def pass_on(number: int, _frame: object) -> None:
        nonlocal was_terminated
        was_terminated = True
        if process:
            process.send_signal(number)

    signal.signal(signal.SIGTERM, pass_on)
    process = subprocess.Popen(command)
    if was_terminated:  # it came while the command was being started
        process.terminate()
    code = process.wait()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return (128 - code if code < 0 else code), was_terminated


def _main(backoff_seconds: str, restarts: str, *command: str) -> int:
    began = time.monotonic()
    code, was_terminated = _run(command)
    is_early = time.monotonic() - began < MAX_BACKOFF_SECONDS
    if code == InputError.exit_code and is_early and not was_terminated:
        # This code is final, but a new pod may be refused its credentials for some seconds, which has the same one.
        time.sleep(_CREDENTIALS_SECONDS)
        code, was_terminated = _run(command)
    delay = delay_after(code, time.monotonic() - began, int(restarts), float(backoff_seconds))
    if delay and not was_terminated:
        print(f"The process has exited with code {code}. Its pod ends in {delay:.2g} s.", file=sys.stderr, flush=True)
        time.sleep(delay)
    return code


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
