"""One host: what it has, installing diloco on it, and running Python there. Each is a script on `sh`'s input."""

import base64
import functools
import hashlib
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

from diloco_cli.errors import DilocoError, InputError
from diloco_cli.launch.cluster.ssh.facts import OLDEST_DRIVERS, Facts, parse, probe
from diloco_cli.launch.cluster.ssh.wheel import Wheel
from diloco_cli.spec.data import token_places
from diloco_cli.spec.platforms import Ssh, host_and_path
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.buckets.failures import EXTRAS
from diloco_cli.store.ssh.client import INSTALLS, Unreachable, run_script, ssh_command, target

_QUICK_SECONDS = 20
_INSTALL_SECONDS = 3600
_AT_ONCE = 32
_SURROUNDINGS = f"""\
installs=$HOME/{INSTALLS}
PATH=$PATH:$HOME/.local/bin:$installs/uv/bin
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


class Machine:
    """One SSH host of a run, under the name that the user's SSH config knows it by."""

    def __init__(self, name: str, spec: RunSpec) -> None:
        self.name = name
        self._platform = cast(Ssh, spec.platform)
        self._slices = [pool.slice for pool in spec.pools.values() if name in pool.machines]
        self._python = self._platform.python or f"{sys.version_info.major}.{sys.version_info.minor}"
        self._runs_the_syncer = spec.syncer_host == name
        self._scores_tasks = bool(spec.eval.tasks)
        self._urls = [spec.run.dir or "", *token_places(spec.data)]
        self._run_id = spec.wandb.id
        folder = spec.run.dir or ""
        self.holds_the_directory = self._runs_the_syncer and (not folder or folder.startswith("ssh://"))
        # The path of the run's directory on this host. It is None if that is elsewhere, or is yet to be chosen.
        self.run_folder = host_and_path(folder)[1] if self.holds_the_directory and folder else None
        self._facts: Facts | None = None

    @property
    def facts(self) -> Facts:
        """The facts of the host, which is asked only once."""
        # Before Python 3.12, a cached_property has one lock for all instances, and hosts would be asked one by one.
        if self._facts is None:
            self._facts = parse(self.run(probe(self._run_id, self.run_folder)))
        return self._facts

    @property
    def has_answered(self) -> bool:
        """Whether the host has been asked for its facts, and has given them."""
        return self._facts is not None

    @property
    def needed_gpus(self) -> int:
        gpu_slices = [pool_slice for pool_slice in self._slices if pool_slice.chip.platform == "gpu"]
        return max((pool_slice.devices for pool_slice in gpu_slices), default=0)

    @functools.cached_property
    def address(self) -> str:
        """The host name or address that its name stands for in the user's SSH config."""
        settings = subprocess.run(["ssh", "-G", *target(self.name)], capture_output=True, text=True).stdout
        return next(line.split()[1] for line in settings.splitlines() if line.startswith("hostname "))

    def problems(self) -> list[str]:
        """Returns the reasons why the host cannot be installed on, or lacks the GPUs for its islands."""
        try:
            facts = self.facts
        except DilocoError as error:
            return [str(error)]
        needed_gpus = self.needed_gpus

        problems = []
        if not facts.has_installer:
            problems.append(f"{self.name} has no Python to install with. It needs python3 with pip, or uv.")
        if needed_gpus > len(facts.gpus):
            problems.append(
                f"An island needs {needed_gpus} of {self.name}'s GPUs, but nvidia-smi shows {len(facts.gpus)} there."
            )
        if needed_gpus and facts.gpus and not facts.cuda:
            oldest_driver = min(OLDEST_DRIVERS.values())
            problems.append(f"The NVIDIA driver of {self.name} is too old. JAX needs {oldest_driver} or newer.")
        return problems

    def install(self, wheel: Wheel) -> None:
        try:
            self.run(self.installing(wheel), _INSTALL_SECONDS)
        except Unreachable:
            raise
        except DilocoError as error:
            way_out = "platform.python chooses the Python, and platform.env can name a package index."
            raise InputError(f"diloco cannot be installed. {error} {way_out}") from None

    def installing(self, wheel: Wheel) -> str:
        """Returns a script that carries the wheel and installs it, and ends as `using` does.

        The script takes no time if this install is there already.
        """
        folder = self._folder_of(wheel)
        extras = self._extras()
        requirement = f"./{folder}/{wheel.name}"
        if extras:
            requirement += f"[{extras}]"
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
        """Returns a line of a script that leaves the interpreter in $python, once the wheel has been installed."""
        return f"python=$installs/{self._folder_of(wheel)}/bin/python\n"

    def script(self, body: str) -> str:
        """Returns a whole script: `body`, after the variables of `platform.env` and those that all scripts rely on.

        It is in braces, so that the shell reads it whole before any of it runs.
        """
        return f"{{\n{exports(self._platform.env)}{_SURROUNDINGS}{body}\n}} </dev/null\n"

    def command(self, *options: str) -> list[str]:
        """Returns the `ssh` command that runs the script on its standard input on this host."""
        return ssh_command(self.name, "sh -s", *options)

    def run(self, body: str, timeout_seconds: float = _QUICK_SECONDS) -> str:
        """Runs `body` as a script on the host, and returns its output. Raises `Unreachable` if SSH itself fails."""
        return run_script(self.name, self.script(body), timeout_seconds)

    def _folder_of(self, wheel: Wheel) -> str:
        """Returns the name of the install's folder, which differs whenever anything that is installed does."""
        settings = wheel.constraints, self._extras(), self._python, self._platform.packages
        return hashlib.sha256(wheel.content + repr(settings).encode()).hexdigest()[:16]

    def _extras(self) -> str:
        """Returns the package's extras that this host needs, joined by commas.

        Only the syncer reads a bucket. Islands get everything from the syncer, and so need no credentials.
        """
        extra_by_platform = {"gpu": self.facts.cuda, "tpu": "tpu", "cpu": None}
        extras = {extra_by_platform[pool_slice.chip.platform] for pool_slice in self._slices}
        if self._scores_tasks and self._slices:
            extras.add("eval")
        if self._runs_the_syncer:
            schemes = (url.partition("://")[0] for url in self._urls)
            extras |= {EXTRAS.get(scheme) for scheme in schemes}
        return ",".join(sorted(extra for extra in extras if extra))


def python(arguments: Sequence[str], stdin: bytes = b"") -> str:
    """Returns a line of a script that runs $python with these arguments and this input.

    printf is built into the shell, so no process has `stdin` on its command line.
    """
    return f'printf %s {shlex.quote(stdin.decode())} | "$python" {shlex.join(arguments)}\n'


def exports(variables: Mapping[str, str]) -> str:
    """Returns the lines of a script that export these variables."""
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def at_once(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Calls `work` for each item on several threads, and returns the results in order."""
    with ThreadPoolExecutor(_AT_ONCE, "ssh") as threads:
        return list(threads.map(work, items))
