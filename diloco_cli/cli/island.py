"""`diloco island`."""

import os
import signal
import sys
import time
import traceback

from diloco_cli.cli import BORN, child
from diloco_cli.errors import LOG_MARK, DilocoError, InputError
from diloco_cli.launch import lifeline
from diloco_cli.launch.host import Host
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import IslandSpec
from diloco_cli.store.directory import RunDirectory


def run(arguments: list[str]) -> int:
    parser = child.parser("island", "Run one host of an island. On SIGTERM the island finishes its step and leaves.")
    parser.add_argument("--name", required=True, help="which island this is, such as island-0")
    parser.add_argument("--host", type=int, default=0, metavar="N", help="which of its hosts, counted from 0")
    parser.add_argument("--syncer", metavar="HOST:PORT", help="dial this, and not the address in the syncer's claim")
    options = parser.parse_args(arguments)
    directory = RunDirectory(options.run)
    spec, island = _settings(directory, options.name)
    if options.lifeline is not None:
        lifeline.hold(options.lifeline, on_loss=lambda: _leave(after_the_syncer=spec.method.has_syncer))
    if not 0 <= options.host < island.shape.hosts:
        raise InputError(f"--host {options.host} must be from 0 to {island.shape.hosts - 1} for {island.name}.")
    if directory.read_summary():
        print(f"The run in {directory.path} has ended.")
        return 0
    try:
        return Host(directory, spec, island, options.host, BORN, options.lifeline, options.syncer).live()
    except Exception as error:
        if island.shape.hosts == 1:
            raise
        # An ordinary exit would wait for the other hosts, which are waiting for this one.
        is_ours = isinstance(error, DilocoError)
        print(f"{LOG_MARK}{error}" if is_ours else traceback.format_exc(), file=sys.stderr, flush=True)
        os._exit(getattr(error, "exit_code", 1))


def _settings(directory: RunDirectory, name: str) -> tuple[RunSpec, IslandSpec]:
    spec = directory.read_spec()
    if island := next((island for island in spec.islands if island.name == name), None):
        return spec, island
    spec = directory.read_joiner(name)
    return spec, spec.joiner(name)


def _leave(after_the_syncer: bool) -> None:
    """The syncer has lost its parent too, and wants this island in its last checkpoint."""
    time.sleep(lifeline.GRACE_SECONDS / 2 if after_the_syncer else 0)
    os.kill(os.getpid(), signal.SIGTERM)
