"""The session of a syncer that needs files from the launcher's machine: S3 keys that expire, or certificates.

It sends them before each connection, since the host may have been wiped, and sends the keys again whenever they have
been renewed. This is a program, which the restarter keeps running.
"""

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

import msgspec

from diloco_cli.errors import DilocoError, log_cause
from diloco_cli.store.buckets.failures import KEYS_FILE_VARIABLE
from diloco_cli.store.ssh import client
from diloco_cli.worker.restarter import PRIVATE_FOLDER, JobFolder

ARGUMENTS = ("-P", "-m", "diloco_cli.worker.courier")
_LOOK_SECONDS = 5  # botocore renews keys a quarter of an hour before they expire
_SEND_SECONDS = 60


class Errand(msgspec.Struct, frozen=True):
    """What a courier sends to a job on a host, and the session that it keeps beside that."""

    host: str
    job: str
    session: str  # the name of the courier's own job
    files: dict[str, str]
    preamble: str  # the lines that export the user's variables on the host
    command: Sequence[str]  # the session's ssh
    script: str  # its input
    folder: str  # the launcher's working directory, from which paths in its AWS settings lead


def sending(job: str, files: Mapping[str, str], is_renewal: bool = False) -> str:
    """Returns a script that puts files into a job's private folder, each in one step.

    A renewal does not create that folder, so that it leaves no keys with a job that has just ended.
    """
    folder = f'"${{XDG_STATE_HOME:-$HOME/.local/state}}"/diloco/jobs/{shlex.quote(job)}/{PRIVATE_FOLDER}'
    lines = ["set -e", "umask 077"]
    if not is_renewal:
        lines.append(f"mkdir -p {folder}")
    lines.append(f"cd {folder}")
    for name, content in files.items():
        lines += [f"printf %s {shlex.quote(content)} >.{name}.$$", f"mv .{name}.$$ {name}"]
    return "(\n{}\n)\n".format("\n".join(lines))


def carry_out(errand: Errand) -> int:
    """Runs the session until it ends, keeps the host's keys fresh meanwhile, and returns the session's exit code."""
    files = dict(errand.files)
    fetch_keys = _key_fetcher() if KEYS_FILE_VARIABLE in files else None
    if fetch_keys:
        # Those of the launch may have expired, and the syncer is not started with keys that it would be refused for.
        files[KEYS_FILE_VARIABLE] = fetch_keys()
    _send(errand, files, is_renewal=False)

    session = subprocess.Popen(errand.command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    assert session.stdin
    with contextlib.suppress(BrokenPipeError), session.stdin:
        session.stdin.write(errand.script.encode())
    while fetch_keys:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return session.wait(_LOOK_SECONDS)
        try:
            keys = fetch_keys()
            if keys != files[KEYS_FILE_VARIABLE]:
                _send(errand, {KEYS_FILE_VARIABLE: keys}, is_renewal=True)
                files[KEYS_FILE_VARIABLE] = keys
            _report(errand, None)
        except DilocoError as error:  # the session goes on, since tunnels may depend on it
            _report(errand, str(error).rstrip("."))
    return session.wait()


def _key_fetcher() -> Callable[[], str]:
    """Returns a function that gives this machine's present keys, as the content of their file."""
    from diloco_cli.store.buckets.s3_keys import KeySource  # needs the `s3` extra

    source = KeySource()

    def fetch() -> str:
        try:
            return msgspec.json.encode(source.current()).decode()
        except Exception as error:  # each source of keys has errors of its own
            said = " ".join(str(error).split()).rstrip(".")
            raise DilocoError(f"its S3 keys cannot be renewed ({said}). Log in to AWS again.") from None

    return fetch


def _send(errand: Errand, files: Mapping[str, str], is_renewal: bool) -> None:
    client.run_script(errand.host, errand.preamble + sending(errand.job, files, is_renewal), _SEND_SECONDS)


def _report(errand: Errand, trouble: str | None) -> None:
    """Records the trouble, or its end, where `diloco status` and the display look for it."""
    folder = JobFolder(errand.session)
    state = folder.read()
    if state and state.reason != trouble:
        folder.write(msgspec.structs.replace(state, reason=trouble))


if __name__ == "__main__":
    errand = msgspec.json.decode(sys.stdin.buffer.read(), type=Errand)
    with contextlib.suppress(OSError):
        os.chdir(errand.folder)
    try:
        sys.exit(carry_out(errand))
    except DilocoError as error:
        log_cause(error)
        sys.exit(1)
