"""How `ssh` fails, with a script in its place."""

import os

import psutil
import pytest

from diloco_cli.errors import StorageError
from diloco_cli.store.paths import location_of


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", "echo diloco-has-logged-in"], ids=["at the login", "after it"])
def test_a_jump_that_outlives_its_ssh_is_not_waited_for(tmp_path, monkeypatch, before):
    lines = "#!/bin/sh", before, "sleep 60 >/dev/null &", f"echo $! >{tmp_path}/jump", "echo timed out >&2", "exit 255"
    (tmp_path / "ssh").write_text("\n".join(lines))
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    with pytest.raises(StorageError, match=r"far cannot be reached \(timed out\)"):
        location_of("ssh://far/run/file").read()

    jump = psutil.Process(int((tmp_path / "jump").read_text()))
    assert jump.status() != psutil.STATUS_ZOMBIE
    jump.kill()
