"""Tapes that are whole, cut short, altered, foreign or simulated. Runs with faults are replayed where they are made."""

import json
import shutil

import pytest

from support.command import QUICK, diloco, events, summary, train
from support.corpora import DOCUMENTS, saved

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("replay")
    train(root / "run", *QUICK, "train.steps=30", "data=text", f"data.paths={saved(root, ''.join(DOCUMENTS))}")
    return root / "run"


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def tape_of(run):
    """With the number of its middle round and that round's line. How many rounds a run has depends on timing."""
    (path,) = run.glob("tape/*")
    lines = path.read_text().splitlines(keepends=True)
    rounds = [index for index, line in enumerate(lines) if json.loads(line)["event"] == "round"]
    return path, lines, len(rounds) // 2, rounds[len(rounds) // 2]


def test_a_tape_that_is_cut_short_is_replayed_to_its_last_whole_round(run):
    path, lines, middle, line = tape_of(run)
    path.write_text("".join(lines[:line]) + lines[line][:40])
    result = diloco("replay", run)
    assert (result.returncode, "cut short" in result.stdout) == (0, True), result.stderr
    assert (summary(run / "replay")["state"], summary(run / "replay")["rounds"]) == ("stopped", middle)


def test_the_first_round_that_differs_is_named(run):
    path, lines, middle, line = tape_of(run)
    round = json.loads(lines[line])
    lines[line] = json.dumps(round | {"weights": [weight / 2 for weight in round["weights"]]}) + "\n"
    path.write_text("".join(lines))
    assert diloco("replay", run, f"run.dir={run.parent}/out").returncode == 1
    assert summary(run.parent / "out")["first_difference"]["round"] == events(run, "round")[middle]["round"]


def test_another_spec_and_other_data_are_refused(run, tmp_path):
    other_text = diloco("replay", run, f"data.paths={saved(tmp_path, 'Other text. ' * 999)}")
    assert (other_text.returncode, "have changed" in other_text.stderr) == (2, True)
    (run / "spec.yaml").write_text((run / "spec.yaml").read_text().replace("grace: 0.8", "grace: 0.5"))
    (run / "backup/spec.yaml.json").unlink()  # or the edit is taken for damage
    other_spec = diloco("replay", run)
    assert (other_spec.returncode, "it has method.grace=0.8" in other_spec.stderr) == (2, True)
    assert not (run / "replay").exists()


def test_a_million_chips_failures_drive_real_training(tmp_path):
    fleet = "simulate.chips=1200000", "simulate.step_seconds=1", "simulate.restart_seconds=10", "simulate.elastic=false"
    result = diloco(
        "simulate", *QUICK, *fleet, "train.steps=100", "simulate.tape=true", f"run.dir={tmp_path}", "--json"
    )
    assert json.loads(result.stdout)["interruptions"] > 1, result.stderr
    result = diloco("replay", tmp_path, "eval.count=2")
    assert result.returncode == 0, result.stderr
    first, last = (event["loss"] for event in events(tmp_path / "replay", "eval"))
    assert (summary(tmp_path / "replay")["state"], last < min(first, 3.3)) == ("finished", True)


def test_plain_jax_trains_and_replays_as_the_fused_kernel_does_up_to_rounding(tmp_path):
    overrides = *QUICK, "method=streaming", "train.steps=20"
    fused, plain = (train(tmp_path / each, *overrides, f"method.fused_merge={each}") for each in ("true", "false"))
    assert plain["eval_loss"] == pytest.approx(fused["eval_loss"], abs=0.01)
    assert diloco("replay", tmp_path / "false").returncode == 0
    assert summary(tmp_path / "false/replay")["model_hash"] == plain["model_hash"]
