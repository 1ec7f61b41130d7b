"""The points of a sweep, for the commands that only compute."""

from collections.abc import Sequence

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

from diloco_cli.cli.compose import parse_override


def points(overrides: Sequence[str]) -> list[tuple[list[str], list[str]]]:
    """The overrides of each, and those of them that vary."""
    parsed = list(map(parse_override, overrides))
    (batch,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
    swept = {each.key_or_group for each in parsed if each.is_sweep_override()}
    return [(point, [text for text in point if parse_override(text).key_or_group in swept]) for point in batch]
