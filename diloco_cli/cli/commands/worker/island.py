"""Run one host of an island. On SIGTERM the island finishes its step and leaves. Without RUN, it gets the spec and
the data, and sends its events, through the syncer.

examples:
  diloco island gs://bucket/runs/mine --name island-0 --host 3
  diloco island --name island-1 --syncer hub.example.org:7447 --secrets secrets/
"""

import functools
import os
import signal
import time
import traceback
from pathlib import Path

from diloco_cli import cli
from diloco_cli.cli.arguments import PARENT_PIPE, SECRETS, TRUST_CODE, Argument, Options
from diloco_cli.errors import DilocoError, InputError, log_cause
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import IslandSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.paths import location_of
from diloco_cli.train import allocator
from diloco_cli.transport.security import Security
from diloco_cli.worker import gpus, parent_watch, remote_bootstrap
from diloco_cli.worker.devices import set_up_jax
from diloco_cli.worker.island_main import Host
from diloco_cli.worker.syncer_failover import take_up_the_runs_time

ARGUMENTS = (
    Argument("run", metavar="RUN", nargs="?", help="the run's directory"),
    Argument("--name", required=True, help="which island this is, such as island-0"),
    Argument("--host", type=int, default=0, metavar="N", help="which of its hosts, counted from 0"),
    Argument("--slice", type=int, default=0, metavar="N", help="count --host from the first of this slice"),
    Argument("--syncer", metavar="HOST:PORT", help="dial this, and not the address in the leader lease"),
    Argument("--shards", metavar="HOST:PORT,...", help="dial these, and not the addresses that the shards advertise"),
    Argument("--scratch", metavar="DIR", type=Path, help="without RUN: for a frozen base and the optimizer's state"),
    SECRETS,
    TRUST_CODE,
    PARENT_PIPE,
)


def run(options: Options) -> int:
    directory, security = _reach(options)
    spec, island = _settings(directory, options.name)
    shape = island.shape
    if shape.chip.platform == "cpu":
        allocator.keep_freed_memory(shape.devices)
    if options.parent_pipe is not None:
        leave = functools.partial(_leave, after_the_syncer=spec.method.has_syncer)
        parent_watch.end_with_parent(options.parent_pipe, on_loss=leave)
    host_index = _host_index(island, options)
    shards = _shard_addresses(spec, options)
    if directory.read_summary():
        print(f"The run in {directory.path} has ended.")
        return 0

    if directory.scratch:  # this host reaches the run only through its syncer
        _fetch_base(directory, spec, island)
    else:
        directory = directory.pinned()
        parent_watch.end_with_directory(directory.path, spec.failure.outage_seconds)
        if options.parent_pipe is None:
            take_up_the_runs_time(directory, leads=not spec.method.has_syncer)

    gpus.take(spec, shape)
    set_up_jax(spec, shape.devices_per_host if shape.chip.platform == "cpu" else 1)
    try:
        host = Host(
            directory, spec, island, host_index, security, cli.started_at, options.parent_pipe, options.syncer, shards
        )
        return host.run_to_end()
    except Exception as error:
        if shape.hosts == 1:
            raise
        if isinstance(error, DilocoError):
            log_cause(error)
        else:
            traceback.print_exc()
        # An ordinary exit would wait for the other hosts, which are waiting for this one.
        os._exit(getattr(error, "exit_code", 1))


def _host_index(island: IslandSpec, options: Options) -> int:
    """Returns this host's number among all the island's hosts."""
    shape = island.shape
    hosts_per_slice = shape.hosts // shape.slices
    index = options.slice * hosts_per_slice + options.host
    if not 0 <= index < shape.hosts:
        raise InputError(f"--host {index} must be from 0 to {shape.hosts - 1} for {island.name}.")
    return index


def _shard_addresses(spec: RunSpec, options: Options) -> list[str]:
    shards = options.shards.split(",") if options.shards else []
    if shards and len(shards) != len(spec.shards):
        raise InputError(f"--shards lists {len(shards)}, but the run's syncer has {len(spec.shards)} separate shards.")
    return shards


def _fetch_base(directory: RunDirectory, spec: RunSpec, island: IslandSpec) -> None:
    """Gets any frozen base for a host without RUN."""
    hosts = island.shape.hosts
    if hosts > 1:
        raise InputError(f"The {hosts} hosts of {island.name} find each other in the run's directory. Name it.")
    if spec.keeps_initial_model:
        remote_bootstrap.keep_base(directory, spec)


def _reach(options: Options) -> tuple[RunDirectory, Security]:
    """Returns the run's directory, or a stand-in that its syncer serves, and the credentials for the syncer."""
    secrets = location_of(options.secrets) if options.secrets else None
    if options.run and options.scratch:
        raise InputError("--scratch has no effect with RUN, which holds the data and the checkpoints.")
    if options.run:
        directory = RunDirectory(options.run)
        return directory, Security.of_island(secrets or directory.secrets, directory.read_settings().network)
    if not options.syncer:
        raise InputError("Name the run's directory, or its syncer with --syncer HOST:PORT.")
    security = Security.without_spec(secrets)
    return remote_bootstrap.reach(options.syncer, security, options.scratch), security


def _settings(directory: RunDirectory, name: str) -> tuple[RunSpec, IslandSpec]:
    """Returns the spec and the island of that name. An island that `diloco join` added has a spec of its own."""
    spec = directory.read_spec()
    island = next((island for island in spec.islands if island.name == name), None)
    if island:
        return spec, island
    spec = directory.read_joiner(name)
    return spec, spec.joiner(name)


def _leave(after_the_syncer: bool) -> None:
    """Makes this island leave, once its parent has gone.

    The syncer has then lost its parent too, and wants this island in its last checkpoint, so the island waits first.
    """
    time.sleep(parent_watch.GRACE_SECONDS / 2 if after_the_syncer else 0)
    os.kill(os.getpid(), signal.SIGTERM)
