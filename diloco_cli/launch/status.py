"""Where a run stands, on any platform."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from diloco_cli.errors import InputError, StorageError
from diloco_cli.launch.cluster import scheduler_of
from diloco_cli.launch.cluster.scheduler import JobStatus
from diloco_cli.launch.local.syncer_processes import is_held, may_be_held
from diloco_cli.report.figures import island_figures, run_figures
from diloco_cli.spec.platforms import Scheduled
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER, shard_name
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.locks import is_locked, try_lock
from diloco_cli.store.history.island_progress import IslandProgress
from diloco_cli.store.history.progress import Progress
from diloco_cli.store.leader_lease import LeaderLease, LeaderLeases

JobStatuses = Mapping[str, JobStatus]


def job_statuses(spec: RunSpec) -> JobStatuses:
    """Asks the run's scheduler about each role. A run that was not submitted to one has no statuses."""
    return scheduler_of(spec).report() if isinstance(spec.platform, Scheduled) and spec.platform.submit else {}


def is_live(run: RunDirectory, spec: RunSpec, scheduled: JobStatuses | None = None) -> bool:
    """Returns whether the run is going on. `scheduled` saves asking the scheduler again.

    Between two syncers, only the supervisor or the scheduler shows that it is.
    """
    if spec.is_on_this_machine:
        return is_locked(run.lock("supervisor")) or is_held(LeaderLeases(run.leases))
    if is_held(LeaderLeases(run.leases)):
        return True
    if scheduled is None:
        scheduled = job_statuses(spec)
    return any(job.is_active for job in scheduled.values())


def status(run: RunDirectory, spec: RunSpec, progress: Progress, scheduled: JobStatuses) -> dict[str, Any]:
    """Returns what `diloco status` reports of the run, its syncer and its islands."""
    leases = LeaderLeases(run.leases)
    lease = leases.current()
    state = progress.end.get("state") or _state_before_end(run, spec, progress, scheduled, lease)
    is_running = state == "running"
    figures = run_figures(progress, now=lease.renewed if lease and not spec.platform.is_virtual else 0.0)
    if not is_running:
        figures = figures._replace(tokens_per_second=0.0, mfu=None, eta_seconds=None)

    reasons: dict[str, str | None] = {}  # by role: why the scheduler does not run it
    if state in ("running", "interrupted", "failed"):
        reasons = {role: job.reason for role, job in scheduled.items()}
    syncer_pid = None
    if lease and may_be_held(leases, lease) and is_running and progress.has_syncer:
        syncer_pid = lease.pid

    shard_pids = {name: shard.pid or None for name, shard in progress.shards.items() if is_running}
    shards = [{"name": name, "pid": shard_pids.get(name), "scheduler": reasons.get(name)} for name in spec.shards]
    if not shards and progress.has_syncer:  # the only shard is in the syncer's own process
        shards = [{"name": shard_name(0), "pid": syncer_pid, "scheduler": None}]

    return {
        "state": state,
        "reason": progress.end.get("reason"),
        **figures._asdict(),
        "syncer": {
            "pid": syncer_pid,
            "epoch": lease.epoch if lease else 0,
            "scheduler": reasons.get(SYNCER),
            "shards": shards,
        },
        "islands": _island_statuses(spec, progress, state, reasons),
    }


def _state_before_end(
    run: RunDirectory, spec: RunSpec, progress: Progress, scheduled: JobStatuses, lease: LeaderLease | None
) -> str:
    """Returns the state of a run that has recorded no end: running, interrupted, or prepared but never started."""
    if is_live(run, spec, scheduled):
        return "running"
    has_had_syncer = lease is not None and lease.renewed > progress.launched
    has_started = spec.is_on_this_machine or bool(scheduled) or has_had_syncer
    return "interrupted" if has_started else "prepared"


def _island_statuses(
    spec: RunSpec, progress: Progress, run_state: str, reasons: Mapping[str, str | None]
) -> list[dict[str, Any]]:
    """Returns the islands that the events know, and then those that only the scheduler knows so far."""
    islands = dict(progress.islands)
    for name in reasons:
        if name not in (SYNCER, *spec.shards):
            islands.setdefault(name, IslandProgress())

    statuses = []
    for name, island in islands.items():
        if run_state != "running":
            state = "lost" if run_state == "interrupted" and island.state != "left" else island.state
            island = dataclasses.replace(island, state=state, pids=[], straggling=None)
        figures = island_figures(island)._asdict()
        reason = None if island.is_retired else reasons.get(name)
        statuses.append({"name": name, "state": island.state, "pids": island.pids, **figures, "scheduler": reason})
    return statuses


@contextlib.contextmanager
def exclusively(run: RunDirectory) -> Iterator[None]:
    """Holds the lock that allows a run only one supervisor. Refuses if another process has it."""
    with contextlib.ExitStack() as stack:
        try:
            is_ours = stack.enter_context(try_lock(run.lock("supervisor")))
        except OSError as error:
            raise StorageError(run.path, error) from None
        if not is_ours:
            raise already_live(run.path)
        yield


def already_live(path: object) -> InputError:
    return InputError(f"The run in {path} is live. `diloco stop` ends it, and `diloco join` adds to it.")
