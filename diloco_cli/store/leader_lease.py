"""Which syncer may write to a run.

Each epoch has a key of its own, created by a conditional write and renewed by its holder alone. The highest is
current. Sharing no key means that a holder which wakes up cannot overwrite its successor's. Lapses are
judged by the wall clock, so the hosts' clocks must agree to well within `failure.claim_seconds`.
"""

import contextlib
import math
import os
import secrets
import socket
import threading
import time
from pathlib import Path

import msgspec

from diloco_cli.errors import DilocoError, InputError, StorageError
from diloco_cli.store.formats import VERSIONS, check_version
from diloco_cli.store.location import Location


class Superseded(DilocoError):
    """Another syncer has the run. Stepping aside is no failure."""

    exit_code = 0


class Claim(msgspec.Struct, frozen=True):
    epoch: int
    address: str = ""
    host: str = ""
    pid: int = 0
    renewed: float = 0.0
    expires: float = 0.0
    format: int = VERSIONS["claim"]

    @property
    def is_live(self) -> bool:
        return time.time() < self.expires


class Claims:
    def __init__(self, directory: Location | Path) -> None:
        self._directory = Location.of(directory)

    def current(self) -> Claim | None:
        epochs = [int(key) for key in self._directory.entries() if key.isdigit()]
        if not epochs:
            return None
        try:
            claim = msgspec.json.decode(self._file(max(epochs)).read() or b"", type=Claim)
        except msgspec.DecodeError:
            return Claim(max(epochs))
        check_version("claim", claim.format, self._directory)
        return claim

    def wait_for_lapse(self, patience_seconds: float = 0.0) -> Claim | None:
        """The last claim, once it has lapsed. Refuses if it is still being renewed after `patience_seconds`."""
        deadline, first = time.monotonic() + patience_seconds, self.current()
        while (claim := self.current()) and claim.is_live:
            if claim != first and time.monotonic() >= deadline:
                raise InputError(
                    f"The run in {self._directory.parent} is live: its syncer is {claim.pid} on {claim.host}."
                )
            time.sleep(self._directory.poll_seconds)
        return claim

    def create(self, claim: Claim) -> bool:
        return self._file(claim.epoch).create(msgspec.json.encode(claim))

    def renew(self, claim: Claim) -> None:
        self._file(claim.epoch).write(msgspec.json.encode(claim), durable=False)

    def bid(self, name: str) -> bool:
        """True for exactly one of those who bid under one name."""
        return (self._directory / f"bid-{name}").create(secrets.token_hex(8).encode())

    def _file(self, epoch: int) -> Location:
        return self._directory / f"{epoch:05d}"


class Tenure(contextlib.AbstractContextManager["Tenure"]):
    """Holds the next epoch, renewing it for as long as the holder keeps calling `check`."""

    def __init__(
        self, claims: Claims, address: str, claim_seconds: float, stall_seconds: float, after: int = 0
    ) -> None:
        """The epoch is also above `after`, for a run whose checkpoints were moved without its claims."""
        self._claims, self._claim_seconds, self._stall_seconds = claims, claim_seconds, stall_seconds
        self.predecessor = claims.wait_for_lapse()
        self.epoch = max(after, self.predecessor.epoch if self.predecessor else 0) + 1
        self._claim = Claim(self.epoch, address, socket.gethostname(), os.getpid())
        if not claims.create(self._lasting(claim_seconds)):
            raise Superseded(f"Another syncer claimed epoch {self.epoch} first.")
        self._safe_until = -math.inf  # nobody can have succeeded this claim before then
        self._last_check = time.monotonic()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, name="claim", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Cheap while renewals are recent. After a freeze, it looks before the holder can act."""
        self._last_check = time.monotonic()
        if time.time() > self._safe_until:
            self.confirm()

    def confirm(self) -> None:
        """Waits for a storage that is out of order, since no other syncer could do better."""
        deadline = time.monotonic() + self._stall_seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(StorageError):
                return self._look()
            time.sleep(self._claim_seconds / 5)
        return self._look()

    def _look(self) -> None:
        if (current := self._claims.current()) and current.epoch != self.epoch:
            self._safe_until = -math.inf
            raise Superseded(f"The syncer of epoch {self.epoch} was superseded by epoch {current.epoch}, and exits.")

    def __exit__(self, *_: object) -> None:
        self._ending.set()
        self._thread.join()
        with contextlib.suppress(StorageError):
            self._claims.renew(self._lasting(0))

    def _lasting(self, seconds: float) -> Claim:
        now = time.time()
        return msgspec.structs.replace(self._claim, renewed=now, expires=now + seconds)

    def _keep_renewing(self) -> None:
        while not self._ending.wait(self._claim_seconds / 5):
            # `check` raises Superseded where it can be acted on. Where nothing can be written, nobody can succeed.
            with contextlib.suppress(Superseded, StorageError):
                renewed = self._lasting(self._claim_seconds)
                self._look()
                if time.monotonic() - self._last_check < self._stall_seconds:
                    self._claims.renew(renewed)
                    self._safe_until = renewed.renewed + self._claim_seconds / 2
