"""One host: what it has, installing diloco on it, and running Python there. Each is a script on `sh`'s input."""

import base64
import functools
import hashlib
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar, cast

from diloco_cli.errors import LOG_MARK, DilocoError, InputError
from diloco_cli.launch.cluster.ssh.wheel import Wheel
from diloco_cli.spec.platforms import Ssh
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.buckets.failures import EXTRAS
from diloco_cli.store.ssh.client import FAILURE_EXIT_CODE, INSTALLS, ssh_command, target, why_unreachable

_QUICK_SECONDS = 20
_INSTALL_SECONDS = 3600
_AT_ONCE = 32
_OLDEST_DRIVERS = {"cuda13": 580, "cuda12": 525}
_OLDEST_GPU_OF_CUDA_13 = 7.5
_SURROUNDINGS = f"""\
installs=$HOME/{INSTALLS}
PATH=$PATH:$HOME/.local/bin:$installs/uv/bin
"""
_PROBE = """\
echo
echo "client ${SSH_CLIENT%% *}"
{ command -v uv || python3 -m pip --version; } >/dev/null 2>&1 && echo "installer yes"
nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | sed -n 's/^[0-9]/gpu &/p'
"""
# A home folder may be shared between hosts, hence the lock.
_INSTALL = """\
set -e
mkdir -p "$installs"
cd "$installs"
if ! [ -e {folder}/complete ]; then (
    flock 9
    [ -e {folder}/complete ] && exit
    command -v uv >/dev/null || PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --target uv 'uv>=0.9,<1'
    rm -rf {folder}
    uv venv --quiet --no-project --python {python} {folder}
    printf %s {content} | base64 -d >{folder}/{wheel}
    printf %s {constraints} >{folder}/constraints.txt
    uv pip install --quiet --python {folder} --constraints {folder}/constraints.txt {requirements}
    touch {folder}/complete
) 9>lock; fi
ln -sfn {folder} current
"""

T = TypeVar("T")
R = TypeVar("R")


class Unreachable(DilocoError):
    """SSH itself has failed."""


class Facts(NamedTuple):
    client: str  # this machine's address, as the host sees it
    has_installer: bool
    gpus: list[tuple[int, float]]  # the driver's major version, and the compute capability

    @property
    def cuda(self) -> str | None:
        """The extra that suits the driver and the GPUs."""
        driver, capability = map(min, zip(*self.gpus, strict=True)) if self.gpus else (0, 0)
        suitable = (name for name, oldest in _OLDEST_DRIVERS.items() if driver >= oldest)
        return next((name for name in suitable if name != "cuda13" or capability >= _OLDEST_GPU_OF_CUDA_13), None)


class Machine:
    def __init__(self, name: str, spec: RunSpec) -> None:
        self.name = name
        self._platform = cast(Ssh, spec.platform)
        self._slices = [pool.slice for pool in spec.pools.values() if name in pool.machines]
        self._python = self._platform.python or "{}.{}".format(*sys.version_info)
        self._holds_the_run = spec.syncer_host == name
        self._urls = [spec.run.dir or "", *spec.data.prepared]

    @functools.cached_property
    def facts(self) -> Facts:
        lines = [line.partition(" ") for line in self.run(_PROBE).splitlines()]
        said = {key: value for key, _, value in lines}
        gpus = (value.split(", ") for key, _, value in lines if key == "gpu")
        versions = [(int(driver.partition(".")[0]), float(capability)) for driver, capability in gpus]
        return Facts(said.get("client", ""), "installer" in said, versions)

    @functools.cached_property
    def address(self) -> str:
        """What its name stands for in the user's SSH config."""
        settings = subprocess.run(["ssh", "-G", *target(self.name)], capture_output=True, text=True).stdout
        return next(line.split()[1] for line in settings.splitlines() if line.startswith("hostname "))

    def problems(self) -> list[str]:
        try:
            facts = self.facts
        except DilocoError as error:
            return [str(error)]
        needed = max((each.devices for each in self._slices if each.chip.platform == "gpu"), default=0)
        problems = {
            f"{self.name} has no Python to install with. It needs python3 with pip, or uv.": not facts.has_installer,
            f"An island needs {needed} of {self.name}'s GPUs, but nvidia-smi shows {len(facts.gpus)} there.": (
                needed > len(facts.gpus)
            ),
            f"The NVIDIA driver of {self.name} is too old. JAX needs {min(_OLDEST_DRIVERS.values())} or newer.": (
                needed and facts.gpus and not facts.cuda
            ),
        }
        return [problem for problem, is_there in problems.items() if is_there]

    def install(self, wheel: Wheel) -> None:
        try:
            self.run(self.installing(wheel), _INSTALL_SECONDS)
        except Unreachable:
            raise
        except DilocoError as error:
            way_out = "platform.python chooses the Python, and platform.env can name a package index."
            raise InputError(f"diloco cannot be installed. {error} {way_out}") from None

    def installing(self, wheel: Wheel) -> str:
        """A script that carries the wheel, and ends as `using` does. It takes no time if this install is there."""
        folder = self._folder_of(wheel)
        extras = self._extras()
        requirement = f"./{folder}/{wheel.name}" + f"[{extras}]" * bool(extras)
        install = _INSTALL.format(
            folder=folder,
            python=shlex.quote(self._python),
            content=base64.b64encode(wheel.content).decode(),
            wheel=wheel.name,
            constraints=shlex.quote(wheel.constraints),
            requirements=shlex.join([requirement, *self._platform.packages]),
        )
        return install + self.using(wheel)

    def using(self, wheel: Wheel) -> str:
        """A line of a script that leaves the interpreter in $python, once the wheel has been installed."""
        return f"python=$installs/{self._folder_of(wheel)}/bin/python\n"

    def script(self, body: str) -> str:
        """In braces, so that it is read whole before any of it runs."""
        return f"{{\n{exports(self._platform.env)}{_SURROUNDINGS}{body}\n}} </dev/null\n"

    def command(self, *options: str) -> list[str]:
        return ssh_command(self.name, "sh -s", *options)

    def run(self, body: str, timeout_seconds: float = _QUICK_SECONDS) -> str:
        try:
            script = self.script(body).encode(errors="surrogateescape")
            result = subprocess.run(self.command(), input=script, capture_output=True, timeout=timeout_seconds)
        except FileNotFoundError:
            raise DilocoError("ssh is not installed, or not on PATH.") from None
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{self.name} has not answered within {timeout_seconds:g} s.") from None
        errors = result.stderr.decode(errors="replace")
        if result.returncode == FAILURE_EXIT_CODE:
            raise Unreachable(f"{why_unreachable(self.name, errors)}.")
        if result.returncode:
            last_words = errors.partition(LOG_MARK)[2] or "\n".join(errors.splitlines()[-8:])
            said = " ".join(last_words.split()).rstrip(".") or f"exit code {result.returncode}"
            raise DilocoError(f"{self.name} says: {said}.")
        return result.stdout.decode(errors="replace")

    def _folder_of(self, wheel: Wheel) -> str:
        settings = wheel.constraints, self._extras(), self._python, self._platform.packages
        return hashlib.sha256(wheel.content + repr(settings).encode()).hexdigest()[:16]

    def _extras(self) -> str:
        """Only the syncer reads a bucket. Islands get everything from it, and so need no credentials."""
        of_chips = {"gpu": self.facts.cuda, "tpu": "tpu", "cpu": None}
        extras = {of_chips[each.chip.platform] for each in self._slices}
        extras |= {EXTRAS.get(url.partition("://")[0]) for url in self._urls if self._holds_the_run}
        return ",".join(sorted(filter(None, extras)))


def python(arguments: Sequence[str], stdin: bytes = b"") -> str:
    """A line of a script. printf is built into the shell, so no process has `stdin` on its command line."""
    return f'printf %s {shlex.quote(stdin.decode())} | "$python" {shlex.join(arguments)}\n'


def exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def at_once(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(_AT_ONCE, "ssh") as threads:
        return list(threads.map(work, items))
