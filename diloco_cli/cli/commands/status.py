"""Show where a run stands, with the scheduler's reason for whatever is not running.

examples:
  diloco status runs/mine
  diloco status --follow gs://bucket/runs/mine
"""

import json

from diloco_cli.cli.arguments import JSON, RUN, Options, flag
from diloco_cli.launch.following import Report, follow, has_failed, headline, reasons, reports
from diloco_cli.report.console import plain_console
from diloco_cli.report.display import WIDE_CHARACTERS, render
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.digest import RunFollower
from diloco_cli.store.history.progress import Progress

ARGUMENTS = RUN, JSON, flag("-f", "--follow", help="until the run ends; with --json, a line each time")


def run(options: Options) -> int:
    directory = RunDirectory(options.run)
    spec = directory.read_settings()
    if options.follow and not options.json:
        return int(has_failed(follow(directory, spec)))
    follower = RunFollower(directory, spec)
    progress = follower.progress
    for report in reports(directory, spec, progress, follower.catch_up, seconds=1):
        if options.json:
            print(json.dumps(report), flush=True)
        else:
            _show(spec, progress, report)
        if not options.follow:
            return 0
    return int(has_failed(report))


def _show(spec: RunSpec, progress: Progress, report: Report) -> None:
    """Prints the table of islands, with the states that the report gives them in place of those from the events."""
    for island in report["islands"]:
        if island["name"] in progress.islands:
            progress.islands[island["name"]].state = island["state"]
    console = plain_console()
    console.print(headline(spec, report), render(progress, is_wide=console.width >= WIDE_CHARACTERS))
    for line in reasons(report):
        console.print(line, soft_wrap=True)
