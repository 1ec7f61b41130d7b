"""The Python API: compose a spec, plan it, train it, and read a run's events and its model."""

import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from diloco_cli.algorithm.fragments import Values
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.errors import DilocoError, InputError, refuse
from diloco_cli.launch.cluster.submission import confirm_together
from diloco_cli.launch.preparation.pairings import check_pairings
from diloco_cli.launch.run_process import RunProcess
from diloco_cli.launch.starting import obstacles
from diloco_cli.plan.planner import Planner
from diloco_cli.plan.schema import Plan
from diloco_cli.spec.checks.validation import revalidate
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpointing.saved_model import SavedModel
from diloco_cli.store.directory import RunDirectory, unused_path
from diloco_cli.store.history.events import EventReader

__all__ = ["DilocoError", "InputError", "Plan", "Run", "RunSpec", "compose", "events", "parameters", "plan", "train"]

AnyPath = str | os.PathLike[str]


class Run(NamedTuple):
    """A run that `train` has waited for."""

    directory: str
    summary: dict[str, Any]  # the content of summary.json; empty after a dry run, or if only manifests were written


def compose(*overrides: str, config_dir: AnyPath | None = None) -> RunSpec:
    """Returns the spec that `diloco train` would make of these overrides.

    The keys that only a launch needs may be left unset.
    """
    return compose_spec(overrides, None if config_dir is None else Path(config_dir), needed=())


def plan(spec: RunSpec) -> Plan:
    """Returns the estimates for a run, with the same fields as `diloco plan --json`. It refuses what that refuses."""
    check_pairings(spec)
    return Planner(spec).plan()


def train(spec: RunSpec) -> Run:
    """Trains in other processes, and waits for the end, on a cluster too. Raises DilocoError if the run fails."""
    spec = revalidate(spec)
    refuse(obstacles(spec))
    directory = RunDirectory(spec.run.dir or unused_path())
    if not spec.dry_run:
        directory.check_unused()
    confirm_together([spec])

    child = RunProcess(spec.with_values("run", dir=str(directory.path)))
    try:
        child.process.wait()
    except KeyboardInterrupt:
        child.process.send_signal(signal.SIGINT)
        raise
    finally:
        code, error = child.finish()
    if error:
        raise InputError(error) if code == InputError.exit_code else DilocoError(error)

    has_trained = spec.is_submitted and not spec.dry_run
    summary = (directory.read_summary() or {}) if has_trained else {}
    if code and summary.get("state") != "stopped":
        raise DilocoError(f"The run in {directory.path} has failed: {summary.get('reason', f'exit code {code}')}.")
    return Run(str(directory.path), summary)


def events(run: AnyPath, kind: str | None = None) -> Iterator[dict[str, Any]]:
    """Returns the events that a run has recorded so far, in order of time: all of them, or those of one `kind`."""
    directory = RunDirectory(os.fspath(run))
    directory.read_settings()  # fails with the cause if this is not a run
    return (event for event in EventReader(directory.events).read_new() if kind in (None, event["event"]))


def parameters(run: AnyPath, checkpoint: str | None = None) -> dict[str, Values]:
    """Returns a run's global model as float32 NumPy arrays by name, from `checkpoint` or else from the newest one."""
    directory = RunDirectory(os.fspath(run))
    directory.read_settings()  # fails with the cause if this is not a run
    return SavedModel(directory, checkpoint).parameters()
