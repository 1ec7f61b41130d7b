"""Faults that a process injects into itself.

A process always does its own slowing down and miscomputing. Where no supervisor is there to kill or preempt it, it does
that too.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from diloco_cli.errors import StorageError
from diloco_cli.spec.faults import FROM_WITHIN, Injection, Schedule
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.digest import RunFollower
from diloco_cli.store.history.events import EventWriter

_SIGNALS = {"kill": signal.SIGKILL, "preempt": signal.SIGTERM}


@contextlib.contextmanager
def injecting_own_faults(
    run: RunDirectory, spec: RunSpec, role: str, host: int, impose: Callable[[Injection], None] | None = None
) -> Iterator[None]:
    """Injects the planned faults of one host of a role as they fall due, on a thread, until the context ends.

    `impose` carries out the faults that are not signals.
    """
    own_kinds = set(FROM_WITHIN)
    if not spec.is_on_this_machine:
        own_kinds.update(_SIGNALS)
    ended = threading.Event()

    def is_mine(injection: Injection) -> bool:
        return injection.kind in own_kinds and injection.target == role and injection.host == host

    def has_faults_for_me(schedule: Schedule) -> bool:
        return any(is_mine(injection) for injection in schedule.pending)

    def carry_out(injection: Injection) -> None:
        with EventWriter(run.events, "chaos") as events:
            events.record("chaos", **injection.for_the_record(spec))
        if injection.kind in _SIGNALS:
            os.kill(os.getpid(), _SIGNALS[injection.kind])
        elif impose:
            impose(injection)

    def follow() -> None:
        # Both are made inside the loop, since they depend on reads of the storage, which may fail at first.
        follower = None
        schedule = None
        while schedule is None or has_faults_for_me(schedule):
            if ended.wait(2 * run.path.poll_seconds):
                return
            with contextlib.suppress(StorageError):
                follower = follower or RunFollower(run, spec)
                follower.catch_up()
                progress = follower.progress
                schedule = schedule or Schedule(spec, progress.injected)
                if not progress.tokens:
                    continue
                for injection in schedule.due(progress.position):
                    if is_mine(injection):
                        carry_out(injection)

    if has_faults_for_me(Schedule(spec)):
        threading.Thread(target=follow, name="chaos", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
