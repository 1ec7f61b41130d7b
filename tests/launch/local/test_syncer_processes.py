import socket
import subprocess
import time

from diloco_cli.launch.local.syncer_processes import SyncerProcesses
from diloco_cli.store.leader_lease import LeaderLease, LeaderLeases


def lease_of(pid):
    return LeaderLease(1, host=socket.gethostname(), pid=pid, renewed=time.time(), expires=time.time() + 3600)


def test_the_leader_lease_of_a_syncer_that_was_seen_to_die_lapses_at_once(tmp_path):
    syncers = SyncerProcesses(leases := LeaderLeases(tmp_path))
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as holder:
        leases.create(held := lease_of(holder.pid))
        syncers.follow()
        assert leases.current() == held
    syncers.follow()
    assert (leases.may_be_live(leases.current()), leases.current().renewed) == (False, held.renewed)


def test_a_holder_that_was_never_seen_keeps_its_leader_lease(tmp_path):
    """It may be in a container that has this machine's name, and process ids of its own."""
    syncers = SyncerProcesses(leases := LeaderLeases(tmp_path))
    leases.create(held := lease_of(2**22 + 1))
    syncers.follow()
    assert leases.current() == held
