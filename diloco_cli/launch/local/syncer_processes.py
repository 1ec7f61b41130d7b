"""Follows the syncers that lead a run on this machine. A promoted one is no child of the supervisor."""

import contextlib
import socket
from collections.abc import Callable

import psutil

from diloco_cli.errors import StorageError
from diloco_cli.store.leader_lease import LeaderLease, LeaderLeases


def may_be_held(leases: LeaderLeases, lease: LeaderLease | None) -> bool:
    """Returns, without waiting, whether the lease's holder may be alive.

    A leader lease outlasts its holder by a few seconds. On the holder's own machine, its process shows the truth at
    once.
    """
    if lease is None or not leases.may_be_live(lease):
        return False
    return lease.host != socket.gethostname() or _running(lease.pid) is not None


def is_held(leases: LeaderLeases) -> bool:
    """Returns whether a syncer certainly holds the lease. Making sure can take as long as the lease lasts."""
    return may_be_held(leases, leases.current()) and leases.is_being_renewed()


class SyncerProcesses:
    """Keeps track of the processes on this machine that hold, or have held, the run's leader lease."""

    def __init__(self, leases: LeaderLeases) -> None:
        self._leases = leases
        self._alive: dict[int, tuple[psutil.Process, LeaderLease]] = {}  # by epoch, with its last renewal
        self._before_launch = leases.current() or LeaderLease(epoch=0)
        self.lease = self._before_launch
        self.crashes = 0  # holders that were succeeded without having given up their leader lease

    def __contains__(self, pid: int | None) -> bool:
        return any(process.pid == pid for process, _ in self._alive.values())

    @property
    def current_pid(self) -> int | None:
        """The process id of the current lease's holder, or None if that is not running on this machine."""
        return self.lease.pid if self.lease.epoch in self._alive else None

    @property
    def is_lease_live(self) -> bool:
        return self._leases.may_be_live(self.lease)

    @property
    def is_lease_held(self) -> bool:
        return may_be_held(self._leases, self.lease)

    def follow(self) -> bool:
        """Reads the lease, and ends it if its holder is dead or frozen. Returns whether a new epoch has begun."""
        before = self.lease
        lease = self._leases.current() or before
        self.lease = lease
        is_new_epoch = lease.epoch != before.epoch
        if is_new_epoch:
            self._note_succession(before, lease)
        elif lease.epoch in self._alive:
            process, _ = self._alive[lease.epoch]
            self._alive[lease.epoch] = process, lease

        dead_epochs = [epoch for epoch, (process, _) in self._alive.items() if _running(process.pid) != process]
        for epoch in dead_epochs:
            del self._alive[epoch]
            self._expire(epoch)
        if lease.seconds and not self.is_lease_live:  # its holder is frozen, and a successor has only begun to watch
            with contextlib.suppress(StorageError):
                self._leases.expire(lease)
        return is_new_epoch

    def kill(self, condition: Callable[[LeaderLease], bool] = lambda _: True) -> None:
        """Kills the syncers whose last lease meets the condition, with their children.

        That includes superseded ones: frozen, they would keep their memory and their port.
        """
        for epoch, (process, lease) in list(self._alive.items()):
            if condition(lease):
                del self._alive[epoch]
                with contextlib.suppress(psutil.Error):
                    for victim in [process, *process.children(recursive=True)]:
                        victim.kill()

    def _note_succession(self, before: LeaderLease, lease: LeaderLease) -> None:
        """Counts the last holder's crash, if it was one, and starts following the new holder if it is local."""
        is_same_holder = lease.host == before.host and lease.pid == before.pid
        if is_same_holder:  # it has rolled the run back
            self._alive.pop(before.epoch, None)
        elif before.epoch != self._before_launch.epoch and not before.was_given_up:
            self.crashes += 1
        if lease.host == socket.gethostname():
            process = _running(lease.pid)
            if process:
                self._alive[lease.epoch] = process, lease

    def _expire(self, epoch: int) -> None:
        """Ends the lease of a holder that has died, if it is still current, so that a successor need not wait."""
        with contextlib.suppress(StorageError):
            last = self._leases.current()
            if last and last.epoch == epoch and last.seconds:
                self._leases.expire(last)


def _running(pid: int) -> psutil.Process | None:
    """Returns the process with that id, or None if there is none or it is a zombie."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None
