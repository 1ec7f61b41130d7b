"""Run the syncer of a run. On SIGTERM it makes way for a successor; Ctrl-C saves and stops the run.

example:
  diloco syncer runs/mine
"""

import contextlib
import os
import signal

from diloco_cli import cli
from diloco_cli.cli.arguments import LIFELINE, RUN, SECRETS, Options
from diloco_cli.spec.checks.methods import require_syncer
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.location import Location
from diloco_cli.transport.security import Security
from diloco_cli.worker import signals
from diloco_cli.worker.devices import set_up_jax
from diloco_cli.worker.syncer_main import serve
from diloco_cli.worker.watchdog import Watchdog

ARGUMENTS = RUN, SECRETS, LIFELINE


def run(options: Options) -> int:
    if options.lifeline is not None:
        signals.hold(options.lifeline, on_loss=lambda: os.kill(os.getpid(), signal.SIGINT))
    directory = RunDirectory(options.run)
    spec = directory.read_spec()
    require_syncer(spec, "has no syncer")
    security = Security.of_syncer(Location.of(options.secrets or directory.secrets), spec.network)
    set_up_jax(spec, fake_devices=1)
    watchdog = Watchdog(spec.failure.startup_seconds)
    with watchdog if options.lifeline is None else contextlib.nullcontext():
        if directory.read_summary():
            print(f"The run in {directory.path} has ended.")
            return 0
        return serve(directory, spec, security, watchdog, cli.started_at)
