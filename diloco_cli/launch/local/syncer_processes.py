"""Follows the syncers that claim a run on this machine. A promoted one is no child of the supervisor."""

import contextlib
import socket
from collections.abc import Callable

import psutil

from diloco_cli.store.leader_lease import Claim, Claims


def is_held(claim: Claim | None) -> bool:
    """A claim outlasts its holder by a few seconds. On the holder's own machine, there is no need to wait."""
    if claim is None or not claim.is_live:
        return False
    return claim.host != socket.gethostname() or _running(claim.pid) is not None


class Holders:
    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._alive: dict[int, tuple[psutil.Process, Claim]] = {}  # by epoch, with its last renewal
        self.claim = self._before_launch = claims.current() or Claim(epoch=0)
        self.crashes = 0  # holders that were succeeded without having given up their claim

    def __contains__(self, pid: int | None) -> bool:
        return any(process.pid == pid for process, _ in self._alive.values())

    @property
    def current_pid(self) -> int | None:
        return self.claim.pid if self.claim.epoch in self._alive else None

    def follow(self) -> bool:
        """Whether a new epoch has begun."""
        before, self.claim = self.claim, self._claims.current() or self.claim
        claim = self.claim
        if is_new := claim.epoch != before.epoch:
            self.crashes += before.epoch != self._before_launch.epoch and before.expires > before.renewed
            if claim.host == socket.gethostname() and (process := _running(claim.pid)):
                self._alive[claim.epoch] = process, claim
        elif claim.epoch in self._alive:
            self._alive[claim.epoch] = self._alive[claim.epoch][0], claim
        self._alive = {epoch: each for epoch, each in self._alive.items() if _running(each[0].pid) == each[0]}
        return is_new

    def kill(self, condition: Callable[[Claim], bool] = lambda _: True) -> None:
        """Superseded ones too: frozen, they would keep their memory and their port."""
        for epoch, (process, claim) in list(self._alive.items()):
            if condition(claim):
                del self._alive[epoch]
                with contextlib.suppress(psutil.Error):
                    for each in [process, *process.children(recursive=True)]:
                        each.kill()


def _running(pid: int) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return process
    return None
