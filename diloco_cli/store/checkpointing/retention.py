"""Decides which checkpoints are kept. The functions take their states by name, oldest first."""

from collections.abc import Mapping

from diloco_cli.protocol.state import CoordinatorState
from diloco_cli.spec.sections import Checkpoint

States = Mapping[str, CoordinatorState]


def retained(states: States, settings: Checkpoint) -> set[str]:
    """Returns the names to keep: the newest, the best by held-out loss, the milestones, and the last good one."""
    newest = list(states)[-settings.keep :]
    by_loss = sorted((state.eval_loss, name) for name, state in states.items() if state.eval_loss is not None)
    best = [name for _, name in by_loss[: settings.keep_best]]
    milestones = [name for name, state in states.items() if state.is_milestone]
    kept = {*newest, *best, *milestones}
    good = last_good(states)
    if good:
        kept.add(good)
    return kept


def last_good(states: States) -> str | None:
    """Returns the name of the newest checkpoint after which the training loss was seen to stay level."""
    if not states:
        return None
    newest_first = list(states)[::-1]
    good_tokens = states[newest_first[0]].good_tokens
    return next((name for name in newest_first if states[name].tokens <= good_tokens), None)
