"""Starting the processes of a run on this machine."""

import contextlib
import os
import signal
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from diloco_cli.errors import REGROUP_EXIT_CODE, REPLACE_EXIT_CODE, StorageError, logged_causes
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER, IslandSpec, shard_name
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import absolute
from diloco_cli.store.personal import trust
from diloco_cli.worker.fork_server import Forked, ForkRequest, fork

# Islands that fill every core must not keep the syncer from answering them.
_ISLAND_NICENESS = 5


def dial_arguments(dials: Sequence[str]) -> list[str]:
    """For an island, from the addresses at which it reaches the coordinator and then each shard."""
    return [f"--{flag}={','.join(each)}" for flag, each in (("syncer", dials[:1]), ("shards", dials[1:])) if each]


class Child:
    """Leads a process group of its own: Ctrl-C reaches only the parent, and helpers end with the child."""

    def __init__(self, role: str, host: int | None, process: Forked, log: Path, log_start: int) -> None:
        """`host` is None where the role has only one."""
        self.name = role if host is None else f"host {host} of {role}"
        self.host = host
        self.process = process
        self.log = log
        self._log_start = log_start

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    @property
    def was_terminated(self) -> bool:
        return self.process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)

    @property
    def was_preempted(self) -> bool:
        return self.was_terminated or self.process.returncode in (REGROUP_EXIT_CODE, REPLACE_EXIT_CODE)

    @property
    def blame(self) -> tuple[bool, bool, bool]:
        """Orders the hosts of an island that have exited. Those that only followed end in a library's error."""
        code = self.process.returncode
        return code in (-signal.SIGKILL, -signal.SIGTERM), bool(code and self._own_causes()), code != 0

    @property
    def outcome(self) -> str:
        code = self.process.wait()
        if code == REGROUP_EXIT_CODE:
            return ": ".join(["exited to form again", *self._own_causes()[-1:]]).rstrip(".")
        if code == REPLACE_EXIT_CODE:
            return "exited to be replaced"
        if self.was_terminated:
            return "got SIGTERM"
        if code < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        # Libraries go on printing as the process exits, so our own message need not be the last line.
        causes = self._own_causes() or deque(self._lines(), maxlen=1)
        return f"exited with code {code}" + (f": {causes[-1].rstrip('.')}" if causes else "")

    def kill(self) -> None:
        # macOS refuses to signal a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _lines(self) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError), self.log.open("rb") as log:
            log.seek(self._log_start)
            yield from filter(None, (line.decode(errors="replace").strip() for line in log))

    def _own_causes(self) -> list[str]:
        return logged_causes(self._lines())


class Spawner:
    """Children exit when the write end of `parent_pipe` closes."""

    def __init__(self, run: RunDirectory, spec: RunSpec, parent_pipe: int | None) -> None:
        self._run = run
        self._spec = spec
        self._parent_pipe = parent_pipe

    def syncer(self) -> Child:
        return self._spawn(SYNCER, None, ["syncer"], niceness=0)

    def shard(self, index: int) -> Child:
        return self._spawn(shard_name(index), None, ["syncer", f"--shard={index}"], niceness=0)

    def island(self, island: IslandSpec, host: int, dials: Sequence[str] = ()) -> Child:
        arguments = ["island", f"--name={island.name}", f"--host={host}", *dial_arguments(dials)]
        return self._spawn(island.name, host if island.shape.hosts > 1 else None, arguments, _ISLAND_NICENESS)

    def _spawn(self, role: str, host: int | None, arguments: list[str], niceness: int) -> Child:
        path = self._run.log(f"{role}.host-{host}" if host else role)
        try:
            path.parent.mkdir(exist_ok=True)
            log = path.open("ab", buffering=0)
        except OSError as error:
            raise StorageError(path, error) from None
        with log:
            log_start = log.tell()
            request = ForkRequest(
                [*arguments, *trust.flags_for_workers(self._spec), absolute(str(self._run.path))], niceness
            )
            process = fork(request, log, self._parent_pipe, self._spec.failure.startup_seconds)
        return Child(role, host, process, path, log_start)
