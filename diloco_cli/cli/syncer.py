"""`diloco syncer`."""

import os
import signal
import time

from diloco_cli.cli import BORN, child
from diloco_cli.errors import DilocoError, InputError
from diloco_cli.launch import lifeline
from diloco_cli.launch.signals import catching_stops
from diloco_cli.report.tracking import tracking
from diloco_cli.store.checkpoints import Checkpoints
from diloco_cli.store.claims import Claims, Tenure
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.store.progress import Progress
from diloco_cli.sync.effects import Stop
from diloco_cli.syncer.process import Syncer
from diloco_cli.transport.security import Security

# A SIGTERM that was sent to the whole run is followed at once by a request to stop.
_PREEMPTION_DELAY_SECONDS = 0.5


class _Preempted(DilocoError):
    exit_code = 128 + signal.SIGTERM


def run(arguments: list[str]) -> int:
    description = "Run the syncer of a run. On SIGTERM it makes way for a successor; Ctrl-C saves and stops the run."
    options = child.parser("syncer", description).parse_args(arguments)
    if options.lifeline is not None:
        lifeline.hold(options.lifeline, on_loss=lambda: os.kill(os.getpid(), signal.SIGINT))
    directory = RunDirectory(options.run)
    spec = directory.read_spec()
    if not spec.method.has_syncer:
        raise InputError(f"A run with method={spec.method.name} has no syncer.")
    security = Security.of(directory, spec.network)
    if directory.read_summary():
        print(f"The run in {directory.path} has ended.")
        return 0

    failure, claims = spec.failure, Claims(directory.claims)
    saved_epoch = Checkpoints(directory.checkpoints).newest_epoch()
    with (
        Syncer(directory, spec, security, BORN) as syncer,
        Tenure(claims, syncer.address, failure.claim_seconds, failure.progress_seconds, saved_epoch) as tenure,
    ):
        if directory.read_summary():  # the predecessor has ended the run since
            return 0
        since = tenure.predecessor.renewed if tenure.predecessor else 0.0
        with (
            catching_stops() as signals,
            EventWriter(directory.events, "syncer") as events,
            tracking(directory, spec, since),
        ):
            end = syncer.serve(tenure, events, lambda: _stop_requested(directory, signals))
            directory.write_summary(Progress.read(directory, spec).summary())
    return 128 + signals[0] if end.state == "stopped" and signals else int(end.state == "failed")


def _stop_requested(directory: RunDirectory, signals: list[signal.Signals]) -> Stop | None:
    if (request := directory.read_stop()) or not signals:
        return request
    if interruptions := [each for each in signals if each != signal.SIGTERM]:
        return Stop("stopped", f"the syncer got {interruptions[0].name}, or lost its parent")
    time.sleep(_PREEMPTION_DELAY_SECONDS)
    if request := directory.read_stop():
        return request
    raise _Preempted("The syncer got SIGTERM, and makes way for a successor.")
