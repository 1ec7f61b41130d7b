"""Run the syncer of a run. On SIGTERM it makes way for a successor; Ctrl-C saves and stops the run. With
topology.syncer_shards above 1 it is the coordinator, and each shard is a process of its own.

examples:
  diloco syncer runs/mine
  diloco syncer runs/mine --shard 2
"""

import contextlib
import functools
import os
import signal

from diloco_cli import cli
from diloco_cli.cli.arguments import PARENT_PIPE, RUN, SECRETS, TRUST_CODE, Argument, Options
from diloco_cli.errors import DilocoError, InputError, log_cause
from diloco_cli.spec.checks.methods import require_syncer
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.paths import location_of
from diloco_cli.train import allocator
from diloco_cli.transport.security import Security
from diloco_cli.worker import parent_watch
from diloco_cli.worker.devices import set_up_jax
from diloco_cli.worker.syncer_failover import take_up_the_runs_time
from diloco_cli.worker.syncer_main import serve, serve_shard
from diloco_cli.worker.watchdog import Watchdog

ARGUMENTS = (
    RUN,
    Argument("--shard", type=int, metavar="N", help="run this shard, counted from 0, and not the coordinator"),
    Argument("--syncer", metavar="HOST:PORT", help="with --shard: dial this, and not the address in the leader lease"),
    Argument("--advertise", metavar="HOST", help="with --shard: islands connect to this, and not this machine's name"),
    SECRETS,
    TRUST_CODE,
    PARENT_PIPE,
)


def run(options: Options) -> int:
    is_shard = options.shard is not None
    has_parent = options.parent_pipe is not None
    if has_parent:
        parent_watch.end_with_parent(options.parent_pipe, on_loss=functools.partial(_on_loss_of_parent, is_shard))
    directory = RunDirectory(options.run)
    spec = directory.read_spec()
    require_syncer(spec, "has no syncer")
    _check_shard(spec, options)
    secrets = location_of(options.secrets or directory.secrets)
    security = Security.of_shard(secrets, spec.network) if is_shard else Security.of_syncer(secrets, spec.network)

    directory = directory.pinned()
    parent_watch.end_with_directory(directory.path, spec.failure.outage_seconds)
    if not has_parent:
        take_up_the_runs_time(directory, leads=not is_shard)
    allocator.return_large_buffers()
    set_up_jax(spec, fake_devices=1)

    watchdog = Watchdog(spec.failure.startup_seconds)
    with contextlib.nullcontext() if has_parent else watchdog:
        if directory.read_summary():
            print(f"The run in {directory.path} has ended.")
        elif is_shard:
            shard_spec = spec.with_values("network", advertise=options.advertise)
            try:
                serve_shard(directory, shard_spec, options.shard, security, watchdog, options.syncer)
            except DilocoError as error:
                log_cause(error)
                os._exit(error.exit_code)  # an ordinary exit would wait for a job that is stuck
        else:
            return serve(directory, spec, security, watchdog, cli.started_at)
    return 0


def _on_loss_of_parent(is_shard: bool) -> None:
    """Has the coordinator save and stop the run. A shard stays for that last checkpoint."""
    if not is_shard:
        os.kill(os.getpid(), signal.SIGINT)


def _check_shard(spec: RunSpec, options: Options) -> None:
    if options.shard is None:
        if options.syncer or options.advertise:
            raise InputError("--syncer and --advertise have no effect without --shard.")
    elif not spec.shards:
        raise InputError(
            "The run has topology.syncer_shards=1, whose one shard is part of the syncer. Leave --shard out."
        )
    elif not 0 <= options.shard < len(spec.shards):
        raise InputError(f"--shard {options.shard} must be from 0 to {len(spec.shards) - 1}.")
