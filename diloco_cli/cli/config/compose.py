"""From Hydra's overrides and config files to a RunSpec."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diloco_cli.cli.arguments import CONFIG_NAME
from diloco_cli.cli.config import hydra_internals, merging, recipes, site
from diloco_cli.cli.config.catalogue import (
    ADDED_GROUPS,
    CONFIG_MODULE,
    config_file,
    group_options,
)
from diloco_cli.cli.config.overrides import (
    SEARCH_PATH_KEY,
    budget_set_twice,
    key_of,
    parse_override,
    screened,
    spelled_for_hydra,
)
from diloco_cli.cli.config.resolving import plain_values, resolved_again, value_at
from diloco_cli.cli.config.search_path import config_folders, searching_first
from diloco_cli.cli.config.withholding import withhold_secrets
from diloco_cli.errors import InputError, Problems, collecting, refuse
from diloco_cli.launch.rehearsal import rehearse
from diloco_cli.plan.choices import settled
from diloco_cli.plan.recipe import RECIPE_KEYS
from diloco_cli.spec.algorithm import TARGET, OptimizerBase
from diloco_cli.spec.checks.unused_keys import unused_keys
from diloco_cli.spec.checks.validation import TO_LAUNCH, validate
from diloco_cli.spec.dotted_keys import flatten
from diloco_cli.spec.run import RunSpec
from diloco_cli.wording import did_you_mean
from diloco_cli.worker.devices import flagged_count

if TYPE_CHECKING:
    from diloco_cli.weights.source import ModelSource

_DEFAULT_RUN_DIRECTORY = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"
_NO_PACKAGE_LINE = "The experiment's file must have `# @package _global_` at its top."


def compose_spec(
    overrides: Sequence[str],
    config_dir: Path | None = None,
    config_name: str = CONFIG_NAME,
    needed: Collection[str] = TO_LAUNCH,
    refuses_unused: bool = True,
    of_hydra: Sequence[str] = (),
) -> RunSpec:
    """Composes and validates a spec, or raises one InputError with all its problems.

    Bad overrides are set aside, so that their problems are reported with those of the rest. `needed` is as in
    `validate`, and `of_hydra` are overrides of Hydra's own settings.
    """
    with collecting() as problems:
        usable, folders = _usable(overrides, config_dir, config_name, problems)
        config = _compose([*usable, *map(spelled_for_hydra, of_hydra)], folders, config_name)
        spec = _to_spec(config, folders, needed, usable, refuses_unused)
        return with_plugin_paths(spec, folders)


def with_plugin_paths(spec: RunSpec, folders: Sequence[Path]) -> RunSpec:
    """Records the folders of the user's configs in a spec that has plug-ins, whose modules may be there."""
    if not spec.plugins:
        return spec
    paths = [str(folder.absolute()) for folder in folders]
    return spec.with_values("run", plugin_paths=tuple(dict.fromkeys([*paths, *spec.run.plugin_paths])))


def unused_overrides(specs: Sequence[RunSpec], overrides: Sequence[str]) -> Iterator[str]:
    """Yields a problem for each override that has an effect on none of the specs."""
    unused_by_spec = list(map(unused_keys, specs))
    for text in overrides:
        reasons = [unused.get(key_of(text)) for unused in unused_by_spec]
        if all(reasons):
            yield f"{text.lstrip('+')} has no effect: {reasons[0]}."


def amend_config(config: dict[str, Any], overrides: Sequence[str], config_dir: Path | None) -> None:
    """Applies overrides to a stored config. Choosing a group's option replaces that whole section."""
    stored = flatten(config)
    with collecting() as problems:
        usable, folders = _usable(overrides, config_dir, CONFIG_NAME, problems)
        # `_usable` has put ++ before every single key, so all the rest but deletions choose a group's option.
        choices = [text for text in usable if not text.startswith(("++", "~"))]
        settings = [text for text in usable if text not in choices]
        needs_hydra = choices or any("${" in text for text in usable)  # an interpolation may be ${hydra:...}
        composed = plain_values(_compose(choices, folders), problems) if needs_hydra else {}
        _complete_optimizer_plugin(composed)

        for override in map(parse_override, choices + settings):
            key = override.key_or_group
            if override.is_delete() or key in ADDED_GROUPS or isinstance(override.value(), dict):
                problems.append(f"{override.input_line} cannot be applied to a stored run. Set keys one by one.")
            elif override.input_line in choices:
                _replace_section(config, key, composed)
            else:
                _set_key(config, key, override.value(), problems)
        recipes.keep_stored(config, stored)  # a replaced section has `auto` again, which must not be decided anew


def _replace_section(config: dict[str, Any], group: str, composed: dict[str, Any]) -> None:
    """Takes a group's section from a newly composed config. A platform brings its address and site config along."""
    config[group] = composed[group]
    if group == "platform":
        config["network"] |= {key: composed["network"][key] for key in ("host", "port")}
        site.fill_in(config, given=(), defaults_of=_defaults_of)


def _set_key(config: dict[str, Any], key: str, value: object, problems: Problems) -> None:
    """Sets a dotted key to a value, whose interpolations are resolved."""
    path = tuple(key.split("."))
    *sections, last = path
    parent: Any = config
    for section in sections:
        parent = parent.setdefault(section, {})
        if not isinstance(parent, dict):
            problems.append(f"{key} is not a key.")
            return
    with using_hydra():
        parent[last] = value_at(OmegaConf.create({last: value}), path, problems)


def _usable(
    overrides: Sequence[str], config_dir: Path | None, config_name: str, problems: Problems
) -> tuple[list[str], tuple[Path, ...]]:
    """Returns the sound overrides as Hydra should get them, and the folders of the user's configs.

    What is wrong with the other overrides is added to `problems`.
    """
    folders = config_folders(overrides, config_dir, config_name)
    options = group_options(*folders)
    usable = []
    for text in overrides:
        if key_of(text) != SEARCH_PATH_KEY:
            with problems.noting():
                usable.append(screened(text, options))
    problems += budget_set_twice(usable)
    return usable, folders


@contextlib.contextmanager
def compose_with_hydra(
    overrides: Sequence[str], of_hydra: Sequence[str], config_dir: Path | None, config_name: str
) -> Iterator[DictConfig]:
    """Yields the config as Hydra composes it: unchecked, and with Hydra's own settings.

    Bad overrides are left out, for `compose_spec` to report.
    """
    usable, folders = _usable(overrides, config_dir, config_name, Problems())
    with _loaded([*usable, *map(spelled_for_hydra, of_hydra)], folders, config_name) as config:
        refuse(_unused_hydra_settings(config))
        yield config


def compose_unchecked(
    overrides: Sequence[str], of_hydra: Sequence[str], config_dir: Path | None, config_name: str
) -> DictConfig:
    """Returns what `compose_with_hydra` yields, for a caller that does not need Hydra to stay set up."""
    usable, folders = _usable(overrides, config_dir, config_name, Problems())
    return _compose([*usable, *map(spelled_for_hydra, of_hydra)], folders, config_name)


def _compose(overrides: list[str], folders: Sequence[Path] = (), config_name: str = CONFIG_NAME) -> DictConfig:
    def through_hydra(some_overrides: Sequence[str]) -> DictConfig:
        with _loaded(list(some_overrides), folders, config_name) as config:
            return config

    with using_hydra():
        origin = tuple(folder.absolute() for folder in folders), config_name
        config = merging.composed(overrides, origin, through_hydra)
        refuse(_unused_hydra_settings(config))
    return config


@contextlib.contextmanager
def _loaded(overrides: list[str], folders: Sequence[Path], config_name: str) -> Iterator[DictConfig]:
    """Yields the composed config, and keeps Hydra set up for as long as the block lasts."""
    with (
        using_hydra(),
        searching_first(folders),
        hydra.initialize_config_module(CONFIG_MODULE, job_name="diloco", version_base="1.3"),
    ):
        yield hydra.compose(config_name, overrides, return_hydra_config=True)


def _to_spec(
    config: DictConfig, folders: Sequence[Path], needed: Collection[str], overrides: Sequence[str], refuses_unused: bool
) -> RunSpec:
    """Fills in what a composed config leaves open, validates it, and shrinks it if it is a rehearsal."""
    _check_structure(config)
    problems: list[str] = []
    values = plain_values(config, problems)
    given = set(map(key_of, overrides))
    rehearsal = values.pop("rehearse", None)
    _complete_optimizer_plugin(values)
    train = values.get("train")
    if isinstance(train, dict) and train.get("tokens") and "train.tokens" in given:
        train["epochs"] = None  # an override of the tokens replaces an experiment's budget in epochs

    try:
        source = None
        if rehearsal is None:
            site.fill_in(values, given, _defaults_of)
            source = _open_source(values, given, folders)
        elif isinstance(rehearsal, dict):
            recipes.fill_in_stand_ins(rehearsal)
        reads_text = "data" in needed and rehearsal is None and not values.get("dry_run")
        chosen = recipes.fill_in(values, source, reads_text, problems)
        _follow_interpolations(config, values, chosen)

        default_devices = flagged_count(os.environ.get("XLA_FLAGS", ""))
        needed = needed if rehearsal is None else ()
        declared = validate(values, default_devices, needed)
        spec = settled(declared)
        if not declared.needs_measuring and _follow_interpolations(config, values, _recipe_of(spec)):
            declared = validate(values, default_devices, needed)
            spec = settled(declared)
        if rehearsal is not None:
            spec = settled(rehearse(spec, rehearsal))
        if refuses_unused:
            problems += unused_overrides([declared, spec], overrides)
    except InputError as error:
        # A key whose interpolation failed has been reported, and now also lacks a value.
        repeats = tuple(f"{problem.split()[0]} has no value" for problem in problems)
        problems += (problem for problem in error.problems if not problem.startswith(repeats))
    refuse(problems)
    return spec


def _recipe_of(spec: RunSpec) -> dict[str, Any]:
    """Returns the values of the recipe's keys, by dotted key."""
    values = spec.flattened()
    return {key: values[key] for key in RECIPE_KEYS if key in values}


def _check_structure(config: DictConfig) -> None:
    """Refuses a config in which an experiment or the top file has not been merged as it should be."""
    if "experiment" in config:
        raise InputError(_NO_PACKAGE_LINE)
    if "model" not in config.hydra.runtime.choices and "model" not in config:
        raise InputError(
            f"The top config file, {config.hydra.job.config_name}, has no model. To build on the packaged one, "
            f"put `defaults: [{CONFIG_NAME}, _self_]` into it. If it is not meant for diloco, rename it."
        )


def _complete_optimizer_plugin(values: dict[str, Any]) -> None:
    """Gives an optimizer plug-in AdamW's values for the keys of any optimizer, where its file leaves them out."""
    optimizer = values.get("optimizer")
    if isinstance(optimizer, dict) and TARGET in optimizer:
        usual = _defaults_of("optimizer", "adamw")
        values["optimizer"] = {key: usual[key] for key in OptimizerBase.model_fields if key in usual} | optimizer


def _defaults_of(group: str, option: str) -> dict[str, Any]:
    """Returns a group's section as one of its packaged options has it."""
    config = _compose([screened(f"{group}={option}", group_options())])
    return plain_values(config, problems=[])[group]


def _open_source(values: dict[str, Any], given: Collection[str], folders: Sequence[Path]) -> "ModelSource | None":
    """Opens `init.source`. Where the model is left at its default, the source's own takes its place in `values`."""
    match values:
        case {"init": {"source": str(name)}, "model": dict(model)} if name:
            from diloco_cli.weights.source import open_source  # slow to import

            source = open_source(name, model.get("_target_"))
        case _:
            return None
    overridden = {key: value for key, value in model.items() if f"model.{key}" in given}
    # A user's file may replace the default model's. What a top file of theirs sets is a choice, and no default.
    folders_without_a_top_file = [folder for folder in folders if not config_file(folder, CONFIG_NAME)]
    default = _compose([], folders_without_a_top_file).model
    if "model" not in given and model == dict(default) | overridden:
        values["model"] = source.model.model_dump() | overridden
    return source


def _follow_interpolations(config: DictConfig, values: dict[str, Any], chosen: dict[str, Any]) -> bool:
    """Resolves again each key that reads one of the `chosen` keys, such as `run.name: lr-${optimizer.lr}`.

    Returns whether there may be any.
    """
    written = flatten(cast(dict[str, Any], OmegaConf.to_container(config)))
    interpolations = {key: str(value) for key, value in written.items() if "${" in str(value)}
    endings = ["." + key.rpartition(".")[2] + "}" for key in chosen]  # such as ".lr}"
    if not any(ending in text for ending in endings for text in interpolations.values()):
        return False

    before = flatten(resolved_again(config, problems=[]))
    for key in chosen.keys() - interpolations.keys():
        OmegaConf.update(config, key, chosen[key], force_add=True)
    after = flatten(resolved_again(config, problems=[]))

    for key, value in after.items():
        section, _, name = key.partition(".")
        if key not in interpolations or value == before[key] or section not in values:
            continue
        if name:
            values[section][name] = value
        else:
            values[key] = value
    return True


@contextlib.contextmanager
def using_hydra() -> Iterator[None]:
    """Sets up how Hydra reads and prints configs, and turns what it raises inside the block into an InputError."""
    hydra_internals.read_files_as_people_save_them()
    try:
        with hydra_internals.editing_printed_configs(withhold_secrets):
            yield
    except MissingConfigException as error:
        missing = Path(error.missing_cfg_file or "")
        if missing.as_posix() == "hydra/sweeper/optuna":
            hint = " It comes with the `optuna` extra."
        else:
            hint = did_you_mean(missing.name, error.options or (), prefix=f"{missing.parent}/")
        raise InputError(f"{str(error).splitlines()[0]}.{hint}") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        if re.search(r"Could not override '\w+@experiment\.", str(error)):
            raise InputError(_NO_PACKAGE_LINE) from None
        cause = f"\n{error.__cause__}" if isinstance(error.__cause__, OmegaConfBaseException) else ""
        raise InputError(f"The config cannot be composed: {error}{cause}") from None


def _unused_hydra_settings(config: DictConfig) -> Iterator[str]:
    settings = config.hydra
    if OmegaConf.to_container(settings.run) != {"dir": _DEFAULT_RUN_DIRECTORY}:
        yield "hydra.run.dir has no effect. Use run.dir, or hydra.sweep.dir for a sweep."
    if settings.job.chdir:
        yield "hydra.job.chdir has no effect. Paths are taken from the folder where the command is run."
    if settings.job.env_set:
        yield "hydra.job.env_set and env_copy have no effect. Export the variables; on GKE, use platform.env."
    if settings.callbacks:
        yield "hydra.callbacks has no effect. To act on runs, start them with diloco_cli.api."
