"""`diloco stop`."""

import argparse
import time
from pathlib import Path

from diloco_cli.errors import DilocoError
from diloco_cli.launch.status import is_live
from diloco_cli.report.sentences import conclusion
from diloco_cli.store.directory import RunDirectory
from diloco_cli.sync.effects import Stop


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("diloco stop", description="Have a run save and stop, and wait until it has.")
    parser.add_argument("run", metavar="RUN", type=Path, help="the run's directory")
    directory = RunDirectory(parser.parse_args(arguments).run)
    failure = directory.read_spec().failure
    if not is_live(directory):
        print(f"The run in {directory.path} is not running.")
        return 0
    directory.request_stop(Stop("stopped", "by `diloco stop`"))
    patience = failure.outage_seconds + failure.progress_seconds
    deadline = time.monotonic() + patience
    while is_live(directory):
        if time.monotonic() >= deadline:
            raise DilocoError(f"The run has not stopped after {patience:g} s. The request stands.")
        time.sleep(0.1)
    if (summary := directory.read_summary()) is None:
        raise DilocoError("The run was interrupted before it could save. Its newest checkpoint stands.")
    print(conclusion(summary))
    return int(summary["state"] == "failed")
