import json
import os
import subprocess
import sys
import threading

import pytest
import wandb

from diloco_cli.plan.planner import Planner
from diloco_cli.protocol.actions import Stop
from diloco_cli.report import tracking
from diloco_cli.report.faults import Alarms
from diloco_cli.report.series import Series
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.progress import Progress
from diloco_cli.store.history.timeline import Timeline
from diloco_cli.worker.oversight import oversee_end
from support.command import events, eventually
from support.made_up import MadeUpRun
from support.specs import make_spec
from support.wandb_files import read_offline_run


@pytest.mark.parametrize("credentials", ["none", "variable", "netrc"])
def test_a_login_is_found_without_a_prompt(credentials, tmp_path):
    environment = os.environ | {
        "WANDB_MODE": "",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "NETRC": str(tmp_path / "netrc"),
    }
    if credentials == "variable":
        environment["WANDB_API_KEY"] = "0" * 40
    if credentials == "netrc":
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1:9\n  login user\n  password {'0' * 40}\n")
    code = "from diloco_cli.report.wandb_account import is_logged_in; print(is_logged_in())"
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.strip() == str(credentials != "none"), result.stderr


@pytest.mark.parametrize("fault", ["raises", "blocks"])
def test_a_broken_logger_costs_one_warning(fault, tmp_path, monkeypatch):
    released = threading.Event()

    def broken(*_):
        if fault == "raises":
            raise ConnectionError("no route")
        released.wait()

    monkeypatch.setattr(tracking, "_log_to_wandb", broken)
    run = RunDirectory(tmp_path)
    with tracking.tracking(run, make_spec(), finish_seconds=60 if fault == "raises" else 0):
        pass
    released.set()
    assert len(events(tmp_path, "warning")) == 1


def test_a_server_that_cannot_be_reached_at_first_is_tried_again(tmp_path, monkeypatch):
    run, answers = MadeUpRun(tmp_path), iter([wandb.errors.CommError("timed out")] * 2)

    def begin(begin=wandb.init, **settings):
        if error := next(answers, None):
            raise error
        return begin(**settings)

    monkeypatch.setattr(wandb, "init", begin)
    monkeypatch.setattr(tracking, "RETRY_SECONDS", 0)
    with tracking.tracking(run.save("finished"), run.spec):
        eventually(lambda: events(tmp_path, "wandb"), "W&B to begin")
    assert (len(events(tmp_path, "warning")), read_offline_run(tmp_path).exit_code) == (1, 0)


def rows_of(run):
    series = Series(Timeline.of(run.spec))
    return [row for event in run.recorded for row in series.add(event)]


def test_a_row_holds_the_means_of_one_second():
    series, rows = Series(Timeline.of(make_spec())), []
    for time, loss in [(10.0, 4), (10.5, 2), (11.1, 1)]:
        step = {"island": "island-0", "step": 1, "tokens": 8, "seconds": 0.5, "lr": 0.1, "gradient_norm": 1}
        rows += series.add({"event": "step", "time": time, "loss": loss, **step})
    rows += series.add({"event": "run_end", "time": 11.2})
    assert [(row["tokens"], row["island-0/loss"]) for _, row in rows] == [(16, 3), (24, 1)]


def test_mfu_is_logged_where_the_peak_is_known(tmp_path):
    on_tpus, on_cpus = MadeUpRun(tmp_path / "tpu", "topology=two_v5e", "optimizer=adamw"), MadeUpRun(tmp_path / "cpu")
    on_tpus.train(2), on_cpus.train(2)
    (pool,) = Planner(on_tpus.spec).plan().pools
    assert rows_of(on_tpus)[0].values["train/mfu"] == pytest.approx(0.4 * 8 / (8 * 64 / pool.step_seconds))
    assert "train/mfu" not in rows_of(on_cpus)[0].values


def test_a_stall_and_a_shortage_are_each_raised_once_for_as_long_as_they_last(tmp_path):
    run = MadeUpRun(tmp_path)
    alarms, progress = Alarms(60, now=1e9), Progress.of(run.spec)

    def raised_after(seconds, names):
        run.train(seconds, names)
        for event in run.recorded:
            progress.add(event)
            assert list(alarms.add(event)) == []
        run.recorded.clear()
        return [alert.title for alert in alarms.check(progress, 1e9 + run.now)]

    assert raised_after(100, run.names) == []
    run.kill("island-0", restart_in=1)
    assert [raised_after(40, run.names[1:]) for _ in range(3)] == [[], ["The run is short of islands"], []]
    run.slot("island-0")
    assert [raised_after(40, []) for _ in range(3)] == [[], ["The run has stalled"], []]
    assert (raised_after(1, run.names), raised_after(61, [])) == ([], ["The run has stalled"])
    assert raised_after(1, run.names) + raised_after(50, []) == []
    run.record("evaluating", island="island-0")
    assert raised_after(50, []) == []
    run.kill("island-1", restart_in=None)
    assert [alert.title for alert in alarms.add(run.recorded[-1])] == ["Out of restarts"]


def test_after_a_rollback_no_row_is_lost_and_a_failure_shows_as_one(tmp_path):
    run = MadeUpRun(tmp_path, "topology.count=2")
    run.train(5)
    run.kill("island-1", restart_in=1)
    before = rows_of(run)
    run.record("training_began", epoch=2, source="checkpoint", round=2, tokens=16)
    run.train(3)
    oversee_end(run.save("failed"), run.spec, Stop("failed", "as the test says"))

    logged = read_offline_run(tmp_path)
    assert [row["tokens"] for row in logged.rows if "train/loss" in row] == [16, 32, 48, 64, 16, 32, 48, 64]
    assert [row["_step"] for row in logged.rows] == sorted({row["_step"] for row in logged.rows})
    assert [row["_step"] for row in logged.rows][: len(before)] == [row.number for row in before]
    assert (logged.exit_code, logged.alerts) == (1, ["The run has failed"])
    (table,) = tmp_path.glob("wandb/offline-*/files/media/table/faults*")
    assert [row[2:4] for row in json.loads(table.read_text())["data"]] == [
        ["island_lost", "island-1"],
        ["process_exited", "island-1"],
    ]


def test_lost_work_is_logged_and_raised(tmp_path):
    run = MadeUpRun(tmp_path, "topology.count=2", "method.fragments=1")
    run.train(2)
    run.recorded[-2]["islands"], run.recorded[-2]["kept_seconds"] = ["island-0"], [1]
    run.record("warning", message="much is lost", lost_share=0.25)
    run.record("run_end", state="finished", reason="as the test says")
    assert rows_of(run)[-1].values["sync/kept_share"] == 0.75
    assert list(Alarms(60, now=1e9).add(run.recorded[-2])) == [("The run is losing work", "much is lost.")]


def test_any_metric_of_a_step_is_logged_under_its_name_and_no_counter_is():
    spec = make_spec()
    series = Series(Timeline.of(spec))
    counters = {"time": 10.0, "step": 1, "tokens": 8, "seconds": 0.5, "data_seconds": 0.1, "memory_bytes": 9}
    series.add({"event": "step", "island": "island-0", "loss": 2, "lr": 0.1, "margin": 0.25, **counters})
    (row,) = series.add({"event": "run_end", "time": 11.2})
    of_island = {key.removeprefix("island-0/") for key in row.values if key.startswith("island-0/")}
    assert of_island == {"loss", "lr", "margin", "tokens_per_second", "straggling", "times_faulty", "times_lost"}
    assert row.values["train/margin"] == 0.25
