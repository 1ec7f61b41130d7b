"""List a run's checkpoints, oldest first, and verify every file of each. Changes nothing.

examples:
  diloco checkpoints runs/mine
  diloco checkpoints runs/mine --all --json
"""

import json
from typing import Any

from diloco_cli.cli.arguments import JSON, RUN, Options, flag
from diloco_cli.report import sentences
from diloco_cli.report.console import plain_console
from diloco_cli.store.checkpointing.checkpoints import Checkpoints, StoredCheckpoint
from diloco_cli.store.checkpointing.verification import damage_to_anything
from diloco_cli.store.directory import RunDirectory
from diloco_cli.wording import count

ARGUMENTS = RUN, flag("--all", help="also those that are set aside"), JSON


def run(options: Options) -> int:
    directory = RunDirectory(options.run)
    directory.read_settings()  # fails with the cause if this is not a run
    checkpoints = Checkpoints(directory.checkpoints)
    entries = checkpoints.entries()
    rows = [_row(each, damage_to_anything(checkpoints, each)) for each in entries if options.all or not each.set_aside]
    remaining = {each.name for each in checkpoints.entries()}  # a live run may have pruned one meanwhile
    rows = [row for row in rows if row["id"] in remaining]
    if options.json:
        print(json.dumps(rows))
        return 0
    for line in list(map(_line, rows)) or ["The run has no checkpoint to go on from."]:
        plain_console().print(line, soft_wrap=True)
    hidden = 0 if options.all else sum(bool(each.set_aside) for each in entries)
    if hidden:
        print(f"Set aside: {hidden}. --all lists them.")
    return 0


def _row(entry: StoredCheckpoint, damage: str | None) -> dict[str, Any]:
    state = entry.manifest.state if entry.manifest else None
    return {
        "id": entry.name,
        "tokens": state and state.tokens,
        "intact": damage is None,
        "damage": damage,
        "eval_loss": state and state.eval_loss,
        "milestone": bool(state and state.is_milestone),
        "final": entry.is_final,
        "set_aside": entry.set_aside,
    }


def _line(row: dict[str, Any]) -> str:
    notes = (
        "intact" if row["intact"] else f"damaged: {row['damage']}",
        row["eval_loss"] is not None and f"held-out loss {sentences.loss(row['eval_loss'])}",
        row["milestone"] and "a milestone",
        row["final"] and "the run finished here, and was extended",
        row["set_aside"] and f"set aside, since {row['set_aside']}",
    )
    tokens = "?" if row["tokens"] is None else count(row["tokens"])
    return f"{row['id']}  {tokens:>7} tokens  {'; '.join(each for each in notes if each)}"
