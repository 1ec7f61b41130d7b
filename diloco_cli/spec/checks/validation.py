"""Turns plain config values into a RunSpec, or into every problem with them at once."""

import contextlib
import dataclasses
import json
import math
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError, create_model
from pydantic_core import ErrorDetails

from diloco_cli.errors import InputError, refuse
from diloco_cli.spec.algorithm import TARGET, PlugIn
from diloco_cli.spec.architecture import locate
from diloco_cli.spec.checks import general, methods, platforms, pools, storage
from diloco_cli.spec.hardware import Gpu
from diloco_cli.spec.keys import S, Section
from diloco_cli.spec.platforms import UNSET, Cluster
from diloco_cli.spec.recorded import is_recorded
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import Fault, Model, Stragglers
from diloco_cli.spec.topology import LocalTopology, Pool
from diloco_cli.wording import did_you_mean, one_of

MISSING = "???"  # Hydra's mark for a value that has to be given
TO_LAUNCH = ("run", "data", "platform")  # the sections that have keys which only a launch needs
# Those keys, each with the value that it gets if it is unset and not needed.
_STAND_INS = {"data.paths": UNSET, "data.tokenizer": UNSET, "platform.image": UNSET, "run.dir": None}
# What other projects and papers call some of our keys.
_NAMES_ELSEWHERE = {
    "optimizer.lr": ("learning_rate", "inner_lr"),
    "optimizer.warmup_share": ("warmup_steps", "warmup_ratio", "num_warmup_steps"),
    "train.seq_len": ("context_length", "max_length", "max_seq_length"),
    "method.period": ("inner_steps", "local_steps", "sync_every", "H"),
    "method.overlap": ("tau",),
    "topology.count": ("islands", "learners", "replicas", "workers"),
}
# The sections inside of sections, by the start of their keys.
_INNER_SECTIONS: dict[str, type[Section]] = {
    "chaos.faults.": Fault,
    "topology.pools.": Pool,
    "platform.clusters.": Cluster,
    "failure.stragglers": Stragglers,
}


def validate(
    config: Mapping[str, Any],
    default_devices: int | None = None,
    needed: Collection[str] = TO_LAUNCH,
    imports_model: bool = True,
) -> RunSpec:
    """Returns the spec of a config, or raises one InputError with all its problems.

    `default_devices` stands in for a null `topology.devices`, unless the mesh needs more. Outside the sections that
    are `needed`, what only a launch reads may be unset. Without `imports_model`, the model's class is not looked for,
    and so the rules across keys are not checked.
    """
    platform = config.get("platform")
    is_draft = isinstance(platform, Mapping) and platform.get("submit") is False
    is_dry_run = bool(config.get("dry_run"))
    is_for_launch = "platform" in needed and not is_dry_run
    if is_dry_run or (is_draft and needed == TO_LAUNCH):
        needed = ()
    config = _with_stand_ins(RunSpec.with_added_keys(dict(config)), needed)

    problems = [_unknown_key(str(key)) for key in config if key not in RunSpec.model_fields]
    valid = _valid_fields(config, imports_model, problems)
    if not imports_model:
        refuse(problems)
        return RunSpec.model_construct(**valid)
    if "model" in valid and hasattr(valid["model"], "target"):
        problems += _architecture_problems(valid["model"])

    # The spec lacks the keys that failed above. Rules that read one are skipped; all the others still run.
    spec = RunSpec.model_construct(**valid)
    errors_of_missing_keys = (AttributeError, ValidationError) if problems else ()
    with contextlib.suppress(*errors_of_missing_keys):
        spec = _with_default_devices(spec, default_devices)
    method_rules = methods.RULES.get(getattr(valid.get("method"), "name", ""), ())
    launch_rules = (*storage.RULES, *platforms.RULES) if is_for_launch else ()
    for rule in (*pools.RULES, *method_rules, *general.RULES, *launch_rules):
        with contextlib.suppress(*errors_of_missing_keys):
            problems += rule(spec)
    refuse(problems)  # it drops the repeats, which come from pools that are alike
    return spec


def revalidate(spec: RunSpec) -> RunSpec:
    """Checks a spec in full for a launch, after it was validated for less or has been changed."""
    config = spec.model_dump(mode="json")
    for key in _STAND_INS:
        section, name = key.split(".")
        if config[section].get(name) in (UNSET, [UNSET]):
            config[section][name] = MISSING
    return validate(config)


def _valid_fields(config: Mapping[str, Any], imports_model: bool, problems: list[str]) -> dict[str, Any]:
    """Returns the spec's fields, without the keys that are wrong. Those are added to `problems`."""
    valid: dict[str, Any] = {}
    for name, field in RunSpec.model_fields.items():
        variants = _variants(name)
        try:
            if name == "model" and not imports_model:
                valid[name] = Model.model_construct(**config[name])
            elif variants:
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
    return valid


def _with_default_devices(spec: RunSpec, default_devices: int | None) -> RunSpec:
    if default_devices and isinstance(spec.topology, LocalTopology) and spec.topology.devices is None:
        least = math.lcm(spec.mesh.fixed_devices, spec.topology.hosts)
        return spec.with_values("topology", devices=max(default_devices, least))
    return spec


def _with_stand_ins(config: Mapping[str, Any], needed: Collection[str]) -> dict[str, Any]:
    """Gives each unset key of `_STAND_INS` its stand-in, or marks it as missing if its section is `needed`.

    Null means unset too, where it is no valid value: a config file cannot put ??? over another file's value.
    """
    filled = dict(config)
    options = {section: values.get("name") for section, values in config.items() if isinstance(values, Mapping)}
    may_be_null = {"run.dir": options.get("platform") != "gke", "data.tokenizer": options.get("data") == "tokens"}
    for key, stand_in in _STAND_INS.items():
        section, name = key.split(".")
        if section not in options or name not in filled[section]:
            continue
        value = filled[section][name]
        is_unset = value == MISSING or (value is None and not may_be_null.get(key))
        if is_unset:
            filled[section] = {**filled[section], name: MISSING if section in needed else stand_in}
    return filled


def validate_section(name: str, kind: type[S], values: object) -> S:
    """Validates a section that is no part of the spec, and words its problems in the same way."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = []
        for details in error.errors():
            if details["type"] == "extra_forbidden":
                problems.append(f"{name}.{details['loc'][0]} is not a key. Use {one_of(kind.model_fields)}.")
            else:
                problems.append(_describe(name, details))
        raise InputError(*problems) from None


def _variants(name: str) -> tuple[type[Section], ...]:
    """Returns the classes that a section of the spec may have, or () for a plain key."""
    annotation = RunSpec.model_fields[name].annotation
    options = typing.get_args(annotation) or (annotation,)
    return tuple(option for option in options if isinstance(option, type) and issubclass(option, Section))


def _variant_name(variant: type[Section]) -> str:
    """Returns the value of `name` that selects this class among those of its group."""
    return typing.get_args(variant.model_fields["name"].annotation)[0]


def _keys(variant: type[Section]) -> list[str]:
    """Returns the keys of a section that are settings."""
    return [field.alias or key for key, field in variant.model_fields.items() if not is_recorded(variant, key)]


def _section(name: str, variants: tuple[type[Section], ...], values: object, problems: list[str]) -> Section:
    """Returns the section, without the keys that are wrong. Those are added to `problems`."""
    if not isinstance(values, Mapping):
        raise InputError(
            f"{name}={_show(values)} must hold keys. To choose an option of a group in a YAML file, "
            f"put `- override /{name}: OPTION` under `defaults`."
        )
    variant = _chosen_variant(name, variants, values)
    given = {str(key): value for key, value in values.items() if value != MISSING}
    try:
        return variant.model_validate(given)
    except ValidationError as error:
        for details in error.errors():
            problems.append(_describe(name, details))
            given.pop(str(details["loc"][0]), None)
        # The other keys are validated one by one, so that the rules see converted values: 1e3 as 1000.
        for key, field in variant.model_fields.items():
            if key in given:
                given[key] = _validated(field.rebuild_annotation(), given[key])
        return variant.model_construct(**given)


def _validated(kind: Any, value: object) -> object:
    """Validates the value of one key as its section would."""
    section = create_model("OneKey", __base__=Section, value=(kind, ...))
    return dict(section.model_validate({"value": value}))["value"]


def _chosen_variant(name: str, variants: tuple[type[Section], ...], values: Mapping[str, Any]) -> type[Section]:
    """Returns the class that a section's values ask for, by their `_target_` or their `name`."""
    wants_plug_in = TARGET in values
    candidates = [variant for variant in variants if issubclass(variant, PlugIn) == wants_plug_in] or variants
    if len(candidates) == 1:
        return candidates[0]
    by_name = {_variant_name(variant): variant for variant in candidates}
    chosen = str(values.get("name"))
    if chosen not in by_name:
        raise InputError(f"{name}.name={chosen} must be {one_of(by_name)}.")
    return by_name[chosen]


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
    """Returns the message for a key that the spec does not have, with the best hint that there is."""
    section, _, last = key.rpartition(".")
    if section in RunSpec.model_fields:
        owners = [option for option in _variants(section) if last in _keys(option) and not issubclass(option, PlugIn)]
        if owners:
            hint = " A fleet sets it for each pool, under topology.pools." if owners[0] is LocalTopology else ""
            return f"{key} has an effect only with {section}={one_of(map(_variant_name, owners))}.{hint}"

    for prefix, inner in _INNER_SECTIONS.items():
        if section.startswith(prefix):
            is_of_gpu = inner is Pool and section.count(".") == 3  # topology.pools.NAME.gpu
            return f"{key} is not a key. Use {one_of(Gpu.model_fields if is_of_gpu else inner.model_fields)}."

    synonyms = [ours for ours, theirs in _NAMES_ELSEWHERE.items() if last in theirs]
    namesakes = [f"{name}.{last}" for name in RunSpec.model_fields if last in _keys_to_suggest(name)]
    if synonyms or namesakes:  # where a word has a usual meaning, a key of ours that shares it means something else
        return f"{key} is not a key. Did you mean {one_of(synonyms or namesakes)}?"

    siblings = _keys_to_suggest(section)
    if not siblings:
        return f"{key} is not a key.{did_you_mean(section, RunSpec.model_fields, prefix='')}"
    hint = did_you_mean(last, siblings, prefix=key.removesuffix(last)) or f" Use {one_of(dict.fromkeys(siblings))}."
    return f"{key} is not a key.{hint}"


def _keys_to_suggest(section: str) -> list[str]:
    """Returns the keys that a user may set in a section, or at the top level for "". An unknown section has none."""
    if not section:
        return list(RunSpec.model_fields)
    if section not in RunSpec.model_fields:
        return []
    # Outside `run`, a name follows from the choice of an option.
    keys = (key for variant in _variants(section) for key in _keys(variant))
    return [key for key in keys if key != "name" or section == "run"]


def _describe(section: str, details: ErrorDetails) -> str:
    """Words one of pydantic's errors as a sentence that starts with the key."""
    key = ".".join([section, *(str(part) for part in details["loc"] if part != "[key]")])
    setting = key if key == "alerts.url" else f"{key}={_show(details['input'])}"  # that one is a secret
    match details["type"]:
        case "extra_forbidden":
            return _unknown_key(key)
        case "missing":
            return _no_value(key)
        case "value_error" if not details["loc"] and isinstance(details["input"], Mapping):
            return str(details["ctx"]["error"])
        case "value_error":
            return f"{setting} {details['ctx']['error']}."
        case "too_short" if details["ctx"]["actual_length"]:
            return f"{setting} needs at least {details['ctx']['min_length']} entries."
        case "too_short" | "string_too_short":
            return f"{key} is empty. Give it a value."
        case _:
            rule = details["msg"].replace("Input should", "must").replace("'", "")
            return f"{setting} {rule}."


def _show(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
