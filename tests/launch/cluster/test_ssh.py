"""Machines and rented containers with a real sshd and nothing installed, 50 ms from each other and the launcher."""

import contextlib
import json
import math
import os
import shutil
import signal
import socket
import time
from unittest import mock

import psutil
import pytest
import safetensors.numpy

from diloco_cli.cli.config.overrides import quoted
from diloco_cli.store.buckets.failures import KEYS_FILE_VARIABLE
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.ssh.client import INSTALLS
from support.command import (
    AWKWARD,
    NIMBLE,
    SHORT_CYCLE,
    Background,
    diloco,
    events,
    eventually,
    in_process,
    merged_again,
    summary,
)
from support.corpora import DOCUMENTS, saved
from support.leaving import assert_left_without_loss_or_pause
from support.s3 import BUCKET, S3Server
from support.specs import MICRO
from support.ssh_hosts import LAUNCHER, WITHOUT_UV, Container, Site
from support.tuning import preference_job

pytestmark = pytest.mark.cluster
ON_HOSTS = "platform=ssh", "topology=fleet", *NIMBLE
SETTINGS = *ON_HOSTS, *MICRO, *SHORT_CYCLE, "wandb.mode=disabled", "eval.count=1"
JOBS = ".local/state/diloco/jobs"
PACED = "train.min_step_seconds=0.1", "failure.heartbeat_seconds=6"


def rent(site, name, disk_size, has_volume=True, maps_syncers_port=True):
    """A container as RunPod has them, behind the jump host."""
    ports = {40022: 22, 41234: 7447} if maps_syncers_port else {40022: 22, 40100: 40100}
    variables = {"RUNPOD_POD_ID": name, "RUNPOD_PUBLIC_IP": site.next_address}
    variables |= {f"RUNPOD_TCP_PORT_{70000 if inner == outer else inner}": str(outer) for outer, inner in ports.items()}
    return site.add(name, "ProxyJump hub", container=Container(disk_size, ports, variables, has_volume))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not os.environ.get("DILOCO_TEST_CLUSTERS"):
        pytest.skip("needs the network namespace of `just test-clusters`")
    with Site(tmp_path_factory.mktemp("ssh")) as site:
        site.add("hub")
        site.add("near", path=WITHOUT_UV)
        site.add("far", "ProxyJump hub")
        hub, near, far = (host.address for host in site.hosts.values())
        # Islands take nothing but SSH, and `far` only from its jump host. It cannot open any connection itself.
        site.switch.is_blocked = lambda source, destination, port: (
            source == far or (destination in (near, far) and port != 22) or (destination == far and source != hub)
        )
        rent(site, "pod", "2g")
        # It needs 15 s to start, which pass during the tests before its own.
        site.store = site.enter_context(S3Server(tmp_path_factory.mktemp("s3"), LAUNCHER, waits=False))
        yield site


@pytest.fixture(autouse=True)
def _idle_hosts(site):
    """A test that fails leaves its run."""
    yield
    for process in on_this_machine(site):
        with contextlib.suppress(psutil.Error):
            process.kill()
    for host in (host for host in site.hosts.values() if host.processes()):
        host.power_off()
        host.boot()


def pool(*hosts):
    return f"+topology.pools={{cpus: {{accelerator: cpu-1, hosts: [{', '.join(map(quoted, hosts))}]}}}}"


def command(site, *arguments):
    return diloco(*arguments, cwd=site.private, **site.environment)


def own_text(site):
    return "data=text", f"data.paths={saved(site.private, ''.join(DOCUMENTS))}", f"data.cache={site.private}/tokens"


def own_preferences(site):
    """A model and pairs that only this machine has, to be tuned by DPO over a quantized base."""
    job = [setting for setting in preference_job(site.private) if not setting.startswith("topology.")]
    return *job, "objective=dpo", "adapter.base_dtype=nf4", "optimizer.lr=0.002", f"data.cache={site.private}/tokens"


def own_schedule(site):
    """A plug-in that only this machine has. It is part of an install, so the tests that name it share theirs."""
    saved(site.private, "def flat(done):\n    return 1.0\n", "configs/own_schedule.py")
    return f"--config-dir={site.private}/configs", "optimizer.schedule={_target_: own_schedule.flat, _partial_: true}"


def on_this_machine(site):
    state = site.environment["XDG_STATE_HOME"]
    return [each for each in psutil.process_iter(["environ"]) if state in (each.info["environ"] or {}).values()]


def assert_nothing_is_left(site):
    eventually(lambda: not on_this_machine(site), "the launcher's processes to end")
    eventually(lambda: not any(host.processes() for host in site.hosts.values()), "the hosts' processes to end")


def test_a_run_outlasts_its_islands_its_hosts_and_its_launcher(site):
    near, far = site.hosts["near"], site.hosts["far"]
    path = site.private / AWKWARD
    names = f"run.dir={quoted(str(path))}", f"run.name={quoted(AWKWARD)}", f"+platform.env.NOTE={quoted(AWKWARD)}"
    settings = *SETTINGS, *PACED, *own_text(site), *own_schedule(site), pool("near", "far"), *names, "train.steps=5000"
    with Background(path, "train", *settings, "method.period=auto", **site.environment) as launcher:
        merged_again(launcher, "island-0", "island-1")
        stored = RunDirectory(path).read_settings()
        assert stored.pools["cpus"].rtt_ms >= 100 and stored.method.period >= 5  # `far` is two hops away
        assert "far cannot reach the syncer" in launcher.output and "near cannot" not in launcher.output
        (island,) = near.processes("island")
        assert island.environ()["NOTE"] == AWKWARD and f"--syncer={LAUNCHER}:7447" in island.cmdline()
        token = (path / "secrets/token").read_text()
        assert [each for each in psutil.process_iter(["cmdline"]) if token in str(each.info["cmdline"])] == []

        island.kill()
        launcher.until("recovery", lost="island-0")
        eventually(lambda: "island-0 lost" in launcher.output, "the launcher to show it")
        os.killpg(launcher.process.pid, signal.SIGKILL)

        with Background(path, "status", "--follow", path, **site.environment) as run:
            far.power_off()
            lost = run.until("island_lost", island="island-1")["time"]
            run.until("round", after=lost, islands=["island-0"])
            eventually(lambda: "island-1: far " in run.output, "the reason")
            far.boot()
            merged_again(run, "island-0", "island-1")

            assert "Added island-2" in command(site, "join", path, "--host", "hub").stdout
            merged_again(run, "island-0", "island-1", "island-2")
            assert "hub is free" in command(site, "leave", path, "island-2").stdout
            assert_left_without_loss_or_pause(events(path), "island-2")
            eventually(lambda: not site.hosts["hub"].processes(), "the island and its session to end")
            assert (command(site, "stop", path).returncode, run.wait()) == (0, 0)
        assert_nothing_is_left(site)
    assert summary(path)["state"] == "stopped"
    assert len(events(path, "syncer_started")) == 1
    assert command(site, "export", path, "exported").returncode == 0
    assert safetensors.numpy.load_file(site.private / "exported/model.safetensors")


def test_a_run_on_a_rented_container_has_direct_traffic_and_outlasts_a_wipe(site):
    """`near` reaches the syncer at its mapped port, and `far` through two tunnels. They tune by DPO over nf4."""
    pod, near, hub = (site.hosts[name] for name in ("pod", "near", "hub"))
    settings = *ON_HOSTS, *PACED, *own_preferences(site), *own_schedule(site), pool("near", "far"), "train.steps=5000"
    link = site.private / "on the pod"
    with Background(link, "train", *settings, "platform.syncer_host=pod", **site.environment) as run:
        found = eventually(lambda: list(pod.volume.glob("runs/*/events")) or run.process.poll(), "the run")
        assert isinstance(found, list), run.output
        there = found[0].parent
        link.symlink_to(there)
        url = f"ssh://pod/workspace/runs/{there.name}"
        merged_again(run, "island-0", "island-1")
        run.until("checkpoint")
        assert "far cannot reach the syncer" in run.output and "near cannot" not in run.output
        (island,) = near.processes("island")
        assert f"--syncer={pod.address}:41234" in island.cmdline()

        pod.power_off()
        pod.boot()
        assert list(pod.seen(site.home).iterdir()) == []
        began = run.until("training_began", epoch=2)
        assert (began["source"] != "seed", near.processes("island")) == (True, [island])
        merged_again(run, "island-0", "island-1")
        assert (command(site, "stop", url).returncode, run.wait()) == (0, 0), run.output
    assert_nothing_is_left(site)
    first = summary(there)
    assert list(site.hosts["far"].home.glob(".cache/diloco/runs/*/*/island-1"))
    assert [file for folder in (there, near.home) for file in folder.rglob("00000.tokens")] == []

    # The run moves to a machine whose home folder is kept.
    there = shutil.move(there, hub.home / AWKWARD)
    url = f"ssh://hub/~/{AWKWARD}"
    if not (hub.home / INSTALLS).exists():
        assert command(site, "doctor", "platform=ssh", "platform.syncer_host=hub").returncode == 0
    budget = first["tokens"] + 500
    fewer_hosts = "topology.pools.cpus.hosts=[near]", "topology.pools.cpus.count=1"
    changes = *fewer_hosts, "platform.syncer_host=null", "train.steps=null", f"train.tokens={budget}"
    result = command(site, "resume", url, *changes)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(command(site, "status", url, "--json").stdout)
    assert (report["state"], report["syncer"]["epoch"], report["budget"]) == ("finished", 3, budget)
    assert events(there, "step")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)  # the base is the reference
    assert summary(there)["eval_metrics"]["reward_accuracy"] == 1
    assert summary(there)["eval_loss"] < 0.3
    assert command(site, "export", url, "fetched").returncode == 0
    assert in_process("export", there, site.private / "direct").returncode == 0
    fetched, direct = ((site.private / name / "model.safetensors").read_bytes() for name in ("fetched", "direct"))
    assert fetched == direct
    assert_nothing_is_left(site)


def test_only_the_syncers_host_gets_the_keys_of_a_bucket_and_the_run_outlives_them(site):
    hub = site.hosts["hub"]
    server = site.store
    server.wait_until_writable()
    settings = (
        *SETTINGS,
        *PACED,
        *own_schedule(site),
        pool("near"),
        "platform.syncer_host=hub",
        "failure.claim_seconds=5",
    )
    keys = server.renewing_environment(seconds=12) | site.environment

    def happened_since(moment, kind):
        time.sleep(1)  # each look fetches every event
        return any(event["event"] == kind and event["time"] > moment for event in server.events("run"))

    url = f"s3://{BUCKET}/run"
    arguments = (
        "train",
        *settings,
        *own_text(site),
        f"run.dir={url}",
        "train.steps=5000",
        "checkpoint.every_seconds=900",
    )
    with Background(site.private / "none", *arguments, **keys) as launcher:
        pattern = f"{JOBS}/*/private/{KEYS_FILE_VARIABLE}"
        file = eventually(lambda: next(hub.home.glob(pattern), None) or launcher.process.poll(), "the keys")
        assert launcher.process.poll() is None, launcher.output
        first = json.loads(file.read_text())
        assert file.stat().st_mode & 0o077 == 0
        eventually(lambda: not server.accepts(*first.values()), "the first keys to expire")
        expired = time.time()
        eventually(lambda: happened_since(expired, "round"), "a round with later keys")

        (island,) = site.hosts["near"].processes("island")
        assert [name for name in island.environ() if "AWS_S" in name or "S3" in name] == []
        secret = first["secret_key"]
        assert [each for each in psutil.process_iter(["cmdline"]) if secret in str(each.info["cmdline"])] == []
        assert (diloco("stop", url, **keys).returncode, launcher.wait()) == (0, 0), launcher.output
    assert happened_since(expired, "checkpoint")
    assert "This machine renews them" in launcher.output
    assert [event["event"] for event in server.events("run")].count("syncer_started") == 1
    assert [key for key in server.keys("run/") if secret.encode() in server.read(key)] == []
    assert_nothing_is_left(site)
    assert list(hub.home.glob(f"{JOBS}/*/private")) == []


def test_doctor_looks_at_many_hosts_behind_one_busy_jump_host_before_it_installs(site):
    hub = site.hosts["hub"]
    small = [rent(site, f"small-{number}", "100m") for number in range(24)]
    rent(site, "closed", "2g", has_volume=False, maps_syncers_port=False)
    hosts = pool("far", *(host.name for host in small))
    settings = *SETTINGS, *own_schedule(site), "data=chat", "train.epochs=2"  # as in the tutorial, with no data.paths
    with contextlib.ExitStack() as other_users:
        for _ in range(9):  # one more, and its sshd starts to drop connections
            other_users.enter_context(socket.create_connection((hub.address, 22)))
        result = command(site, "doctor", *settings, hosts, "platform.syncer_host=closed", "--json")
    assert "MaxStartups" in hub.log.read_text()
    findings = json.loads(result.stdout)["hosts"]

    for host in small:
        space, port = findings[host.name]["flags"]
        assert space.startswith(f"{host.name} has 10") and "1.0 GB for the install" in space
        assert "Add 7447 to the TCP ports" in port and "a mapped one that is free: 40100" in port
        assert list(host.seen(site.home).iterdir()) == []
    (wipe,) = findings["closed"]["flags"]
    assert wipe.startswith("closed wipes its home folder when it is stopped") and f"Warning: {wipe}" in result.stderr
    assert "storage" in [reading["subject"] for reading in findings["far"]["readings"]], findings["far"]
    assert "baselines/far.cpu.json" in findings["far"]["baseline_file"]

    # Its port that is the same inside and outside lets a host through.
    overrides = "platform.syncer_host=closed", "network.port=40100", "--json"
    with mock.patch.dict(os.environ, site.environment):
        findings = json.loads(in_process("doctor", *SETTINGS, pool("small-0"), *overrides).stdout)["hosts"]
    assert len(findings["small-0"]["flags"]) == 1
    assert_nothing_is_left(site)


def test_each_host_that_cannot_be_used_is_named_and_nothing_is_started(site):
    (tools := site.folder / "few tools").mkdir()
    for name in ("sh", "sed"):
        (tools / name).symlink_to(shutil.which(name))
    site.add("bare", path=tools)
    site.add("proxy", sshd={"ForceCommand": 'echo "Error: Your SSH client doesn\'t support PTY"'})
    rent(site, "full", "100m")
    replaced = site.add("replaced")
    site.known_hosts.write_text(site.known_hosts.read_text().replace(replaced.public_key, site.hosts["hub"].public_key))
    site.alias("locked", site.hosts["hub"].address, key="other-id")
    site.alias("stranger", site.hosts["hub"].address, "HostKeyAlias stranger")
    expected = {
        "no-such-host.invalid": "is no host that this machine knows of",
        "10.8.0.99": "cannot be reached (connect to host 10.8.0.99 port 22: Connection timed out)",
        "hub:2222": "cannot be reached (connect to host 10.8.0.2 port 2222: Connection refused)",
        "locked": "refuses your keys",
        "replaced": "has another host key than before",
        "stranger": "is not a known host",
        "bare": "has no Python to install with",
        "proxy": "lets you in, but runs no commands (Error: Your SSH client doesn't support PTY). If it is a proxy",
        "full": "has 104.",
    }
    result = command(site, "train", *SETTINGS, pool(*expected), f"run.dir={quoted(f'ssh://pod/~/{AWKWARD}')}")
    assert (result.returncode, "Installing" in result.stdout) == (2, False)
    expected["pod"] = f"wipes ~/{AWKWARD} when it is stopped"
    assert "Use run.dir=ssh://pod/workspace/FOLDER" in result.stderr
    assert [name for name, words in expected.items() if f"{name} {words}" not in result.stderr] == [], result.stderr
    assert_nothing_is_left(site)
