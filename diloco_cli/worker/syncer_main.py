"""The life of a syncer: compile, claim the run, serve it, and sum it up."""

import signal
import time
from collections.abc import Callable

from diloco_cli.errors import DilocoError
from diloco_cli.protocol.actions import Stop
from diloco_cli.report.tracking import tracking
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpoints import Checkpoints
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.store.leader_lease import Claims, Tenure
from diloco_cli.store.polling import looking_out
from diloco_cli.store.progress import Progress
from diloco_cli.store.summary import conclude
from diloco_cli.syncer.loop import Syncer
from diloco_cli.transport.security import Security
from diloco_cli.worker.fault_injection import striking_itself
from diloco_cli.worker.processes import SYNCER
from diloco_cli.worker.signals import catching_stops
from diloco_cli.worker.watchdog import Pulse

# A SIGTERM that was sent to the whole run is followed at once by a request to stop.
_PREEMPTION_DELAY_SECONDS = 0.5


class _Preempted(DilocoError):
    exit_code = 128 + signal.SIGTERM


def serve(run: RunDirectory, spec: RunSpec, security: Security, pulse: Pulse, born: float) -> int:
    """Returns the exit code."""
    failure, claims, saved_epoch = spec.failure, Claims(run.claims), Checkpoints(run.checkpoints).newest_epoch()
    with (
        Syncer(run, spec, security, born) as syncer,
        Tenure(claims, syncer.address, failure.claim_seconds, failure.progress_seconds, saved_epoch) as tenure,
    ):
        if run.read_summary():  # the predecessor has ended the run since
            return 0
        with (
            catching_stops() as signals,
            EventWriter(run.events, SYNCER) as events,
            tracking(run, spec),
            looking_out(run.path, run.read_stop) as request,
            striking_itself(run, spec, SYNCER, host=0),
        ):

            def check_in() -> Stop | None:
                pulse.expect(2 * failure.progress_seconds, 2 * failure.heartbeat_seconds)
                return _stop_requested(request, signals)

            end = syncer.serve(tenure, events, check_in)
            events.flush()
            conclude(run, Progress.read(run, spec))
    return 128 + signals[0] if end.state == "stopped" and signals else int(end.state == "failed")


def _stop_requested(request: Callable[[], Stop | None], signals: list[signal.Signals]) -> Stop | None:
    if (stop := request()) or not signals:
        return stop
    if interruptions := [each for each in signals if each != signal.SIGTERM]:
        return Stop("stopped", f"the syncer got {interruptions[0].name}, or lost its parent")
    time.sleep(_PREEMPTION_DELAY_SECONDS)
    if stop := request():
        return stop
    raise _Preempted("The syncer got SIGTERM, and makes way for a successor.")
