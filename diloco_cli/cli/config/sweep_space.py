"""From the overrides of a sweep to its points."""

import argparse
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig

from diloco_cli.cli.arguments import Options
from diloco_cli.cli.config import hydra_internals
from diloco_cli.cli.config.compose import (
    compose_spec,
    compose_with_hydra,
    unused_overrides,
    using_hydra,
)
from diloco_cli.cli.config.overrides import SEARCH_PATH_KEY, is_of_hydra, key_of, parse_override
from diloco_cli.errors import InputError
from diloco_cli.spec.run import RunSpec

_OUTPUT_DIRECTORY = "hydra.runtime.output_dir='${hydra.sweep.dir}/${hydra.sweep.subdir}'"


class Composed(NamedTuple):
    overrides: list[str]  # those that vary
    spec: RunSpec

    @property
    def varied(self) -> dict[str, str]:
        parsed = map(parse_override, self.overrides)
        return {each.key_or_group: _as_typed(each.value(), each.get_value_element_as_str()) for each in parsed}


class Space:
    """The overrides of the command line, and those in `hydra.sweeper.params`, which yield to them."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.of_hydra = list(filter(is_of_hydra, options.overrides))
        given = [text for text in options.overrides if not is_of_hydra(text)]
        self.fixed = [text for text in given if not parse_override(text).is_sweep_override()]
        self.swept = [text for text in given if text not in self.fixed]
        self.config, self.loader = self.hydra_config([])
        params = self.config.hydra.sweeper.get("params")
        if params:
            keys = {parse_override(text).key_or_group for text in given}
            with using_hydra():
                self.swept[:0] = (f"{key}={value}" for key, value in params.items() if key.lstrip("+") not in keys)
            self.config.hydra.sweeper.params = {}

    @property
    def is_a_grid(self) -> bool:
        return self.config.hydra.sweeper._target_ == hydra_internals.BASIC_SWEEPER

    def hydra_config(self, varied: Sequence[str]) -> tuple[DictConfig, ConfigLoader]:
        options = self._options
        with compose_with_hydra(
            [*self.fixed, *varied], self.of_hydra, options.config_dir, options.config_name
        ) as config:
            return config, GlobalHydra.instance().config_loader()

    def grid(self) -> list[list[str]]:
        with using_hydra():
            parsed = [parse_override(text, self.loader) for text in self.swept]
            endless = [each.input_line for each in parsed if each.is_interval_sweep()]
            if endless:
                raise InputError(f"{endless[0]} has no end of values. List some, or add hydra/sweeper=optuna.")
            (points,) = hydra_internals.grid_points(parsed, max_batch_size=None)
        if not points:
            raise InputError(f"{' '.join(self.swept)} leaves no point to run.")
        return points

    def compose(self, points: Sequence[Sequence[str]], needed: Collection[str], first_job: int = 0) -> list[Composed]:
        """Raises with the problems of all of them. One that only some points have names the first of those."""
        composed = []
        problems = defaultdict[str, list[str]](list)
        files = self._options.config_dir, self._options.config_name
        for number, varied in enumerate(points, first_job):
            of_hydra = [*self.of_hydra, f"hydra.job.num={number}", f"hydra.job.id={number}", _OUTPUT_DIRECTORY]
            try:
                spec = compose_spec([*self.fixed, *varied], *files, needed, refuses_unused=False, of_hydra=of_hydra)
                composed.append(Composed(list(varied), spec))
            except InputError as error:
                for problem in error.problems:
                    problems[problem].append(" ".join(varied))
        if problems:
            raise InputError(
                *(text if len(at) == len(points) else f"With {at[0]}: {text}" for text, at in problems.items())
            )
        if self.is_a_grid and (
            unused := list(unused_overrides([each.spec for each in composed], self.fixed + self.swept))
        ):
            raise InputError(*unused)
        return composed


def composed_points(options: argparse.Namespace) -> list[Composed]:
    """For the commands that only compute. Without -m there is one."""
    if not options.multirun:
        return [Composed([], compose_spec(options.overrides, options.config_dir, options.config_name, needed=()))]
    space = Space(options)
    unused = [text for text in space.of_hydra if not text.lstrip("+").startswith("hydra.sweeper.params")]
    if unused:
        raise InputError(*(f"{text} has an effect only on `diloco train -m`." for text in unused))
    return space.compose(space.grid(), needed=())


def as_json(results: Sequence[tuple[list[str], msgspec.Struct]], is_sweep: bool) -> str:
    """A sweep is a list, whose entries also have the overrides that vary."""
    rows = [{"overrides": varied} | msgspec.to_builtins(result) for varied, result in results]
    return msgspec.json.encode(rows if is_sweep else results[0][1]).decode()


def _as_typed(value: object, spelling: str) -> str:
    return value if isinstance(value, str) else {"True": "true", "False": "false"}.get(spelling, spelling)


def declares_a_sweep(options: Options) -> bool:
    """With `hydra.mode`, which of the packaged files only an experiment sets."""
    may_set_it = options.config_dir or any(
        is_of_hydra(text) or key_of(text) in (SEARCH_PATH_KEY, "experiment") for text in options.overrides
    )
    try:
        return bool(may_set_it) and Space(options).config.hydra.mode == RunMode.MULTIRUN
    except InputError:
        return False  # composing it for a single run says why, along with any other problem
