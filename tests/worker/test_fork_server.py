import os
import signal

import psutil
import pytest

from diloco_cli.errors import DilocoError
from diloco_cli.worker import fork_server
from support.command import TIMEOUT, eventually


@pytest.fixture
def fork(tmp_path):
    def fork(*arguments, parent_pipe=None):
        with (tmp_path / "log").open("ab", buffering=0) as log:
            return fork_server.fork(fork_server.ForkRequest(list(arguments), niceness=3), log, parent_pipe, TIMEOUT)

    yield fork
    fork_server.start_fork_server().end()


def test_a_fork_is_a_process_in_its_own_right_and_outlives_its_fork_server(fork, tmp_path):
    assert fork("status", str(tmp_path / os.fsdecode(b"caf\xe9\n"))).wait() == 2
    assert "caf" in (tmp_path / "log").read_text(errors="replace")

    (stuck := tmp_path / "stuck").mkdir()
    os.mkfifo(stuck / "spec.yaml")
    killed, orphan = (fork("status", str(stuck)) for _ in range(2))
    process = psutil.Process(orphan.pid)
    eventually(lambda: " ".join(process.cmdline()).strip() == f"diloco status {stuck}", "its title")
    assert (os.getpgid(orphan.pid), process.nice()) == (orphan.pid, min(19, os.nice(0) + 3))
    (server := process.parent()).terminate()  # which is meant for the forks
    killed.terminate()
    assert killed.wait() == -signal.SIGTERM

    server.kill()
    assert orphan.poll() is None
    orphan.terminate()
    assert orphan.wait() == -signal.SIGKILL
    assert fork("--version").wait() == 0


def test_numba_is_loaded_for_the_first_syncer_and_kept_for_its_successors(fork, tmp_path):
    def has_numba(command):
        assert fork(command, str(tmp_path / "absent")).wait() == 2
        return any("numba" in each.path for each in psutil.Process(server._process.pid).memory_maps())

    server = fork_server.start_fork_server()
    assert [has_numba("island"), has_numba("syncer")] == [False, True]


def test_an_import_that_fails_is_named(fork, tmp_path, monkeypatch):
    (tmp_path / "jax.py").write_text("raise ImportError('half installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(DilocoError, match="No process can be started: ImportError: half installed"):
        fork("--version")
