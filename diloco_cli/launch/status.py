"""Where a run stands, on any platform."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from diloco_cli.errors import InputError, StorageError
from diloco_cli.launch.cluster import scheduler_of
from diloco_cli.launch.cluster.scheduler import JobStatus
from diloco_cli.launch.local.syncer_processes import is_held, may_be_held
from diloco_cli.spec.platforms import Scheduled
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER, shard_name
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.locks import is_locked, try_lock
from diloco_cli.store.history.progress import Progress
from diloco_cli.store.leader_lease import LeaderLeases

JobStatuses = Mapping[str, JobStatus]


def job_statuses(spec: RunSpec) -> JobStatuses:
    return scheduler_of(spec).report() if isinstance(spec.platform, Scheduled) and spec.platform.submit else {}


def is_live(run: RunDirectory, spec: RunSpec, scheduled: JobStatuses | None = None) -> bool:
    """Between two syncers, only the supervisor or the scheduler shows that the run goes on."""
    if spec.is_on_this_machine:
        return is_locked(run.lock("supervisor")) or is_held(LeaderLeases(run.leases))
    if is_held(LeaderLeases(run.leases)):
        return True
    return any(each.is_active for each in (job_statuses(spec) if scheduled is None else scheduled).values())


def status(run: RunDirectory, spec: RunSpec, progress: Progress, scheduled: JobStatuses) -> dict[str, Any]:
    leases = LeaderLeases(run.leases)
    lease = leases.current()
    has_started = spec.is_on_this_machine or scheduled or (lease and lease.renewed > progress.launched)
    idle = "interrupted" if has_started else "prepared"
    state = progress.end.get("state") or ("running" if is_live(run, spec, scheduled) else idle)
    is_running = state == "running"
    reasons = {role: each.reason for role, each in scheduled.items() if state in ("running", "interrupted", "failed")}
    pid = lease.pid if lease and may_be_held(leases, lease) and is_running and progress.has_syncer else None
    started = {name: shard.pid or None for name, shard in progress.shards.items() if is_running}
    shards = [{"name": name, "pid": started.get(name), "scheduler": reasons.get(name)} for name in spec.shards]
    return {
        "state": state,
        "reason": progress.end.get("reason"),
        "tokens": progress.tokens,
        "budget": progress.budget,
        "syncer": {
            "pid": pid,
            "epoch": lease.epoch if lease else 0,
            "scheduler": reasons.get(SYNCER),
            "shards": shards or [{"name": shard_name(0), "pid": pid, "scheduler": None}] * progress.has_syncer,
        },
        "islands": [
            {
                "name": name,
                "state": "lost" if state == "interrupted" else island.state,
                "pids": island.pids if is_running else [],
                "step": island.step,
                "straggling": island.straggling if is_running else None,
                "scheduler": reasons.get(name),
            }
            for name, island in progress.islands.items()
        ]
        + [
            {"name": name, "state": "starting", "pids": [], "step": 0, "straggling": None, "scheduler": reason}
            for name, reason in reasons.items()
            if name not in (SYNCER, *spec.shards) and name not in progress.islands
        ],
    }


@contextlib.contextmanager
def exclusively(run: RunDirectory) -> Iterator[None]:
    """One supervisor to a run."""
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
