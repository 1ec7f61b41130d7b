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
    """Returns the flags that tell a process what to dial. `dials` has the coordinator's address, then each shard's."""
    if not dials:
        return []
    coordinator, *shards = dials
    arguments = [f"--syncer={coordinator}"]
    if shards:
        arguments.append(f"--shards={','.join(shards)}")
    return arguments


class Child:
    """A started process of a run, with its log.

    It leads a process group of its own: Ctrl-C reaches only the parent, and helpers end with the child.
    """

    def __init__(self, role: str, host: int | None, process: Forked, log: Path, log_start: int) -> None:
        """`host` is None where the role has only one. This process's part of the log begins at byte `log_start`."""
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
        """Whether it has exited through no fault of its own: on SIGTERM, to form again or to be replaced."""
        return self.was_terminated or self.process.returncode in (REGROUP_EXIT_CODE, REPLACE_EXIT_CODE)

    @property
    def blame(self) -> tuple[bool, bool, bool]:
        """A sort key for the exited hosts of an island, which is highest for the one most likely to be the cause.

        Hosts that only followed another's exit end in a library's error, and so have logged no cause of their own.
        """
        code = self.process.returncode
        was_killed = code in (-signal.SIGKILL, -signal.SIGTERM)
        has_own_cause = bool(code and self._own_causes())
        return was_killed, has_own_cause, code != 0

    @property
    def outcome(self) -> str:
        """How the process has ended, in words that can follow its name. It waits for the end."""
        code = self.process.wait()
        if code == REGROUP_EXIT_CODE:
            last_cause = self._own_causes()[-1:]
            return ": ".join(["exited to form again", *last_cause]).rstrip(".")
        if code == REPLACE_EXIT_CODE:
            return "exited to be replaced"
        if self.was_terminated:
            return "got SIGTERM"
        if code < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        # Libraries go on printing as the process exits, so our own message need not be the last line.
        causes = self._own_causes() or deque(self._lines(), maxlen=1)
        if not causes:
            return f"exited with code {code}"
        return f"exited with code {code}: {causes[-1].rstrip('.')}"

    def kill(self) -> None:
        """Kills the process with its whole group, and waits for its end."""
        # macOS refuses to signal a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _lines(self) -> Iterator[str]:
        """Yields the lines that this process has written to its log, without the empty ones."""
        with contextlib.suppress(FileNotFoundError), self.log.open("rb") as log:
            log.seek(self._log_start)
            for raw_line in log:
                line = raw_line.decode(errors="replace").strip()
                if line:
                    yield line

    def _own_causes(self) -> list[str]:
        """Returns the errors that diloco itself, and not a library, has written to the log."""
        return logged_causes(self._lines())


class Spawner:
    """Starts a run's syncer, shards and islands. They exit when the write end of `parent_pipe` closes."""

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
        named_host = host if island.shape.hosts > 1 else None
        return self._spawn(island.name, named_host, arguments, _ISLAND_NICENESS)

    def _spawn(self, role: str, host: int | None, arguments: list[str], niceness: int) -> Child:
        """Forks a process that runs `diloco ARGUMENTS` on the run, and appends its output to the role's log."""
        path = self._run.log(f"{role}.host-{host}" if host else role)  # host 0 writes to the role's own log
        try:
            path.parent.mkdir(exist_ok=True)
            log = path.open("ab", buffering=0)
        except OSError as error:
            raise StorageError(path, error) from None
        with log:
            log_start = log.tell()
            command = [*arguments, *trust.flags_for_workers(self._spec), absolute(str(self._run.path))]
            request = ForkRequest(command, niceness)
            process = fork(request, log, self._parent_pipe, self._spec.failure.startup_seconds)
        return Child(role, host, process, path, log_start)
