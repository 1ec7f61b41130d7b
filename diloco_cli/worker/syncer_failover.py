"""Under `failure.syncer=promote`, each island looks out for a silent syncer, and one starts its successor."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from diloco_cli.errors import StorageError
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.leader_lease import Claims
from diloco_cli.worker.processes import Child, Spawner

SYNCER_BYTES_PER_PARAMETER = 14
_POLL_SECONDS = 0.25


@contextlib.contextmanager
def ready_to_promote(
    run: RunDirectory, spawner: Spawner, claim_seconds: float, parameters: int, record: Callable[..., None]
) -> Iterator[None]:
    leaving = threading.Event()

    def look_out() -> None:
        claims, successor = Claims(run.claims), None
        declined = 0
        while not leaving.wait(_POLL_SECONDS):
            if (successor and _is_busy(successor, claims)) or (claim := claims.current()) is None:
                continue
            # Halfway to the lapse, so that the successor has started by then. It exits if the claim is renewed.
            silence = time.time() - claim.renewed
            if (claim.is_live and silence < claim_seconds / 2) or run.read_summary():
                continue
            if psutil.virtual_memory().available < SYNCER_BYTES_PER_PARAMETER * parameters:
                if declined != claim.epoch:
                    record("warning", message="this island's host has too little free memory for a syncer")
                declined = claim.epoch
                continue
            # If the winner's syncer never claims the run, a new round of bids opens.
            with contextlib.suppress(StorageError):
                if claims.bid(f"{claim.epoch}-{claim.renewed:.0f}-{silence // (4 * claim_seconds):.0f}"):
                    successor = spawner.syncer()
                    record("syncer_promoted", pid=successor.process.pid)

    thread = threading.Thread(target=look_out, name="promotion", daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join()


def _is_busy(successor: Child, claims: Claims) -> bool:
    """It is still starting. Once it has claimed the run it is watched like any other."""
    claim = claims.current()
    return successor.running and not (claim and claim.pid == successor.process.pid)
