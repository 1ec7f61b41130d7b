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
    count = _take_count(options)
    directory, running, spec = stored.amend(options, join_problems)
    require_syncer(spec, "is one runtime, which no island can join")
    if running.platform.is_virtual:
        raise InputError("A run with platform=virtual is one process, which no island can join.")
    joiners = _joiners(spec, options, count)
    is_local = spec.platform.starts_local_processes
    if is_local:
        refuse(cannot_start(spec))
    if directory.read_summary() or not is_live(directory, running):
        raise InputError(f"The run in {directory.path} is not live. `diloco resume` continues it.")
    if not spec.platform.runs_in_containers:  # pods have the cluster's Secret instead
        Security.of_island(directory.secrets, spec.network)  # fails with the cause if the secrets are unusable
    if not is_local:
        from diloco_cli.launch.cluster.submission import add_islands  # slow to import

        return add_islands(directory, joiners)
    with Display(directory, running) as display:
        return join(directory.pinned(), spec, name_joiners(directory, joiners), display)


def _take_count(options: Options) -> int:
    """Removes `topology.count` from the overrides, and returns it as the number of islands to add.

    The run's own count stays, since its budget and quorum rest on it.
    """
    prefix = "topology.count="
    counts = [text.removeprefix(prefix) for text in options.overrides if text.startswith(prefix)]
    count = counts[-1] if counts else "1"
    if not (count.isdecimal() and int(count)):
        raise InputError(f"topology.count={count} must be a whole number of islands to add, from 1 up.")
    options.overrides = [text for text in options.overrides if not text.startswith(prefix)]
    return int(count)


def _joiners(spec: RunSpec, options: Options, count: int) -> list[RunSpec]:
    """Returns each new island's spec. An island that joins belongs to the first pool of its spec."""
    if not spec.platform.lists_machines:
        if options.host or options.pool:
            raise InputError("--host and --pool have an effect only with platform=ssh.")
        return [spec] * count
    if not options.host or count > 1:
        raise InputError("With platform=ssh, name each new island's machine with --host, and leave topology.count out.")
    name = options.pool or next(iter(spec.pools))
    if name not in spec.pools:
        raise InputError(f"--pool {name} must be {one_of(spec.pools)}.")
    refuse(f"--host {host} {NO_DESTINATION}." for host in options.host if not re.fullmatch(DESTINATION, host, re.ASCII))

    other_pools = dict(spec.pools)
    chosen = other_pools.pop(name)
    specs = []
    for host in options.host:
        on_this_host = chosen.model_copy(update={"hosts": (host,) * chosen.count})
        specs.append(spec.with_values("topology", pools={name: on_this_host} | other_pools))
    return specs
