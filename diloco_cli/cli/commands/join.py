"""Add islands to a live run. On a cluster they are submitted. With platform=local they run here, and leave on SIGTERM
or Ctrl-C.

examples:
  diloco join runs/mine
  diloco join runs/mine topology.count=2 topology.devices=4 train.batch_size=16
"""

from diloco_cli.cli.arguments import AMENDING, Options
from diloco_cli.cli.config import stored
from diloco_cli.errors import InputError, refuse
from diloco_cli.launch.local.join import join, name_joiners
from diloco_cli.launch.operations import is_live
from diloco_cli.report.display import Display
from diloco_cli.spec.checks.changes import join_problems
from diloco_cli.spec.checks.methods import require_syncer
from diloco_cli.spec.platforms import Local, Virtual
from diloco_cli.transport.security import Security
from diloco_cli.worker.devices import cannot_start

ARGUMENTS = AMENDING


def run(options: Options) -> int:
    # Here the key counts the islands to add. The run's own count stays, since its budget and quorum rest on it.
    counts = [text.partition("=")[2] for text in options.overrides if text.startswith("topology.count=")] or ["1"]
    if not (counts[-1].isdecimal() and int(counts[-1])):
        raise InputError(f"topology.count={counts[-1]} must be a whole number of islands to add, from 1 up.")
    options.overrides = [text for text in options.overrides if not text.startswith("topology.count=")]
    directory, running, spec = stored.amend(options, join_problems)
    require_syncer(spec, "is one runtime, which no island can join")
    if isinstance(running.platform, Virtual):
        raise InputError("A run with platform=virtual is one process, which no island can join.")
    is_local = isinstance(spec.platform, Local)
    refuse(cannot_start(spec) if is_local else [])
    if directory.read_summary() or not is_live(directory, running):
        raise InputError(f"The run in {directory.path} is not live. `diloco resume` continues it.")
    Security.of_island(directory.secrets, spec.network)
    names = name_joiners(directory, spec, int(counts[-1]))
    if not is_local:
        from diloco_cli.launch.cluster.submission import add_islands  # slow to import

        return add_islands(directory, spec, names)
    with Display(directory, running) as display:
        return join(directory, spec, names, display)
