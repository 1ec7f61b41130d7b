"""Real runs in which one island computes wrong numbers. `just bench faulty_islands` compares their losses."""

import json

import pytest

from support.command import QUICK, diloco, events, in_process, summary, train
from support.divergence import spiked
from support.stages import assert_each_stage_has_its_shares, corpus, two_stages

pytestmark = pytest.mark.slow


def test_it_is_named_reset_and_replaced_and_the_run_replays(tmp_path):
    """The syncer has shards, and the mixture changes between the island's resets."""
    run = tmp_path / "run"
    job = *QUICK, "train.steps=300", "train.min_step_seconds=0.03", "failure.max_restarts=0"
    data = *corpus(tmp_path, "web", "maths"), *two_stages(at_share=0.3)  # the fault begins at 0.25
    result = train(run, *job, *data, "topology.syncer_shards=2", "chaos=faulty_island")
    (fault,) = events(run, "chaos")
    victim = fault["target"]
    assert (result["state"], result["rollbacks"], result["eval_loss"] < 3) == ("finished", 0, True)
    namings = [(event["island"], event["action"]) for event in events(run, "faulty_island")]
    assert namings == [(victim, "reset")] * 3 + [(victim, "replace")]
    assert [event["island"] for event in events(run, "island_started")].count(victim) == 2
    assert result["repeated_tokens"] > 0
    assert_each_stage_has_its_shares(run, at_share=0.3, sequences=300 * 2 * 4)
    assert diloco("replay", run).returncode == 0
    assert summary(run / "replay")["model_hash"] == result["model_hash"]


@pytest.mark.parametrize("method", ["streaming", "data_parallel"])
def test_a_run_that_is_out_of_rollbacks_fails_and_offers_its_last_good_model(method, tmp_path):
    job = [setting for setting in QUICK if method == "streaming" or not setting.startswith("method.")]
    job += "platform=virtual", f"method={method}", "train.steps=200", "simulate.step_seconds=1"
    job += ("checkpoint.milestone_tokens=2000",)
    spike = spiked(tmp_path / "mine", 300, 0.6, 1)
    ended = diloco("train", f"run.dir={(run := tmp_path / 'run')}", *job, *spike, "failure.max_rollbacks=0")
    assert (ended.returncode, summary(run)["state"]) == (1, "failed")
    assert "training diverged" in summary(run)["reason"]
    offered = json.loads(in_process("checkpoints", run, "--json").stdout)
    assert 0.4 < offered[-1]["tokens"] / (200 * 2 * 4 * 32) <= 0.6  # the newest is from before the spike
    assert json.loads(in_process("eval", run, "--json").stdout)["loss"] < 3.5
