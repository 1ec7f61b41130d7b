"""Chaos that a process does to itself: slowing down or miscomputing, and whatever no supervisor is there to do."""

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
    kinds = {*FROM_WITHIN, *(() if spec.is_on_this_machine else _SIGNALS)}
    ended = threading.Event()

    def is_mine(injection: Injection) -> bool:
        return injection.kind in kinds and (injection.target, injection.host) == (role, host)

    def carry_out(injection: Injection) -> None:
        with EventWriter(run.events, "chaos") as events:
            events.record("chaos", **injection.for_the_record(spec))
        if injection.kind in _SIGNALS:
            os.kill(os.getpid(), _SIGNALS[injection.kind])
        elif impose:
            impose(injection)

    def follow() -> None:
        follower = None
        schedule = None
        while (schedule is None or any(map(is_mine, schedule.pending))) and not ended.wait(2 * run.path.poll_seconds):
            with contextlib.suppress(StorageError):
                follower = follower or RunFollower(run, spec)
                follower.catch_up()
                progress = follower.progress
                schedule = schedule or Schedule(spec, progress.injected)
                for injection in filter(is_mine, schedule.due(progress.position) if progress.tokens else ()):
                    carry_out(injection)

    if any(map(is_mine, Schedule(spec).pending)):
        threading.Thread(target=follow, name="chaos", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
