"""Where a run stands, read from its directory. Changes nothing."""

from typing import Any

from diloco_cli.launch.holders import is_held
from diloco_cli.store.claims import Claims
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.locks import is_locked
from diloco_cli.store.progress import Progress


def is_live(run: RunDirectory) -> bool:
    """Between two syncers, only the supervisor shows that the run goes on."""
    return is_locked(run.lock("supervisor")) or is_held(Claims(run.claims).current())


def status(run: RunDirectory, progress: Progress) -> dict[str, Any]:
    state = progress.end.get("state") or ("running" if is_live(run) else "interrupted")
    claim = Claims(run.claims).current()
    is_running = state == "running"
    return {
        "state": state,
        "reason": progress.end.get("reason"),
        "tokens": progress.tokens,
        "budget": progress.budget,
        "syncer": {
            "pid": claim.pid if claim and is_held(claim) and is_running and progress.has_syncer else None,
            "epoch": claim.epoch if claim else 0,
        },
        "islands": [
            {
                "name": name,
                "state": "lost" if state == "interrupted" else island.state,
                "pids": island.pids if is_running else [],
                "step": island.step,
            }
            for name, island in progress.islands.items()
        ],
    }
