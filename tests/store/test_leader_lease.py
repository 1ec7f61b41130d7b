import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from diloco_cli.errors import InputError, StorageError
from diloco_cli.store.leader_lease import LeaderLease, LeaderLeases, Leadership, Superseded


def leadership(path):
    return Leadership(LeaderLeases(path), "127.0.0.1:1", claim_seconds=2, stall_seconds=600)


def test_of_many_who_lease_an_epoch_exactly_one_gets_it(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda pid: LeaderLeases(tmp_path).create(LeaderLease(1, pid=pid)), range(8)))
    assert sum(won) == 1
    assert LeaderLeases(tmp_path).current().pid == won.index(True)


def test_only_a_lapsed_lease_can_be_succeeded(tmp_path):
    with (
        Leadership(LeaderLeases(tmp_path), "127.0.0.1:1", claim_seconds=10, stall_seconds=600),
        pytest.raises(InputError, match="live"),
    ):
        leadership(tmp_path)
    with leadership(tmp_path) as second:
        assert (second.predecessor.epoch, second.epoch) == (1, 2)


def test_a_stuck_holder_stops_renewing_and_finds_out_that_it_is_superseded(tmp_path):
    with (
        Leadership(LeaderLeases(tmp_path), "127.0.0.1:1", claim_seconds=1, stall_seconds=0) as stuck,
        leadership(tmp_path),
    ):
        with pytest.raises(Superseded):
            stuck.check()
        assert LeaderLeases(tmp_path).current().epoch == 2


def test_a_passing_fault_of_the_storage_does_not_end_the_holder(tmp_path):
    leases = LeaderLeases(tmp_path)
    with Leadership(leases, "127.0.0.1:1", claim_seconds=1, stall_seconds=600) as holder:
        leases.create(LeaderLease(2))
        answers = itertools.chain([StorageError(tmp_path, "503")] * 4, itertools.repeat(leases.current()))
        with mock.patch.object(leases, "current", side_effect=answers), pytest.raises(Superseded):
            holder.confirm()
