"""Which checkpoints are kept. They are given by name, oldest first."""

from collections.abc import Mapping

from diloco_cli.protocol.state import CoordinatorState
from diloco_cli.spec.sections import Checkpoint

States = Mapping[str, CoordinatorState]


def retained(states: States, settings: Checkpoint) -> set[str]:
    evaluated = sorted((state.eval_loss, name) for name, state in states.items() if state.eval_loss is not None)
    return {
        *list(states)[-settings.keep :],
        *(name for _, name in evaluated[: settings.keep_best]),
        *(name for name, state in states.items() if state.is_milestone),
        *filter(None, [last_good(states)]),
    }


def last_good(states: States) -> str | None:
    """The newest whose training loss was seen to stay level after it."""
    good_tokens = next((state.good_tokens for state in reversed(list(states.values()))), 0)
    return next((name for name in reversed(list(states)) if states[name].tokens <= good_tokens), None)
