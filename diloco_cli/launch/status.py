"""Where a run stands, by its directory and its scheduler. Changes nothing."""

from collections.abc import Mapping
from typing import Any

from diloco_cli.launch.children import SYNCER
from diloco_cli.launch.clusters.choice import scheduler_of
from diloco_cli.launch.clusters.scheduler import Standing
from diloco_cli.launch.holders import is_held
from diloco_cli.spec.platforms import Local, Scheduled
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.claims import Claims
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.locks import is_locked
from diloco_cli.store.progress import Progress

Standings = Mapping[str, Standing]


def standings(spec: RunSpec) -> Standings:
    return scheduler_of(spec).report() if isinstance(spec.platform, Scheduled) and spec.platform.submit else {}


def is_live(run: RunDirectory, spec: RunSpec, scheduled: Standings | None = None) -> bool:
    """Between two syncers, only the supervisor or the scheduler shows that the run goes on."""
    if is_held(Claims(run.claims).current()):
        return True
    if isinstance(spec.platform, Local):
        return is_locked(run.lock("supervisor"))
    return any(each.is_active for each in (standings(spec) if scheduled is None else scheduled).values())


def status(run: RunDirectory, spec: RunSpec, progress: Progress, scheduled: Standings) -> dict[str, Any]:
    claim = Claims(run.claims).current()
    has_started = isinstance(spec.platform, Local) or scheduled or (claim and claim.renewed > progress.launched)
    idle = "interrupted" if has_started else "prepared"
    state = progress.end.get("state") or ("running" if is_live(run, spec, scheduled) else idle)
    is_running = state == "running"
    reasons = {role: each.reason for role, each in scheduled.items() if state in ("running", "interrupted", "failed")}
    return {
        "state": state,
        "reason": progress.end.get("reason"),
        "tokens": progress.tokens,
        "budget": progress.budget,
        "syncer": {
            "pid": claim.pid if claim and is_held(claim) and is_running and progress.has_syncer else None,
            "epoch": claim.epoch if claim else 0,
            "scheduler": reasons.get(SYNCER),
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
            if name != SYNCER and name not in progress.islands
        ],
    }
