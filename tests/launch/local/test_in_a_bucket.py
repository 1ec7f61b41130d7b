"""A local run on a spot machine, with its directory on a real S3 server."""

import json

import pytest

from support.command import ENDLESS, Background, diloco, eventually
from support.s3 import BUCKET, S3Server

pytestmark = pytest.mark.cluster
URL = f"s3://{BUCKET}/runs/spot"


def machine(folder):
    """The variables of a machine that shares nothing with the others, but for the tests' compiled programs."""
    folder.mkdir()
    return dict.fromkeys(("XDG_STATE_HOME", "TMPDIR"), str(folder))


def test_the_machine_vanishes_and_the_run_resumes_on_another(tmp_path, monkeypatch):
    with S3Server(tmp_path) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)

        def recorded(kind):
            return [event for event in server.events("runs/spot") if event["event"] == kind]

        job = *ENDLESS, "train.min_step_seconds=0.1", "checkpoint.every_seconds=2", f"run.dir={URL}"
        with Background(tmp_path / "first", "train", *job, **machine(tmp_path / "first")) as first:
            eventually(lambda: first.process.poll() or "saved checkpoint" in first.output, "a checkpoint")
            second = machine(tmp_path / "second")
            assert "is live" in diloco("resume", URL, cwd=tmp_path, **second).stderr, first.output
        assert list(tmp_path.glob("first/diloco/logs/*/island-0.log"))

        # Events reach the bucket seconds late, so those of the newest checkpoints may have gone with the machine.
        saved = json.loads(diloco("checkpoints", URL, "--json", cwd=tmp_path, **second).stdout)
        budget = saved[-1]["tokens"] + 8000
        resumed = diloco("resume", URL, f"train.tokens={budget}", cwd=tmp_path, **second)
        assert (resumed.returncode, "Finished" in resumed.stdout) == (0, True), resumed.stdout + resumed.stderr
        assert [event["source"] for event in recorded("training_began")] == ["seed", "checkpoint"]
        assert recorded("process_exited") == []
        assert not (tmp_path / "s3:").exists()
