"""Islands of several hosts, and the data-parallel baseline, which is one of those."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from diloco_cli import api
from support.command import ENDLESS, NIMBLE, QUICK, Background, diloco, edited_copy, events, status, summary, train

pytestmark = pytest.mark.slow

DATA_PARALLEL = *(each for each in QUICK if not each.startswith("method.")), "method=data_parallel", "train.steps=60"


def listening(run):
    connections = []
    for process in run.processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # a fault may strike meanwhile
            connections += process.net_connections()
    return {each.laddr.ip.removeprefix("::ffff:") for each in connections if each.status == psutil.CONN_LISTEN}


def test_an_island_that_loses_a_host_comes_back_smaller_and_grows_again(tmp_path):
    chaos = "chaos.faults=[{kind:lose_host,target:island-1,host:0,at_step:12,seconds:9999}]"
    overrides = *ENDLESS, *NIMBLE, "topology.hosts=2", "failure.shrink_seconds=12", "failure.max_restarts=1", chaos
    overrides += ("failure.quorum=2",)
    with Background.train(tmp_path / "run", *overrides) as run:
        run.until("step", island="island-0")
        survivors = status(run)["islands"][0]["pids"]
        assert (len(set(survivors)), listening(run)) == (2, {"127.0.0.1"})

        injected = run.until("chaos")["time"]
        small = run.until("island_started", after=injected)
        assert (small["island"], small["batch_size"], small["mesh"]["fsdp"]) == ("island-1", 2, 1)
        assert run.until("island_restored", after=injected)["island"] == "island-1"
        round = run.until("round", after=small["time"], islands=["island-0", "island-1"])
        assert round["weights"][1] / round["weights"][0] == pytest.approx(round["steps"][1] / round["steps"][0] / 4)

        with Background(run.directory, "island", run.directory, "--name=island-1", "--host=0") as returned:
            whole = run.until("island_started", after=small["time"], missing_hosts=0)
            assert (whole["batch_size"], whole["pids"][0]) == (4, returned.process.pid)
            run.until("round", after=whole["time"], islands=["island-0", "island-1"])
            assert status(run)["islands"][0]["pids"] == survivors
            assert diloco("stop", run.directory).returncode == run.wait() == 0
        run.assert_nothing_is_left()
    assert events(run.directory, "anchor_mismatch") == []


def test_two_hosts_train_as_one_does_through_a_stop_and_a_resume(tmp_path):
    job = *QUICK, "method=streaming", "topology.count=1", "topology.devices=2", "train.steps=30"
    alone = train(tmp_path / "alone", *job)
    with Background.train(tmp_path / "run", *job, "topology.hosts=2", "train.min_step_seconds=0.2") as run:
        run.until("round")
        run.process.terminate()
        assert run.wait() == 143
    assert diloco("resume", run.directory, "train.min_step_seconds=0").returncode == 0
    assert events(run.directory, "training_began")[-1]["source"] == "cut"
    assert summary(run.directory)["model_hash"] == alone["model_hash"]


def test_a_save_that_fails_only_on_the_second_host_fails_that_checkpoint(tmp_path):
    line = "    in_chunks = "
    fault = '    if jax.process_index() and "-0000001/" in path:\n        raise OSError("its disk is gone")\n'
    environment = edited_copy(tmp_path, ("diloco_cli/store/checkpointing/orbax_folders.py", line, fault + line))
    job = *DATA_PARALLEL, "train.min_step_seconds=0.05", "checkpoint.every_seconds=1", "failure.progress_seconds=20"
    run = tmp_path / "run"
    assert train(run, *job, **environment)["state"] == "finished"
    (failed,) = events(run, "checkpoint_failed")
    assert failed["name"] not in [each["name"] for each in events(run, "checkpoint")]
    assert not (run / "checkpoints" / failed["name"] / "manifest.json").exists()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    path = tmp_path_factory.mktemp("undisturbed") / "run"
    train(path, *DATA_PARALLEL, "topology.count=1", "topology.devices=2", "mesh=replicated", "train.batch_size=8")
    return path


def test_data_parallel_has_no_syncer_and_moves_no_fragments(undisturbed):
    result = summary(undisturbed)
    assert (result["state"], result["tokens"], result["bytes_up"]) == ("finished", 60 * 8 * 32, 0)
    assert events(undisturbed, "round") == events(undisturbed, "syncer_started") == []
    assert result["eval_loss"] < 3.3
    assert 0 < result["goodput"] <= 1
    saved = api.parameters(undisturbed)
    assert sum(tensor.size for tensor in saved.values()) == result["parameters"]
    assert "no island can join" in diloco("join", undisturbed).stderr


def test_data_parallel_restarts_whole_from_its_checkpoint_and_ends_with_the_same_bits(undisturbed, tmp_path):
    overrides = *DATA_PARALLEL, "train.min_step_seconds=0.1", "checkpoint.every_seconds=1", "failure.claim_seconds=2"
    with Background.train(tmp_path / "run", *overrides) as run:
        first = run.until("island_started")["pids"]
        run.until("step", after=run.until("checkpoint")["time"])
        injected = time.time()
        os.kill(first[1], signal.SIGKILL)
        assert run.wait() == 0
        run.assert_nothing_is_left()
    assert "host 1 of island-0 was ended by signal 9" in run.output
    assert not set(first) & set(run.until("island_started", after=injected)["pids"])
    assert run.until("training_began", after=injected)["round"] > 0
    for key in ("model_hash", "tokens"):
        assert summary(run.directory)[key] == summary(undisturbed)[key]
