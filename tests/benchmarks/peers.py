"""The peers' own environments, and a network that reaches nothing."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK_ONLY = (
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-ec",
    'PATH=$PATH:/usr/sbin ip link set lo up; exec "$@"',
    "-",
)


def python_with(peer):
    """Installs it the first time."""
    subprocess.run([Path(sys.executable).with_name("just"), "--quiet", f"_{peer}"], cwd=ROOT, check=True)
    return ROOT / f".venv-{peer}/bin/python"
