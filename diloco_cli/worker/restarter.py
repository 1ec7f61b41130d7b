"""Keeps a command running on a machine that has no scheduler, and outlives whoever started it.

A job has a folder with its state, its log and a lock. The restarter and the command both hold the lock, so the job is
alive for exactly as long as it is held. The job's description has the secrets: it arrives on standard input, and is
never stored. This is a program, and imports little.
"""

import contextlib
import fcntl
import itertools
import math
import os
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
_LOOK_SECONDS = 0.2
_LOOKS_PER_HEARTBEAT = 25


class Job(msgspec.Struct, frozen=True):
    name: str
    launch: str  # a job of another launch is ended, and replaced
    command: Sequence[str]  # "python" stands for the restarter's own
    max_restarts: int | None  # None: any number. Preemptions do not count
    backoff_seconds: float
    environment: dict[str, str] = {}
    stdin: str = ""
    log: str | None = None  # in place of the one in the job's folder
    restarts_after_preemption: bool = True
    max_backoff_seconds: float = MAX_BACKOFF_SECONDS
    timeout_seconds: float | None = None  # for which it may keep exiting soon after it starts
    tunnel: str | None = None  # the socket that it uses, which ssh binds at TUNNEL.new


class JobState(msgspec.Struct, frozen=True):
    launch: str
    group: int = 0  # of processes
    is_over: bool = False  # it has finished, was given up or was stopped
    reason: str | None = None  # why it does not run now
    is_alive: bool = False  # filled in when it is read
    format: int = 1


JobStates = dict[str, JobState]  # by name


class JobFolder:
    def __init__(self, name: str) -> None:
        self.path = _jobs() / name
        self.lock = self.path / "lock"
        self._state = self.path / "state.json"

    def read(self) -> JobState | None:
        is_alive = is_locked(self.lock)
        try:
            state = msgspec.json.decode(self._state.read_bytes(), type=JobState)
        except (FileNotFoundError, msgspec.DecodeError):  # a power cut may leave it empty
            return None
        return msgspec.structs.replace(state, is_alive=is_alive)

    def write(self, state: JobState) -> None:
        partial = self._state.with_suffix(f".{os.getpid()}")
        partial.write_bytes(msgspec.json.encode(state))
        partial.replace(self._state)

    def end(self) -> None:
        """An island gets time to finish its step."""
        state = self.read()
        for number in (signal.SIGTERM, signal.SIGKILL) if state and state.is_alive else ():
            assert state and state.group
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(state.group, number)
            deadline = time.monotonic() + GRACE_SECONDS
            while is_locked(self.lock) and time.monotonic() < deadline:
                time.sleep(_LOOK_SECONDS / 4)


def start(job: Job) -> None:
    """Does nothing if this launch of it is alive or over."""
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
    """At the far end of an SSH connection: starts the job if need be, and returns when it is no longer alive."""
    if job.tunnel and not _adopt_tunnel(job.tunnel):
        raise DilocoError("Its sshd has made no tunnel. It must allow AllowStreamLocalForwarding.")
    start(job)
    folder = JobFolder(job.name)
    for look in itertools.count():
        state = folder.read()
        if not (state and state.launch == job.launch and state.is_alive):
            break
        if look % _LOOKS_PER_HEARTBEAT == 0:
            print(flush=True)  # which fails once the connection is gone
        time.sleep(_LOOK_SECONDS)
    if state and state.launch == job.launch and not state.is_over:
        return REGROUP_EXIT_CODE
    if job.tunnel:
        Path(job.tunnel).unlink(missing_ok=True)
    return 0


def stop(pattern: str) -> None:
    """Their logs stay."""
    for name in states(pattern):
        folder = JobFolder(name)
        with waiting_for(folder.path / "control"):
            folder.end()
            state = folder.read()
            if state and not state.is_over:
                folder.write(JobState(state.launch, is_over=True))


def states(pattern: str) -> JobStates:
    found = {path.name: JobFolder(path.name).read() for path in sorted(_jobs().glob(pattern))}
    return {name: state for name, state in found.items() if state}


def _keep(job: Job, lock: int, log: Path) -> None:
    """It does not catch SIGTERM: a job that was ended by a shutdown is not over."""
    folder = JobFolder(job.name)
    rule = RestartRule(job.max_restarts, job.backoff_seconds, job.max_backoff_seconds)
    last_steady = time.monotonic()
    command = [sys.executable if word == "python" else word for word in job.command[:1]] + list(job.command[1:])
    while True:
        began = time.monotonic()
        log_start = log.stat().st_size
        environment = os.environ | job.environment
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
        is_preempted = job.restarts_after_preemption and (code in PREEMPTION_EXIT_CODES or code == -signal.SIGTERM)
        is_late = time.monotonic() - last_steady > (job.timeout_seconds or math.inf)
        is_final = code in (0, InputError.exit_code) or is_late
        delay = None if is_final else rule.delay_after_exit(is_preempted, was_working=was_steady)
        outlook = "is not started again" if delay is None else f"starts again in {delay:.2g} s"
        reason = f"{_outcome(code, log, log_start)}, and {outlook}" if code else None
        folder.write(JobState(job.launch, os.getpid(), is_over=delay is None, reason=reason))
        if delay is None:
            return
        time.sleep(delay)
        folder.write(JobState(job.launch, os.getpid()))


def _outcome(code: int, log: Path, log_start: int) -> str:
    if code < 0:
        return f"was ended by signal {-code}"
    with log.open("rb") as file:
        file.seek(max(log_start, log.stat().st_size - 2**16))
        lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    causes = logged_causes(lines) or lines
    return f"exited with code {code}" + (f" ({causes[-1].rstrip('.')})" if causes else "")


def _adopt_tunnel(path: str) -> bool:
    """sshd would not bind a name that a dead connection has left, so each socket is moved out of the way."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        Path(f"{path}.new").replace(path)
        probe.connect(path)
        return True
    return False


def _jobs() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "diloco/jobs").expanduser()


def _main(action: str, name: str, *more: str) -> int:
    if action in ("stop", "states"):
        stop(name) if action == "stop" else None
        print(f"\n{msgspec.json.encode(states(name)).decode()}")
        return 0
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=Job)
    if action == "attend":
        return attend(job)
    _keep(job, int(more[0]), Path(more[1])) if action == "keep" else start(job)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(_main(*sys.argv[1:]))
    except (DilocoError, OSError) as error:
        sys.exit(f"{LOG_MARK}{error}")
