"""Has a run save and stop, on any platform."""

import time
from collections.abc import Callable
from typing import Any

from diloco_cli.errors import DilocoError
from diloco_cli.launch.clusters.choice import scheduler_of
from diloco_cli.launch.holders import is_held
from diloco_cli.launch.status import is_live, standings
from diloco_cli.spec.platforms import Local
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.claims import Claims
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.ending import end_without_syncer
from diloco_cli.store.progress import Progress
from diloco_cli.sync.effects import Stop

_REQUEST = Stop("stopped", "by `diloco stop`")


def stop(run: RunDirectory, spec: RunSpec) -> dict[str, Any] | None:
    """Returns the summary, or None if the run was not running. Whatever it has in a cluster is removed."""
    scheduled = standings(spec)
    if was_live := is_live(run, spec, scheduled):
        run.request_stop(_REQUEST)
        _wait_while(_is_saving(run, spec), spec)
    if scheduled:
        scheduler_of(spec).withdraw()
    if not was_live:
        return None
    if not (run.read_summary() or isinstance(spec.platform, Local)):
        end_without_syncer(run, spec, _REQUEST)
    if (summary := run.read_summary()) is None:
        raise DilocoError("The run was interrupted before it could save. Its newest checkpoint stands.")
    return summary


def _is_saving(run: RunDirectory, spec: RunSpec) -> Callable[[], bool]:
    """A run that is still queued has nothing to save. One that has begun is worth waiting for a syncer."""
    if isinstance(spec.platform, Local):
        return lambda: is_live(run, spec)
    progress, claims = Progress.read(run, spec), Claims(run.claims)
    has_begun = progress.began > progress.launched
    give_up = time.monotonic() + spec.failure.outage_seconds
    return lambda: (
        is_held(claims.current())
        or (has_begun and time.monotonic() < give_up and not run.read_summary() and is_live(run, spec))
    )


def _wait_while(condition: Callable[[], bool], spec: RunSpec) -> None:
    patience = spec.failure.outage_seconds + spec.failure.progress_seconds
    deadline = time.monotonic() + patience
    while condition():
        if time.monotonic() >= deadline:
            raise DilocoError(f"The run has not stopped after {patience:g} s. The request stands.")
        time.sleep(0.1 if isinstance(spec.platform, Local) else 1)
