"""A job outlives the launcher that started it, which may be a newer version by the time that it looks again."""

import shutil
from pathlib import Path

from diloco_cli.worker import restarter


def test_a_jobs_state_of_format_1_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (folder := tmp_path / "diloco/jobs/run-island-0").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("fixtures") / "job-state-1.json", folder / "state.json")
    stored = restarter.JobState("launch-1", 4242, is_over=True, reason="it exited with code 1")
    assert restarter.states("run-*") == {"run-island-0": stored}
