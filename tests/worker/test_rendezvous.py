import contextlib
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from diloco_cli.store.directory import RunDirectory
from diloco_cli.worker import rendezvous as module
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


@contextlib.contextmanager
def formed(path, hosts, *overrides):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(hosts)) as threads:
        everyone = [stack.enter_context(rendezvous(path, host, *overrides)) for host in hosts]
        assert {tuple(each.host for each in found) for found in threads.map(Rendezvous.gather, everyone)} == {(*hosts,)}
        yield everyone
    eventually(lambda: all(each.name != "rendezvous" for each in threading.enumerate()), "the last renewals")


def test_only_one_host_reads_every_note(tmp_path, monkeypatch):
    read, decode = defaultdict(set), Rendezvous._decode
    monkeypatch.setattr(Rendezvous, "_decode", lambda self, key: read[self.own.host].add(key) or decode(self, key))
    with formed(tmp_path, range(8), "topology.hosts=8") as everyone:
        for each in everyone:
            each._check(each._formation)
    notes = [{key for key in read[host] if key.startswith("host-")} for host in range(8)]
    assert notes[0] == {f"host-{host}" for host in range(8)}
    for host in range(1, 8):
        # One that finds the formation at its first look has no need to look for a lower host.
        assert notes[host] in ({"host-0"}, {"host-0", f"host-{host - 1}"})


def test_the_lowest_survivor_forms_the_island_with_all_the_others(tmp_path, monkeypatch):
    folder = RunDirectory(tmp_path).rendezvous("island-0")

    def await_renewals(_seconds):
        """Takes the place of the pause between two looks. A host that is late with its note would be left out."""
        before = {key: (folder / key).read() for key in ("host-1", "host-2", "host-3")}
        eventually(lambda: all((folder / key).read() != note for key, note in before.items()), "the renewals")

    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=time.monotonic, sleep=await_renewals))
    settings = "topology.hosts=4", "failure.shrink_seconds=0", "failure.claim_seconds=2"
    with rendezvous(tmp_path, 0, *settings):
        pass
    with formed(tmp_path, [1, 2, 3], *settings) as (_, _, last), rendezvous(tmp_path, 0, *settings):
        last.leads = True
        eventually(lambda: last.could_grow, "the runtime's leader to notice the return")


@pytest.mark.parametrize(("restarted", "witness"), [(2, 0), (0, 1), (0, 2)])
def test_the_first_host_watches_the_others_and_they_watch_it(restarted, witness, tmp_path, monkeypatch):
    with formed(tmp_path, range(4), "topology.hosts=4") as everyone:
        pass
    monkeypatch.setattr(module, "_abandon", (reasons := []).append)
    with rendezvous(tmp_path, restarted, "topology.hosts=4"):
        everyone[witness]._check(everyone[witness]._formation)
    assert reasons == [f"Host {restarted} of island-0 is gone, or has started again."]
