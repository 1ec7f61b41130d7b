"""Spares Hydra the merging of the same files for each of many configs, such as the points of a sweep.

Hydra merges the chosen files first, which takes most of its time, and sets single keys afterwards.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar

from omegaconf import DictConfig

from diloco_cli.cli.config import hydra_internals

Merged = dict[Hashable, DictConfig]

_merged = ContextVar[Merged | None]("merged", default=None)


@contextlib.contextmanager
def merging_once(merged: Merged) -> Iterator[None]:
    """Keeps in `merged` each choice of files that is composed inside the block. Later edits to them are not seen."""
    token = _merged.set(merged)
    try:
        yield
    finally:
        _merged.reset(token)


def composed(overrides: Sequence[str], origin: Hashable, compose: Callable[[Sequence[str]], DictConfig]) -> DictConfig:
    """Returns what `compose` gives for the overrides. `origin` stands for all else that its result depends on."""
    merged = _merged.get()
    has_deletions = any(text.startswith("~") for text in overrides)  # their order among the single keys matters
    if merged is None or has_deletions:
        return compose(overrides)
    choices = tuple(text for text in overrides if not _sets_a_key(text))
    if (origin, choices) not in merged:
        merged[origin, choices] = compose(choices)
    values = [text for text in overrides if text not in choices]
    return hydra_internals.with_values_set(merged[origin, choices], values, all_overrides=overrides)


def _sets_a_key(override: str) -> bool:
    """Returns whether a screened override sets a single key, as opposed to choosing a file."""
    return override.startswith("++") or override.lstrip("+").startswith("hydra.")
