"""Runs the installed `diloco` command."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path
from unittest import mock

import psutil
import pytest

from diloco_cli.cli.main import main
from diloco_cli.store.history.events import EventReader
from support.specs import MICRO

DILOCO = os.environ.get("DILOCO_TEST_COMMAND") or str(Path(sys.executable).with_name("diloco"))
TIMEOUT = int(os.environ.get("DILOCO_TEST_PATIENCE", 400))  # seconds; only ever reached when something hangs
AWKWARD = """é a='b', "c" $(DILOCO_HOST) $$ `d`"""
SHORT_CYCLE = "method.period=6", "method.fragments=3"  # a round takes more CPU time than a step of MICRO
QUICK = (*MICRO, *SHORT_CYCLE, "topology.count=2", "wandb.mode=disabled", "eval.count=1")
ENDLESS = (*QUICK, "train.steps=1000000", "train.min_step_seconds=0.06")
NIMBLE = "checkpoint.every_seconds=3", "failure.claim_seconds=3", "failure.max_unsynced_periods=1000"


def edited_copy(folder, *edits):
    """The environment in which `diloco` is a copy of this checkout with edits: a file, its old text and the new."""
    checkout, package = Path(__file__).parents[2], folder / "diloco_cli"
    for source, target in ("diloco_cli", package), ("conf", package / "conf"), ("models", package / "models"):
        shutil.copytree(checkout / source, target)
    for name, old, new in edits:
        text = (file := package / name.removeprefix("diloco_cli/")).read_text()
        assert text.count(old) == 1
        file.write_text(text.replace(old, new))
    return {"PYTHONPATH": str(folder)}


def diloco(*arguments, cwd=None, program=DILOCO, **environment):
    return subprocess.run(
        [program, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"XLA_FLAGS": ""} | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=3 * TIMEOUT,
    )


def in_process(*arguments, cwd="."):
    """As `diloco`, without the seconds that a new process spends on imports. For commands that start no run."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["diloco", *map(str, arguments)]),
        mock.patch.dict(os.environ, XLA_FLAGS=""),
        mock.patch("diloco_cli.worker.fork_server.start_fork_server"),
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return subprocess.CompletedProcess(arguments, ended.value.code, out.getvalue(), err.getvalue())


def result_of(*arguments):
    """Runs a command in this process, and returns what it prints with --json."""
    result = in_process(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def train(directory, *overrides, **settings):
    result = diloco("train", f"run.dir='{directory}'", *overrides, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return summary(directory)


def summary(directory):
    return json.loads((directory / "summary.json").read_text())


def events(directory, kind=None):
    return [event for event in EventReader(directory / "events").read_new() if kind in (None, event["event"])]


def eventually(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


class Background(contextlib.AbstractContextManager):
    """A command that runs beside the test. Its descendants are found by a mark in their environment."""

    def __init__(self, directory, *arguments, prefix=(), **environment):
        self.directory = directory
        self._mark = uuid.uuid4().hex
        self._output = directory.with_name(f"{self._mark}.out")
        self._reader, self.seen = EventReader(directory / "events"), []
        environment = os.environ | {"XLA_FLAGS": "", "DILOCO_TEST_MARK": self._mark} | environment
        with self._output.open("w") as output:
            command = [*prefix, DILOCO, *map(str, arguments)]
            self.process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, process_group=0)

    @classmethod
    def train(cls, directory, *overrides, **environment):
        return cls(directory, "train", f"run.dir='{directory}'", *overrides, **environment)

    @property
    def output(self):
        return self._output.read_text()

    def skip_history(self):
        folder = self.directory / "events"
        self._reader = EventReader(folder, {file.name: file.stat().st_size for file in folder.iterdir()})

    def until(self, kind, /, after=0.0, where=lambda event: True, **fields):
        """The first event of a kind that has these fields."""

        def find():
            is_running = self.process.poll() is None
            self.seen += self._reader.read_new()
            for event in self.seen:
                if (
                    event["event"] == kind
                    and event["time"] > after
                    and fields.items() <= event.items()
                    and where(event)
                ):
                    return event
            assert is_running, f"the command ended without {kind} {fields}:\n{self.output}"
            return None

        return eventually(find, f"{kind} {fields}")

    def pid(self, name):
        """Of the process that has this role now."""
        self.seen += self._reader.read_new()
        starts = [event for event in self.seen if event["event"] in ("island_started", "syncer_started")]
        return [event["pid"] for event in starts if event.get("island", "syncer") == name][-1]

    def wait(self):
        return self.process.wait(TIMEOUT)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("DILOCO_TEST_MARK") == self._mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def assert_nothing_is_left(self):
        eventually(lambda: not self.processes(), "every process to end")

    def kill_everything(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def __exit__(self, *_):
        self.kill_everything()


def status(run):
    return json.loads(diloco("status", run.directory, "--json").stdout)


def merged_again(run, *names):
    return run.until("round", after=time.time(), where=lambda event: set(names) <= set(event["islands"]))
