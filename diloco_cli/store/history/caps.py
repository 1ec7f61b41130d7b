"""Decides whether a run has reached one of its caps, `train.max_cost` and `train.max_hours`."""

from diloco_cli.spec.run import RunSpec
from diloco_cli.store.history.meter import Reading

_REACHED = "it has reached "


def has_caps(spec: RunSpec) -> bool:
    return bool(spec.train.max_cost or spec.train.max_hours)


def reached_cap(spec: RunSpec, spent: Reading) -> str | None:
    """Returns the reason to stop a run that has spent so much, or None if it may go on."""
    max_cost = spec.train.max_cost
    max_hours = spec.train.max_hours
    if max_cost and (spent.cost or 0) >= max_cost:
        return f"{_REACHED}train.max_cost={max_cost:g}"
    if max_hours and spent.hours >= max_hours:
        return f"{_REACHED}train.max_hours={max_hours:g}"
    return None


def is_cap(reason: str) -> bool:
    """Returns whether the reason for which a run has ended is one of `reached_cap`.

    It goes by the words, since a stop request and the event `run_end` store nothing else of why a run has ended.
    """
    return reason.startswith(_REACHED)
