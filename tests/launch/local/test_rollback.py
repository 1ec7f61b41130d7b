"""Real runs that diverge, and go back by themselves. `just bench divergence` compares their losses."""

import pytest

from diloco_cli.store.directory import RunDirectory
from support.command import QUICK, diloco, events, in_process, summary, train
from support.divergence import poisoned, spiked
from support.wandb_files import read_offline_run

pytestmark = pytest.mark.slow

JOB = *QUICK, "train.steps=300", "checkpoint.milestone_tokens=8000"


def test_poisoned_data_is_skipped_and_the_run_replays(tmp_path):
    data = poisoned(tmp_path / "ids.bin", JOB, range(1400, 1900))
    in_step = "train.min_step_seconds=0.06"  # an island that met the noise alone would be taken for faulty
    # Islands that are some steps apart meet the noise one by one, and a checkpoint from that time may pass for good.
    saved_well_before = "checkpoint.milestone_tokens=32000", "checkpoint.every_seconds=999"
    job = *QUICK, "train.steps=300", *data, in_step, *saved_well_before
    result = train(run := tmp_path / "run", *job, "wandb.mode=offline", "failure.max_restarts=0")
    (rollback,) = events(run, "rollback")
    assert (result["state"], result["rollbacks"], 0 < rollback["tokens"] <= 1400 * 32) == ("finished", 1, True)
    assert max(step["loss"] for step in events(run, "step")[-200:]) < 4
    assert in_process("report", run).returncode == 0
    assert "the run goes back to checkpoint" in (run / "report.html").read_text()
    # An island that misses rounds on a busy machine loses work, which has an alert of its own.
    alerts = [alert for alert in read_offline_run(run).alerts if alert != "The run is losing work"]
    assert alerts == ["The run is rolled back"]
    assert diloco("replay", run).returncode == 0
    assert summary(run / "replay")["model_hash"] == result["model_hash"]


@pytest.mark.parametrize("method", ["streaming", "data_parallel"])
def test_a_spike_in_the_rate_is_not_repeated(method, tmp_path):
    job = [each for each in JOB if method == "streaming" or not each.startswith("method.")]
    platform = "platform=virtual" if method == "streaming" else "topology.count=1"
    result = train(
        run := tmp_path / "run", *job, platform, f"method={method}", *spiked(tmp_path / "mine", 300, 0.5, 0.6)
    )
    assert (result["state"], result["rollbacks"], result["eval_loss"] < 3) == ("finished", 1, True)
    (rollback,) = events(run, "rollback")
    usual_rate = RunDirectory(run).read_settings().optimizer.lr
    assert max(step["lr"] for step in events(run, "step") if step["time"] > rollback["time"] + 1) <= usual_rate
