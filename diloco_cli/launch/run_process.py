"""A whole run, launcher and all, in a process of its own: for sweeps and the Python API."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from diloco_cli.errors import DilocoError, StorageError
from diloco_cli.launch.starting import resume, start
from diloco_cli.launch.status import is_live
from diloco_cli.spec.checks.validation import validate
from diloco_cli.spec.platforms import Scheduled
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.personal import trust
from diloco_cli.worker import parent_watch

_POLL_SECONDS = 5


class RunProcess:
    """A child process that sees one run through to its end.

    The spec goes through standard input, which then stays open as the child's parent pipe.
    """

    def __init__(self, spec: RunSpec, log: Path | None = None) -> None:
        """Starts the run, or goes on with the one in its directory. Without `log`, the output is this process's."""
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `finish`
        try:
            with log.open("ab") if log else contextlib.nullcontext() as output:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(self._errors.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONUNBUFFERED": "1"},
                    pass_fds=[self._errors.fileno()],
                    process_group=0,
                )
        except OSError as error:
            raise StorageError(log, error) from None
        assert self.process.stdin
        self.process.stdin.write(json.dumps(spec.model_dump(mode="json")).encode() + b"\n")
        self.process.stdin.flush()

    def finish(self) -> tuple[int, str]:
        """Waits for the process. Returns its exit code, and any error that ended it outside the run itself, or ""."""
        code = self.process.wait()
        assert self.process.stdin
        with self.process.stdin, self._errors as errors:
            errors.seek(0)
            return code, errors.read().decode(errors="replace")


def _run_to_end(spec: RunSpec) -> int:
    """Starts or resumes the run, waits for its end even if that comes on a cluster, and returns the exit code."""
    run = RunDirectory(str(spec.run.dir))
    if isinstance(spec.platform, Scheduled):
        spec = spec.with_values("platform", confirm=False)  # the parent has asked
    is_distant = spec.is_submitted and not (spec.dry_run or spec.is_on_this_machine)
    if spec.dry_run or not run.exists:
        code = start(spec)
    else:
        trust.remember(spec)  # the user has asked for this point's code, whichever version began it
        is_still_running = is_distant and is_live(run, run.read_settings())
        code = 0 if is_still_running else _resume(run, spec)
    return _await_end(run) if is_distant else code


def _resume(run: RunDirectory, wanted: RunSpec) -> int:
    """Resumes the run with its stored spec. `wanted` only gives its caps and alerts, and whether it is submitted."""
    stored = run.read_spec().with_budget_pinned()
    spec = stored.with_values("train", max_cost=wanted.train.max_cost, max_hours=wanted.train.max_hours)
    spec = spec.with_values("alerts", url=wanted.alerts.url)
    trust.require(trust.launched_code(stored), run.path)
    if isinstance(stored.platform, Scheduled):
        spec = spec.with_values("platform", confirm=False, submit=wanted.is_submitted)
    return resume(run, stored, spec)


def _await_end(run: RunDirectory) -> int:
    """Waits for the summary of a run on a cluster, and returns the exit code. Raises if the run is interrupted."""
    spec = run.read_settings()
    may_still_end = True
    while not (summary := run.read_summary()):
        if not may_still_end:
            raise DilocoError("It was interrupted. `diloco status` has the scheduler's reason.")
        time.sleep(_POLL_SECONDS)
        try:
            may_still_end = not spec.platform.restarts_processes or is_live(run, spec)
        except DilocoError as error:
            print(f"Warning: the scheduler cannot be asked. {error}", file=sys.stderr)
    return 1 if summary["state"] == "failed" else 0


def _main(errors_descriptor: int) -> int:
    """Runs in the child: reads the spec from standard input, and writes any error to a file for the parent."""
    try:
        config = json.loads(sys.stdin.buffer.readline())
        parent_watch.end_with_parent(sys.stdin.fileno(), on_loss=lambda: os.kill(os.getpid(), signal.SIGINT))
        return _run_to_end(validate(config, needed=()))
    except DilocoError as error:
        os.write(errors_descriptor, str(error).encode(errors="replace"))
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(_main(int(sys.argv[1])))
