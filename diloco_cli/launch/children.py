"""The processes of a local run."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys

from diloco_cli.launch.devices import with_count
from diloco_cli.spec.run import IslandSpec, RunSpec
from diloco_cli.store.directory import RunDirectory

TOKEN_VARIABLE = "DILOCO_TOKEN"

# Without these, glibc returns a step's buffers to the kernel and faults them in again for the next step.
_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
    "MALLOC_TOP_PAD_": str(2**26),
    "MALLOC_ARENA_MAX": "1",
}
# Islands that fill every core must not keep the syncer from answering them.
_ISLAND_NICENESS = 5


class Child:
    """Leads a process group of its own: Ctrl-C reaches only the parent, and helpers end with the child."""

    def __init__(
        self, name: str, run: RunDirectory, arguments: list[str], environment: dict[str, str], lifeline: int
    ) -> None:
        self.name = name
        self.log = run.log(name)
        # -P keeps modules in the working directory from shadowing installed ones.
        command = [
            sys.executable,
            "-P",
            "-m",
            "diloco_cli",
            *arguments,
            f"--lifeline={lifeline}",
            str(run.path.absolute()),
        ]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[lifeline],
                process_group=0,
            )

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    @property
    def outcome(self) -> str:
        if (code := self.process.wait()) < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        last_line = self.log.read_bytes()[-1000:].decode(errors="replace").strip().rpartition("\n")[2]
        return f"exited with code {code}" + (f": {last_line.rstrip('.')}" if last_line else "")

    def kill(self) -> None:
        # macOS refuses to signal a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Children(contextlib.AbstractContextManager["Children"]):
    """No child outlives this context, nor this process."""

    def __init__(self, run: RunDirectory, spec: RunSpec) -> None:
        self._run = run
        self._lifeline = os.pipe()
        self.alive: list[Child] = []
        self._environment = os.environ | {
            TOKEN_VARIABLE: secrets.token_hex(32),
            "JAX_PLATFORMS": "cpu",
            "PYTHONUNBUFFERED": "1",
        }
        # A child that inherits this would log through someone else's W&B helper.
        self._environment.pop("WANDB_SERVICE", None)
        if spec.platform.compile_cache:
            self._environment["JAX_COMPILATION_CACHE_DIR"] = spec.platform.compile_cache
            self._environment.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

    def start_syncer(self) -> Child:
        return self._start("syncer", ["syncer"], self._environment, devices=1)

    def start_island(self, island: IslandSpec) -> Child:
        arguments = ["island", f"--name={island.name}"]
        child = self._start(island.name, arguments, _ALLOCATOR | self._environment, island.devices)
        with contextlib.suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, child.process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _ISLAND_NICENESS)
        return child

    def reap(self) -> list[Child]:
        """The children that have exited since the last call."""
        exited = [child for child in self.alive if not child.running]
        for child in exited:
            child.kill()
            self.alive.remove(child)
        return exited

    def __exit__(self, *_: object) -> None:
        for child in self.alive:
            child.kill()
        for descriptor in self._lifeline:
            os.close(descriptor)

    def _start(self, name: str, arguments: list[str], environment: dict[str, str], devices: int) -> Child:
        flags = with_count(environment.get("XLA_FLAGS", ""), devices)
        self.alive.append(Child(name, self._run, arguments, environment | {"XLA_FLAGS": flags}, self._lifeline[0]))
        return self.alive[-1]
