"""Follows the syncers that lead a run on this machine. A promoted one is no child of the supervisor."""

import contextlib
import socket
from collections.abc import Callable

import psutil

from diloco_cli.errors import StorageError
from diloco_cli.store.leader_lease import LeaderLease, LeaderLeases


def may_be_held(leases: LeaderLeases, lease: LeaderLease | None) -> bool:
    """A leader lease outlasts its holder by a few seconds. On the holder's own machine, there is no need to wait."""
    if lease is None or not leases.may_be_live(lease):
        return False
    return lease.host != socket.gethostname() or _running(lease.pid) is not None


def is_held(leases: LeaderLeases) -> bool:
    """Makes sure, which can take as long as the lease lasts."""
    return may_be_held(leases, leases.current()) and leases.is_being_renewed()


class SyncerProcesses:
    def __init__(self, leases: LeaderLeases) -> None:
        self._leases = leases
        self._alive: dict[int, tuple[psutil.Process, LeaderLease]] = {}  # by epoch, with its last renewal
        self.lease = self._before_launch = leases.current() or LeaderLease(epoch=0)
        self.crashes = 0  # holders that were succeeded without having given up their leader lease

    def __contains__(self, pid: int | None) -> bool:
        return any(process.pid == pid for process, _ in self._alive.values())

    @property
    def current_pid(self) -> int | None:
        return self.lease.pid if self.lease.epoch in self._alive else None

    @property
    def is_lease_live(self) -> bool:
        return self._leases.may_be_live(self.lease)

    @property
    def is_lease_held(self) -> bool:
        return may_be_held(self._leases, self.lease)

    def follow(self) -> bool:
        """Whether a new epoch has begun."""
        before = self.lease
        self.lease = self._leases.current() or self.lease
        lease = self.lease
        is_new = lease.epoch != before.epoch
        if is_new:
            if (lease.host, lease.pid) == (before.host, before.pid):  # it has rolled the run back
                self._alive.pop(before.epoch, None)
            else:
                self.crashes += before.epoch != self._before_launch.epoch and not before.was_given_up
            if lease.host == socket.gethostname() and (process := _running(lease.pid)):
                self._alive[lease.epoch] = process, lease
        elif lease.epoch in self._alive:
            self._alive[lease.epoch] = self._alive[lease.epoch][0], lease
        for epoch in [epoch for epoch, (process, _) in self._alive.items() if _running(process.pid) != process]:
            del self._alive[epoch]
            self._expire(epoch)
        if lease.seconds and not self.is_lease_live:  # its holder is frozen, and a successor has only begun to watch
            with contextlib.suppress(StorageError):
                self._leases.expire(lease)
        return is_new

    def kill(self, condition: Callable[[LeaderLease], bool] = lambda _: True) -> None:
        """Superseded ones too: frozen, they would keep their memory and their port."""
        for epoch, (process, lease) in list(self._alive.items()):
            if condition(lease):
                del self._alive[epoch]
                with contextlib.suppress(psutil.Error):
                    for each in [process, *process.children(recursive=True)]:
                        each.kill()

    def _expire(self, epoch: int) -> None:
        """So that a successor need not wait for the leader lease of a process that has died."""
        with contextlib.suppress(StorageError):
            last = self._leases.current()
            if last and last.epoch == epoch and last.seconds:
                self._leases.expire(last)


def _running(pid: int) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None
