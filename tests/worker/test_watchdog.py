import os
import subprocess
import sys

import pytest

from diloco_cli.worker import watchdog
from support.command import TIMEOUT, eventually

PROGRAM = """
import sys
from diloco_cli.worker.watchdog import Watchdog
with Watchdog(400) as watchdog:
    watchdog.expect({stuck}, {frozen})
    sys.stdin.readline()
"""


@pytest.mark.parametrize(("stuck", "frozen"), [(0, 400), (400, -1)], ids=["stuck", "frozen"])
def test_a_process_that_breaks_its_promise_is_killed(stuck, frozen):
    command = [sys.executable, "-c", PROGRAM.format(stuck=stuck, frozen=frozen)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.wait(TIMEOUT) == -9
        assert "frozen or stuck" in process.stderr.read()


def test_a_healthy_one_is_left_alone_and_the_probe_tells_them_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    probe = [sys.executable, *watchdog.ARGUMENTS]
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM.format(stuck=400, frozen=400)], stdin=subprocess.PIPE
    ) as process:
        eventually(lambda: list(tmp_path.iterdir()), "the watchdog")
        assert subprocess.run(probe).returncode == 0
    assert (process.returncode, list(tmp_path.iterdir())) == (0, [])
    (tmp_path / "diloco-pulse-1").touch()
    os.utime(tmp_path / "diloco-pulse-1", (0, 0))
    assert subprocess.run(probe, capture_output=True).returncode == 1
