"""The courier, with a shell of this machine in the place of SSH. test_ssh.py has it with a real host and store."""

import subprocess
import sys

from diloco_cli.errors import DilocoError
from diloco_cli.store.buckets.failures import KEYS_FILE_VARIABLE
from diloco_cli.worker import courier, restarter
from diloco_cli.worker.restarter import JobFolder, JobState


def test_keys_that_cannot_be_renewed_are_reported_until_they_can_and_go_with_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(courier, "_LOOK_SECONDS", 0.01)
    monkeypatch.setattr(
        courier.client, "run_script", lambda _, script, __: subprocess.run(["sh"], input=script.encode())
    )
    session = JobFolder("syncer.session")
    session.path.mkdir(parents=True)
    session.write(JobState("launch"))
    file = JobFolder("syncer").private / KEYS_FILE_VARIABLE
    ended = tmp_path / "ended"
    answers = iter(["first", DilocoError("logged out."), "second"])
    seen = []

    def fetch():
        seen.append((file.read_text() if file.exists() else None, session.read().reason))
        answer = next(answers, None)
        if isinstance(answer, DilocoError):
            raise answer
        if answer is None:
            ended.touch()
        return answer or "second"

    monkeypatch.setattr(courier, "_key_fetcher", lambda: fetch)
    waiting = f"import os, sys, time\nwhile not os.path.exists({str(ended)!r}): time.sleep(0.01)\nsys.exit(7)"
    files = {KEYS_FILE_VARIABLE: "those of the launch"}
    errand = courier.Errand("host", "syncer", "syncer.session", files, "", [sys.executable, "-c", waiting], "", ".")
    assert courier.carry_out(errand) == 7
    assert seen[:4] == [(None, None), ("first", None), ("first", "logged out"), ("second", None)]

    JobFolder("syncer").write(JobState("launch"))
    restarter.stop("syncer")
    subprocess.run(["sh"], input=courier.sending("syncer", files, is_renewal=True).encode(), capture_output=True)
    assert not file.parent.exists()
