"""Features that were built apart, in one run each. Every run has a fault, and must replay to the same model."""

import pytest

from support.command import QUICK, SHORT_CYCLE, diloco, events, summary, train
from support.divergence import poisoned

pytestmark = pytest.mark.slow

SHARDS = "topology.syncer_shards=2"


def killing(target):
    return "train.steps=90", "train.min_step_seconds=0.1", f"chaos.faults=[{{kind:kill,target:{target},at_step:15}}]"


def train_and_replay(run, *overrides):
    result = train(run, *overrides)
    assert result["state"] == "finished"
    assert result["eval_loss"] < 0.8 * events(run, "step")[0]["loss"]
    assert not events(run, "anchor_mismatch")
    assert diloco("replay", run).returncode == 0
    assert summary(run / "replay")["model_hash"] == result["model_hash"]
    return result


def test_experts_with_shards(tmp_path):
    model = "model=tiny_moe", "model.width=32", "model.mlp_width=16", "train.seq_len=32", "train.batch_size=4"
    job = "topology.count=2", *SHORT_CYCLE, "eval.count=1", "wandb.mode=disabled"
    train_and_replay(run := tmp_path / "run", *model, *job, SHARDS, *killing("shard-1"))
    assert events(run, "shard_lost")
    assert any("router_drift" in each for each in events(run, "round"))


def test_a_rollback_with_shards(tmp_path):
    job = *QUICK, "train.steps=300", "checkpoint.milestone_tokens=8000"
    data = poisoned(tmp_path / "ids.bin", job, range(1400, 1900))
    assert train_and_replay(tmp_path / "run", *job, *data, SHARDS)["rollbacks"] == 1
