"""Sees a virtual run through to its end, with the display and W&B beside it."""

import math
import time

from diloco_cli import clock
from diloco_cli.plan.planner import Planner
from diloco_cli.protocol.actions import Stop
from diloco_cli.report.display import Display
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.virtual.data_parallel import train_as_one
from diloco_cli.virtual.simulation import TrainingSimulation
from diloco_cli.worker.oversight import overseeing
from diloco_cli.worker.signals import catching_stops

_POLL_SECONDS = 0.25


def train_virtually(run: RunDirectory, spec: RunSpec, introduction: list[str]) -> int:
    """Trains the run in this process, shows it until it ends, and returns the exit code."""
    with catching_stops() as signals, Display(run, spec) as display, overseeing(run, spec):
        for line in introduction:
            display.say(line)
        poll_due = -math.inf

        def stop_requested() -> Stop | None:
            """Refreshes the display and looks for a reason to stop, at most once in each poll interval."""
            nonlocal poll_due
            if time.monotonic() < poll_due:
                return None
            poll_due = time.monotonic() + _POLL_SECONDS
            run.path.guard()
            display.refresh()
            if len(signals) > 1:
                return Stop("stopped", "it was ended at once", save=False)
            if signals:
                return Stop("stopped", f"got {signals[0].name}")
            return run.read_stop()

        # Virtual time may have run ahead of the clock before a resume.
        origin = max(clock.now(), display.progress.latest + 1)
        scenario = Planner(spec).scenario()
        if spec.method.has_syncer:
            TrainingSimulation(run, scenario, origin, stop_requested).train()
        else:
            train_as_one(run, scenario, origin, stop_requested)
    return display.conclude(signals)
