"""`diloco island`."""

import contextlib
import functools
import os
import signal
import time

from diloco_cli.cli import BORN, child
from diloco_cli.island.process import Island
from diloco_cli.launch import lifeline
from diloco_cli.launch.children import Spawner
from diloco_cli.launch.promotion import ready_to_promote
from diloco_cli.launch.signals import catching_stops
from diloco_cli.spec.run import IslandSpec, RunSpec
from diloco_cli.store.claims import Claims
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.transport.client import Target
from diloco_cli.transport.security import Security


def run(arguments: list[str]) -> int:
    parser = child.parser("island", "Run one island of a run. On SIGTERM it finishes its step and leaves.")
    parser.add_argument("--name", required=True, help="which island this is, such as island-0")
    parser.add_argument("--syncer", metavar="HOST:PORT", help="dial this, and not the address in the syncer's claim")
    options = parser.parse_args(arguments)
    if options.lifeline is not None:
        lifeline.hold(options.lifeline, on_loss=_leave_after_the_syncer)
    directory = RunDirectory(options.run)
    spec, settings = _settings(directory, options.name)
    security = Security.of(directory, spec.network)
    if directory.read_summary():
        print(f"The run in {directory.path} has ended.")
        return 0

    with EventWriter(directory.events, options.name) as events, contextlib.ExitStack() as stack:
        events.record("island_started", island=options.name, pid=os.getpid())
        island = Island(directory, spec, settings, events, BORN)
        if spec.failure.syncer == "promote":
            # A joined island's lifeline is not the run's: the syncer must outlive it.
            spawner = Spawner(directory, spec, None if settings.extra else options.lifeline)
            record = functools.partial(events.record, island=options.name)
            stack.enter_context(
                ready_to_promote(directory, spawner, spec.failure.claim_seconds, island.parameters, record)
            )
        signals = stack.enter_context(catching_stops())
        find_syncer = functools.partial(_find_syncer, Claims(directory.claims), options.syncer)
        return 0 if island.train(find_syncer, security, must_leave=lambda: bool(signals)) else 128 + signals[0]


def _settings(directory: RunDirectory, name: str) -> tuple[RunSpec, IslandSpec]:
    spec = directory.read_spec()
    if island := next((island for island in spec.islands if island.name == name), None):
        return spec, island
    spec = directory.read_joiner(name)
    return spec, spec.joiner(name)


def _find_syncer(claims: Claims, dial: str | None) -> Target | None:
    claim = claims.current()
    return Target(claim.epoch, claim.address, dial or claim.address) if claim and claim.is_live else None


def _leave_after_the_syncer() -> None:
    """The syncer has lost its parent too, and wants this island in its last checkpoint."""
    time.sleep(lifeline.GRACE_SECONDS / 2)
    os.kill(os.getpid(), signal.SIGTERM)
