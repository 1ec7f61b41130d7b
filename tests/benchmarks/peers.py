"""The peers' own environments, earlier releases, pretrained models, and a network that reaches nothing."""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

ROOT = Path(__file__).parents[2]
FIRST_RELEASE = "38f74ba"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = f"{SMOLLM2}-Instruct"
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


def checked_out(commit, folder):
    """The environment in which `diloco` is that commit."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    for name in "conf", "models":
        (folder / name).rename(folder / "diloco_cli" / name)
    return {"PYTHONPATH": str(folder)}


def pretrained(name):
    """Its folder. Downloads it the first time."""
    return snapshot_download(name, cache_dir=ROOT / ".models", allow_patterns=["*.json", "*.txt", "model.safetensors"])
