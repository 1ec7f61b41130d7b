"""The package as users install it, run from an empty directory."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import diloco, train

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")]

ROOT = Path(__file__).parents[1]


def call(*command, cwd):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


def test_an_installed_package_works(tmp_path):
    # A copy, so that the build sees no leftovers of earlier ones and leaves none.
    project = tmp_path / "project"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__"))
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "test"]):
        call("git", *command, cwd=project)
    call("uv", "build", "--quiet", "--out-dir", tmp_path / "dist", cwd=project)
    call("uv", "venv", "--quiet", "--python", sys.executable, "venv", cwd=tmp_path)
    (tmp_path / "empty").mkdir()
    settings = {"cwd": tmp_path / "empty", "program": tmp_path / "venv/bin/diloco"}

    for package in (f"git+file://{project}", *tmp_path.glob("dist/*.whl")):
        call("uv", "pip", "install", "-q", "--reinstall-package=diloco", "-p", "venv/bin/python", package, cwd=tmp_path)
        shutil.rmtree(project, ignore_errors=True)
        (installed,) = tmp_path.glob("venv/lib/*/site-packages")
        assert not (installed / "conf").exists()
        assert not (installed / "models").exists()
        assert "The run fits" in diloco("plan", "+experiment=gemma12b", **settings).stdout
    # The default job, as a newcomer would run it.
    assert train(tmp_path / "run", **settings, JAX_DISABLE_MOST_OPTIMIZATIONS="0")["eval_loss"] < 1.9
