"""Connecting with `ssh`, and what its failures mean."""

import contextlib
import itertools
import os
import random
import re
import subprocess
import threading
import time
from collections.abc import Iterator

from diloco_cli.errors import LOG_MARK, DilocoError

INSTALLS = ".local/share/diloco"  # in a host's home folder; `current` there links to the latest installation
CONNECT_SECONDS = 10
FAILURE_EXIT_CODE = 255  # of ssh itself, and not of the remote command

_GREETING = "diloco-has-logged-in"
_LOGIN_SECONDS = 2 * CONNECT_SECONDS  # through a jump host there are two connections
_EXIT_SECONDS = 2
_ERROR_LINES = 8  # that are shown of a script that fails without a message of diloco's own
# By default, sshd starts to drop new connections at random once ten are logging in. Many hosts may be behind one
# jump host, so this process stays below that, and tries again where others have filled the rest.
_logins = threading.BoundedSemaphore(8)
_TRIES = 10
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 2
_DROPPED = re.compile(r"(kex|ssh)_exchange_identification|Exceeded MaxStartups|Connection (closed|reset) by \S+ port")
_OTHER_CAUSE = re.compile("open failed|denied|authentication|verification failed|timed out|refused|resolve|No route")

# Nobody is there to answer a prompt. A shared connection would outlive the process that has to end it.
_OPTIONS = {
    "BatchMode": "yes",
    "ConnectTimeout": CONNECT_SECONDS,
    "ServerAliveInterval": 5,
    "ServerAliveCountMax": 3,
    "ControlPath": "none",
    "RequestTTY": "no",
    "RemoteCommand": "none",
    "ForwardAgent": "no",
    "ExitOnForwardFailure": "no",
    "StreamLocalBindUnlink": "yes",
}
# What to tell the user, by a pattern in ssh's errors. The first that matches counts, and the last matches anything.
_FAILURES = {
    r"IDENTIFICATION HAS CHANGED|Host key for .* has changed": (
        "{host} has another host key than before. If the machine was replaced, remove the old key with "
        "`ssh-keygen -R`, as `{ssh}` will tell you"
    ),
    "Host key verification failed": "{host} is not a known host. Connect once with `{ssh}`, and check its key",
    "Permission denied|Too many authentication failures": (
        "{host} refuses your keys ({said}). `{ssh}` must work without a prompt, so add a locked key to ssh-agent"
    ),
    "Could not resolve hostname": "{host} is no host that this machine knows of ({said})",
    "": "{host} cannot be reached ({said})",
}


class Unreachable(DilocoError):
    """SSH itself has failed."""


def connect(destination: str, remote_command: str, outlasts_ctrl_c: bool = False) -> "subprocess.Popen[bytes]":
    """Returns an `ssh` that has logged in and started the command, with pipes for its three streams.

    Its output begins after whatever a login script has printed. A connection that sshd drops is made again, which is
    safe since nothing has run yet.
    """
    for tries in itertools.count(1):
        with _turn_to_log_in():
            process = _start(ssh_command(destination, f"echo {_GREETING}; {remote_command}"), outlasts_ctrl_c)
            output = _read_until_greeting(process, destination)
        if output is None:
            return process

        errors = last_errors(process)
        if process.returncode != FAILURE_EXIT_CODE:
            raise Unreachable(
                f"{destination} lets you in, but runs no commands ({last_line(output + errors)}). If it is a proxy, "
                "such as ssh.runpod.io, name the machine's own address and port: RunPod's \"SSH over exposed TCP\"."
            )
        if tries == _TRIES or not _was_dropped(errors):
            break
        pause_seconds = min(_FIRST_PAUSE_SECONDS * 2 ** (tries - 1), _LONGEST_PAUSE_SECONDS)
        time.sleep(pause_seconds * random.uniform(0.5, 1))
    raise Unreachable(f"{why_unreachable(destination, errors)}.")


def run_script(destination: str, script: str, timeout_seconds: float) -> str:
    """Runs a script in `sh` on the destination, and returns its output. Raises `Unreachable` if SSH itself fails."""
    with connect(destination, "sh -s") as process:
        try:
            output, error_bytes = process.communicate(script.encode(errors="surrogateescape"), timeout_seconds)
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{destination} has not answered within {timeout_seconds:g} s.") from None
        finally:
            process.kill()

    errors = error_bytes.decode(errors="replace")
    if process.returncode == FAILURE_EXIT_CODE:
        raise Unreachable(f"{why_unreachable(destination, errors)}.")
    if process.returncode:
        _, _, own_message = errors.partition(LOG_MARK)
        last_words = own_message or "\n".join(errors.splitlines()[-_ERROR_LINES:])
        said = " ".join(last_words.split()).rstrip(".") or f"exit code {process.returncode}"
        raise DilocoError(f"{destination} says: {said}.")
    return output.decode(errors="replace")


def last_errors(process: "subprocess.Popen[bytes]") -> str:
    """Reaps an `ssh` whose output has ended, and returns its errors.

    Their pipe may stay open for minutes, since under `nohup` the `ssh` to a jump host outlives the one that started it.
    """
    with process:
        try:
            _, errors = process.communicate(timeout=_EXIT_SECONDS)
        except subprocess.TimeoutExpired as timeout:
            process.kill()
            errors = timeout.stderr or b""
    return errors.decode(errors="replace")


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip(" .\r") or "it says nothing"


@contextlib.contextmanager
def _turn_to_log_in() -> Iterator[None]:
    """Waits until few enough logins are under way, but not for long, since hosts that are down hold theirs up."""
    has_turn = _logins.acquire(timeout=CONNECT_SECONDS)
    try:
        yield
    finally:
        if has_turn:
            _logins.release()


def _start(command: list[str], outlasts_ctrl_c: bool) -> "subprocess.Popen[bytes]":
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0 if outlasts_ctrl_c else None
        )
    except FileNotFoundError:
        raise Unreachable("ssh is not installed, or not on PATH.") from None


def _read_until_greeting(process: "subprocess.Popen[bytes]", destination: str) -> str | None:
    """Returns None once the greeting has come, or else all the output of an `ssh` that has ended without it."""
    assert process.stdout
    descriptor = process.stdout.fileno()
    began = time.monotonic()
    deadline = threading.Timer(_LOGIN_SECONDS, process.kill)
    deadline.start()
    output = bytearray()
    try:
        # A byte at a time, since what a buffer had read beyond the greeting would be lost to `communicate`.
        for byte in iter(lambda: os.read(descriptor, 1), b""):
            output += byte
            if output.endswith(f"{_GREETING}\n".encode()):
                return None
    except BaseException:
        process.kill()
        raise
    finally:
        deadline.cancel()
    if time.monotonic() - began >= _LOGIN_SECONDS:
        with process:
            raise Unreachable(f"{destination} has not answered within {_LOGIN_SECONDS} s.")
    return output.decode(errors="replace")


def _was_dropped(errors: str) -> bool:
    """Says whether an sshd has closed a connection before its login. Behind a jump host, other failures end alike."""
    return bool(_DROPPED.search(errors)) and not _OTHER_CAUSE.search(errors)


def ssh_command(destination: str, remote_command: str, *options: str) -> list[str]:
    """Returns the command line that runs `remote_command` on the destination.

    A login shell of any kind reads `remote_command`, so users' text and secrets must go through standard input.
    """
    settings = (f"-o{name}={value}" for name, value in _OPTIONS.items())
    return ["ssh", *settings, *options, *target(destination), remote_command]


def target(destination: str) -> list[str]:
    """Returns ssh's arguments for HOST or HOST:PORT. An IPv6 address loses its brackets."""
    host, _, port = destination.rpartition(":")
    if host and port.isdecimal():
        options = ["-p", port]
    else:
        host = destination
        options = []
    return [*options, host.replace("[", "").replace("]", "")]


def why_unreachable(destination: str, errors: str) -> str:
    """Returns a sentence that explains why the connection failed, from the `errors` that ssh has printed."""
    sentence = next(text for pattern, text in _FAILURES.items() if re.search(pattern, errors))
    lines = [line.strip(" .\r") for line in errors.splitlines() if line.strip() and "UNKNOWN port" not in line]
    said = lines[-1].removeprefix("ssh: ") if lines else "ssh says nothing"
    return sentence.format(host=destination, ssh=" ".join(["ssh", *target(destination)]), said=said)
