"""Runs a spec on this machine. The syncer controls the run; this only keeps its processes alive."""

from diloco_cli.errors import StorageError
from diloco_cli.launch.crew import Crew
from diloco_cli.launch.signals import catching_stops
from diloco_cli.launch.tending import SyncerTender, Tender
from diloco_cli.report.display import Display
from diloco_cli.report.sentences import conclusion
from diloco_cli.report.tracking import track_end
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.ending import conclude
from diloco_cli.store.events import EventWriter


def record_launch(spec: RunSpec, events: EventWriter) -> None:
    names = [island.name for island in spec.islands]
    events.record("launched", islands=names, seats=spec.seats, devices=spec.devices_in_seats)


def supervise(run: RunDirectory, spec: RunSpec, introduction: list[str]) -> int:
    """Shows the run until it ends, and returns the exit code."""
    with catching_stops() as signals, Display(run, spec) as display, EventWriter(run.events, "supervisor") as events:
        for line in introduction:
            display.say(line)
        record_launch(spec, events)
        tend = SyncerTender if spec.method.has_syncer else Tender
        with Crew(run, spec, events) as crew, tend(run, spec, crew, display, events) as tender:
            verdict = tender.see_through(signals)
        display.refresh()
        if not display.progress.end:
            events.record("run_end", state=verdict.state, reason=verdict.reason)
            # Not read back, since a full disk may be the reason.
            display.progress.add({"event": "run_end", "state": verdict.state, "reason": verdict.reason})
            if len(signals) < 2:
                track_end(run, spec)
        summary = display.progress.summary()
        try:
            conclude(run, display.progress)
        except StorageError as error:
            display.say(f"No summary: {error}.")
    display.say(conclusion(summary))
    return 128 + signals[0] if summary["state"] == "stopped" and signals else int(summary["state"] == "failed")
