"""`diloco train`, from the command line to the run directory."""

import os
import pty
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import yaml

from diloco_cli import api
from diloco_cli.data.corpus import Corpus
from diloco_cli.spec.migrations import SPEC_FORMAT
from diloco_cli.store.directory import RunDirectory
from support.command import DILOCO, QUICK, diloco, events, in_process, summary, train
from support.corpora import sample_of
from support.islands import make_train_state
from support.wandb_files import read_offline_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One decoupled run, from a directory that holds traps for imports, into a relative path that needs quoting."""
    cwd = tmp_path_factory.mktemp("cwd")
    for trap in ("conf/__init__.py", "models/__init__.py", "jax.py"):
        (cwd / trap).parent.mkdir(exist_ok=True)
        (cwd / trap).write_text("raise ImportError('imported from the working directory')")
    name = "runs/é, a=b $(x)"
    overrides = *QUICK, "train.steps=200", "eval.count=2", "wandb.mode=auto", "run.name='[bold]x'"
    overrides += "profile.first_step=5", "profile.steps=1"
    overrides += ("train.min_step_seconds=0.025",)  # or all of the training fits into one stall of a process
    result = diloco("train", f"run.dir='{name}'", *overrides, cwd=cwd, WANDB_MODE="")
    assert result.returncode == 0, result.stdout + result.stderr
    return SimpleNamespace(path=cwd / name, cwd=cwd, output=result.stdout, summary=summary(cwd / name))


def test_it_learns_and_sums_up(run):
    assert run.summary["state"] == "finished"
    assert run.summary["eval_loss"] < 3
    beyond_budget = run.summary["tokens"] - 200 * 2 * 4 * 32
    assert 0 <= beyond_budget < 2 * 4 * 32  # each island may fill up its last batch
    assert 0 < run.summary["goodput"] <= 1
    assert run.summary["bytes_up"] > 0 < run.summary["bytes_down"]
    stepped = sum(step["tokens"] for step in events(run.path, "step"))
    assert run.summary["repeated_tokens"] == stepped - run.summary["tokens"]


def test_each_island_and_the_syncer_is_a_process_of_its_own(run):
    starts = events(run.path, "island_started") + events(run.path, "syncer_started")
    assert len({event["pid"] for event in starts}) == 3
    assert sorted(log.name for log in run.path.glob("logs/*.log")) == ["island-0.log", "island-1.log", "syncer.log"]


def test_events_tell_the_story(run):
    rounds = events(run.path, "round")
    assert ["island-0", "island-1"] in [round["islands"] for round in rounds]
    numbers = [round["round"] for round in rounds]
    assert numbers == sorted(set(numbers))  # with gaps, since a round that has nothing to merge is not recorded
    assert {(round["round"] % 3, round["fragment"]) for round in rounds} == {(0, 0), (1, 1), (2, 2)}
    assert [each["final"] for each in events(run.path, "eval")] == [False, True]
    assert events(run.path, "anchor_mismatch") == events(run.path, "island_lost") == []
    steps = [step["step"] for step in events(run.path, "step") if step["island"] == "island-1"]
    assert steps == list(range(1, len(steps) + 1))


def test_the_checkpoint_holds_the_model_that_was_evaluated(run):
    spec, params = RunDirectory(run.path).read_spec(), api.parameters(run.path)
    assert sum(tensor.size for tensor in params.values()) == run.summary["parameters"]
    sample = sample_of(Corpus(spec.data, spec.train.seq_len), spec.eval.tokens)
    train_state = make_train_state(spec)
    losses = [sums["loss"] / sums["terms"] for batch in train_state.held_out_losses(params, sample) for sums in batch]
    assert sum(losses) / len(losses) == pytest.approx(run.summary["eval_loss"], abs=1e-5)


def test_output_is_plain_lines_off_a_terminal(run):
    assert "\x1b" not in run.output
    for phrase in ("runs/é, a=b $(x)", "island-1 joined; 2 of 2 training", "tokens/s", "held-out loss", "Finished"):
        assert phrase in run.output
    assert sorted(path.name for path in run.cwd.iterdir()) == ["conf", "jax.py", "models", "runs"]


def test_wandb_is_offline_without_a_login_and_has_the_spec_and_each_island(run):
    logged = read_offline_run(run.path)
    assert logged.name == "[bold]x"
    assert logged.config["method"]["period"] == 6
    assert logged.exit_code == 0
    series = {key for row in logged.rows for key in row}
    assert {"island-0/loss", "island-1/tokens_per_second", "train/lr", "time_lost/waiting", "sync/bytes_up"} <= series
    assert all(0 < row["sync/agreement"] <= 1 for row in logged.rows if "sync/agreement" in row)
    assert "sync/agreement" in series
    assert [row["eval/loss"] for row in logged.rows if "eval/loss" in row][-1] == run.summary["eval_loss"]


def test_each_island_leaves_one_profiler_trace(run):
    traces = sorted(path.relative_to(run.path).parts[1] for path in run.path.glob("profile/**/*.xplane.pb"))
    assert traces == ["island-0", "island-1"]


def test_a_run_is_never_overwritten(run):
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    result = in_process("train", f"run.dir='{run.path}'")
    assert result.returncode == 2
    assert "already holds a run" in result.stderr
    assert diloco("syncer", run.path, DILOCO_TOKEN="x").returncode == 0
    assert diloco("island", run.path, "--name=island-0", DILOCO_TOKEN="x").returncode == 0
    assert "has finished" in in_process("resume", run.path).stdout
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == before


@pytest.mark.slow
@pytest.mark.parametrize(("method", "fragments"), [("streaming", 12), ("diloco", 1)])
def test_synchronous_methods_repeat_bit_for_bit(method, fragments, tmp_path):
    overrides = *QUICK, f"method={method}", f"method.fragments={fragments}", "train.steps=20"
    first = train(tmp_path / "first", *overrides)
    # Other timing, and evaluations in between, must change nothing.
    second = train(tmp_path / "second", *overrides, "train.min_step_seconds=0.03", "eval.count=3")
    assert first["model_hash"] == second["model_hash"]
    assert first["tokens"] == 20 * 2 * 4 * 32
    assert first["islands_per_round"] == 2


@pytest.mark.slow
def test_a_users_experiment_on_their_own_text_with_a_live_display(tmp_path):
    (tmp_path / "configs/experiment").mkdir(parents=True)
    (tmp_path / "configs/experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /data: text\ndata:\n  paths: [my text]\ntrain:\n  steps: 60\n"
    )
    (tmp_path / "my text").mkdir()
    (tmp_path / "my text/only.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 200)
    terminal, its_other_end = pty.openpty()
    command = [DILOCO, "train", "--config-dir", "configs", "+experiment=mine", *QUICK]
    environment = os.environ | {"TERM": "xterm", "XLA_FLAGS": ""}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=its_other_end) as process:
        os.close(its_other_end)
        screen = read_to_end(terminal)
    assert process.returncode == 0
    (path,) = (tmp_path / "runs").iterdir()
    assert summary(path)["eval_loss"] < 1
    assert yaml.safe_load((path / "spec.yaml").read_text())["data"]["paths"] == [str(tmp_path.resolve() / "my text")]
    for phrase in ("\x1b[", "━", "received", "island-1", "the text repeats"):
        assert phrase in screen


def read_to_end(terminal):
    screen = b""
    with os.fdopen(terminal, "rb", buffering=0) as file:
        try:
            while chunk := file.read(4096):
                screen += chunk
        except OSError:  # how Linux says that the other end has closed
            pass
    return screen.decode()


def test_a_stored_spec_from_a_newer_format_is_refused(run, tmp_path):
    shutil.copy(run.path / "spec.yaml", tmp_path)
    (tmp_path / "spec.yaml").write_text(
        (tmp_path / "spec.yaml").read_text().replace(f"format: {SPEC_FORMAT}", "format: 99")
    )
    result = in_process("syncer", tmp_path)
    assert result.returncode == 2
    assert "spec format 99" in result.stderr
