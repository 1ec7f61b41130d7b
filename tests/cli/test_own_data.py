"""One run on token ids with held-out files of its own, and the caches that it uses."""

import json
import time

import numpy as np
import pytest

from diloco_cli.store.directory import RunDirectory
from support.command import ENDLESS, Background, diloco, events, in_process, summary
from support.corpora import DOCUMENTS, saved


def ids(texts):
    return np.array([token for text in texts for token in (*text.encode(), 256)], "<u2").tobytes()


def cache(folder, *arguments):
    places = f"data.cache={folder}/tokens", f"platform.compile_cache={folder}/compiled"
    result = diloco("cache", *arguments, *places, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["entries"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_data")
    for name, texts in {"train": DOCUMENTS[:280], "alike": DOCUMENTS[280:], "other": ["#QZ" * 70]}.items():
        saved(folder, ids(texts), f"ids/{name}.bin")
    data = (
        f"data=tokens data.tokenizer=bytes data.paths={folder}/ids data.cache={folder}/tokens "
        f"data.eval_paths=[{folder}/ids/alike.bin,{folder}/ids/other.bin]"
    )
    with Background.train(folder / "run", *ENDLESS, *data.split(), "train.steps=40", "train.min_step_seconds=0") as job:
        assert job.wait() == 0, job.output
        (folder / "output").write_text(job.output)
    return folder / "run"


def test_each_held_out_file_is_reported_by_name(run):
    result, output = summary(run), run.with_name("output").read_text()
    sets = result["eval_sets"]
    assert sets["alike.bin"] < result["eval_loss"] < sets["other.bin"]
    assert events(run, "eval")[-1]["sets"] == sets
    assert f"(alike.bin {sets['alike.bin']:.3f}, other.bin {sets['other.bin']:.3f})" in output
    assert "Left out for being in data.eval_paths: alike.bin, other.bin." in output
    assert "Documents: 280." in output
    assert "It begins: 'Document 0: el árbol" in output
    scores = json.loads(in_process("eval", run, "--json").stdout)["sets"]
    assert {name: each["loss"] for name, each in scores.items()} == pytest.approx(sets, abs=1e-4)


def test_eval_takes_other_files_by_name(run, tmp_path):
    paths = f"data.eval_paths=[{saved(tmp_path, DOCUMENTS[6], 'a.txt')},{saved(tmp_path, '#QZ' * 70, 'b.txt')}]"
    scores = json.loads(in_process("eval", run, "data=text", paths, "--json").stdout)["sets"]
    assert scores["a.txt"]["loss"] < scores["b.txt"]["loss"]
    assert scores["b.txt"]["tokens"] == 211 // 32 * 32


def test_held_out_files_cannot_be_taken_from_a_run(run):
    assert (
        "data.eval_paths cannot be added to a run or taken" in in_process("resume", run, "data.eval_paths=null").stderr
    )


@pytest.mark.slow
def test_prune_frees_only_what_no_run_may_use_and_only_what_is_ours(run, tmp_path):
    text, places = saved(tmp_path, "".join(DOCUMENTS)), [f"data.cache={tmp_path}/tokens", "data=text"]
    kept = [
        saved(tmp_path, "mine", name)
        for name in ("compiled/hf-cache/a", "tokens/0123456789abcdef/.git/a", "far/manifest.json")
    ]
    (tmp_path / "tokens/fedcba9876543210").symlink_to(tmp_path / "far")
    saved(tmp_path, "program", f"compiled/jit_step-{'0' * 64}-cache")
    assert diloco("data", "prepare", *places, f"data.paths={saved(tmp_path, 'idle', 'idle.txt')}").returncode == 0
    by_hand = "platform=manual", f"platform.compile_cache={tmp_path}/compiled", f"run.dir={tmp_path}/waiting"
    assert diloco("train", *places, f"data.paths={text}", *by_hand, "wandb.mode=disabled").returncode == 0

    assert not any(each["removed"] for each in cache(tmp_path, "prune", "--older-than=1"))
    found = {each["holds"].partition(",")[0]: (each["used_by"], each["removed"]) for each in cache(tmp_path, "prune")}
    waiting = [str(tmp_path / "waiting")], False
    assert found == {str(text): waiting, "compiled programs": waiting, str(tmp_path / "idle.txt"): ([], True)}

    RunDirectory(tmp_path / "waiting").write_summary(summary(run))
    assert [each["removed"] for each in cache(tmp_path, "prune")] == [True, True]
    assert [each["bytes"] for each in cache(tmp_path)] == [0]
    assert not list(tmp_path.glob("compiled/jit_*"))
    assert all(path.exists() for path in kept)


@pytest.mark.slow
def test_prune_leaves_a_live_run_its_tokens(run):
    with Background(run, "resume", run, "train.steps=1000000") as job:
        job.until("step", after=time.time())
        assert [each["used_by"] for each in cache(run.parent, "prune")] == [[str(run)]] * 3
        diloco("stop", run)
        job.wait()
    assert [each["removed"] for each in cache(run.parent, "prune")] == [True] * 3
    assert not list(run.with_name("tokens").iterdir())
