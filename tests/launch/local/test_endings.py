"""However a run ends, it leaves no process behind."""

import os
import signal

import pytest

from support.command import ENDLESS, Background, summary


def test_ctrl_c_saves_and_exits_with_130(tmp_path):
    with Background.train(tmp_path / "run", *ENDLESS) as run:
        run.until("round")
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.wait() == 130
        assert run.processes() == []
    assert summary(run.directory)["state"] == "stopped"
    assert list(run.directory.glob("checkpoints/*/manifest.json"))
    assert "Traceback" not in run.output


@pytest.mark.slow
def test_ctrl_c_during_start_up(tmp_path):
    with Background.train(tmp_path / "run", *ENDLESS) as run:
        run.until("island_started")
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.wait() == 130
        assert run.processes() == []
    assert summary(run.directory)["state"] == "stopped"


@pytest.mark.slow
def test_a_killed_parent_takes_its_children_along_even_a_frozen_one(tmp_path):
    with Background.train(tmp_path / "run", *ENDLESS, "wandb.mode=offline") as run:
        run.until("round")
        run.until("wandb")
        os.kill(run.pid("island-0"), signal.SIGSTOP)
        assert len(run.processes()) >= 5
        run.process.kill()
        run.assert_nothing_is_left()
