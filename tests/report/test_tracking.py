import os
import subprocess
import sys
import threading

import pytest

from diloco_cli.report import tracking
from diloco_cli.report.series import Series
from diloco_cli.store.directory import RunDirectory
from support.command import events
from support.specs import make_spec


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
    code = "from diloco_cli.report.tracking import is_logged_in; print(is_logged_in())"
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
    with tracking.tracking(run, make_spec(), since=0, finish_seconds=60 if fault == "raises" else 0):
        pass
    released.set()
    assert len(events(tmp_path, "warning")) == 1


def test_a_row_holds_the_means_of_one_second():
    series, rows = Series(make_spec()), []
    for time, loss in [(10.0, 4), (10.5, 2), (11.1, 1)]:
        step = {"island": "island-0", "step": 1, "tokens": 8, "seconds": 0.5, "lr": 0.1, "gradient_norm": 1}
        rows += series.add({"event": "step", "time": time, "loss": loss, **step})
    rows += series.add({"event": "run_end", "time": 11.2})
    assert [(row["tokens"], row["island-0/loss"]) for row in rows] == [(16, 3), (24, 1)]
