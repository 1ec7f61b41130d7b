"""`diloco branch`, and runs in stages."""

import hashlib
import itertools

import pytest

from diloco_cli.store.directory import RunDirectory
from support.command import QUICK, Background, diloco, events, in_process, result_of, summary, train
from support.corpora import trained_tokenizer
from support.stages import assert_each_stage_has_its_shares, corpus, shares, source, trained_rows, two_stages

pytestmark = pytest.mark.slow

STAGES = two_stages(at_share=0.5)


def digest(folder):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """It was branched, with no overrides, while it was live."""
    folder = tmp_path_factory.mktemp("branches")
    job = "method=streaming", "train.steps=120", "checkpoint.milestone_tokens=8000", "train.min_step_seconds=0.05"
    with Background.train(folder / "parent", *QUICK, *job, *corpus(folder, "web", "maths"), *STAGES) as run:
        first = run.until("checkpoint")["name"]
        result = diloco("branch", run.directory, folder / "twin", "--checkpoint", first)
        assert result.returncode == 0, result.stdout + result.stderr
        assert run.wait() == 0
    return run.directory, first


def test_a_branch_with_no_overrides_ends_on_its_parents_model(parent):
    path, _ = parent
    twin = path.with_name("twin")
    for key in "model_hash", "tokens", "eval_loss", "eval_sets":
        assert summary(twin)[key] == summary(path)[key]
    assert set(summary(twin)["eval_sets"]) == {"web.jsonl", "maths.jsonl"}
    assert (events(twin, "training_began")[0]["source"], summary(twin)["repeated_tokens"]) == ("cut", 0)
    assert RunDirectory(twin).read_spec().wandb.id != RunDirectory(path).read_spec().wandb.id

    assert in_process("report", twin).returncode == 0
    page = (twin / "report.html").read_text()
    assert all(part in page for part in ('"name": "parent"', f"is a branch of {path}", "Held-out loss by source"))
    assert "Only its parent" in in_process("replay", twin).stderr


def test_a_cool_down_on_another_mixture_repeats_no_data_and_leaves_the_parent_alone(parent, tmp_path):
    path, checkpoint = parent
    before = digest(path)
    data = f"data.paths=[{source(tmp_path, 'code')},{path.with_name('web.jsonl')}]", "data.weights=[1,3]"
    changes = *data, "train.tokens=20000", "train.min_step_seconds=0"
    result = diloco("branch", path, tmp_path / "cooled", "--checkpoint", checkpoint, *changes)
    assert result.returncode == 0, result.stdout + result.stderr
    assert digest(path) == before
    assert "code.jsonl is new" in result.stdout and "web.jsonl goes on after" in result.stdout

    seen, rows = trained_rows(path, checkpoint), trained_rows(tmp_path / "cooled")
    assert shares(rows) == pytest.approx({"code.jsonl": 0.25, "web.jsonl": 0.75}, abs=0.01)
    assert not {row.tokens.tobytes() for row in seen} & {row.tokens.tobytes() for row in rows}
    assert 20_000 <= summary(tmp_path / "cooled")["tokens"] < 20_300
    assert {event["moments"] for event in events(tmp_path / "cooled", "island_restored")} == {"island-0", "island-1"}
    rates = [step["lr"] for step in events(tmp_path / "cooled", "step") if step["island"] == "island-0"]
    assert all(later <= earlier for earlier, later in itertools.pairwise(rates)) and rates[-1] < 0.1 * rates[0]


def test_a_branch_takes_longer_sequences_on_a_split_mesh_with_another_rope(parent, tmp_path):
    path, _ = parent
    changes = "train.seq_len=128", "model.rope_global_base=5e6", "mesh.context=2", "train.tokens=50000"
    result = diloco("branch", path, tmp_path / "long", *changes, "train.min_step_seconds=0")
    assert result.returncode == 0, result.stdout + result.stderr
    assert {step["tokens"] for step in events(tmp_path / "long", "step")} == {4 * 128}
    assert events(tmp_path / "long", "step")[0]["loss"] < summary(path)["eval_loss"] + 0.3
    assert result_of("eval", tmp_path / "long")["loss"] == pytest.approx(
        summary(tmp_path / "long")["eval_loss"], rel=1e-4
    )


@pytest.mark.parametrize(
    ("command", "overrides", "message"),
    [
        ("branch", ["model.layers=3"], "model.layers=3 cannot branch"),
        ("branch", ["train.tokens=1000"], "A branch's budget includes the"),
        ("branch", ["data.held_out=0.1"], "would hold out text that its parent trained on"),
        ("branch", ["--checkpoint", "9-9"], "has no checkpoint 9-9"),
        ("branch", ["data.paths=[gone,missing]", "train.tokens=1e5"], "matches no file"),
        ("branch", ["data.paths=[{}/*.jsonl]", "data.weights=null", "train.tokens=1e5"], "jsonl, which its parent"),
        ("resume", ["train.tokens=1e5"], "Another budget would move data.stages"),
        ("resume", ["train.seq_len=64"], "Use `diloco branch`"),
    ],
)
def test_what_cannot_be_changed_is_refused_and_leaves_nothing(command, overrides, message, parent, tmp_path):
    overrides = [override.format(parent[0].parent) for override in overrides]
    result = in_process(command, parent[0], *[tmp_path / "new"] * (command == "branch"), *overrides)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert digest(tmp_path) == {}


def test_a_branch_with_another_kind_of_data_cannot_take_another_tokenizer(parent, tmp_path):
    trained_tokenizer(tokenizer := tmp_path / "tokenizer.json")
    data = "data=tokens", "data.paths=ids.bin", f"data.tokenizer={tokenizer}", "train.tokens=1e5"
    result = in_process("branch", parent[0], tmp_path / "new", *data)
    assert (result.returncode, "keeps its parent's tokenizer" in result.stderr) == (2, True), result.stderr


def test_a_staged_run_under_a_storm_keeps_each_stages_shares_and_replays(tmp_path):
    storm = (
        "chaos=storm",
        "chaos.every_seconds=1.5",
        "chaos.seconds=2",
        "train.min_step_seconds=0.04",
        "topology.count=3",
    )
    run = tmp_path / "run"
    result = train(run, *QUICK, *storm, "train.tokens=100000", *corpus(tmp_path, "web", "maths"), *STAGES)
    assert len(events(run, "chaos")) >= 2
    assert_each_stage_has_its_shares(run, at_share=0.5, sequences=100_000 // 32)
    assert diloco("replay", run).returncode == 0
    assert summary(run / "replay")["model_hash"] == result["model_hash"]
