"""Turns plain config values into a RunSpec, or into every problem with them at once."""

import contextlib
import dataclasses
import json
import math
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from diloco_cli.errors import InputError, refuse
from diloco_cli.spec.algorithm import TARGET, PlugIn
from diloco_cli.spec.architecture import locate
from diloco_cli.spec.checks import general, methods, platforms, pools, storage
from diloco_cli.spec.hardware import Gpu
from diloco_cli.spec.keys import S, Section
from diloco_cli.spec.platforms import UNSET, Cluster
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import Fault, Model, Stragglers
from diloco_cli.spec.topology import LocalTopology, Pool
from diloco_cli.wording import did_you_mean, one_of

MISSING = "???"


TO_LAUNCH = ("run", "data", "platform")
_STAND_INS = {"data.paths": UNSET, "data.tokenizer": UNSET, "platform.image": UNSET, "run.dir": None}
_NAMES_ELSEWHERE = {
    "optimizer.lr": ("learning_rate", "inner_lr"),
    "method.period": ("inner_steps", "local_steps", "sync_every", "H"),
    "method.overlap": ("tau",),
    "topology.count": ("islands", "learners", "replicas", "workers"),
}


def validate(
    config: Mapping[str, Any],
    default_devices: int | None = None,
    needed: Collection[str] = TO_LAUNCH,
    imports_model: bool = True,
) -> RunSpec:
    """`default_devices` stands in for a null `topology.devices`, unless the mesh needs more.

    Outside the sections that are `needed`, what only a launch reads may be unset. Without `imports_model`, the
    model's class is not looked for, and so the rules across keys are not checked.
    """
    platform = config.get("platform")
    is_draft = isinstance(platform, Mapping) and platform.get("submit") is False
    is_for_launch = "platform" in needed and not config.get("dry_run")
    config = RunSpec.with_added_keys(dict(config))
    config = _with_stand_ins(config, () if config.get("dry_run") or (is_draft and needed == TO_LAUNCH) else needed)
    problems = [_unknown_key(str(key)) for key in config if key not in RunSpec.model_fields]
    valid: dict[str, Any] = {}
    for name, field in RunSpec.model_fields.items():
        try:
            if name == "model" and not imports_model:
                valid[name] = Model.model_construct(**config[name])
            elif variants := _variants(name):
                valid[name] = _section(name, variants, config.get(name), problems)
            elif config.get(name, MISSING) == MISSING:
                problems.append(_no_value(name))
            else:
                adapter = TypeAdapter[Any](field.rebuild_annotation())
                valid[name] = adapter.validate_python(config.get(name))
        except ValidationError as error:
            problems += (_describe(name, details) for details in error.errors())
        except InputError as error:
            problems += error.problems
    if not imports_model:
        refuse(problems)
        return RunSpec.model_construct(**valid)
    if "model" in valid and hasattr(valid["model"], "target"):
        problems += _architecture_problems(valid["model"])

    # The spec lacks the keys that failed above. Rules that read one are skipped; all the others still run.
    spec = RunSpec.model_construct(**valid)
    unreadable = (AttributeError, ValidationError) if problems else ()
    with contextlib.suppress(*unreadable):
        if default_devices and isinstance(spec.topology, LocalTopology) and spec.topology.devices is None:
            least = math.lcm(spec.mesh.fixed_devices, spec.topology.hosts)
            spec = spec.with_values("topology", devices=max(default_devices, least))
    of_method = methods.RULES.get(getattr(valid.get("method"), "name", ""), ())
    of_launch = (*storage.RULES, *platforms.RULES) if is_for_launch else ()
    for rule in (*pools.RULES, *of_method, *general.RULES, *of_launch):
        with contextlib.suppress(*unreadable):
            problems += rule(spec)
    refuse(problems)  # pools that are alike have the same ones
    return spec


def revalidate(spec: RunSpec) -> RunSpec:
    """For the launch of a spec that was validated for less, or changed since."""
    config = spec.model_dump(mode="json")
    for section, name in (key.split(".") for key in _STAND_INS):
        if config[section].get(name) in (UNSET, [UNSET]):
            config[section][name] = MISSING
    return validate(config)


def _with_stand_ins(config: Mapping[str, Any], needed: Collection[str]) -> dict[str, Any]:
    """Null means unset too: a config file cannot put ??? over another file's value."""
    filled = dict(config)
    names = {section: values.get("name") for section, values in config.items() if isinstance(values, Mapping)}
    may_be_null = {"run.dir": names.get("platform") != "gke", "data.tokenizer": names.get("data") == "tokens"}
    for key, stand_in in _STAND_INS.items():
        section, name = key.split(".")
        if section in names and filled[section].get(name, "") in (MISSING, MISSING if may_be_null.get(key) else None):
            filled[section] = {**filled[section], name: MISSING if section in needed else stand_in}
    return filled


def validate_section(name: str, kind: type[S], values: object) -> S:
    """For a section that is no part of the spec."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        keys = list(kind.model_fields)
        raise InputError(
            *(
                f"{name}.{each['loc'][0]} is not a key. Use {one_of(keys)}."
                if each["type"] == "extra_forbidden"
                else _describe(name, each)
                for each in error.errors()
            )
        ) from None


def _variants(name: str) -> tuple[type[Section], ...]:
    """The classes that a section may have. None for a plain key."""
    annotation = RunSpec.model_fields[name].annotation
    options = typing.get_args(annotation) or (annotation,)
    return tuple(option for option in options if isinstance(option, type) and issubclass(option, Section))


def _variant_name(variant: type[Section]) -> str:
    return typing.get_args(variant.model_fields["name"].annotation)[0]


def _keys(variant: type[Section]) -> list[str]:
    return [field.alias or key for key, field in variant.model_fields.items()]


def _section(name: str, variants: tuple[type[Section], ...], values: object, problems: list[str]) -> Section:
    """The section, without the keys that are wrong. Those are added to `problems`."""
    if not isinstance(values, Mapping):
        raise InputError(
            f"{name}={_show(values)} must hold keys. To choose an option of a group in a YAML file, "
            f"put `- override /{name}: OPTION` under `defaults`."
        )
    variant, *others = [each for each in variants if issubclass(each, PlugIn) == (TARGET in values)] or variants
    if others:
        by_name = {_variant_name(each): each for each in (variant, *others)}
        chosen = str(values.get("name"))
        if chosen not in by_name:
            raise InputError(f"{name}.name={chosen} must be {one_of(by_name)}.")
        variant = by_name[chosen]
    given = {str(key): value for key, value in values.items() if value != MISSING}
    try:
        return variant.model_validate(given)
    except ValidationError as error:
        for details in error.errors():
            problems.append(_describe(name, details))
            given.pop(str(details["loc"][0]), None)
        # Field by field, so that the rules see converted values: 1e3 as 1000.
        for key, field in variant.model_fields.items():
            if key in given:
                adapter = TypeAdapter[Any](field.rebuild_annotation(), config={"coerce_numbers_to_str": True})
                given[key] = adapter.validate_python(given[key])
        return variant.model_construct(**given)


def _architecture_problems(model: Model) -> Iterator[str]:
    fields = [field.name for field in dataclasses.fields(locate(model.target))]
    for key in model.settings:
        if key not in fields:
            yield f"model.{key} is not a key of this model.{did_you_mean(key, fields, prefix='model.')}"
    try:
        model.architecture()
    except ValidationError as error:
        for details in error.errors():
            yield from _describe("model", details).splitlines()


def _no_value(key: str) -> str:
    return f"{key} has no value. Set it with {key}=..."


def _unknown_key(key: str) -> str:
    section, _, last = key.rpartition(".")
    every_key = [(name, each) for name in RunSpec.model_fields for v in _variants(name) for each in _keys(v)]
    if section in RunSpec.model_fields and (
        owners := [v for v in _variants(section) if last in _keys(v) and not issubclass(v, PlugIn)]
    ):
        hint = " A fleet sets it for each pool, under topology.pools." if owners[0] is LocalTopology else ""
        return f"{key} has an effect only with {section}={one_of(map(_variant_name, owners))}.{hint}"
    for prefix, entry in (
        ("chaos.faults.", Fault),
        ("topology.pools.", Pool),
        ("platform.clusters.", Cluster),
        ("failure.stragglers", Stragglers),
    ):
        if section.startswith(prefix):
            keys = Gpu.model_fields if entry is Pool and section.count(".") == 3 else entry.model_fields
            return f"{key} is not a key. Use {one_of(keys)}."
    siblings = [each for name, each in every_key if name == section] if section else RunSpec.model_fields
    ours = [ours for ours, theirs in _NAMES_ELSEWHERE.items() if last in theirs]
    elsewhere = dict.fromkeys(ours + [f"{name}.{each}" for name, each in every_key if each == last])
    if elsewhere:
        return f"{key} is not a key. Did you mean {one_of(elsewhere)}?"
    siblings = [each for each in siblings if each != "name" or section == "run"]  # the rest follow from an option
    if not siblings:
        return f"{key} is not a key.{did_you_mean(section, RunSpec.model_fields, prefix='')}"
    hint = did_you_mean(last, siblings, prefix=key.removesuffix(last))
    return f"{key} is not a key.{hint or f' Use {one_of(dict.fromkeys(siblings))}.'}"


def _describe(section: str, details: ErrorDetails) -> str:
    key = ".".join([section, *(str(part) for part in details["loc"] if part != "[key]")])
    setting = f"{key}={_show(details['input'])}"
    match details["type"]:
        case "extra_forbidden":
            return _unknown_key(key)
        case "missing":
            return _no_value(key)
        case "value_error" if not details["loc"] and isinstance(details["input"], Mapping):
            return str(details["ctx"]["error"])
        case "value_error":
            return f"{setting} {details['ctx']['error']}."
        case "too_short" | "string_too_short":
            return f"{key} is empty. Give it a value."
        case _:
            rule = details["msg"].replace("Input should", "must").replace("'", "")
            return f"{setting} {rule}."


def _show(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
