"""Follows a run from outside, by its events and what its scheduler says."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from diloco_cli.errors import DilocoError
from diloco_cli.launch.status import JobStatuses, job_statuses, status
from diloco_cli.report.display import Display
from diloco_cli.report.sentences import conclusion, stamped
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.polling import retrying
from diloco_cli.store.history.progress import Progress

_SCHEDULER_SECONDS = 10
_HINTS = {"interrupted": "`diloco resume` continues it", "prepared": "nothing has started it yet"}
Report = dict[str, Any]


def reports(
    run: RunDirectory, spec: RunSpec, progress: Progress, refresh: Callable[[], None], seconds: float
) -> Iterator[Report]:
    """Until the run is over. While the scheduler is slow to answer, or cannot be asked, its last answer stands."""
    scheduled: JobStatuses = {}
    ended = threading.Event()

    def ask() -> None:
        nonlocal scheduled
        try:
            scheduled = job_statuses(spec)
        except DilocoError as error:
            print(f"Warning: the scheduler cannot be asked. {error}", file=sys.stderr)

    def keep_asking() -> None:
        while not ended.wait(_SCHEDULER_SECONDS):
            ask()

    def look() -> Report:
        refresh()
        report = status(run, spec, progress, scheduled)
        if report["state"] != "interrupted":
            return report
        refresh()  # it may have ended between the two looks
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


def follow(run: RunDirectory, spec: RunSpec) -> Report:
    """Shows the run until it is over."""
    said: list[str] = []
    with Display(run, spec) as display:
        for report in reports(run, spec, display.progress, display.refresh, seconds=0.2):
            for line in (line for line in reasons(report) if line not in said):
                display.say(stamped(line, time.time()))
            said = reasons(report)
    display.say(conclusion(display.timeline.summary()) if display.progress.end else headline(spec, report))
    return report


def has_failed(report: Report) -> bool:
    return report["state"] in ("failed", "interrupted")


def headline(spec: RunSpec, report: Report) -> str:
    syncer = report["syncer"]
    detail = report["reason"] or _HINTS.get(report["state"])
    if report["state"] == "running":
        detail = f"syncer {syncer['pid']}, epoch {syncer['epoch']}" if syncer["pid"] else "waiting for a syncer"
        detail = detail if spec.method.has_syncer else spec.method_label
    return f"{spec.run.name}: {report['state']} ({detail})"


def reasons(report: Report) -> list[str]:
    roles = [{"name": "syncer", **report["syncer"]}, *report["syncer"]["shards"], *report["islands"]]
    return [f"{role['name']}: {role['scheduler']}" for role in roles if role["scheduler"]]
