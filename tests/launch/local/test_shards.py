"""A syncer of several processes, and islands that rejoin, through the real command."""

import os
import signal
import time

import pytest

from support.command import ENDLESS, NIMBLE, QUICK, Background, diloco, events, merged_again, status, summary, train

pytestmark = pytest.mark.slow

STREAMING = *QUICK, "method=streaming", "train.steps=36"
TWO_HOSTS = "topology.devices=2", "topology.hosts=2"
BOTH = "island-0", "island-1"


def shards(count):
    return f"topology.syncer_shards={count}"


def test_any_number_of_shards_gives_one_model_and_a_resume_may_change_it(tmp_path):
    (digest,) = {train(tmp_path / str(count), *STREAMING, shards(count))["model_hash"] for count in (1, 2, 3)}
    with Background.train(tmp_path / "run", *STREAMING, shards(3), "train.min_step_seconds=0.5") as run:
        run.until("round", round=3)
        assert diloco("stop", run.directory).returncode == 0
        run.assert_nothing_is_left()
    assert diloco("resume", run.directory, shards(2), "train.min_step_seconds=0").returncode == 0
    assert events(run.directory, "training_began")[-1]["source"] == "cut"
    assert summary(run.directory)["model_hash"] == digest
    assert not (run.directory / "anchors").exists()


def test_islands_keep_stepping_through_a_lost_shard_and_a_lost_coordinator_and_the_run_replays(tmp_path):
    with Background.train(tmp_path / "run", *ENDLESS, *NIMBLE, shards(3), "failure.heartbeat_seconds=6") as run:
        run.until("checkpoint")
        syncer = status(run)["syncer"]
        pids = [each["pid"] for each in syncer["shards"]]
        assert len({syncer["pid"], *pids} - {None}) == 4
        for victim, name, fault in (
            (pids[1], "shard-1", signal.SIGKILL),
            (syncer["pid"], "syncer", signal.SIGKILL),
            (pids[2], "shard-2", signal.SIGSTOP),
        ):
            struck = time.time()
            os.kill(victim, fault)
            run.until("recovery", after=struck, lost=name)
            merged_again(run, *BOTH)
        assert [each["pid"] in pids for each in status(run)["syncer"]["shards"]] == [True, False, False]
        assert diloco("stop", run.directory).returncode == 0
        run.assert_nothing_is_left()
    assert {event["source"] for event in events(run.directory, "training_began")[1:]} == {"islands"}
    assert len(events(run.directory, "island_started")) == 2
    assert not [
        each for each in events(run.directory, "waiting") if "an update" in each["reason"] or "lease" in each["reason"]
    ]
    assert diloco("replay", run.directory).returncode == 0
    assert summary(run.directory / "replay")["model_hash"] == summary(run.directory)["model_hash"]


def test_each_host_moves_its_own_rows_and_a_restart_in_place_takes_only_updates(tmp_path):
    long_cycle = "method.period=120", "method.fragments=6"
    with Background.train(
        tmp_path / "run", *ENDLESS, *TWO_HOSTS, *long_cycle, shards(3), "topology.link_rtt_ms=2"
    ) as run:
        run.until("round", round=6)
        struck = time.time()
        os.kill(run.pid("island-1"), signal.SIGKILL)
        fetched = run.until("island_joined", after=struck, island="island-1")["fetched"]
        assert fetched["disk"] >= 5  # a host may have been killed halfway through writing one
        assert fetched["copies"] <= 1
        merged_again(run, *BOTH)
        assert diloco("stop", run.directory).returncode == 0
    assert not events(run.directory, "anchor_mismatch")
    assert summary(run.directory)["model_hash"]
