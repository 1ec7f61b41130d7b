"""`diloco status`."""

import argparse
import json
from pathlib import Path

from diloco_cli.launch.status import status
from diloco_cli.report.display import plain_console, render
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.progress import Progress


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("diloco status", description="Show where a run stands. Changes nothing.")
    parser.add_argument("run", metavar="RUN", type=Path, help="the run's directory")
    parser.add_argument("--json", action="store_true", help="print only JSON")
    options = parser.parse_args(arguments)
    directory = RunDirectory(options.run)
    spec = directory.read_spec()
    progress = Progress.read(directory, spec)
    report = status(directory, progress)
    if options.json:
        print(json.dumps(report))
        return 0
    for island in report["islands"]:
        progress.islands[island["name"]].state = island["state"]
    syncer = report["syncer"]
    detail = report["reason"] or "`diloco resume` continues it"
    if report["state"] == "running":
        detail = f"syncer {syncer['pid']}, epoch {syncer['epoch']}" if syncer["pid"] else "waiting for a syncer"
        detail = detail if spec.method.has_syncer else f"method={spec.method.name}"
    plain_console().print(f"{spec.run.name}: {report['state']} ({detail})", render(progress))
    return 0
