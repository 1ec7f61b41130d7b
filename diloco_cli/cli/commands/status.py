"""Show where a run stands, with the scheduler's reason for whatever is not running.

examples:
  diloco status runs/mine
  diloco status --follow gs://bucket/runs/mine
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from diloco_cli.cli.arguments import JSON, RUN, Options, flag
from diloco_cli.errors import DilocoError
from diloco_cli.launch.operations import JobStatuses, job_statuses, status
from diloco_cli.report.display import Display, plain_console, render
from diloco_cli.report.sentences import conclusion, stamped
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.digest import RunFollower
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.progress import Progress

ARGUMENTS = RUN, JSON, flag("-f", "--follow", help="until the run ends; with --json, a line each time")
_SCHEDULER_SECONDS = 10
_HINTS = {"interrupted": "`diloco resume` continues it", "prepared": "nothing has started it yet"}
Report = dict[str, Any]


def run(options: Options) -> int:
    directory = RunDirectory(options.run)
    spec = directory.read_spec()
    if options.follow and not options.json:
        return _follow(directory, spec)
    progress = (follower := RunFollower(directory, spec)).progress
    for report in _reports(directory, spec, progress, follower.catch_up, seconds=1):
        if options.json:
            print(json.dumps(report), flush=True)
        else:
            _show(spec, progress, report)
        if not options.follow:
            return 0
    return int(report["state"] in ("failed", "interrupted"))


def _reports(
    run: RunDirectory, spec: RunSpec, progress: Progress, refresh: Callable[[], None], seconds: float
) -> Iterator[Report]:
    """Until the run is over. Where the scheduler cannot be asked, its last answer stands."""
    scheduled: JobStatuses = {}
    next_question = 0.0
    while True:
        if time.monotonic() >= next_question:
            next_question = time.monotonic() + _SCHEDULER_SECONDS
            try:
                scheduled = job_statuses(spec)
            except DilocoError as error:
                print(f"Warning: the scheduler cannot be asked. {error}", file=sys.stderr)
        refresh()
        if (report := status(run, spec, progress, scheduled))["state"] == "interrupted":
            refresh()  # it may have ended between the two looks
            report = status(run, spec, progress, scheduled)
        yield report
        if report["state"] not in ("running", "prepared"):
            return
        time.sleep(max(seconds, 2 * run.path.poll_seconds))


def _follow(run: RunDirectory, spec: RunSpec) -> int:
    said: list[str] = []
    with Display(run, spec) as display:
        for report in _reports(run, spec, display.progress, display.refresh, seconds=0.2):
            for line in (line for line in _reasons(report) if line not in said):
                display.say(stamped(line, time.time()))
            said = _reasons(report)
    display.say(conclusion(display.timeline.summary()) if display.progress.end else _headline(spec, report))
    return int(report["state"] in ("failed", "interrupted"))


def _show(spec: RunSpec, progress: Progress, report: Report) -> None:
    for island in (island for island in report["islands"] if island["name"] in progress.islands):
        progress.islands[island["name"]].state = island["state"]
    plain_console().print(_headline(spec, report), render(progress))
    for line in _reasons(report):
        plain_console().print(line, soft_wrap=True)


def _headline(spec: RunSpec, report: Report) -> str:
    syncer, detail = report["syncer"], report["reason"] or _HINTS.get(report["state"])
    if report["state"] == "running":
        detail = f"syncer {syncer['pid']}, epoch {syncer['epoch']}" if syncer["pid"] else "waiting for a syncer"
        detail = detail if spec.method.has_syncer else spec.method_label
    return f"{spec.run.name}: {report['state']} ({detail})"


def _reasons(report: Report) -> list[str]:
    roles = [{"name": "syncer", **report["syncer"]}, *report["islands"]]
    return [f"{role['name']}: {role['scheduler']}" for role in roles if role["scheduler"]]
