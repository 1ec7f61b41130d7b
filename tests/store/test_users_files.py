"""What a run does to the files around it, and what it does when they change under it."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from diloco_cli import api
from diloco_cli.store.checkpointing import verification
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.saved_model import model_hash
from diloco_cli.store.directory import RunDirectory
from support.command import ENDLESS, QUICK, Background, diloco, events, in_process, summary, train
from support.corpora import provided, saved

TEXT = "".join(f"Line {number} of a text that is only here.\n" for number in range(3000))
OWN_TEXT = "data=text", "data.paths=text.txt", "data.cache=tokens"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A finished run on a text of its own, under a path with brackets."""
    folder = tmp_path_factory.mktemp("files") / "exp[1]"
    folder.mkdir()
    (folder / "text.txt").write_text(TEXT)
    job = *QUICK, *OWN_TEXT, "platform=virtual", "train.steps=24", "checkpoint.milestone_tokens=4000"
    result = diloco("train", *job, "run.dir=run", cwd=folder)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder / "run"


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy[2]")


def listed(run):
    return json.loads(in_process("checkpoints", run, "--json").stdout)


def hash_of(parameters):
    return model_hash({name: [values] for name, values in parameters.items()})


@pytest.mark.slow
def test_checkpoints_under_a_path_with_brackets_open(original):
    assert hash_of(api.parameters(original)) == summary(original)["model_hash"]
    folders = list(original.glob("checkpoints/*/*/_METADATA"))
    assert folders
    assert all(file.with_name("manifest.ocdbt").exists() for file in folders)


def test_a_folder_that_one_host_saved_without_its_index_opens(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save("1-1", "island-0", {"values": np.arange(5.0)})
    (tmp_path / "1-1/island-0/manifest.ocdbt").unlink()
    shutil.rmtree(tmp_path / "1-1/island-0/d")
    assert checkpoints.load("1-1", "island-0")["values"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_loaded_is_not_intact(run):
    """As two hosts left it, when nothing merged their indexes."""
    folder = sorted(run.glob("checkpoints/*"))[-1]
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["crc32"]
    (folder / "island-0/ocdbt.process_1").mkdir()
    (folder / "island-0/manifest.ocdbt").rename(folder / "island-0/ocdbt.process_1/manifest.ocdbt")
    manifest["files"]["island-0/ocdbt.process_1/manifest.ocdbt"] = manifest["files"].pop("island-0/manifest.ocdbt")
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert listed(run)[-1]["damage"] == "island-0 was saved without the index of its arrays, and cannot be loaded"


@pytest.mark.slow
def test_a_folder_is_refused_if_it_holds_any_name_that_a_run_writes(original, tmp_path):
    for name in sorted({path.name for path in original.iterdir()} | {"anchors", "source", "manifests"}):
        mine = tmp_path / name / name / "mine.txt"
        mine.parent.mkdir(parents=True)
        mine.write_text("mine")
        with pytest.raises(api.InputError, match=r"is in use|already holds a run"):
            RunDirectory(tmp_path / name).check_unused()
    result = in_process("train", f"run.dir={tmp_path}/anchors")
    assert (result.returncode, "it holds anchors, which a run would overwrite" in result.stderr) == (2, True)
    assert [path.name for path in (tmp_path / "anchors").rglob("*")] == ["anchors", "mine.txt"]


def test_a_folder_with_a_log_and_a_draft_of_manifests_is_taken(tmp_path):
    (tmp_path / "train.log").touch()
    draft = "train", "platform=gke", "platform.submit=false", "data=text", f"run.dir={tmp_path}"
    assert [in_process(*draft).returncode for _ in range(2)] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["verifying", "loading"])
def test_an_export_takes_the_newest_checkpoint_when_its_own_is_pruned(run, tmp_path, moment):
    *_, older, newest = sorted(run.glob("checkpoints/*"))
    in_process("export", run, tmp_path / "expected")
    not_yet = newest.rename(tmp_path / "not yet")
    owner, name = (verification, "first_difference") if moment == "verifying" else (Checkpoints, "load")
    unpatched = getattr(owner, name)

    def overtaken(*arguments):
        if older.exists():
            not_yet.rename(newest)
            shutil.rmtree(older)
        return unpatched(*arguments)

    with mock.patch.object(owner, name, overtaken):
        result = in_process("export", run, tmp_path / "found")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "found/model.safetensors").read_bytes() == (tmp_path / "expected/model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_finished_runs_model_is_kept_when_it_is_extended(run):
    final = listed(run)[-1]
    assert not final["milestone"]
    before = summary(run)["model_hash"]
    longer = "train.tokens=20000", "checkpoint.keep=1", "checkpoint.milestone_tokens=null"
    assert diloco("resume", run, *longer).returncode == 0
    assert [checkpoint["id"] for checkpoint in listed(run) if checkpoint["final"]] == [final["id"]]
    assert hash_of(api.parameters(run, final["id"])) == before != summary(run)["model_hash"]


def test_prune_keeps_the_only_tokens_of_a_run_unless_it_is_forced(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    assert diloco("train", *QUICK, *OWN_TEXT, "platform=manual", "run.dir=run", cwd=tmp_path).returncode == 0
    RunDirectory(tmp_path / "run").write_summary({"state": "stopped"})

    def cache(*words):
        result = in_process("cache", *words, "data.cache=tokens", "platform.compile_cache=null", "--json", cwd=tmp_path)
        (entry,) = json.loads(result.stdout)["entries"]
        return entry["only_copy_for"], entry["removed"]

    assert cache() == ([], False)
    (tmp_path / "text.txt").write_text("Another text.")
    assert cache("prune") == ([str(tmp_path / "run")], False)
    (tmp_path / "text.txt").unlink()
    assert cache("prune") == ([str(tmp_path / "run")], False)
    assert cache("prune", "--force") == ([str(tmp_path / "run")], True)


@pytest.mark.parametrize("change", ["none", "edited", "removed", "grown", "not recorded"])
def test_prune_keeps_the_only_tokens_of_a_run_that_was_moved(change, tmp_path):
    text = saved(tmp_path, TEXT, "corpus/a.txt")
    entry = Path(provided(text.parent, cache=str(tmp_path / "tokens")).data.prepared[0])
    entry = shutil.copytree(entry, tmp_path / "cache" / entry.name)  # which this process does not hold
    saved(entry, str(tmp_path / "where the run was"), ".run-0123")
    saved(entry, "{{ messages }}", "chat_template.jinja")
    changes = {
        "none": lambda: None,
        "edited": lambda: text.write_text("Another text."),
        "removed": text.unlink,
        "grown": lambda: saved(tmp_path, "More.", "corpus/b.txt"),
        "not recorded": (entry / ".sources").unlink,
    }
    changes[change]()
    prune = "cache", "prune", f"data.cache={entry.parent}", "platform.compile_cache=null"
    assert ("only `prune --force` removes it" in in_process(*prune).stdout) == entry.exists() == (change != "none")
    in_process(*prune, "--force")
    assert not entry.exists()


def test_a_pinned_directory_is_not_changed_once_it_is_gone_or_another_runs(tmp_path):
    old = RunDirectory(tmp_path / "run").pinned()
    (tmp_path / "run").rename(tmp_path / "moved")
    changes = (
        lambda: old.write_summary({}),
        lambda: old.checkpoints.remove(),
        lambda: (old.path / "id").extend(0, b"old"),
        lambda: Checkpoints(old.checkpoints).save("1-1", "island-0", {"values": np.ones(2)}),
    )
    for expected in [], ["id"]:
        for change in changes:
            with pytest.raises(api.DilocoError, match="removed or moved while the run was live"):
                change()
        assert [path.name for path in tmp_path.glob("run/*")] == expected
        RunDirectory(tmp_path / "run").pinned()


@pytest.mark.slow
def test_a_live_run_whose_directory_is_moved_stops_and_recreates_nothing(tmp_path):
    with Background.train(tmp_path / "run", *ENDLESS, "checkpoint.every_seconds=0.2") as job:
        job.until("checkpoint")
        job.directory.rename(tmp_path / "moved")
        assert job.wait() == 1
        job.assert_nothing_is_left()
    assert "removed or moved while the run was live" in job.output
    assert not job.directory.exists()
    assert listed(tmp_path / "moved")[-1]["intact"]


def merged_steps(recorded):
    """Returns how many of the islands' steps the average of the three fragments has."""
    return sum(sum(event["steps"]) for event in recorded if event["event"] == "round") / 3


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["method=decoupled", "method=data_parallel", "platform=virtual"])
def test_a_run_whose_tokens_are_removed_saves_and_fails(tmp_path, variant):
    (tmp_path / "text.txt").write_text(TEXT)
    places = "data=text", f"data.paths={tmp_path}/text.txt", f"data.cache={tmp_path}/tokens"
    settings = [setting for setting in ENDLESS if "data_parallel" not in variant or not setting.startswith("method.")]
    with Background.train(tmp_path / "run", *settings, *places, variant) as job:
        if variant == "method=data_parallel":
            job.until("step", step=10)
        else:
            # Each island takes its unmerged steps with it, and the syncer rounds those up to a whole step.
            job.until("round", where=lambda _: merged_steps(job.seen) >= 10 + 2)
        shutil.rmtree(tmp_path / "tokens")
        assert job.wait() == 1
    assert "its prepared tokens are lost" in summary(job.directory)["reason"]
    assert listed(job.directory)[-1]["tokens"] >= 10 * 128
    assert len(events(job.directory, "island_started")) <= 2


@pytest.mark.slow
def test_a_run_whose_syncer_is_killed_every_20_seconds_saves_and_evaluates_on_schedule(tmp_path):
    kills = ",".join(f"{{kind:kill,target:syncer,at_seconds:{seconds}}}" for seconds in range(20, 300, 20))
    paced = "platform=virtual", "train.min_step_seconds=1", "train.steps=300", "eval.count=10"
    train(tmp_path, *QUICK, *paced, "checkpoint.every_seconds=60", f"chaos.faults=[{kills}]")
    assert len(events(tmp_path, "syncer_started")) > 10
    assert 4 <= len(events(tmp_path, "checkpoint")) <= 7
    assert [10 * event["tokens"] // (300 * 256) for event in events(tmp_path, "eval")] == list(range(1, 11))
