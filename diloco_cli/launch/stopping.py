"""Stops a run, on any platform."""

import time
from collections.abc import Callable
from typing import Any

from diloco_cli.errors import DilocoError
from diloco_cli.launch.cluster import scheduler_of
from diloco_cli.launch.local.syncer_processes import is_held
from diloco_cli.launch.status import is_live, job_statuses
from diloco_cli.protocol.actions import Stop
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.digest import read_progress
from diloco_cli.store.history.summary import end_without_syncer
from diloco_cli.store.leader_lease import LeaderLeases

_REQUEST = Stop("stopped", "by `diloco stop`")


def stop(run: RunDirectory, spec: RunSpec) -> dict[str, Any] | None:
    """Has the run save and end, and removes whatever it has in a cluster.

    Returns the run's summary, or None if it was not running.
    """
    scheduled = job_statuses(spec)
    was_live = is_live(run, spec, scheduled)
    if was_live:
        run.request_stop(_REQUEST)
        _wait_while(_saving_check(run, spec), spec)
    if scheduled:
        scheduler_of(spec).withdraw()
    if not was_live:
        return None
    if not (run.read_summary() or spec.is_on_this_machine):
        end_without_syncer(run, spec, _REQUEST)
    summary = run.read_summary()
    if summary is None:
        raise DilocoError("The run was interrupted before it could save. Its newest checkpoint stands.")
    return summary


def _saving_check(run: RunDirectory, spec: RunSpec) -> Callable[[], bool]:
    """Returns a function that says whether the run may yet save, and so is worth waiting for.

    A run that is still queued has nothing to save. One that has begun gets `failure.outage_seconds` to find a syncer.
    """
    if spec.is_on_this_machine:
        return lambda: is_live(run, spec)
    progress = read_progress(run, spec)
    leases = LeaderLeases(run.leases)
    has_begun = progress.began > progress.launched
    give_up_at = time.monotonic() + spec.failure.outage_seconds

    def may_yet_save() -> bool:
        if is_held(leases):
            return True
        if not has_begun or time.monotonic() >= give_up_at:
            return False
        return not run.read_summary() and is_live(run, spec)

    return may_yet_save


def _wait_while(condition: Callable[[], bool], spec: RunSpec) -> None:
    """Waits until the condition is false, and raises if that takes longer than a run should need to stop."""
    timeout = spec.failure.outage_seconds + spec.failure.progress_seconds
    deadline = time.monotonic() + timeout
    while condition():
        if time.monotonic() >= deadline:
            raise DilocoError(f"The run has not stopped after {timeout:g} s. The request stands.")
        time.sleep(0.1 if spec.is_on_this_machine else 1)
