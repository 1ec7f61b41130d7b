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
    """Returns where to dial the holder of the leader lease, or None if there is no live one.

    `dial` takes the place of the holder's address. This also moves the run's time up to the holder's.
    """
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
    """Watches the leader lease on a thread until the context ends, and bids to replace a syncer that is silent.

    The one island that wins a bid starts the successor. A host bids only if it has the memory for `parameters`.
    """
    leaving = threading.Event()

    def watch_lease() -> None:
        leases = LeaderLeases(run.leases)
        successor = None
        declined_epoch = 0  # so that it warns once in each epoch
        while not leaving.wait(_POLL_SECONDS):
            if successor and _is_starting(successor, leases):
                continue
            lease = leases.current()
            if lease is None:
                continue

            # Bidding opens halfway to the lapse, so that the successor has started by then. A successor exits if the
            # leader lease is renewed after all.
            silence = leases.silence
            is_too_early = leases.may_be_live(lease) and silence < claim_seconds / 2
            if is_too_early or run.read_summary():
                continue
            if psutil.virtual_memory().available < SYNCER_BYTES_PER_PARAMETER * parameters:
                if declined_epoch != lease.epoch:
                    record("warning", message="this island's host has too little free memory for a syncer")
                declined_epoch = lease.epoch
                continue

            # If the winner's syncer never leads the run, a new round of bids opens.
            bidding_round = silence // (4 * claim_seconds)
            with contextlib.suppress(StorageError):
                if leases.bid(f"{lease.epoch}-{lease.renewed:.0f}-{bidding_round:.0f}"):
                    successor = spawner.syncer()
                    record("syncer_promoted", pid=successor.process.pid)

    thread = threading.Thread(target=watch_lease, name="promotion", daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join()


def _is_starting(successor: Child, leases: LeaderLeases) -> bool:
    """Returns whether the successor runs, but has yet to take the lease. After that, it is watched like any syncer."""
    lease = leases.current()
    holds_lease = lease is not None and lease.pid == successor.process.pid
    return successor.running and not holds_lease


def take_up_the_runs_time(run: RunDirectory, leads: bool) -> None:
    """Sets the clock of a process that no supervisor has handed the run's time, from what the directory shows.

    Only a process that `leads` the run trusts its own wall clock.
    """
    shown = latest_time_shown(run)
    if leads or not shown:
        clock.catch_up(shown)
    else:
        clock.start_from(shown)
