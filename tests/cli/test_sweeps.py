"""Sweeps, and the Python API, which starts its runs in the same way."""

import csv
import importlib.util
import json
from unittest import mock

import hydra
import pytest
import yaml

from diloco_cli import api
from diloco_cli.launch import sweep
from diloco_cli.spec.checks.changes import changes_to_experiment
from support.command import Background, diloco, events, in_process, summary
from support.corpora import DOCUMENTS, saved
from support.specs import MICRO, compose_afresh
from support.wandb_files import read_offline_run

ONE_PROCESS = (*MICRO, "method=data_parallel", "topology.count=1", "eval.count=1", "wandb.mode=disabled")
BRIEF = (*ONE_PROCESS, "train.steps=20")


def table_of(folder):
    with (folder / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mesh.tensor=1,3", "seed=1,2"], "With mesh.tensor=3 seed=1: mesh.tensor=3 does not divide"),
        (["data=text", f"data.paths={__file__},absent.txt"], "absent.txt"),
        (["optimizer.lr=interval(0,1)"], "add hydra/sweeper=optuna"),
        (["seed=1,2", "hydra.sweep.subdir=same"], "same is the directory of another point (seed=1)"),
        (["seed=1,2", "method=data_parallel", "method.period=6"], "method.period=6 has no effect"),
        (["seed=1,2", "hydra.job.chdir=true"], "hydra.job.chdir has no effect"),
    ],
    ids=["config", "data", "endless", "directory", "idle", "hydra's runner"],
)
def test_one_bad_point_keeps_all_from_starting(overrides, message, tmp_path):
    result = in_process("train", "-m", *overrides, cwd=tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_an_override_need_only_have_an_effect_on_some_points():
    result = in_process("plan", "-m", "method=decoupled,data_parallel", "compression=int8")
    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == ["method=decoupled", "method=data_parallel"]


def test_plan_sweeps_what_an_experiment_declares_and_what_the_command_adds(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\nhydra:\n  sweeper:\n    params:\n      compression: int4,int8\n      seed: 1,2\n"
    )
    result = diloco("plan", "-m", "-cd", tmp_path, "+experiment=mine", "seed=7", "topology.count=2,3", "--json")
    plans = json.loads(result.stdout)
    assert [each["overrides"][0] for each in plans] == ["compression=int4"] * 2 + ["compression=int8"] * 2
    assert [each["pools"][0]["count"] for each in plans] == [2, 3, 2, 3]


@pytest.mark.slow
def test_two_points_fail_the_others_finish_and_a_second_go_repeats_only_the_failures(tmp_path):
    sweep = "train", "-m", "-j2", *BRIEF, "hydra.sweep.dir=sweep", "wandb.mode=offline", "optimizer.lr=1e30,0.008"
    sweep += ("failure.max_rollbacks=0",)
    result = diloco(*sweep, "run.name='=SUM(A1)','[bold]<script>'", cwd=tmp_path, COLUMNS="120")
    assert result.returncode == 1, result.stderr
    assert result.stdout.index("failed: training diverged") < result.stdout.index("point 3")
    assert "[bold]<script>" in result.stdout.splitlines()[-6] + result.stdout.splitlines()[-5]
    rows = table_of(folder := tmp_path / "sweep")
    assert [(row["point"], row["state"]) for row in rows] == [
        ("2", "finished"),
        ("3", "finished"),
        ("0", "failed"),
        ("1", "failed"),
    ]
    assert (rows[0]["run.name"], float(rows[0]["eval_loss"])) == ("'=SUM(A1)", summary(folder / "2")["eval_loss"])
    logged = [read_offline_run(folder / point) for point in "0123"]
    assert [each.exit_code for each in logged] == [1, 1, 0, 0]
    assert (len({each.group for each in logged}), len({each.config["wandb"]["id"] for each in logged})) == (1, 4)

    again = diloco(*sweep, "run.name='[bold]<script>'", cwd=tmp_path)
    assert "1 of 2 points have finished before" in again.stdout
    assert [len(events(folder / point, "launched")) for point in "0123"] == [1, 2, 1, 1]
    assert diloco("report", folder).returncode == 0
    assert "<title>4 runs" in (folder / "report.html").read_text()


@pytest.mark.slow
def test_a_sweep_that_is_stopped_goes_on_where_it_was(tmp_path):
    sweep = "train", "-m", *ONE_PROCESS, "train.min_step_seconds=0.1", "train.steps=60,2", f"run.dir={tmp_path}/sweep"
    (tmp_path / "sweep").mkdir()
    with Background(tmp_path / "sweep/0", *sweep) as run:
        run.until("step")
        run.process.terminate()
        assert (run.wait(), run.processes()) == (143, [])
    assert [row["state"] for row in table_of(tmp_path / "sweep")] == ["stopped", "not started"]
    result = diloco(*sweep)
    assert (result.returncode, "the budgets differ" in result.stdout) == (0, True)
    assert [step["step"] for step in events(run.directory, "step")] == list(range(1, 61))


@pytest.mark.slow
def test_a_point_that_was_resumed_otherwise_or_whose_text_has_changed_is_trained_anew(tmp_path):
    text = saved(tmp_path, "".join(DOCUMENTS))
    job = *ONE_PROCESS, "platform=virtual", "train.steps=2", "data=text", f"data.paths={text}"
    sweep = "train", "-m", *job, "optimizer.lr=choice(0.01)", f"hydra.sweep.dir={tmp_path}/sweep"

    def rerun():
        result = in_process(*sweep)
        assert result.returncode == 0, result.stdout + result.stderr
        return [row["point"] for row in table_of(tmp_path / "sweep")], result.stdout

    assert rerun()[0] == ["0"]
    assert diloco("resume", tmp_path / "sweep/0", "train.steps=4", "optimizer.lr=0.02").returncode == 0
    points, output = rerun()
    assert points == ["1"]
    assert "Point 0 is left out, since it was resumed with train.tokens=512 optimizer.lr=0.02" in output
    text.touch()
    assert rerun()[0] == ["1"]
    text.write_text("Other text. " * 999)
    points, output = rerun()
    assert points == ["2"]
    assert "Point 1 is left out, since its text has changed" in output
    text.unlink()
    assert rerun()[0] == ["2"]


def test_a_resume_that_only_keeps_a_run_going_is_the_same_experiment():
    first = compose_afresh("train.steps=10")
    later = first.with_budget_pinned().with_values("failure", max_restarts=99).with_values("run", dir="moved")
    assert list(changes_to_experiment(first, later, ["optimizer.lr"])) == []
    assert list(changes_to_experiment(first, later, ["failure"])) == ["failure.max_restarts=99"]


@pytest.mark.skipif(not importlib.util.find_spec("optuna"), reason="needs the `optuna` extra")
@pytest.mark.slow
def test_a_search_over_held_out_samples_is_refused_before_it_trains(tmp_path):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_jobs=4", "hydra.sweeper.sampler.seed=1", "train.seq_len=8,16,32"
    result = in_process("train", "-m", "data=synthetic", *search, cwd=tmp_path)
    assert result.returncode == 2
    assert "so a search cannot compare their losses" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("optuna"), reason="needs the `optuna` extra")
def test_optuna_minimises_the_held_out_loss(tmp_path):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "optimizer.lr=tag(log,interval(1e-4,1e-2))"
    result = diloco("train", "-m", "-j2", *BRIEF, *search, f"hydra.sweep.dir={tmp_path}")
    assert result.returncode == 0, result.stderr
    best, found = table_of(tmp_path)[0], yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert (found["best_value"], found["best_params"]["optimizer.lr"]) == (
        float(best["eval_loss"]),
        float(best["optimizer.lr"]),
    )


@pytest.mark.slow
def test_the_api_composes_plans_trains_and_reads(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    spec = api.compose(*BRIEF, f"run.dir={tmp_path}")
    run = api.train(spec)
    assert run.summary["parameters"] == api.plan(spec).parameters
    assert sum(step["tokens"] for step in api.events(run.directory, "step")) == run.summary["tokens"] == spec.budget
    with pytest.raises(api.InputError, match="already holds a run"):
        api.train(spec)
    with pytest.raises(api.InputError, match=r"platform\.image has no value"):
        api.train(api.compose("+experiment=gemma12b"))


def test_points_that_differ_in_values_are_merged_and_checked_once(tmp_path):
    with (
        mock.patch.object(hydra, "compose", wraps=hydra.compose) as merges,
        mock.patch.object(sweep, "check_new_run") as checks,
        mock.patch.object(sweep.Sweep, "_train") as training,
    ):
        in_process("train", "-m", "seed=1,2", "optimizer.lr=1e-3,2e-3", "hydra.sweep.dir=grid", cwd=tmp_path)
    assert [point.spec.run.dir for point in training.call_args.args[0]] == [f"grid/{number}" for number in range(4)]
    assert (merges.call_count, checks.call_count) == (2, 1)  # one merge is for the sweep's own settings
