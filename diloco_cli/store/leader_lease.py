"""The leader lease: which syncer may write to a run.

Each epoch has a key of its own, created by a conditional write and renewed by its holder alone. The highest is
current. Sharing no key means that a holder which wakes up cannot overwrite its successor's.

A lease has lapsed once an observer has seen it go unrenewed for its length, by the observer's monotonic clock. So no
two clocks are ever compared, and a process that has only just begun to look must take a lease for live.
"""

import contextlib
import math
import os
import secrets
import socket
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Self

import msgspec

from diloco_cli import clock
from diloco_cli.errors import DilocoError, InputError, StorageError
from diloco_cli.spec.sections import Failure
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.formats import VERSIONS, check_version, verified, with_checksum
from diloco_cli.store.files.location import Location
from diloco_cli.store.history.events import time_of_newest_segment
from diloco_cli.store.paths import location_of

_RENEWALS_PER_LEASE = 5


class Superseded(DilocoError):
    """Another syncer has the run. Stepping aside is no failure."""

    exit_code = 0


class LeaderLease(msgspec.Struct, frozen=True):
    """The stored lease of one epoch: who holds it, and when it was last renewed."""

    epoch: int
    address: str = ""
    host: str = ""
    pid: int = 0
    renewed: float = 0.0  # in the run's time
    expires: float = 0.0  # equal to `renewed` if its holder gave it up, and zero if another process ended it
    format: int = VERSIONS["claim"]
    first_epoch: int = 0  # the first that its holder held, since a holder may succeed itself

    @property
    def seconds(self) -> float:
        """The time for which each renewal lasts."""
        return max(0.0, self.expires - self.renewed)

    @property
    def was_given_up(self) -> bool:
        return self.expires == self.renewed


# By folder. Every look of this process counts, so that a syncer's wait for a lapse overlaps with its start-up.
_watches = defaultdict[Location, clock.Watch](clock.Watch)


class LeaderLeases:
    """The folder of a run's leader leases, with one file for each epoch."""

    def __init__(self, directory: Location | Path) -> None:
        self._directory = location_of(directory)
        self._watch = _watches[self._directory]

    def current(self) -> LeaderLease | None:
        """Reads the lease of the highest epoch, and notes whether it has been renewed since the last look."""
        asked_at = time.monotonic()
        lease = self._read()
        sign_of_life = (lease.epoch, lease.renewed) if lease else None
        self._watch.see(sign_of_life, asked_at)
        return lease

    @property
    def silence(self) -> float:
        """The seconds for which this process has seen the current lease go unrenewed."""
        return self._watch.silence

    def may_be_live(self, lease: LeaderLease) -> bool:
        """Says, without waiting, whether the lease that `current` has just returned is yet to lapse."""
        return self.silence < lease.seconds

    def is_being_renewed(self) -> bool:
        """Watches the current lease until it is renewed or lapses, and says whether it was renewed."""
        while (lease := self.current()) and self.may_be_live(lease):
            if self._watch.has_changed_within(lease.seconds):
                return True
            time.sleep(self._directory.poll_seconds)
        return False

    def _read(self) -> LeaderLease | None:
        epochs = [int(key) for key in self._directory.entries() if key.isdigit()]
        if not epochs:
            return None
        epoch = max(epochs)
        try:
            content = self._file(epoch).read() or b""
            lease = msgspec.json.decode(verified(content), type=LeaderLease)
        except ValueError:
            return LeaderLease(epoch)  # a damaged lease counts as one that has lapsed
        check_version("claim", lease.format, self._directory)
        return lease

    def wait_for_lapse(self, timeout_seconds: float = 0.0) -> LeaderLease | None:
        """Returns the last lease once it has lapsed. Refuses if it is still being renewed after `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        first = self.current()
        while (lease := self.current()) and self.may_be_live(lease):
            if lease != first and time.monotonic() >= deadline:
                raise InputError(
                    f"The run in {self._directory.parent} is live: its syncer is {lease.pid} on {lease.host}."
                )
            time.sleep(self._directory.poll_seconds)
        return lease

    def create(self, lease: LeaderLease) -> bool:
        """Stores the first lease of an epoch. Returns False if someone else has taken that epoch."""
        return self._file(lease.epoch).create(with_checksum(msgspec.json.encode(lease)))

    def renew(self, lease: LeaderLease) -> None:
        self._file(lease.epoch).write(with_checksum(msgspec.json.encode(lease)), durable=False)

    def expire(self, lease: LeaderLease) -> None:
        """Ends a lease, to spare a successor the wait.

        Only call it after seeing the lease lapse, or its holder's process end.
        """
        self.renew(msgspec.structs.replace(lease, expires=0.0))

    def bid(self, name: str) -> bool:
        """Returns True for exactly one of those who bid under one name."""
        return (self._directory / f"bid-{name}").create(secrets.token_hex(8).encode())

    def _file(self, epoch: int) -> Location:
        return self._directory / f"{epoch:05d}"


def latest_time_shown(run: RunDirectory) -> float:
    """Returns the run's time at its last launch or the last renewal of its lease, which is quick to find out."""
    lease = LeaderLeases(run.leases).current()
    return max(lease.renewed if lease else 0.0, time_of_newest_segment(run.events, "supervisor"))


class Leadership(contextlib.AbstractContextManager["Leadership"]):
    """Holds the next epoch, renewing it for as long as the holder keeps calling `check`."""

    def __init__(
        self, leases: LeaderLeases, address: str, claim_seconds: float, stall_seconds: float, after: int = 0
    ) -> None:
        """Waits for the current lease to lapse, and takes the next epoch.

        The epoch is also above `after`, for a run whose checkpoints were moved without its leader leases.
        """
        self._leases = leases
        self._lease_seconds = claim_seconds
        self._stall_seconds = stall_seconds

        self.predecessor = leases.wait_for_lapse()
        clock.catch_up(self.predecessor.renewed if self.predecessor else 0.0)
        epoch = max(after, self.predecessor.epoch if self.predecessor else 0) + 1
        self._lease = LeaderLease(epoch, address, socket.gethostname(), os.getpid(), first_epoch=epoch)
        self._take()

        self._safe_until = -math.inf  # nobody can have succeeded this leader lease before then
        self._last_check = time.monotonic()
        self._ending = threading.Event()
        self._renewing = threading.Lock()
        self._thread = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)
        self._thread.start()

    @classmethod
    def of(cls, run: RunDirectory, failure: Failure, address: str = "", stalls: int = 1) -> Self:
        """Takes the run's lease. It lapses once its holder has been stuck for `stalls` x `failure.progress_seconds`."""
        saved_epoch = Checkpoints(run.checkpoints).newest_epoch()
        return cls(
            LeaderLeases(run.leases),
            address,
            claim_seconds=failure.claim_seconds,
            stall_seconds=stalls * failure.progress_seconds,
            after=saved_epoch,
        )

    def begin_next_epoch(self) -> None:
        """Takes the next epoch too. The holder succeeds itself, with no lapse in between."""
        with self._renewing:
            self.confirm()
            self.predecessor = None
            self._lease = msgspec.structs.replace(self._lease, epoch=self.epoch + 1)
            self._take()

    def _take(self) -> None:
        self.epoch = self._lease.epoch
        if not self._leases.create(self._lease_lasting(self._lease_seconds)):
            raise Superseded(f"Another syncer took the leader lease of epoch {self.epoch} first.")

    def check(self) -> None:
        """Notes that the holder is making progress, and raises Superseded if another syncer has the run.

        It is cheap while renewals are recent. After a freeze, it reads the store before the holder can act.
        """
        self._last_check = time.monotonic()
        if self._last_check > self._safe_until:
            self.confirm()

    def confirm(self) -> None:
        """Reads the store, and raises Superseded if another syncer has the run.

        It waits for a storage that is out of order, since no other syncer could do better.
        """
        deadline = time.monotonic() + self._stall_seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(StorageError):
                self._raise_if_superseded()
                return
            time.sleep(self._lease_seconds / _RENEWALS_PER_LEASE)
        self._raise_if_superseded()

    def _raise_if_superseded(self) -> None:
        current = self._leases.current()
        if current and current.epoch != self.epoch:
            self._safe_until = -math.inf
            raise Superseded(f"The syncer of epoch {self.epoch} was superseded by epoch {current.epoch}, and exits.")

    def __exit__(self, *_: object) -> None:
        self._ending.set()
        self._thread.join()
        with contextlib.suppress(StorageError):
            self._leases.renew(self._lease_lasting(0))

    def _lease_lasting(self, seconds: float) -> LeaderLease:
        """Returns this holder's lease, renewed at present for so many seconds. Zero gives it up."""
        now = clock.now()
        return msgspec.structs.replace(self._lease, renewed=now, expires=now + seconds)

    def _keep_renewing(self) -> None:
        """Renews the lease, on a thread of its own, whenever the holder has called `check` recently enough."""
        while not self._ending.wait(self._lease_seconds / _RENEWALS_PER_LEASE):
            # Superseded is left for `check` to raise, on a thread that can act on it. A StorageError does no harm,
            # since no successor can take the lease while nothing can be written.
            with self._renewing, contextlib.suppress(Superseded, StorageError):
                began = time.monotonic()
                self._raise_if_superseded()
                if time.monotonic() - self._last_check < self._stall_seconds:
                    self._leases.renew(self._lease_lasting(self._lease_seconds))
                    self._safe_until = began + self._lease_seconds / 2
