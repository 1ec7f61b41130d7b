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


class ForkRequest(msgspec.Struct, tag=True):
    arguments: list[str]  # of `diloco`
    niceness: int
    asked: float = msgspec.field(default_factory=time.monotonic)  # by a clock that processes share
    clock_offset: float = msgspec.field(default_factory=lambda: clock.offset)


def start_fork_server() -> "ForkServer":
    """This process has one, which imports in the background from the first call on. One that has died is replaced."""
    if not _fork_server().is_running:
        _fork_server.cache_clear()
    return _fork_server()


def fork(request: ForkRequest, log: BinaryIO, parent_pipe: int | None, timeout_seconds: float) -> "Forked":
    """The fork leads a new process group. Only one thread may start and watch forks."""
    server = start_fork_server()
    descriptors = [log.fileno(), *([] if parent_pipe is None else [parent_pipe])]
    try:
        pid = server.ask(request, timeout_seconds, descriptors)
    except (OSError, EOFError):
        last_words = server.output.decode(errors="replace").strip().rpartition("\n")[2]
        raise DilocoError(f"No process can be started: {last_words or 'the fork server was ended'}.") from None
    with contextlib.suppress(OSError):
        log.write(server.output)  # what a fresh process would have begun its log with
    return Forked(pid, functools.partial(server.ask, pid, timeout_seconds))


class Forked:
    """Has what is needed of `subprocess.Popen`. The fork server is the parent, which learns of an exit."""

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
                # It has outlived its fork server. How it ends cannot be known, so any end counts as a kill.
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
    """Answers a request with the fork's process id, and an id with that fork's exit code, or None."""

    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lasts as long as the fork server
        self._channel, theirs = socket.socketpair()
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "JAX_PLATFORMS": "cpu"}
        environment["GLIBC_TUNABLES"] = f"{_HUGE_PAGES}:{os.environ.get('GLIBC_TUNABLES', '')}"  # the last one counts
        environment.pop("WANDB_SERVICE", None)  # or a fork would log through someone else's W&B helper
        with theirs:
            self._process = subprocess.Popen(
                # -P keeps modules in the working directory from shadowing installed ones.
                [sys.executable, "-P", "-m", "diloco_cli.cli.fork_server_main", str(theirs.fileno()), _ROOM_FOR_TITLES],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=environment,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        atexit.register(self.end)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def output(self) -> bytes:
        self._output.seek(0)
        return self._output.read()

    def ask(self, request: ForkRequest | int, timeout_seconds: float, descriptors: Sequence[int] = ()) -> Any:
        try:
            self._channel.settimeout(timeout_seconds)
            _send(self._channel, request, descriptors)
            return _receive(self._channel, int | None)[0]
        except (OSError, EOFError):
            self.end()
            raise

    def end(self) -> None:
        """Its forks live on."""
        self._process.kill()
        self._process.wait()


def serve(descriptor: int, prepare: Callable[[ForkRequest], None]) -> ForkRequest:
    """The fork server's side. Returns in each fork, with its request. The server exits when the channel closes."""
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
            if not pid:
                return _become(request, *descriptors)
            os.setpgid(pid, pid)  # on both sides, since either may run first
            for each in descriptors:
                os.close(each)
            _send(channel, pid)
    os._exit(0)


def _become(request: ForkRequest, log: int, *parent_pipe: int) -> ForkRequest:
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
    request.arguments += [f"--parent-pipe={each}" for each in parent_pipe]
    return request


def _send(channel: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    """As JSON with a line's end. A path need not be UTF-8, and escapes keep it whole."""
    line = json.dumps(msgspec.to_builtins(message)).encode() + b"\n"
    channel.sendall(line[socket.send_fds(channel, [line[:1]], descriptors) if descriptors else 0 :])


def _receive(channel: socket.socket, kind: Any) -> tuple[Any, list[int]]:
    """Requests and answers take turns, so nothing follows the line."""
    line = b""
    descriptors = list[int]()
    while not line.endswith(b"\n"):
        part, more, _, _ = socket.recv_fds(channel, 2**16, 2)
        if not part:
            raise EOFError
        line = line + part
        descriptors = descriptors + more
    return msgspec.convert(json.loads(line), kind), descriptors


_fork_server = functools.cache(ForkServer)
