"""`platform=virtual`, through the command."""

import json
import signal

import pytest

from diloco_cli.store.directory import RunDirectory
from support.command import QUICK, Background, diloco, events, in_process, summary, train

pytestmark = pytest.mark.slow

VIRTUAL = *QUICK, "platform=virtual", "simulate.step_seconds=10", "checkpoint.every_seconds=300"
FAULTS = (
    "[{kind:kill,target:island-1,at_step:40},{kind:kill,target:syncer,at_step:50},{kind:cut,target:island,at_step:9}]"
)
# Virtual steps cannot be paced, so it takes this many for a run to outlast a stall of the test that is to stop it.
STREAMING = *QUICK, "method=streaming", "train.steps=300", "compression=sparse"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Twenty virtual minutes, with faults, a slow island, a long link and the sparse codec."""
    path, uneven = (
        tmp_path_factory.mktemp("virtual") / "run",
        ("platform.slowdowns=[1,1.2]", "topology.link_rtt_ms=900"),
    )
    train(
        path, *VIRTUAL, *uneven, "compression=sparse", "train.steps=100", f"chaos.faults={FAULTS}", "chaos.seconds=25"
    )
    return path


def test_it_trains_through_faults_in_virtual_time(run):
    result, steps = summary(run), events(run, "step")
    assert (result["state"], result["eval_loss"] < 3.6, result["training_seconds"] > 1000) == ("finished", True, True)
    assert {each["lost"] for each in events(run, "recovery")} >= {"island-1", "syncer"}
    assert events(run, "island_restored")[0]["moments"] == "island-1"
    assert not events(run, "anchor_mismatch")
    seconds = [[step["seconds"] for step in steps if step["island"] == f"island-{n}"][:30] for n in (0, 1)]
    assert list(map(sum, seconds)) == pytest.approx([300, 360], rel=0.02)
    assert 0 < result["bytes_up"] < result["bytes_down"]


def test_its_directory_is_an_ordinary_one(run):
    assert json.loads(in_process("status", run, "--json").stdout)["state"] == "finished"
    assert json.loads(in_process("eval", run, "--json").stdout)["loss"] == pytest.approx(summary(run)["eval_loss"])
    assert in_process("report", run).returncode == 0
    assert "Loss against bytes sent" in (run / "report.html").read_text()
    for command, cause in [
        (("join", run), "no island can join"),
        (("resume", run, "platform=local"), "two clocks"),
        (("train", "platform=virtual", "platform.accelerator=cpu-2"), "must be one device"),
        (("train", "platform=virtual", "method=data_parallel", "chaos=storm"), "injects no faults"),
    ]:
        assert cause in in_process(*command).stderr


def test_it_is_replayed(run):
    replayed = diloco("replay", run)
    assert summary(run / "replay")["model_hash"] == summary(run)["model_hash"], replayed.stdout


def test_streaming_gives_the_bits_of_real_processes_even_when_it_is_stopped_and_resumed(tmp_path):
    real = train(tmp_path / "real", *STREAMING)
    slowly = "platform=virtual", "checkpoint.every_seconds=0", "simulate.step_seconds=1"
    with Background.train(run := tmp_path / "virtual", *STREAMING, *slowly) as live:
        live.until("checkpoint")
        live.process.send_signal(signal.SIGINT)
        assert live.wait() == 128 + signal.SIGINT
    assert summary(run)["tokens"] < real["tokens"]
    assert diloco("resume", run, "checkpoint.every_seconds=999").returncode == 0
    assert (summary(run)["model_hash"], summary(run)["eval_loss"]) == (real["model_hash"], real["eval_loss"])


def test_a_sweep_sets_data_parallel_beside_islands(tmp_path):
    job = *(each for each in VIRTUAL if not each.startswith("wandb")), "train.steps=20", f"hydra.sweep.dir={tmp_path}"
    assert diloco("train", "-m", *job, "method=decoupled,data_parallel").returncode == 0
    assert summary(tmp_path / "1")["training_seconds"] == pytest.approx(200)
    assert summary(tmp_path / "1")["eval_loss"] == pytest.approx(summary(tmp_path / "0")["eval_loss"], rel=0.1)
    assert all(list((tmp_path / name / "wandb").glob("offline-run-*")) for name in "01")
    assert not events(tmp_path / "1", "warning")
    assert in_process("report", tmp_path).returncode == 0


@pytest.mark.parametrize("method", ["decoupled", "diloco", "data_parallel"])
def test_one_epoch_trains_every_sequence_and_counts_the_repeats(method, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(2200))))
    job = [setting for setting in QUICK if not setting.startswith("method.")]
    job += "platform=virtual", f"method={method}", "data=text", f"data.paths={text}", "data.block_size=1"
    uneven = ["platform.slowdowns=[1,3]", "chaos.faults=[{kind:kill,target:island-0,at_step:9}]"]
    result = train(run := tmp_path / "run", *job, "train.epochs=1", *uneven * (method != "data_parallel"))
    sequences = RunDirectory(run).read_spec().data.epoch_tokens // 32
    trained = [position for step in events(run, "step") for position in step["blocks"]]
    assert set(trained) >= set(range(sequences))
    assert result["repeated_tokens"] == 32 * (len(trained) - sequences)
    assert sequences <= result["tokens"] // 32 < sequences + 2 * 4
