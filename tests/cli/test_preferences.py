"""Preference tuning and a quantized base, through the command."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

from diloco_cli.weights.source import load, open_source
from support.command import Background, diloco, events, in_process, result_of, summary, train
from support.tuning import preference_job

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trains by DPO over an nf4 base, with the sparse codec. An island is killed, and the run is then resumed."""
    root = tmp_path_factory.mktemp("dpo")
    job = *preference_job(root), "objective=dpo", "adapter.base_dtype=nf4", "optimizer.lr=0.002", "train.steps=30"
    with Background.train(root / "run", *job, "compression=sparse", "train.min_step_seconds=0.15") as live:
        live.until("step", island="island-1", step=5)
        os.kill(live.pid("island-1"), signal.SIGKILL)
        assert live.wait() == 0, live.output
    assert "reward accuracy 1.000, reward margin" in live.output
    resumed = diloco("resume", root / "run", "train.steps=34", "train.min_step_seconds=0")
    assert resumed.returncode == 0, resumed.stderr
    return root / "run"


def test_it_starts_at_its_reference_and_learns_the_preference(run):
    first = events(run, "step")[0]
    assert (first["loss"], first["reward_margin"]) == pytest.approx((np.log(2), 0), abs=1e-5)
    assert summary(run)["eval_metrics"]["reward_accuracy"] == 1
    assert summary(run)["eval_loss"] < 0.6  # in so few rounds, the sparse codec has sent only a part of the change
    assert events(run, "island_lost")
    assert not events(run, "faulty_island")
    assert not events(run, "anchor_mismatch")


def test_eval_replay_and_the_report_have_the_runs_figures(run, tmp_path):
    score = result_of("eval", run)
    expected = {"loss": summary(run)["eval_loss"], **summary(run)["eval_metrics"]}
    assert {key: score[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    replayed = diloco("replay", run, f"run.dir={tmp_path / 'replay'}")
    assert replayed.returncode == 0, replayed.stderr
    assert summary(tmp_path / "replay")["model_hash"] == summary(run)["model_hash"]
    assert in_process("report", run, "--out", tmp_path / "page.html").returncode == 0
    assert '<div id="reward_margin">' in (tmp_path / "page.html").read_text()


def test_an_export_is_the_model_that_sample_runs_over_its_quantized_base(run, tmp_path):
    assert np.load(run / "init/layers.up.npy").dtype == np.uint8
    for name, options in {"merged": [], "adapter": ["--adapter"]}.items():
        assert in_process("export", run, tmp_path / name, *options).returncode == 0
    greedy = "--chat", "--prompt", "Where?", "--temperature=0", "--max-tokens=8"
    assert result_of("sample", run, *greedy) == result_of("sample", tmp_path / "merged", *greedy)
    merged, over_the_plain_base = (
        load(open_source(str(tmp_path / name)))["layers.up"] for name in ("merged", "adapter")
    )
    assert 0.05 < np.linalg.norm(merged - over_the_plain_base) / np.linalg.norm(merged) < 0.09
    assert (
        "Pairs are evaluated by the objective of a run"
        in in_process(
            "eval", tmp_path / "merged", "data=preferences", f"data.paths={run.with_name('pairs.jsonl')}"
        ).stderr
    )


@pytest.mark.parametrize("objective", ["dpo", "simpo"])
def test_all_weights_are_tuned_by_dpo_or_by_a_plug_in(tmp_path, objective):
    job = [key for key in preference_job(tmp_path) if key != "adapter=lora"]
    choice = "--config-dir", EXAMPLES, f"objective={objective}"
    result = train(tmp_path / "run", *job, *choice, "platform=virtual", "optimizer.lr=0.003", "train.steps=20")
    assert result["eval_metrics"]["reward_accuracy"] == 1
    assert (tmp_path / "run/init").exists() == (objective == "dpo")
    assert result_of("eval", tmp_path / "run")["loss"] == pytest.approx(result["eval_loss"], rel=1e-3, abs=1e-5)


def test_a_model_that_was_tuned_over_nf4_is_not_rounded_back_to_it(run, tmp_path):
    assert in_process("export", run, tmp_path / "merged").returncode == 0
    job = "adapter=lora", "adapter.base_dtype=nf4", "data=synthetic", f"run.dir={tmp_path / 'next'}"
    for source in run, tmp_path / "merged":
        refusal = " ".join(in_process("train", *job, f"init.source={source}", "data.tokenizer=bytes").stderr.split())
        assert "would round that tuning away. Use adapter.base_dtype=int8." in refusal
