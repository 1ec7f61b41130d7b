"""Starts processes by forking them from a fork server, which has done the slow imports once for all of them.

That takes seconds off each start and restart, and lets the processes share the libraries' memory. The fork server never
uses a device or starts a thread, so a fork of it is as good as a fresh process.

`multiprocessing`'s own fork server would wait without limit for an import that hangs, report every fork as ended when
the server dies, and skip a fork's `atexit` handlers.
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import msgspec
import psutil

from diloco_cli import clock
from diloco_cli.errors import DilocoError

# A process can rename itself only within the room that its first command line took.
_ROOM_FOR_TITLES = " " * 512
# A large step gets its buffer from the kernel each time. In small pages, that takes a fifth of the step.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_RECEIVE_BYTES = 2**16
_MAX_DESCRIPTORS = 2  # a log and a parent pipe


class ForkRequest(msgspec.Struct, tag=True):
    """Asks the fork server for a process that runs one `diloco` command."""

    arguments: list[str]  # the command line after `diloco`
    niceness: int
    asked: float = msgspec.field(default_factory=time.monotonic)  # when it was made, by a clock that processes share
    clock_offset: float = msgspec.field(default_factory=lambda: clock.offset)


def start_fork_server() -> "ForkServer":
    """Returns this process's one fork server, and starts it if there is none or it has died.

    The server does its imports in the background from the first call on.
    """
    if not _fork_server().is_running:
        _fork_server.cache_clear()
    return _fork_server()


def fork(request: ForkRequest, log: BinaryIO, parent_pipe: int | None, timeout_seconds: float) -> "Forked":
    """Starts a process that writes its output to `log`, and leads a new process group.

    Only one thread may start and watch forks.
    """
    server = start_fork_server()
    descriptors = [log.fileno()]
    if parent_pipe is not None:
        descriptors.append(parent_pipe)
    try:
        pid = server.ask(request, timeout_seconds, descriptors)
    except (OSError, EOFError):
        last_words = server.output.decode(errors="replace").strip().rpartition("\n")[2]
        raise DilocoError(f"No process can be started: {last_words or 'the fork server was ended'}.") from None
    with contextlib.suppress(OSError):
        log.write(server.output)  # what a fresh process would have begun its log with
    return Forked(pid, functools.partial(server.ask, pid, timeout_seconds))


class Forked:
    """A forked process, with the methods of `subprocess.Popen` that the project needs.

    Its parent is the fork server, and only a parent learns of an exit. So `exit_code` has to ask the server.
    """

    def __init__(self, pid: int, exit_code: Callable[[], int | None]) -> None:
        self.pid = pid
        self._exit_code = exit_code
        self._process = psutil.Process(pid)
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            try:
                self.returncode = self._exit_code()
            except (OSError, EOFError):
                # The fork has outlived its server. How it ends cannot be known, so any end counts as a kill.
                self.returncode = None if self._is_alive() else -signal.SIGKILL
        return self.returncode

    def wait(self) -> int:
        while (code := self.poll()) is None:
            time.sleep(0.005)
        return code

    def terminate(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.terminate()

    def _is_alive(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        return False


class ForkServer:
    """Starts the fork server's process, and talks to it over a socket. `serve` is the other side."""

    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lasts as long as the fork server
        self._channel, server_end = socket.socketpair()
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "JAX_PLATFORMS": "cpu"}
        # The user's own tunables come last, and so overrule ours.
        environment["GLIBC_TUNABLES"] = f"{_HUGE_PAGES}:{os.environ.get('GLIBC_TUNABLES', '')}"
        environment.pop("WANDB_SERVICE", None)  # with it, a fork would log through someone else's W&B helper
        # -P keeps modules in the working directory from shadowing installed ones.
        program = [sys.executable, "-P", "-m", "diloco_cli.cli.fork_server_main"]
        with server_end:
            self._process = subprocess.Popen(
                [*program, str(server_end.fileno()), _ROOM_FOR_TITLES],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=environment,
                pass_fds=[server_end.fileno()],
                process_group=0,
            )
        atexit.register(self.end)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def output(self) -> bytes:
        """All that the server has printed so far."""
        self._output.seek(0)
        return self._output.read()

    def ask(self, request: ForkRequest | int, timeout_seconds: float, descriptors: Sequence[int] = ()) -> Any:
        """Sends a request and returns the answer. A server that does not answer is ended.

        The answer to a `ForkRequest` is the new fork's process id. The answer to a process id is that fork's exit code,
        or None while it runs.
        """
        try:
            self._channel.settimeout(timeout_seconds)
            _send(self._channel, request, descriptors)
            answer, _ = _receive(self._channel, int | None)
            return answer
        except (OSError, EOFError):
            self.end()
            raise

    def end(self) -> None:
        """Kills the server. Its forks live on."""
        self._process.kill()
        self._process.wait()


def serve(descriptor: int, prepare: Callable[[ForkRequest], None]) -> ForkRequest:
    """Runs the fork server, which calls `prepare` before each fork and exits when the channel closes.

    This function returns only in the forks, each time with that fork's request.
    """
    # A SIGTERM for all of a run's processes is meant for the forks, whose exits the fork server has yet to report.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with socket.socket(fileno=descriptor) as channel, contextlib.suppress(EOFError, ConnectionError):
        while True:
            request, descriptors = _receive(channel, ForkRequest | int)
            if isinstance(request, int):
                has_exited, status = os.waitpid(request, os.WNOHANG)
                _send(channel, os.waitstatus_to_exitcode(status) if has_exited else None)
                continue
            prepare(request)
            pid = os.fork()
            if pid == 0:  # this is the fork
                return _set_up_fork(request, *descriptors)
            os.setpgid(pid, pid)  # on both sides, since either may run first
            for handed_over in descriptors:
                os.close(handed_over)
            _send(channel, pid)
    os._exit(0)


def _set_up_fork(request: ForkRequest, log: int, parent_pipe: int | None = None) -> ForkRequest:
    """Gives a new fork its clock, process group, output and priority. Returns the request that it has to run."""
    clock.offset = request.clock_offset
    os.setpgid(0, 0)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    os.close(log)
    os.nice(request.niceness)
    if sys.platform == "linux":
        # On busy cores, a thread that wakes then lets the running one finish its turn, and keep its caches.
        with contextlib.suppress(OSError):  # a sandbox may not allow it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    if parent_pipe is not None:
        request.arguments.append(f"--parent-pipe={parent_pipe}")
    return request


def _send(channel: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    """Sends a message as one line of JSON, with any file descriptors attached to its first byte."""
    # A path need not be UTF-8, and the escapes of `json` keep it whole.
    line = json.dumps(msgspec.to_builtins(message)).encode() + b"\n"
    sent_bytes = socket.send_fds(channel, [line[:1]], descriptors) if descriptors else 0
    channel.sendall(line[sent_bytes:])


def _receive(channel: socket.socket, kind: Any) -> tuple[Any, list[int]]:
    """Returns the next message and its file descriptors. Requests and answers take turns, so nothing follows it."""
    line = b""
    descriptors: list[int] = []
    while not line.endswith(b"\n"):
        data, new_descriptors, _, _ = socket.recv_fds(channel, _RECEIVE_BYTES, _MAX_DESCRIPTORS)
        if not data:
            raise EOFError
        line += data
        descriptors += new_descriptors
    return msgspec.convert(json.loads(line), kind), descriptors


_fork_server = functools.cache(ForkServer)
