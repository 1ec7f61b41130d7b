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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_works(source, tmp_path):
    # A copy, so that the build sees no leftovers of earlier ones and leaves none.
    project = tmp_path / "project"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__"))
    if source == "wheel":
        call("uv", "build", "--quiet", cwd=project)
        (package,) = project.glob("dist/*.whl")
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "test"]):
            call("git", *command, cwd=project)
        package = f"git+file://{project}"
    call("uv", "venv", "--quiet", "--python", sys.executable, "venv", cwd=tmp_path)
    call("uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", "venv/bin/python", package, cwd=tmp_path)
    shutil.rmtree(project)

    (installed,) = tmp_path.glob("venv/lib/*/site-packages")
    assert not (installed / "conf").exists()
    assert not (installed / "models").exists()
    (tmp_path / "empty").mkdir()
    settings = {"cwd": tmp_path / "empty", "program": tmp_path / "venv/bin/diloco"}
    assert "The run fits" in diloco("plan", "+experiment=gemma12b", **settings).stdout
    if source == "wheel":  # the default job, as a newcomer would run it
        assert train(tmp_path / "run", **settings, JAX_DISABLE_MOST_OPTIMIZATIONS="0")["eval_loss"] < 1.9
