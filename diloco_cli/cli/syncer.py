"""`diloco syncer`."""

import signal

from diloco_cli.cli import child
from diloco_cli.errors import InputError
from diloco_cli.launch.signals import ABORT_SIGNAL, STOP_SIGNALS, catching
from diloco_cli.report.tracking import tracking
from diloco_cli.store.events import EventWriter
from diloco_cli.store.progress import summarize
from diloco_cli.sync.effects import Stop


def run(arguments: list[str]) -> int:
    options = child.parser("syncer", "Run the syncer of a run, on loopback.").parse_args(arguments)
    directory, spec, token = child.enter(options)
    if directory.read_address() or directory.read_summary():
        raise InputError(f"{directory.path} has had a syncer already, and a run is never overwritten.")
    from diloco_cli.syncer.process import Syncer

    with EventWriter(directory.events, "syncer") as events:
        syncer = Syncer(directory, spec, token, events)
        with catching(*STOP_SIGNALS, ABORT_SIGNAL) as signals, tracking(directory, spec):
            end = syncer.serve(lambda: _stop_for(signals[0]) if signals else None)
            summarize(directory, spec)
    return 128 + signals[0] if end.state == "stopped" else int(end.state == "failed")


def _stop_for(number: signal.Signals) -> Stop:
    return Stop("failed", number.name) if number == ABORT_SIGNAL else Stop("stopped", "on a signal")
