"""One plug-in of each kind, from a folder of the user's own, on real processes."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from support.command import ENDLESS, NIMBLE, Background, diloco, events, merged_again, summary

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
CHOICES = "optimizer=signum", "outer=clipped", "method=median", "compression=sign"
SCHEDULE = "optimizer.schedule={_target_:ideas.SquareRootDecay,warmup:1e-5}"
PACE = "train.min_step_seconds=0.15"  # the replay repeats every step that is taken while the test waits

pytestmark = pytest.mark.slow


def test_they_survive_a_killed_island_a_killed_syncer_and_a_resume_and_are_replayed(tmp_path):
    mine, run = shutil.copytree(EXAMPLES, tmp_path / "mine"), tmp_path / "run"
    with Background.train(run, f"--config-dir={mine}", *CHOICES, SCHEDULE, *ENDLESS, *NIMBLE, PACE) as live:
        for name in "island-1", "syncer":
            live.until("checkpoint", after=time.time())
            os.kill(live.pid(name), signal.SIGKILL)
            live.until("recovery", lost=name)
            merged_again(live, "island-0", "island-1")
        assert diloco("stop", run).returncode == live.wait() == 0
    tokens = summary(run)["tokens"] + 5000
    resumed = diloco("resume", run, f"train.tokens={tokens}")
    assert resumed.returncode == 0, resumed.stderr
    assert summary(run)["eval_loss"] < 3.5
    restored = [(each["island"], each["moments"]) for each in events(run, "island_restored")]
    assert sorted(restored[-2:]) == [("island-0", "island-0"), ("island-1", "island-1")]
    assert restored[-3][1] is not None
    assert not events(run, "anchor_mismatch")

    replayed = diloco("replay", run)
    assert summary(run / "replay")["model_hash"] == summary(run)["model_hash"], replayed.stdout

    (mine / "ideas.py").write_text("raise SystemExit(9)")
    for command in ["status"], ["report"], ["export", tmp_path / "out"]:
        assert diloco(command[0], run, *command[1:], PYTHONPATH=str(mine)).returncode == 0
