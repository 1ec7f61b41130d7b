"""Wall clocks that disagree by an hour, and are stepped. The machine's own clock is never touched."""

import contextlib
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from diloco_cli import clock
from diloco_cli.errors import InputError
from diloco_cli.launch.local.syncer_processes import is_held
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.history.progress import Progress
from diloco_cli.store.leader_lease import LeaderLease, LeaderLeases, Leadership
from diloco_cli.worker.rendezvous import Rendezvous
from support.command import ENDLESS, NIMBLE, Background, diloco, events, summary
from support.specs import make_spec
from support.wall_clock import WallClock

HOUR = 3600
EITHER_WAY = pytest.mark.parametrize("skew", [-HOUR, HOUR])


@pytest.fixture(autouse=True)
def _own_run_time(monkeypatch):
    monkeypatch.setattr(clock, "offset", clock.offset)


def skewed(seconds):
    real = time.time
    return mock.patch("time.time", lambda: real() + seconds)


@EITHER_WAY
def test_a_lease_that_is_being_renewed_is_live_by_any_clock(tmp_path, skew, monkeypatch):
    clock.offset += skew
    # The lease has to outlast any stall of its holder, and the test waits for two renewals.
    monkeypatch.setattr("diloco_cli.store.leader_lease._RENEWALS_PER_LEASE", 600)
    with Leadership(LeaderLeases(tmp_path), "", claim_seconds=60, stall_seconds=600) as holder:
        assert is_held(LeaderLeases(tmp_path))
        with pytest.raises(InputError, match="is live"):
            Leadership(LeaderLeases(tmp_path), "", claim_seconds=2, stall_seconds=600)
        holder.confirm()


@EITHER_WAY
def test_a_lease_lapses_after_its_length_whenever_it_says_that_it_was_renewed(tmp_path, skew):
    renewed = time.time() + skew
    leases = LeaderLeases(tmp_path)
    leases.create(LeaderLease(1, host=f"not {socket.gethostname()}", renewed=renewed, expires=renewed + 0.3))
    began = time.monotonic()
    assert not is_held(leases)
    assert 0.29 < time.monotonic() - began < HOUR / 10
    with Leadership(leases, "", claim_seconds=2, stall_seconds=600) as successor:
        assert (successor.epoch, leases.current().renewed > renewed) == (2, True)


def test_incarnations_grow_when_the_clock_goes_back_and_old_events_are_deleted(tmp_path):
    incarnations = []
    for skew in 0, -15, -HOUR:
        with skewed(skew), EventWriter(tmp_path, "island-1") as writer:
            incarnations.append(writer.incarnation)
        for older in sorted(tmp_path.iterdir())[:-1]:
            older.unlink()
    assert incarnations[0] < incarnations[1] < incarnations[2]


@pytest.mark.parametrize(("skew", "lag"), [(0, 0), (-HOUR, 1), (10, 1), (HOUR, 1)])
def test_a_follower_keeps_its_wall_clock_only_if_that_agrees_with_the_run(skew, lag, monkeypatch):
    true_time = 1e9
    monkeypatch.setattr(clock, "time", SimpleNamespace(time=lambda: true_time + skew, monotonic=lambda: 500.0))
    clock.start_from(true_time - 1)
    clock.catch_up(true_time - 100)
    assert true_time - clock.now() == lag


@EITHER_WAY
def test_hosts_whose_clocks_disagree_form_their_island(tmp_path, skew):
    spec = make_spec("topology.hosts=2", "failure.heartbeat_seconds=300", "failure.startup_seconds=20")
    clock.offset += skew  # which each host writes into its note, and which the other's wall clock does not show
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        hosts = [stack.enter_context(Rendezvous(RunDirectory(tmp_path), spec, spec.islands[0], n)) for n in (0, 1)]
        assert [len(members) for members in threads.map(Rendezvous.gather, hosts)] == [2, 2]


def test_steps_that_come_out_of_order_take_no_negative_time():
    progress = Progress.of(make_spec("topology.count=1"))
    for step, when in enumerate([HOUR, HOUR + 1, 2], 1):
        progress.add({"event": "step", "time": when, "island": "island-0", "step": step, "tokens": 8, "seconds": 1})
    assert progress.training_seconds == 2


def merged_anew(job, *names):
    job.skip_history()
    job.seen.clear()
    job.until("round", where=lambda event: set(names) <= set(event["islands"]))


@pytest.mark.slow
def test_a_local_run_outlasts_steps_of_the_clock_and_resumes_an_hour_earlier(tmp_path):
    wall, path = WallClock(tmp_path / "skew", 0), tmp_path / "run"
    with Background.train(path, *ENDLESS, *NIMBLE, **wall.environment) as job:
        job.until("checkpoint")
        for skew, victim in (HOUR, "syncer"), (-15, "island-1"):
            wall.step_to(skew)
            starts = events(path, "syncer_started" if victim == "syncer" else "island_started")
            pid = [start["pid"] for start in starts if start.get("island", "syncer") == victim][-1]
            os.kill(pid, signal.SIGKILL)
            job.until("recovery", lost=victim)
    wall.step_to(-HOUR)
    with Background(path, "resume", path, **wall.environment) as job:
        job.until("training_began", epoch=3)
        merged_anew(job, "island-0", "island-1")
        assert json.loads(diloco("status", path, "--json").stdout)["state"] == "running"
        assert diloco("stop", path).returncode == 0
        assert job.wait() == 0
    assert "Waiting 3 s, to be sure that the syncer of epoch 2 is gone." in job.output
    assert [event["epoch"] for event in events(path, "training_began")] == [1, 2, 3]
    assert not events(path, "process_stuck")
    assert 0 < summary(path)["training_seconds"] < HOUR / 4
    assert summary(path)["goodput"] > 0.05


@pytest.mark.slow
def test_processes_by_hand_with_a_clock_each_have_one_leader_and_one_order_of_events(tmp_path):
    path = tmp_path / "run"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    network = "network.host=127.0.0.1", f"network.port={port}", "topology.syncer_shards=2"
    assert diloco("train", "platform=manual", *ENDLESS, *NIMBLE, *network, f"run.dir={path}").returncode == 0
    remote = f"--syncer=127.0.0.1:{port}", f"--secrets={path}/secrets", f"--scratch={tmp_path}/scratch"
    commands = {
        "syncer": ("syncer", path),
        "shard-0": ("syncer", path, "--shard=0"),
        "shard-1": ("syncer", path, "--shard=1"),
        "island-0": ("island", path, "--name=island-0"),
        "island-1": ("island", "--name=island-1", *remote),
    }
    skews = dict(zip(commands, [-HOUR, HOUR, -HOUR, HOUR, HOUR], strict=True))
    walls = {name: WallClock(tmp_path / name, skew) for name, skew in skews.items()}
    with contextlib.ExitStack() as stack:

        def start(name):
            return stack.enter_context(Background(path, *commands[name], **walls[name].environment))

        jobs = {name: start(name) for name in commands}
        merged_anew(jobs["syncer"], "island-0", "island-1")
        refused = diloco("resume", path, **walls["island-0"].environment)
        assert (refused.returncode, "is live" in refused.stderr) == (2, True)
        for name in "island-0", "island-1", "shard-0":
            walls[name].step_to(-HOUR)
        for name, back in ("island-0", "recovery"), ("shard-0", "training_began"), ("syncer", "training_began"):
            jobs[name].kill_everything()
            jobs["island-1"].skip_history()
            jobs["island-1"].seen.clear()
            jobs[name] = start(name)
            jobs["island-1"].until(back)
            merged_anew(jobs["island-1"], "island-0", "island-1")
        assert diloco("stop", path, **walls["island-0"].environment).returncode == 0
        assert {name: job.wait() for name, job in jobs.items()} == dict.fromkeys(commands, 0)
    assert summary(path)["state"] == "stopped"
    assert len(events(path, "syncer_started")) == 2
    times = [event["time"] for event in events(path)]
    assert max(times) - min(times) < HOUR / 4
    assert summary(path)["goodput"] > 0.05
