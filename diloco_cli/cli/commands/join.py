"""Add islands to a live run. On a cluster they are submitted. With platform=local they run here, and leave on SIGTERM
or Ctrl-C. With platform=ssh, each runs on a --host.

examples:
  diloco join runs/mine
  diloco join runs/mine topology.count=2 topology.devices=4 train.batch_size=16
  diloco join runs/rented --host root@203.0.113.9:2222 --pool small
"""

import re

from diloco_cli.cli.arguments import AMENDING, Argument, Options
from diloco_cli.cli.config import stored
from diloco_cli.errors import InputError, refuse
from diloco_cli.launch.local.join import join
from diloco_cli.launch.roster import name_joiners
from diloco_cli.launch.status import is_live
from diloco_cli.report.display import Display
from diloco_cli.spec.checks.changes import join_problems
from diloco_cli.spec.checks.methods import require_syncer
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import DESTINATION, NO_DESTINATION
from diloco_cli.transport.security import Security
from diloco_cli.wording import one_of
from diloco_cli.worker.devices import cannot_start

ARGUMENTS = (
    *AMENDING,
    Argument("--host", action="append", default=[], help="with platform=ssh, a new island's machine; may be repeated"),
    Argument("--pool", help="the pool whose settings the islands on those machines take; default: the first"),
)


def run(options: Options) -> int:
    # Here the key counts the islands to add. The run's own count stays, since its budget and quorum rest on it.
    counts = [text.partition("=")[2] for text in options.overrides if text.startswith("topology.count=")] or ["1"]
    if not (counts[-1].isdecimal() and int(counts[-1])):
        raise InputError(f"topology.count={counts[-1]} must be a whole number of islands to add, from 1 up.")
    options.overrides = [text for text in options.overrides if not text.startswith("topology.count=")]
    directory, running, spec = stored.amend(options, join_problems)
    require_syncer(spec, "is one runtime, which no island can join")
    if running.platform.is_virtual:
        raise InputError("A run with platform=virtual is one process, which no island can join.")
    joiners = _joiners(spec, options, int(counts[-1]))
    is_local = spec.platform.starts_local_processes
    refuse(cannot_start(spec) if is_local else [])
    if directory.read_summary() or not is_live(directory, running):
        raise InputError(f"The run in {directory.path} is not live. `diloco resume` continues it.")
    if not spec.platform.runs_in_containers:  # whose pods have the cluster's Secret
        Security.of_island(directory.secrets, spec.network)
    if not is_local:
        from diloco_cli.launch.cluster.submission import add_islands  # slow to import

        return add_islands(directory, joiners)
    with Display(directory, running) as display:
        return join(directory.pinned(), spec, name_joiners(directory, joiners), display)


def _joiners(spec: RunSpec, options: Options, count: int) -> list[RunSpec]:
    """Each new island's spec. An island that joins is of its spec's first pool."""
    if not spec.platform.lists_machines:
        refuse(["--host and --pool have an effect only with platform=ssh."] if options.host or options.pool else [])
        return [spec] * count
    if not options.host or count > 1:
        raise InputError("With platform=ssh, name each new island's machine with --host, and leave topology.count out.")
    name = options.pool or next(iter(spec.pools))
    if name not in spec.pools:
        raise InputError(f"--pool {name} must be {one_of(spec.pools)}.")
    refuse(f"--host {host} {NO_DESTINATION}." for host in options.host if not re.fullmatch(DESTINATION, host, re.ASCII))
    like = spec.pools[name]
    others = {other: pool for other, pool in spec.pools.items() if other != name}
    pools = (like.model_copy(update={"hosts": (host,) * like.count}) for host in options.host)
    return [spec.with_values("topology", pools={name: pool} | others) for pool in pools]
