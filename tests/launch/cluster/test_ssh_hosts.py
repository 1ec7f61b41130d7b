"""What is made of hosts as their providers set them up, without any server. test_ssh.py has real ones."""

import functools
import os
import socket
import subprocess

import pytest

from diloco_cli.errors import DilocoError
from diloco_cli.launch.cluster.ssh import facts
from diloco_cli.launch.cluster.ssh.machine import Machine
from diloco_cli.launch.cluster.ssh.ports import Routes
from diloco_cli.launch.cluster.ssh.scheduler import SshScheduler
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from support.command import AWKWARD
from support.s3 import free_ports
from support.specs import make_spec

POOL = "+topology.pools={cpus: {accelerator: cpu-1, hosts: [hub, shared, shared, alone]}}"
JOB = "platform=ssh", "topology=fleet", POOL, "platform.syncer_host=hub", "method.period=6"
LARGE = "model=smollm2_360m"


def disk(name, kind, mount, gigabytes=100):
    return f"disk {name}\tdevice {kind} 999999999 1 {int(gigabytes * 1e9 / 1024)} 1% {mount}"


CONTAINER = disk("home", "overlay", "/")
MACHINE = disk("home", "ext4", "/")
VOLUME = disk("/workspace", "xfs", "/workspace")
RUNPOD = "variable RUNPOD_POD_ID=abc"


@pytest.fixture
def answer(monkeypatch):
    """Sets what `hub` answers. The other hosts are roomy machines."""

    def set_answer(*lines):
        def run(machine, *_):
            return "\n".join(["installer yes", *(lines if machine.name == "hub" else [MACHINE])])

        monkeypatch.setattr(Machine, "run", run)
        monkeypatch.setattr(Machine, "address", "proxy.example.org")
        monkeypatch.setattr(SshScheduler, "_install", lambda *_: None)

    return set_answer


@pytest.mark.parametrize(
    ("lines", "parent"),
    [
        ([MACHINE], "/~"),
        ([MACHINE, VOLUME], "/~"),
        ([MACHINE, disk("/lambda/nfs/mine", "nfs", "/lambda/nfs/mine")], "/lambda/nfs/mine"),
        ([CONTAINER, disk("/workspace", "overlay", "/")], "/~"),
        ([CONTAINER, VOLUME], "/workspace"),
        ([CONTAINER, VOLUME, RUNPOD], "/workspace"),
    ],
    ids=["machine", "scratch disk", "Lambda", "Vast", "Vast with a volume", "RunPod"],
)
def test_a_new_run_goes_where_it_outlasts_a_stop(answer, lines, parent):
    answer(*lines)
    scheduler = SshScheduler(make_spec(*JOB))
    assert scheduler.problems() == []
    assert str(scheduler.directory().path).startswith(f"ssh://hub{parent}/runs/")


def test_a_run_that_would_be_wiped_is_refused_unless_the_user_insists_or_it_is_there_already(answer):
    spec = make_spec(*JOB, "run.dir=ssh://hub/~/run")
    lines = CONTAINER, RUNPOD, disk("run", "overlay", "/")
    answer(*lines)
    (problem,) = SshScheduler(spec).problems()
    assert problem.startswith("hub wipes ~/run when it is stopped")
    assert SshScheduler(spec.with_values("platform", must_keep_run=False)).problems() == []
    answer(*lines, "stored 4\t/root/run")
    assert SshScheduler(spec).problems() == []


def test_what_shares_a_disk_is_added_up_and_what_is_there_already_is_not(answer):
    spec = make_spec(*JOB, LARGE, "run.dir=ssh://hub/~/run")
    small = disk("home", "overlay", "/", gigabytes=10), disk("run", "overlay", "/", gigabytes=10)
    answer(*small)
    (problem,) = SshScheduler(spec).problems()
    assert problem.startswith("hub has 10.0 GB free on /, and needs about ")
    assert all(f"GB for {purpose}" in problem for purpose in ("the install", "its islands' state", "checkpoints"))
    assert SshScheduler(spec.with_values("plan", must_fit=False)).problems() == []
    answer(*small, "installed yes", "stored 15000000\t/root/run", "saved home\t15000000\t/root/.cache")
    assert SshScheduler(spec).problems() == []


def test_a_run_at_a_new_address_does_not_start_its_syncer_at_the_old_one():
    (problem,) = SshScheduler(make_spec(*JOB).with_values("run", dir="ssh://other/~/run")).problems()
    assert "Add platform.syncer_host=null" in problem


@pytest.mark.parametrize(
    ("variables", "overrides", "address"),
    [
        ([], [], "proxy.example.org:7447"),
        ([], ["platform.public_port=9000"], "proxy.example.org:9000"),
        (["PUBLIC_IPADDR=192.0.2.1", "VAST_TCP_PORT_7447=41000"], [], "192.0.2.1:41000"),
        (["RUNPOD_PUBLIC_IP=192.0.2.2", "RUNPOD_TCP_PORT_7447=42000"], [], "192.0.2.2:42000"),
        (["RUNPOD_TCP_PORT_7447=42000"], ["network.advertise=name", "platform.public_port=9000"], "name:9000"),
    ],
)
def test_an_island_dials_the_mapped_port(answer, variables, overrides, address):
    answer(*(f"variable {variable}" for variable in variables))
    spec = make_spec(*JOB, *overrides)
    machine = functools.partial(Machine, spec=spec)
    routes = Routes(spec, machine)
    assert (routes.address_for(machine("alone")), routes.address_for(machine("hub"))) == (address, "127.0.0.1:7447")


def in_own_shell(_, script, *__):
    return subprocess.run(["sh"], input=script, capture_output=True, text=True, check=True).stdout


def test_the_port_of_a_syncer_on_this_machine_is_tried_before_one_runs(monkeypatch):
    monkeypatch.setattr(Machine, "run", in_own_shell)
    port, other_port = free_ports(2)
    spec = make_spec(*JOB).with_values("platform", syncer_host=None).with_values("network", host="127.0.0.1", port=port)
    hosts = [Machine("alone", spec)]
    assert Routes(spec, Machine).closed_ports(hosts) == {}
    mapped_wrongly = spec.with_values("platform", public_port=other_port)
    assert (
        f"cannot reach the syncer's port at 127.0.0.1:{other_port}"
        in (Routes(mapped_wrongly, Machine).closed_ports(hosts)["alone"])
    )
    with socket.create_server(("127.0.0.1", port)), pytest.raises(DilocoError, match="Address already in use"):
        Routes(spec, Machine).closed_ports(hosts)


def test_the_probe_finds_what_a_run_has_left_on_a_host(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for file in tmp_path / AWKWARD / "spec.yaml", tmp_path / ".cache/diloco/runs" / b"id".hex() / "state":
        file.parent.mkdir(parents=True)
        file.write_bytes(os.urandom(2**20))
    found = facts.parse(in_own_shell(None, facts.probe("id", f"~/{AWKWARD}")))
    assert found.disks["run"].mount == found.disks["home"].mount
    assert (found.stored_bytes // 2**20, found.saved_bytes["home"] // 2**20, found.islands_volume) == (1, 1, None)
    assert facts.parse(in_own_shell(None, facts.probe(None, "~/no/such/run"))).stored_bytes is None


def test_a_machine_is_idle_once_nothing_of_the_run_is_left_on_it(tmp_path):
    scheduler = SshScheduler(make_spec(*JOB).with_values("run", dir=str(tmp_path)))
    assert scheduler.idle_machines() == ["alone", "hub", "shared"]
    assert [scheduler.idle_machines(f"island-{index}") for index in range(5)] == [[], [], [], ["alone"], []]

    with EventWriter(RunDirectory(tmp_path).events, "syncer") as events:
        events.record("island_left", island="island-1")
    assert scheduler.idle_machines("island-2") == ["shared"]
