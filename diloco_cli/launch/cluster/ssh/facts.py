"""What a host has, as one script finds out before anything is installed."""

import re
import shlex
from typing import NamedTuple

_OLDEST_GPU_OF_CUDA_13 = 7.5  # its compute capability
OLDEST_DRIVERS = {"cuda13": 580, "cuda12": 525}
_IN_MEMORY = "tmpfs", "ramfs"
_CONTAINER_VOLUME = "/workspace"
# A provider gives its variables to the container's first process, and sshd does not pass them on.
_PROBE = r"""
echo
echo "client ${SSH_CLIENT%% *}"
{ command -v uv || python3 -c "import pip"; } >/dev/null 2>&1 && echo "installer yes"
[ -e "$installs/current/complete" ] && echo "installed yes"
nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | sed -n 's/^[0-9]/gpu &/p'
{ tr '\0' '\n' </proc/1/environ; env; } 2>/dev/null | sed -nE \
    's/^(RUNPOD_(POD_ID|PUBLIC_IP)|PUBLIC_IPADDR|(RUNPOD|VAST)_TCP_PORT_[0-9]+|KUBERNETES_SERVICE_HOST)=/variable &/p'
describe() {
    saved=$2/.cache/diloco/runs/$id
    [ -n "$id" ] && [ -d "$saved" ] && printf 'saved %s\t%s\n' "$1" "$(du -sk "$saved" 2>/dev/null)"
    folder=$2
    while [ -n "$folder" ] && ! [ -d "$folder" ]; do folder=${folder%/*}; done
    df -PkT "${folder:-/}" 2>/dev/null | { read -r _; read -r line && printf 'disk %s\t%s\n' "$1" "$line"; }
}
describe home "$HOME"
for volume in /workspace /lambda/nfs/*; do [ -d "$volume" ] && [ -w "$volume" ] && describe "$volume" "$volume"; done
if [ -n "$run" ]; then
    describe run "$run"
    [ -e "$run/spec.yaml" ] && echo "stored $(du -sk "$run" 2>/dev/null)"
fi
true
"""
_LINE_OF_DF = re.compile(r" (?P<kind>\S+) +\d+ +\d+ +(?P<free>\d+) +\S+% +(?P<mount>/.*)")


class FileSystem(NamedTuple):
    kind: str  # such as ext4
    free_bytes: int
    mount: str


class Facts(NamedTuple):
    """Holds what the probe script has found out about a host."""

    client: str  # this machine's address, as the host sees it
    has_installer: bool
    is_installed: bool  # some version of diloco is
    gpus: list[tuple[int, float]]  # the driver's major version, and the compute capability
    variables: dict[str, str]  # those in which a provider describes the container
    disks: dict[str, FileSystem]  # those of "home", of "run", and of each folder that may be a volume
    saved_bytes: dict[str, int]  # what islands have saved of the run, by the same names
    stored_bytes: int | None  # the size of the run's folder, if that holds a run

    @property
    def cuda(self) -> str | None:
        """The newest CUDA extra that suits the driver and all the GPUs, or None if none does."""
        oldest_driver = min((driver for driver, _ in self.gpus), default=0)
        oldest_gpu = min((capability for _, capability in self.gpus), default=0)
        for extra, needed_driver in OLDEST_DRIVERS.items():
            suits_gpus = extra != "cuda13" or oldest_gpu >= _OLDEST_GPU_OF_CUDA_13
            if oldest_driver >= needed_driver and suits_gpus:
                return extra
        return None

    def wipes(self, disk: FileSystem) -> bool:
        """Says whether the host is known to lose what is on that disk when it is stopped.

        RunPod and Kubernetes start a new container each time. Vast and plain Docker keep theirs.
        """
        replaces_container = "RUNPOD_POD_ID" in self.variables or "KUBERNETES_SERVICE_HOST" in self.variables
        return disk.kind in _IN_MEMORY or (replaces_container and disk.mount == "/")

    @property
    def volume(self) -> str | None:
        """The folder of a provider's volume that outlasts the home folder, if the host has one."""
        home = self.disks.get("home")
        if not home:
            return None
        is_container = home.kind == "overlay" or self.wipes(home)
        for folder, disk in self.disks.items():
            is_apart = folder.startswith("/") and disk.mount not in ("/", home.mount)
            # On a machine of its own, /workspace may as well be a scratch disk.
            if is_apart and not self.wipes(disk) and (is_container or folder != _CONTAINER_VOLUME):
                return folder
        return None

    @property
    def islands_volume(self) -> str | None:
        """The volume on which islands save their state, unless they have begun to save it in the home folder."""
        return None if "home" in self.saved_bytes else self.volume


def probe(run_id: str | None, run_folder: str | None) -> str:
    """Returns the script that prints a host's facts. `run_folder` is the run's, if the host holds it."""
    cache_name = (run_id or "").encode().hex()
    folder = run_folder or ""
    home = '"$HOME"' if folder.startswith("~") else ""
    return f"id={cache_name}\nrun={home}{shlex.quote(folder.removeprefix('~'))}{_PROBE}"


def parse(output: str) -> Facts:
    """Returns the facts in the script's output, each line of which is a key and a value."""
    answers = {}
    gpus = []
    variables = {}
    disks = {}
    saved_bytes = {}
    for line in output.splitlines():
        key, _, value = line.partition(" ")
        answers[key] = value
        if key == "gpu":
            driver, capability = value.split(", ")
            gpus.append((int(driver.partition(".")[0]), float(capability)))
        elif key == "variable":
            name, _, content = value.partition("=")
            variables[name] = content
        elif key == "saved":
            name, _, usage = value.partition("\t")
            saved_bytes[name] = _bytes_in(usage)
        elif key == "disk":
            name, _, description = value.partition("\t")
            columns = _LINE_OF_DF.search(description)
            if columns:
                disks[name] = FileSystem(columns["kind"], 1024 * int(columns["free"]), columns["mount"])

    return Facts(
        client=answers.get("client", ""),
        has_installer="installer" in answers,
        is_installed="installed" in answers,
        gpus=gpus,
        variables=variables,
        disks=disks,
        saved_bytes=saved_bytes,
        stored_bytes=_bytes_in(answers["stored"]) if "stored" in answers else None,
    )


def _bytes_in(line_of_du: str) -> int:
    kibibytes, _, _ = line_of_du.partition("\t")
    return 1024 * int(kibibytes or 0)
