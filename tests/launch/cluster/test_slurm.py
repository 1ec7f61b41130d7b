"""`platform=slurm` on a real Slurm of one node."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from diloco_cli.cli.config.overrides import quoted
from diloco_cli.launch.cluster import scheduler_of
from diloco_cli.launch.cluster.scheduler import Role
from support.command import AWKWARD, DILOCO, QUICK, Background, diloco, events, eventually, in_process, summary
from support.leaving import assert_left_without_loss_or_pause
from support.specs import MICRO, make_spec

pytestmark = pytest.mark.cluster
ON_SLURM = *QUICK, "platform=slurm", "platform.confirm=false"


def queue():
    return subprocess.run(["squeue", "-h", "-o", "%j"], capture_output=True, text=True, check=True).stdout.split()


def test_a_run_trains_to_its_end_after_one_island_leaves_and_a_killed_one_comes_back(slurm, tmp_path):
    """With a quorum of two, the run cannot end without the island."""
    path = tmp_path / f"{AWKWARD} 100%j"
    overrides = "train.steps=100", "train.min_step_seconds=0.1", "failure.quorum=2", "failure.max_unsynced_periods=4"
    overrides += ("topology.count=3",)
    result = diloco(
        "train", *ON_SLURM, *overrides, f"run.dir={quoted(str(path))}", f"platform.env.NOTE={quoted(AWKWARD)}"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(queue()) == 4

    with Background(path, "status", "--follow", path) as run:
        run.until("round", where=lambda event: len(event["islands"]) == 3)
        assert in_process("leave", path, "island-2").stdout.endswith("its nodes are released.\n")
        assert_left_without_loss_or_pause(events(path), "island-2")
        assert "needs failure.quorum=2" in in_process("leave", path, "island-1").stderr
        assert len(queue()) == 3

        victim, survivor = psutil.Process(run.pid("island-1")), run.pid("island-0")
        assert victim.environ()["NOTE"] == AWKWARD
        for process in [victim, *victim.children()]:
            process.kill()
        run.until("step", after=run.until("island_lost")["time"], island="island-0")
        assert run.until("recovery")["by"] == "island-1"
        assert run.wait() == 0
        assert run.pid("island-0") == survivor
    assert "island-1 recovered in" in run.output
    eventually(lambda: not queue(), "every job to end")
    assert summary(path)["state"] == "finished"
    assert sorted(log.name for log in path.glob("logs/*")) == [*(f"island-{i}.log" for i in range(3)), "syncer.log"]


def test_a_cap_ends_every_job_with_no_launcher_there(slurm, tmp_path):
    job = *ON_SLURM, "platform.options=[--hold]", "train.max_hours=0.001", f"run.dir={tmp_path}"
    assert diloco("train", *job).returncode == 0
    eventually(lambda: not queue(), "every job to end")
    assert summary(tmp_path)["reason"] == "it has reached train.max_hours=0.001"


def test_each_shard_is_a_job_that_comes_back_when_it_is_killed(slurm, tmp_path):
    settings = "topology.count=1", "topology.syncer_shards=2", "train.steps=150", "train.min_step_seconds=0.1"
    assert diloco("train", *ON_SLURM, *settings, f"run.dir={tmp_path / 'run'}").returncode == 0
    assert sorted(name.split("-", 2)[2] for name in queue()) == ["island-0", "shard-0", "shard-1", "syncer"]
    with Background(tmp_path / "run", "status", "--follow", tmp_path / "run") as run:
        run.until("round")
        psutil.Process(run.until("shard_started", shard="shard-1")["pid"]).kill()
        run.until("recovery", lost="shard-1")
        assert run.wait() == 0
    eventually(lambda: not queue(), "every job to end")
    assert summary(run.directory)["model_hash"]


def test_a_queued_run_says_why_and_can_be_joined_stopped_and_resumed(slurm, tmp_path):
    def reasons():
        return [each["scheduler"] for each in json.loads(diloco("status", tmp_path, "--json").stdout)["islands"]]

    wrong = diloco(
        "train", *ON_SLURM, f"run.dir={tmp_path}", "platform.syncer_partition=all", "platform.partition=absent"
    )
    assert (wrong.returncode, "partition" in wrong.stderr, queue(), list(tmp_path.iterdir())) == (1, True, [], [])

    assert diloco("train", *ON_SLURM, f"run.dir={tmp_path}", "platform.options=[--hold]").returncode == 0
    assert diloco("join", tmp_path).returncode == 0
    assert reasons() == ["pending (JobHeldUser)"] * 3
    assert "is live" in diloco("resume", tmp_path).stderr
    assert diloco("stop", tmp_path).stdout.startswith("Stopped")
    assert queue() == []
    assert diloco("resume", tmp_path, "topology.count=1").returncode == 0
    assert len(queue()) == 2
    # A stop that finds no syncer ends the run itself, which it cannot if one then takes the leader lease after all.
    resumed = events(tmp_path, "launched")[-1]["time"]
    eventually(lambda: any(event["time"] > resumed for event in events(tmp_path, "syncer_started")), "the syncer")

    settings = Path(os.environ["SLURM_CONF"]).read_text() + "SlurmctldPort=6816\nMessageTimeout=1\n"
    (tmp_path / "closed_port.conf").write_text(settings)
    unanswered = diloco("stop", tmp_path, SLURM_CONF=str(tmp_path / "closed_port.conf"))
    assert (unanswered.returncode, summary(tmp_path)["state"]) == (1, "stopped")
    assert unanswered.stderr.endswith(f"billed: syncer, island-0.\nTo try again: diloco stop {tmp_path}\n")
    assert (in_process("stop", tmp_path).returncode, queue()) == (0, [])
    assert [event["state"] for event in events(tmp_path, "run_end")] == ["stopped"] * 2


def test_jobs_are_found_in_a_hidden_partition_and_despite_the_users_filters(slurm, tmp_path, monkeypatch):
    for tool in ("sbatch", "squeue", "scancel"):  # nothing is hidden from root
        as_nobody = f'setpriv --reuid=nobody --regid=nogroup --clear-groups {shutil.which(tool)} "$@"'
        (tmp_path / tool).write_text(f"#!/bin/sh\ncd / && exec {as_nobody}\n")
        (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    spec = make_spec(*ON_SLURM, f"run.dir={tmp_path}", "platform.partition=hidden", "platform.options=[--hold]")
    scheduler = scheduler_of(spec)
    scheduler.submit([Role(spec, island) for island in spec.islands])
    assert queue() == []

    monkeypatch.setenv("SQUEUE_PARTITION", "all")
    monkeypatch.setenv("SCANCEL_PARTITION", "all")
    scheduler.withdraw_island("island-0")
    assert {role: job.is_active for role, job in scheduler.report().items()} == {"island-0": False, "island-1": True}
    scheduler.withdraw()
    assert not scheduler.report()["island-1"].is_active


def test_a_job_requeues_itself_when_its_time_is_nearly_up(slurm, tmp_path):
    def syncers_job(*fields):
        jobs = subprocess.check_output(["squeue", "-h", "-O", ",".join(["name:99", *fields])], text=True).splitlines()
        return next(job for job in jobs if "-syncer" in job).split()[1:]

    overrides = "topology.count=1", "platform.options=[--hold]", "failure.max_restarts=0"
    assert diloco("train", *ON_SLURM, *overrides, f"run.dir={tmp_path}").returncode == 0
    eventually(lambda: events(tmp_path, "syncer_started"), "the syncer")
    subprocess.run(["scancel", "--batch", "--signal=USR1", *syncers_job("jobid")], check=True)
    eventually(lambda: syncers_job("state", "restartcnt") == ["PENDING", "1"], "the job to be queued again")
    assert diloco("stop", tmp_path).returncode == 0


def test_a_sweep_asks_once_and_submits_one_point_at_a_time(slurm, tmp_path):
    job = *MICRO, "method=data_parallel", "topology.count=1", "eval.count=1", "wandb.mode=disabled", "train.steps=5"
    command = [DILOCO, "train", "-m", *job, "platform=slurm", "seed=1,2", f"run.dir={tmp_path}"]
    result = subprocess.run(command, input="y\n", env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("[y/N]")) == (0, 1), result.stdout + result.stderr
    assert events(tmp_path / "0", "run_end")[0]["time"] < events(tmp_path / "1", "launched")[0]["time"]
    assert (tmp_path / "results.csv").read_text().count(",finished,") == 2
