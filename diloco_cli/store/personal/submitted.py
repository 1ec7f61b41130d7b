"""This user's copies of the specs that they have submitted, by which a run's jobs are found when its storage is out."""

import contextlib

from diloco_cli.errors import DilocoError, StorageError
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.personal import environment, folder_for_run


def remember(run: RunDirectory, spec: RunSpec) -> None:
    """Keeps a copy of the spec in place of any earlier one. A launch does not fail for want of it."""
    copy = _copy_of(run)
    with contextlib.suppress(DilocoError):
        copy.path.remove()
        copy.create(environment.withheld(spec))


def read_settings(run: RunDirectory) -> RunSpec:
    """Returns the run's spec, to be looked at. If its storage does not answer, this user's copy takes its place."""
    try:
        run.path.entries()
    except StorageError:
        copy = _copy_of(run)
        if not copy.exists:
            raise
        return copy.read_settings()
    return run.read_settings()


def _copy_of(run: RunDirectory) -> RunDirectory:
    return RunDirectory(folder_for_run("submitted", run.path))
