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
    listed = [entry for entry in entries if options.all or not entry.set_aside]
    rows = [_row(entry, damage_to_anything(checkpoints, entry)) for entry in listed]
    remaining = {entry.name for entry in checkpoints.entries()}  # a live run may have pruned one meanwhile
    rows = [row for row in rows if row["id"] in remaining]
    if options.json:
        print(json.dumps(rows))
        return 0

    lines = [_line(row) for row in rows] or ["The run has no checkpoint to go on from."]
    for line in lines:
        plain_console().print(line, soft_wrap=True)
    hidden = len(entries) - len(listed)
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
    notes = ["intact" if row["intact"] else f"damaged: {row['damage']}"]
    if row["eval_loss"] is not None:
        notes.append(f"held-out loss {sentences.loss(row['eval_loss'])}")
    if row["milestone"]:
        notes.append("a milestone")
    if row["final"]:
        notes.append("the run finished here, and was extended")
    if row["set_aside"]:
        notes.append(f"set aside, since {row['set_aside']}")
    tokens = "?" if row["tokens"] is None else count(row["tokens"])
    return f"{row['id']}  {tokens:>7} tokens  {'; '.join(notes)}"
