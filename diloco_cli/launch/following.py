"""Follows a run from outside, by its events and what its scheduler says."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from diloco_cli.errors import DilocoError
from diloco_cli.launch.cluster.scheduler import NoAnswer
from diloco_cli.launch.status import JobStatuses, job_statuses, status
from diloco_cli.report.display import Display
from diloco_cli.report.labels import method_label
from diloco_cli.report.sentences import conclusion, stamped
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.polling import retrying
from diloco_cli.store.history.digest import RunFollower
from diloco_cli.store.history.progress import Progress

_SCHEDULER_SECONDS = 10
_HINTS = {"interrupted": "`diloco resume` continues it", "prepared": "nothing has started it yet"}
Report = dict[str, Any]


def reports(
    run: RunDirectory, spec: RunSpec, progress: Progress, refresh: Callable[[], None], seconds: float
) -> Iterator[Report]:
    """Yields the run's status about every `seconds`, until the run is over. `refresh` updates `progress`.

    The scheduler is asked on a thread. While it is slow to answer, its last answer stands.
    """
    scheduled: JobStatuses = {}
    ended = threading.Event()

    def ask() -> None:
        nonlocal scheduled
        try:
            scheduled = job_statuses(spec)
        except DilocoError as error:
            if isinstance(error, NoAnswer):
                scheduled = error.statuses
            print(f"Warning: the scheduler cannot be asked. {error}", file=sys.stderr)

    def keep_asking() -> None:
        while not ended.wait(_SCHEDULER_SECONDS):
            ask()

    def look() -> Report:
        refresh()
        report = status(run, spec, progress, scheduled)
        if report["state"] != "interrupted":
            return report
        refresh()  # the run may have ended between the two looks
        return status(run, spec, progress, scheduled)

    ask()
    threading.Thread(target=keep_asking, name="scheduler", daemon=True).start()
    try:
        report = look()
        while True:
            yield report
            if report["state"] not in ("running", "prepared"):
                return
            time.sleep(max(seconds, 2 * run.path.poll_seconds))
            report = retrying(look, spec.failure.outage_seconds)
    finally:
        ended.set()


def reports_without_end(run: RunDirectory) -> Iterator[Report]:
    """Yields the run's status about every second, and every few seconds between its launches."""
    while True:
        spec = run.read_settings()  # a resume may have changed it
        follower = RunFollower(run, spec)
        yield from reports(run, spec, follower.progress, follower.catch_up, seconds=1)
        time.sleep(_SCHEDULER_SECONDS)


def follow(run: RunDirectory, spec: RunSpec) -> Report:
    """Shows the run until it is over, and returns its last status."""
    last_reasons: list[str] = []
    with Display(run, spec) as display:
        for report in reports(run, spec, display.progress, display.refresh, seconds=0.2):
            present_reasons = reasons(report)
            for reason in present_reasons:
                if reason not in last_reasons:
                    display.say(stamped(reason, time.time()))
            last_reasons = present_reasons
    display.say(conclusion(display.timeline.summary()) if display.progress.end else headline(spec, report))
    return report


def has_failed(report: Report) -> bool:
    return report["state"] in ("failed", "interrupted")


def headline(spec: RunSpec, report: Report) -> str:
    """Returns one line with the run's name, its state and the detail that matters most in that state."""
    state = report["state"]
    syncer = report["syncer"]
    if state != "running":
        detail = report["reason"] or _HINTS.get(state)
    elif not spec.method.has_syncer:
        detail = method_label(spec)
    elif syncer["pid"]:
        detail = f"syncer {syncer['pid']}, epoch {syncer['epoch']}"
    else:
        detail = "waiting for a syncer"
    return f"{spec.run.name}: {state} ({detail})"


def reasons(report: Report) -> list[str]:
    """Returns a line for each role of which the scheduler says why it does not run."""
    roles = [{"name": "syncer", **report["syncer"]}, *report["syncer"]["shards"], *report["islands"]]
    return [f"{role['name']}: {role['scheduler']}" for role in roles if role["scheduler"]]
