"""Benchmark tasks through lm-eval. `just bench tasks` compares a real model's scores with those of its own backend."""

import csv

import pytest

from diloco_cli.errors import InputError
from diloco_cli.inference.tasks import import_harness
from diloco_cli.store.personal import trust
from support.command import QUICK, Background, diloco, events, in_process, result_of, summary, train
from support.families import CONFIGS, random_checkpoint
from support.tasks import write_task
from support.wandb_files import read_offline_run

pytestmark = pytest.mark.slow
pytest.importorskip("lm_eval")

NAMES = {"choose/acc", "choose/acc_norm", "complete/exact_match", "complete/chrf"}


def test_an_island_of_two_hosts_scores_the_tasks_as_the_command_does_while_the_other_trains(tmp_path):
    write_task(tmp_path / "tasks", "choose")
    write_task(tmp_path / "tasks", "complete")
    write_task(tmp_path / "tasks", "read")
    run = tmp_path / "run"
    job = "topology.hosts=2", "mesh.context=2", "train.steps=100", "eval.count=2", "train.min_step_seconds=0.1"
    scores = train(run, *QUICK, *job, "eval.tasks=tasks/", "wandb.mode=offline", cwd=tmp_path)["eval_scores"]
    assert scores.keys() >= NAMES
    assert result_of("eval", run, "--tasks", tmp_path / "tasks")["scores"] == pytest.approx(scores, rel=1e-4)

    midway, _ = events(run, "eval")
    # The island's own events bound the evaluation, since the syncer may record its result much later.
    signs = [event["time"] for event in events(run, "evaluating") if event["time"] < midway["time"]]
    own_steps = [step["time"] for step in events(run, "step") if step["island"] == midway["by"]]
    other_steps = [step["time"] for step in events(run, "step") if step["island"] != midway["by"]]
    paused = max(time for time in own_steps if time < signs[0])
    resumed = min([midway["time"], *(time for time in own_steps if time > paused)])
    assert signs[-1] < resumed
    assert sum(paused < time < resumed for time in other_steps) > 5
    assert events(run, "island_lost") == []

    assert [row["tasks/choose/acc"] for row in read_offline_run(run).rows if "tasks/choose/acc" in row][-1] == scores[
        "choose/acc"
    ]
    assert in_process("report", run).returncode == 0
    assert all(title in (run / "report.html").read_text() for title in ("Scores on tasks", "Scores above 1"))
    assert "eval.tasks" in trust.imported_code({"eval": {"tasks": [str(tmp_path / "tasks")]}})


def test_a_sweep_shows_the_scores_beside_the_loss(tmp_path):
    tasks = f"eval.tasks={write_task(tmp_path / 'tasks', 'choose')}"
    job = [key for key in QUICK if not key.startswith("method.")]
    methods = "platform=virtual", "method=decoupled,data_parallel", "train.steps=6"
    result = diloco("train", "-m", *job, *methods, tasks, f"hydra.sweep.dir={tmp_path / 'sweep'}", COLUMNS="200")
    assert (result.returncode, "choose/acc_norm" in result.stdout.rpartition("point")[2]) == (0, True), result.stderr
    with (tmp_path / "sweep/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2
    for row in rows:
        assert float(row["choose/acc"]) == summary(tmp_path / row["directory"])["eval_scores"]["choose/acc"]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("choose", {"dataset_kwargs": {"data_files": {"test": "gone.jsonl"}}}, "cannot be loaded: FileNotFoundError"),
        ("complete", {"generation_kwargs": {"until": ["."], "num_beams": 4}}, "generates with num_beams=4"),
        ("complete", {"unsafe_code": True}, "runs the code that the model writes"),
    ],
)
def test_a_task_that_cannot_be_scored_is_refused_before_a_run_begins(kind, settings, message, tmp_path):
    result = in_process("train", f"eval.tasks={write_task(tmp_path, kind, **settings)}", cwd=tmp_path)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mine.yaml", "task: [mine", r"mine.yaml cannot be read: while parsing"),
        ("mine.yaml", "task: choose", r"mine.yaml defines choose, and so does \S+choose.yaml"),
        ("mine.yml", "task: mine", "a file that ends in .yaml"),
    ],
)
def test_a_file_that_lm_eval_passes_over_is_refused_with_the_cause(name, text, message, tmp_path):
    write_task(tmp_path, "choose")
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        import_harness().load_tasks([str(tmp_path / name)])


def test_a_data_parallel_run_stops_in_the_middle_of_its_tasks(tmp_path):
    tasks = f"eval.tasks={write_task(tmp_path / 'tasks', 'complete', documents=100_000)}"
    job = [key for key in QUICK if not key.startswith("method.")]
    with Background.train(tmp_path / "run", *job, "method=data_parallel", "train.steps=4", tasks) as run:
        run.until("evaluating")
        assert in_process("stop", run.directory).returncode == 0
        run.wait()
    assert (summary(run.directory)["state"], events(run.directory, "eval")) == ("stopped", [])


def test_a_group_gives_its_own_score_or_else_those_of_its_tasks(tmp_path):
    model = random_checkpoint(tmp_path / "model", CONFIGS["llama2"])
    write_task(tmp_path, "choose")
    (tmp_path / "mean.yaml").write_text("group: mean\ntask: [choose]\naggregate_metric_list: [{metric: acc}]")
    (tmp_path / "all.yaml").write_text("group: all\ntask: [choose]")
    of_mean, of_all = (
        result_of("eval", model, "--tokenizer=bytes", "--tasks", tmp_path / name, "eval.fewshot=1")["scores"]
        for name in ("mean.yaml", "all.yaml")
    )
    assert (of_mean, set(of_all)) == ({"mean/acc": of_all["choose/acc"]}, {"choose/acc", "choose/acc_norm"})
