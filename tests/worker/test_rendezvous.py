from concurrent.futures import ThreadPoolExecutor

from diloco_cli.store.directory import RunDirectory
from diloco_cli.worker.rendezvous import Rendezvous
from support.command import eventually
from support.specs import make_spec


def rendezvous(path, host, *overrides):
    spec = make_spec("topology.hosts=2", "failure.heartbeat_seconds=300", *overrides)
    return Rendezvous(RunDirectory(path), spec, spec.islands[0], host)


def test_hosts_that_start_together_agree_on_one_formation(tmp_path):
    with rendezvous(tmp_path, 0) as first, rendezvous(tmp_path, 1) as second, ThreadPoolExecutor(2) as threads:
        one, other = threads.map(Rendezvous.gather, (first, second))
    assert one == other
    assert [member.identity for member in one] == [first.own.identity, second.own.identity]


def test_a_host_that_has_just_died_is_not_enrolled_and_its_return_is_noticed(tmp_path):
    with rendezvous(tmp_path, 1):
        pass
    with rendezvous(tmp_path, 0, "failure.shrink_seconds=0") as survivor:
        assert [member.host for member in survivor.gather()] == [0]
        assert not survivor.could_grow
        with rendezvous(tmp_path, 1):
            eventually(lambda: survivor.could_grow, "the return to be noticed")
