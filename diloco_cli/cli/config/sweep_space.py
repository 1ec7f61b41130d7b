"""From the overrides of a sweep to its points."""

import argparse
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig

from diloco_cli.cli.arguments import Options
from diloco_cli.cli.config import hydra_internals
from diloco_cli.cli.config.compose import (
    compose_spec,
    compose_unchecked,
    compose_with_hydra,
    unused_overrides,
    using_hydra,
)
from diloco_cli.cli.config.merging import Merged, merging_once
from diloco_cli.cli.config.overrides import SEARCH_PATH_KEY, is_of_hydra, key_of, parse_override
from diloco_cli.errors import InputError, refuse
from diloco_cli.spec.run import RunSpec

_OUTPUT_DIRECTORY = "hydra.runtime.output_dir='${hydra.sweep.dir}/${hydra.sweep.subdir}'"


class Composed(NamedTuple):
    """One point of a sweep."""

    overrides: list[str]  # those that vary
    spec: RunSpec

    @property
    def varied(self) -> dict[str, str]:
        """The value of each key that varies, as the user would type it."""
        overrides = map(parse_override, self.overrides)
        return {override.key_or_group: _as_typed(override) for override in overrides}


class Space:
    """The overrides of a sweep, sorted into those that are `fixed`, those that are `swept`, and Hydra's own.

    They come from the command line and from `hydra.sweeper.params`, and the command line wins.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.config_dir = options.config_dir
        self.of_hydra = list(filter(is_of_hydra, options.overrides))
        given = [text for text in options.overrides if not is_of_hydra(text)]
        self.fixed = [text for text in given if not parse_override(text).is_sweep_override()]
        self.swept = [text for text in given if text not in self.fixed]
        self._merged: Merged = {}
        with compose_with_hydra(self.fixed, self.of_hydra, options.config_dir, options.config_name) as config:
            self.config = config
            self.loader = GlobalHydra.instance().config_loader()
        params = self.config.hydra.sweeper.get("params")
        if params:
            keys = {parse_override(text).key_or_group for text in given}
            with using_hydra():
                declared = [f"{key}={value}" for key, value in params.items() if key.lstrip("+") not in keys]
            self.swept = declared + self.swept
            self.config.hydra.sweeper.params = {}

    @property
    def is_a_grid(self) -> bool:
        return self.config.hydra.sweeper._target_ == hydra_internals.BASIC_SWEEPER

    def hydra_config(self, varied: Sequence[str]) -> DictConfig:
        """Returns the unchecked config of the point with these overrides."""
        options = self._options
        with merging_once(self._merged):
            return compose_unchecked([*self.fixed, *varied], self.of_hydra, options.config_dir, options.config_name)

    def grid(self) -> list[list[str]]:
        """Returns the varied overrides of every combination of the swept values."""
        with using_hydra():
            parsed = [parse_override(text, self.loader) for text in self.swept]
            endless = [override.input_line for override in parsed if override.is_interval_sweep()]
            if endless:
                raise InputError(f"{endless[0]} has no end of values. List some, or add hydra/sweeper=optuna.")
            (points,) = hydra_internals.grid_points(parsed, max_batch_size=None)
        if not points:
            raise InputError(f"{' '.join(self.swept)} leaves no point to run.")
        return points

    def compose(self, points: Sequence[Sequence[str]], needed: Collection[str], first_job: int = 0) -> list[Composed]:
        """Composes the spec of each point, or raises InputError with the problems of all of them.

        A problem that only some points have names the first of those.
        """
        composed = []
        points_by_problem = defaultdict[str, list[str]](list)
        for number, varied in enumerate(points, first_job):
            try:
                composed.append(Composed(list(varied), self._spec_of(varied, number, needed)))
            except InputError as error:
                for problem in error.problems:
                    points_by_problem[problem].append(" ".join(varied))
        refuse(
            problem if len(affected) == len(points) else f"With {affected[0]}: {problem}"
            for problem, affected in points_by_problem.items()
        )
        if self.is_a_grid:
            unused = list(unused_overrides([point.spec for point in composed], self.fixed + self.swept))
            if unused:
                raise InputError(*unused)
        return composed

    def _spec_of(self, varied: Sequence[str], number: int, needed: Collection[str]) -> RunSpec:
        with merging_once(self._merged):
            return compose_spec(
                [*self.fixed, *varied],
                self._options.config_dir,
                self._options.config_name,
                needed,
                refuses_unused=False,
                of_hydra=[*self.of_hydra, f"hydra.job.num={number}", f"hydra.job.id={number}", _OUTPUT_DIRECTORY],
            )


def composed_points(options: argparse.Namespace) -> list[Composed]:
    """Returns the points for a command that only computes, such as `plan`. Without -m there is one."""
    if not options.multirun:
        return [Composed([], compose_spec(options.overrides, options.config_dir, options.config_name, needed=()))]
    space = Space(options)
    unused = [text for text in space.of_hydra if not text.lstrip("+").startswith("hydra.sweeper.params")]
    if unused:
        raise InputError(*(f"{text} has an effect only on `diloco train -m`." for text in unused))
    return space.compose(space.grid(), needed=())


def as_json(results: Sequence[tuple[list[str], msgspec.Struct]], is_sweep: bool) -> str:
    """Returns the one result as JSON or, for a sweep, a list whose entries also have the overrides that vary."""
    if not is_sweep:
        _, result = results[0]
        return msgspec.json.encode(result).decode()
    rows = [{"overrides": varied} | msgspec.to_builtins(result) for varied, result in results]
    return msgspec.json.encode(rows).decode()


def _as_typed(override: Override) -> str:
    value = override.value()
    spelling = override.get_value_element_as_str()
    if isinstance(value, str):
        return value
    return {"True": "true", "False": "false"}.get(spelling, spelling)


def declares_a_sweep(options: Options) -> bool:
    """Returns whether the config asks for a sweep by `hydra.mode`, without -m."""
    # Of the packaged files only an experiment sets it, so most commands need not be composed to find out.
    may_set_it = options.config_dir or any(
        is_of_hydra(text) or key_of(text) in (SEARCH_PATH_KEY, "experiment") for text in options.overrides
    )
    try:
        return bool(may_set_it) and Space(options).config.hydra.mode == RunMode.MULTIRUN
    except InputError:
        return False  # composing it for a single run says why, along with any other problem
