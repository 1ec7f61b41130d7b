"""A real run's directory with a file damaged. `just bench damage` goes through many more cases."""

import json

import pytest

from diloco_cli.errors import DamageError
from diloco_cli.store.checkpointing.recovery import Recovery
from diloco_cli.store.directory import RunDirectory
from support.command import diloco, events, summary
from support.damage import LONGER, Specimen, command


@pytest.fixture(scope="module")
def specimen(tmp_path_factory):
    # Islands that trained on through a stall of the syncer could pass both milestones before it saves one.
    in_step = "failure.quorum=2", "failure.max_unsynced_periods=2"
    return Specimen(tmp_path_factory.mktemp("damage"), "checkpoint.keep=1", *in_step)


@pytest.fixture
def run(specimen):
    specimen.restore()
    return specimen


def largest_file(run, checkpoint, folder):
    files = (run.path / "checkpoints" / checkpoint / folder).rglob("*")
    return max(files, key=lambda each: each.stat().st_size * each.is_file()).relative_to(run.path)


def test_milestones_are_kept_beyond_the_newest(run):
    """On a slow disk, the second milestone is also the last checkpoint."""
    assert [each["tokens"] // 5000 for each in run.listed() if each["milestone"]] == [1, 2]
    assert run.names == [each["name"] for each in events(run.path, "checkpoint")]
    assert len({files["model.safetensors"] for files in run.exports.values()}) == len(run.names)


@pytest.mark.slow
def test_whichever_kind_of_file_is_damaged_the_model_is_right_and_the_run_goes_on(run, subtests):
    for number in range(len(run.kinds)):
        name, how, is_changed = run.case(number)
        with subtests.test(name=name, how=how):
            run.check(name, is_changed)


def test_damaged_events_are_counted_and_skipped(run):
    # An island that has stalled may have taken too few steps to fill the block that is zeroed.
    file = max(run.path.glob("events/island-*.jsonl"), key=lambda file: file.stat().st_size)
    content = file.read_bytes()
    file.write_bytes(content[:3000] + bytes(4096) + b'"tokens":928'.join(content[7096:].rsplit(b'"tokens":128', 1)))
    for reading in "status", "report":
        result = command(reading, run.path)
        assert (result.returncode, f"Warning: {file} is damaged. Skipped: 2 lines of " in result.stderr) == (0, True)
    assert {step["tokens"] for step in events(run.path, "step")} == {128}


@pytest.mark.parametrize("how", ["flipped", "emptied", "deleted"])
def test_a_damaged_manifest_is_named_with_the_way_on(run, how):
    run.damage(f"checkpoints/{run.names[-1]}/manifest.json", how)
    result = command("resume", run.path, LONGER)
    assert (result.returncode, f"{run.names[-1]} is damaged (manifest.json" in result.stderr) == (2, True)
    assert result.stderr.endswith(f"diloco resume {run.path} --checkpoint {run.names[-2]}\n")


def test_an_old_checkpoints_manifest_is_not_needed(run):
    run.damage(f"checkpoints/{run.names[0]}/manifest.json", "emptied")
    result, files = run.export()
    assert (files, f"{run.names[0]} is damaged" in result.stderr) == (run.exports[run.names[-1]], True)


def test_an_edited_spec_does_not_change_the_model(run):
    (spec := run.path / "spec.yaml").write_text(spec.read_text().replace("window: 8", "window: 9"))
    result, files = run.export()
    assert (files, "its backup is used" in result.stderr) == (run.exports[run.names[-1]], True)


def test_a_syncer_takes_the_newest_intact_checkpoint_and_says_so(run):
    recorded = []
    recovery = Recovery(RunDirectory(run.path), lambda event, **fields: recorded.append((event, fields["name"])))
    run.damage(largest_file(run, run.names[-1], "island-0"), "flipped")
    assert recovery.starting_point().checkpoint == run.names[-1]  # that island starts its optimizer fresh
    run.damage(largest_file(run, run.names[-1], "syncer-0"), "flipped")
    assert (recovery.starting_point().checkpoint, recorded) == (run.names[-2], [("checkpoint_damaged", run.names[-1])])
    assert run.export()[1] == run.exports[run.names[-2]]
    for name in run.names[:-1]:
        run.damage(largest_file(run, name, "syncer-0"), "truncated")
    with pytest.raises(DamageError, match="No earlier one is intact"):
        recovery.starting_point()


def test_a_checkpoint_is_named_by_a_flag_or_by_its_folder(run):
    first = run.path / "checkpoints" / run.names[0]
    losses = [command("eval", *source, "--json").stdout for source in ([first], [run.path, "--checkpoint", first.name])]
    assert losses[0] == losses[1]
    assert json.loads(losses[0])["loss"] > run.summary["eval_loss"]
    assert (
        f"no checkpoint 9-9. It has {', '.join(run.names)}." in command("sample", run.path, "--checkpoint=9-9").stderr
    )


@pytest.mark.slow
def test_a_resume_goes_back_and_deletes_nothing(run):
    assert diloco("resume", run.path, "--checkpoint", run.names[0], "train.seq_len=8").returncode == 2
    assert [each["id"] for each in run.listed()] == run.names
    result = diloco("resume", run.path, "--checkpoint", run.names[0])
    assert result.returncode == 0, result.stderr
    assert events(run.path, "training_began")[-1]["checkpoint"] == run.names[0]
    assert [each["id"] for each in run.listed("--all") if each["set_aside"] and each["intact"]] == run.names[1:]
    assert run.export("--checkpoint", run.names[-1])[1] == run.exports[run.names[-1]]
    assert summary(run.path)["tokens"] == pytest.approx(run.summary["tokens"], rel=0.1)
    assert diloco("replay", run.path).returncode == 0
    assert summary(run.path / "replay")["model_hash"] == summary(run.path)["model_hash"]
