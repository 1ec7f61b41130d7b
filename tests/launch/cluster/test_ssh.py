"""Three machines with a real sshd and nothing installed, 50 ms from each other and from the launcher."""

import contextlib
import json
import os
import shutil
import signal

import psutil
import pytest
import safetensors.numpy

from diloco_cli.cli.config.overrides import quoted
from diloco_cli.store.directory import RunDirectory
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
from support.s3 import BUCKET, S3Server
from support.specs import MICRO
from support.ssh_hosts import LAUNCHER, Site

pytestmark = pytest.mark.cluster
SETTINGS = "platform=ssh", "topology=fleet", *MICRO, *NIMBLE, *SHORT_CYCLE, "wandb.mode=disabled", "eval.count=1"
PACED = "train.min_step_seconds=0.1", "failure.heartbeat_seconds=6"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not os.environ.get("DILOCO_TEST_CLUSTERS"):
        pytest.skip("needs the network namespace of `just test-clusters`")
    with Site(tmp_path_factory.mktemp("ssh")) as site:
        site.add("hub")
        site.add("near")
        site.add("far", "ProxyJump hub")
        hub, near, far = (host.address for host in site.hosts.values())
        # Islands take nothing but SSH, and `far` only from its jump host. It cannot open any connection itself.
        site.switch.is_blocked = lambda source, destination, port: (
            source == far or (destination in (near, far) and port != 22) or (destination == far and source != hub)
        )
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
    settings = *SETTINGS, *PACED, *own_text(site), pool("near", "far"), *names, "train.steps=5000"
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
            assert (command(site, "stop", path).returncode, run.wait()) == (0, 0)
        assert_nothing_is_left(site)
    assert summary(path)["state"] == "stopped"
    assert len(events(path, "syncer_started")) == 1
    assert command(site, "export", path, "exported").returncode == 0
    assert safetensors.numpy.load_file(site.private / "exported/model.safetensors")


def test_a_syncer_on_a_host_keeps_the_run_there(site):
    """Its island reaches it through two tunnels, and trains with a plug-in that only this machine has."""
    hub, url = site.hosts["hub"], f"ssh://hub/~/runs/{AWKWARD}"
    saved(site.private, "def flat(done):\n    return 1.0\n", "configs/own_schedule.py")
    plug_in = "--config-dir=configs", "optimizer.schedule={_target_: own_schedule.flat, _partial_: true}"
    settings = *SETTINGS, *own_text(site), pool("far"), *plug_in, f"run.dir={quoted(url)}", "train.steps=20"
    result = command(site, "train", *settings)
    assert (result.returncode, "uses a tunnel" in result.stdout) == (0, True), result.stdout + result.stderr
    assert_nothing_is_left(site)
    first = summary(there := hub.home / "runs" / AWKWARD)
    assert list(site.hosts["far"].home.glob(".cache/diloco/runs/*/*/island-0"))
    assert [file for name in ("hub", "far") for file in site.hosts[name].home.rglob("00000.tokens")] == []

    result = command(site, "resume", url, f"train.tokens={2 * first['tokens']}")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(command(site, "status", url, "--json").stdout)
    assert (report["state"], report["syncer"]["epoch"], report["budget"]) == ("finished", 2, 2 * first["tokens"])
    assert command(site, "export", url, "fetched").returncode == 0
    assert in_process("export", there, site.private / "direct").returncode == 0
    fetched, direct = ((site.private / name / "model.safetensors").read_bytes() for name in ("fetched", "direct"))
    assert fetched == direct
    assert_nothing_is_left(site)

    doctor = json.loads(command(site, "doctor", *SETTINGS[:2], pool("far", "hub:2222"), "--json").stdout)
    assert "storage" in [each["subject"] for each in doctor["hosts"]["far"]["readings"]]
    assert "baselines/far.cpu.json" in doctor["hosts"]["far"]["baseline_file"]
    assert "hub:2222 cannot be reached" in doctor["hosts"]["hub:2222"]["flags"][0]


def test_only_the_syncers_host_gets_the_keys_of_a_bucket(site, tmp_path):
    with S3Server(tmp_path, LAUNCHER) as server:
        settings = *SETTINGS, pool("near"), "platform.syncer_host=hub", "failure.claim_seconds=5", "train.steps=20"
        keys = server.environment | site.environment
        refused = diloco("train", *settings, "run.dir=s3://absent/run", **keys)
        assert (refused.returncode, "the bucket s3://absent does not exist" in refused.stderr) == (2, True)
        assert_nothing_is_left(site)

        with Background(site.private / "none", "train", *settings, f"run.dir=s3://{BUCKET}/run", **keys) as launcher:
            found = eventually(lambda: site.hosts["near"].processes("island") or launcher.process.poll(), "the island")
            assert found != 1 and "AWS_SECRET_ACCESS_KEY" not in found[0].environ(), launcher.output
            assert launcher.wait() == 0, launcher.output
        assert "Sending AWS_ACCESS_KEY_ID, " in launcher.output
        assert json.loads(server.read("run/summary.json"))["state"] == "finished"
    assert_nothing_is_left(site)


def test_each_host_that_cannot_be_used_is_named_and_nothing_is_started(site):
    (tools := site.folder / "few tools").mkdir()
    for name in ("sh", "sed"):
        (tools / name).symlink_to(shutil.which(name))
    site.add("bare", path=tools)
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
    }
    result = command(site, "train", *SETTINGS, pool(*expected), "run.dir=refused")
    assert result.returncode == 2
    assert [name for name, words in expected.items() if f"{name} {words}" not in result.stderr] == [], result.stderr
    assert not (site.private / "refused").exists()
    assert_nothing_is_left(site)
