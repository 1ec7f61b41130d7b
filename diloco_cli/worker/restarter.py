"""Keeps a command running on a machine that has no scheduler, and outlives whoever started it.

A job has a folder with its state, its log and a lock. The restarter and the command both hold the lock, so the job is
alive for exactly as long as it is held. The job's description has the secrets: it arrives on standard input, and is
never stored. Files that a courier has sent for the job are removed once it is over. This is a program, and imports
little.
"""

import contextlib
import fcntl
import itertools
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from diloco_cli.errors import LOG_MARK, REGROUP_EXIT_CODE, DilocoError, InputError, logged_causes
from diloco_cli.store.files.locks import is_locked, waiting_for
from diloco_cli.worker.parent_watch import GRACE_SECONDS
from diloco_cli.worker.restart_rule import MAX_BACKOFF_SECONDS, RestartRule
from diloco_cli.worker.signals import PREEMPTION_EXIT_CODES

ARGUMENTS = ("-P", "-m", "diloco_cli.worker.restarter")
PRIVATE_FOLDER = "private"  # in a job's folder: its files, each under the name of its variable
_LOOK_SECONDS = 0.2
_LOOKS_PER_HEARTBEAT = 25
_LOG_TAIL_BYTES = 2**16  # the cause of an exit is looked for in this much of the log's end


class Job(msgspec.Struct, frozen=True):
    """A command to keep running, and the rules for restarting it."""

    name: str
    launch: str  # a job of another launch is ended, and replaced
    command: Sequence[str]  # a first word of "python" stands for the restarter's own interpreter
    max_restarts: int | None  # None allows any number. Preemptions do not count
    backoff_seconds: float
    environment: dict[str, str] = {}
    stdin: str = ""
    log: str | None = None  # replaces the log in the job's folder
    restarts_after_preemption: bool = True
    max_backoff_seconds: float = MAX_BACKOFF_SECONDS
    timeout_seconds: float | None = None  # how long it may keep exiting soon after it starts
    tunnel: str | None = None  # the socket that it uses, which ssh binds at TUNNEL.new
    file_variables: Sequence[str] = ()  # each of these is set to the path of its file in the private folder


class JobState(msgspec.Struct, frozen=True):
    """The state of a job, as its folder records it."""

    launch: str
    group: int = 0  # the id of its process group
    is_over: bool = False  # it has finished, was given up or was stopped
    reason: str | None = None  # why it does not run now
    is_alive: bool = False  # filled in when it is read
    format: int = 1


JobStates = dict[str, JobState]  # by name


class JobFolder:
    """The folder of one job on this machine, with its state and its lock."""

    def __init__(self, name: str) -> None:
        self.path = _jobs_folder() / name
        self.lock = self.path / "lock"
        self.private = self.path / PRIVATE_FOLDER
        self._state = self.path / "state.json"

    def read(self) -> JobState | None:
        """Returns the job's state, or None if it has none."""
        is_alive = is_locked(self.lock)
        try:
            state = msgspec.json.decode(self._state.read_bytes(), type=JobState)
        except (FileNotFoundError, msgspec.DecodeError):  # a power cut may leave it empty
            return None
        return msgspec.structs.replace(state, is_alive=is_alive)

    def write(self, state: JobState) -> None:
        """Replaces the job's state in one step, so that no reader sees half of it."""
        partial = self._state.with_suffix(f".{os.getpid()}")
        partial.write_bytes(msgspec.json.encode(state))
        partial.replace(self._state)
        if state.is_over:
            self.remove_private_files()

    def remove_private_files(self) -> None:
        shutil.rmtree(self.private, ignore_errors=True)

    def end(self) -> None:
        """Ends the job's processes, if it is alive. SIGTERM comes first, so that an island can finish its step."""
        state = self.read()
        if not (state and state.is_alive):
            return
        assert state.group
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(state.group, signal_number)
            deadline = time.monotonic() + GRACE_SECONDS
            while is_locked(self.lock) and time.monotonic() < deadline:
                time.sleep(_LOOK_SECONDS / 4)


def start(job: Job) -> None:
    """Starts a restarter for the job, in a session of its own, and ends any other launch of the job.

    It does nothing if this launch of the job is already alive or over.
    """
    folder = JobFolder(job.name)
    with waiting_for(folder.path / "control"):
        state = folder.read()
        if state and state.launch == job.launch and (state.is_alive or state.is_over):
            return
        folder.end()

        log = Path(job.log or folder.path / "log").expanduser()
        log.parent.mkdir(exist_ok=True)
        with folder.lock.open("a") as lock, log.open("ab") as output:
            fcntl.flock(lock, fcntl.LOCK_EX)
            process = subprocess.Popen(
                [sys.executable, *ARGUMENTS, "keep", job.name, str(lock.fileno()), str(log)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=folder.path,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
            folder.write(JobState(job.launch, process.pid))
        assert process.stdin
        with process.stdin:
            process.stdin.write(msgspec.json.encode(job))


def attend(job: Job) -> int:
    """Starts the job if need be, and waits until it is no longer alive. This runs at the far end of SSH.

    Returns the exit code, which asks for a new connection if the job has died without being over.
    """
    if job.tunnel and not _adopt_tunnel(job.tunnel):
        raise DilocoError("Its sshd has made no tunnel. It must allow AllowStreamLocalForwarding.")
    start(job)

    folder = JobFolder(job.name)
    for look in itertools.count():
        state = folder.read()
        if not (state and state.launch == job.launch and state.is_alive):
            break
        if look % _LOOKS_PER_HEARTBEAT == 0:
            print(flush=True)  # this fails once the connection is gone
        time.sleep(_LOOK_SECONDS)

    if state and state.launch == job.launch and not state.is_over:
        return REGROUP_EXIT_CODE
    if state and state.is_over:  # its courier has sent them again for this connection
        folder.remove_private_files()
    if job.tunnel:
        Path(job.tunnel).unlink(missing_ok=True)
    return 0


def stop(pattern: str) -> None:
    """Stops the jobs whose names match a glob pattern, and keeps their logs."""
    for name in states(pattern):
        folder = JobFolder(name)
        with waiting_for(folder.path / "control"):
            folder.end()
            state = folder.read()
            if state and not state.is_over:
                folder.write(JobState(state.launch, is_over=True))
            folder.remove_private_files()


def states(pattern: str) -> JobStates:
    """Returns the states of the jobs whose names match a glob pattern."""
    found = {path.name: JobFolder(path.name).read() for path in sorted(_jobs_folder().glob(pattern))}
    return {name: state for name, state in found.items() if state}


def _keep(job: Job, lock: int, log: Path) -> None:
    """Runs the job's command, and starts it again after each exit until the job is over.

    It does not catch SIGTERM: a job that was ended by a shutdown is not over.
    """
    folder = JobFolder(job.name)
    rule = RestartRule(job.max_restarts, job.backoff_seconds, job.max_backoff_seconds)
    last_steady = time.monotonic()
    command = list(job.command)
    if command[:1] == ["python"]:
        command[0] = sys.executable
    while True:
        began = time.monotonic()
        log_start = log.stat().st_size
        files = {name: str(folder.private / name) for name in job.file_variables}
        environment = os.environ | job.environment | files
        code = subprocess.run(
            command,
            input=job.stdin.encode(),
            stdout=subprocess.DEVNULL if job.stdin else None,
            env=environment,
            pass_fds=[lock],
        ).returncode

        was_steady = time.monotonic() - began > MAX_BACKOFF_SECONDS
        if was_steady:
            last_steady = time.monotonic()
        was_preempted = job.restarts_after_preemption and (code in PREEMPTION_EXIT_CODES or code == -signal.SIGTERM)
        has_timed_out = time.monotonic() - last_steady > (job.timeout_seconds or math.inf)
        is_final = code in (0, InputError.exit_code) or has_timed_out
        delay = None if is_final else rule.delay_after_exit(was_preempted, was_working=was_steady)

        outlook = "is not started again" if delay is None else f"starts again in {delay:.2g} s"
        reason = f"{_outcome(code, log, log_start)}, and {outlook}" if code else None
        folder.write(JobState(job.launch, os.getpid(), is_over=delay is None, reason=reason))
        if delay is None:
            return
        time.sleep(delay)
        folder.write(JobState(job.launch, os.getpid()))


def _outcome(code: int, log: Path, log_start: int) -> str:
    """Says how a command has ended, with the last error that it has logged from byte `log_start` on."""
    if code < 0:
        return f"was ended by signal {-code}"
    with log.open("rb") as file:
        file.seek(max(log_start, log.stat().st_size - _LOG_TAIL_BYTES))
        lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    causes = logged_causes(lines) or lines
    if not causes:
        return f"exited with code {code}"
    return f"exited with code {code} ({causes[-1].rstrip('.')})"


def _adopt_tunnel(path: str) -> bool:
    """Moves the socket that sshd has bound at `PATH.new` to `path`, and returns whether it accepts a connection.

    sshd would not bind a name that a dead connection has left, so each socket is moved out of its way.
    """
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        Path(f"{path}.new").replace(path)
        probe.connect(path)
        return True
    return False


def _jobs_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "diloco/jobs").expanduser()


def _main(action: str, name: str, *keep_arguments: str) -> int:
    """Carries out one action. `stop` and `states` take `name` as a pattern, and the others read a job from stdin."""
    if action in ("stop", "states"):
        if action == "stop":
            stop(name)
        print(f"\n{msgspec.json.encode(states(name)).decode()}")
        return 0

    job = msgspec.json.decode(sys.stdin.buffer.read(), type=Job)
    if action == "attend":
        return attend(job)
    if action == "keep":
        _keep(job, lock=int(keep_arguments[0]), log=Path(keep_arguments[1]))
    else:
        start(job)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(_main(*sys.argv[1:]))
    except (DilocoError, OSError) as error:
        sys.exit(f"{LOG_MARK}{error}")
