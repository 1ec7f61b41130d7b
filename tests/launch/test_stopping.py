"""The last words of a run on rented machines. tests/launch/cluster/ has the stops against real schedulers."""

import pytest

from diloco_cli.launch.cluster import submission
from diloco_cli.launch.cluster.ssh.scheduler import SshScheduler
from diloco_cli.store.directory import RunDirectory
from support.command import in_process
from support.specs import make_spec

REMINDER = "Rented machines are still billed until you give them back: first, second.\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Its hosts have no jobs left."""
    monkeypatch.setattr(SshScheduler, "_states_on", lambda *_, **__: {})
    pools = "topology.pools={a:{accelerator:cpu-1,hosts:[first,second]}}"
    run = RunDirectory(tmp_path)
    run.create(make_spec("platform=ssh", "topology=fleet", pools, f"run.dir={tmp_path}"))
    return run


def test_stop_says_that_the_machines_are_still_billed(run):
    assert in_process("stop", run.path).stdout.endswith(REMINDER)


@pytest.mark.parametrize("state", ["finished", "stopped", "failed"])
def test_so_does_a_followed_run_however_it_ends(state, run, monkeypatch, capsys):
    monkeypatch.setattr(submission, "follow", lambda *_: {"state": state})
    submission._see_through(run, run.read_settings())
    assert capsys.readouterr().out.endswith(REMINDER)
