"""Following the syncer from one process to the next.

Under `failure.syncer=promote`, each island also watches for a silent syncer, and one starts its successor.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

import psutil

from diloco_cli import clock
from diloco_cli.errors import StorageError
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.leader_lease import LeaderLeases, latest_time_shown
from diloco_cli.transport.call import Target
from diloco_cli.worker.processes import Child, Spawner

SYNCER_BYTES_PER_PARAMETER = 14
_POLL_SECONDS = 0.25


def find_syncer(run: RunDirectory, dial: str | None) -> Target | None:
    """The holder of the leader lease. `dial` takes the place of its address. The run's time follows the holder's."""
    leases = LeaderLeases(run.leases)
    with contextlib.suppress(StorageError):
        lease = leases.current()
        if lease and leases.may_be_live(lease) and lease.address:
            clock.catch_up(lease.renewed)
            return Target(lease.first_epoch, lease.address, dial or lease.address)
    return None


@contextlib.contextmanager
def ready_to_promote(
    run: RunDirectory, spawner: Spawner, claim_seconds: float, parameters: int, record: Callable[..., None]
) -> Iterator[None]:
    leaving = threading.Event()

    def watch_lease() -> None:
        leases = LeaderLeases(run.leases)
        successor = None
        declined = 0
        while not leaving.wait(_POLL_SECONDS):
            if (successor and _is_busy(successor, leases)) or (lease := leases.current()) is None:
                continue
            # Halfway to the lapse, so that the successor has started by then. It exits if the leader lease is renewed.
            silence = leases.silence
            if (leases.may_be_live(lease) and silence < claim_seconds / 2) or run.read_summary():
                continue
            if psutil.virtual_memory().available < SYNCER_BYTES_PER_PARAMETER * parameters:
                if declined != lease.epoch:
                    record("warning", message="this island's host has too little free memory for a syncer")
                declined = lease.epoch
                continue
            # If the winner's syncer never leads the run, a new round of bids opens.
            with contextlib.suppress(StorageError):
                if leases.bid(f"{lease.epoch}-{lease.renewed:.0f}-{silence // (4 * claim_seconds):.0f}"):
                    successor = spawner.syncer()
                    record("syncer_promoted", pid=successor.process.pid)

    thread = threading.Thread(target=watch_lease, name="promotion", daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join()


def _is_busy(successor: Child, leases: LeaderLeases) -> bool:
    """It is still starting. Once it leads the run it is watched like any other."""
    lease = leases.current()
    return successor.running and not (lease and lease.pid == successor.process.pid)


def take_up_the_runs_time(run: RunDirectory, leads: bool) -> None:
    """For a process that no supervisor has handed the time. Only one that leads the run trusts its own wall clock."""
    shown = latest_time_shown(run)
    if leads or not shown:
        clock.catch_up(shown)
    else:
        clock.start_from(shown)
