"""A stored spec can name code to run, and anyone may have written it.

Such a setting is trusted if this user has started or resumed a run with the same value on this machine, or passes
--trust-code. The record is by value and not by folder, so a run stays trusted when it moves and not when it is edited.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from diloco_cli.errors import InputError, StorageError, warn
from diloco_cli.spec.algorithm import TARGET
from diloco_cli.spec.keys import as_list
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import is_built_in_model, is_task_file
from diloco_cli.store.files.location import Location, absolute
from diloco_cli.store.personal import state_folder

FLAG = "--trust-code"
VARIABLE = "DILOCO_TRUST_CODE"  # the flag sets it, and users of the Python API set it themselves

Config = Mapping[str, Any]
Code = dict[str, object]  # the settings that name code, by key

_RUN_BY_A_LAUNCH = "setup", "python", "packages", "options", "image", "env"  # keys of `platform`


def model_code(target: object) -> Code:
    """Returns the setting that names a model's class, unless that model is built in."""
    return {} if is_built_in_model(str(target)) else {f"model.{TARGET}": target}


def imported_code(config: Config) -> Code:
    """Returns what each process of a run imports or calls: its model, its plug-ins and its tasks' files.

    The config may be invalid.
    """
    plugins: Code = {}
    for name, section in config.items():
        if name != "model":
            plugins.update(_plugins_in(name, section))
    folders = _section(config, "run").get("plugin_paths")
    searched = {"run.plugin_paths": folders} if plugins and folders else {}
    tasks = _section(config, "eval").get("tasks")
    task_files = {"eval.tasks": tasks} if tasks and any(map(is_task_file, as_list(tasks))) else {}
    return model_code(_section(config, "model").get(TARGET)) | plugins | searched | task_files


def launched_code(spec: RunSpec) -> Code:
    """Returns what a launch has a scheduler or a shell run."""
    platform = spec.platform.model_dump(mode="json")
    return {f"platform.{key}": platform[key] for key in _RUN_BY_A_LAUNCH if platform.get(key)}


def cached_code(spec: RunSpec) -> Code:
    """Returns the folder of compiled programs, which are loaded as pickles, unless it is the user's usual one."""
    folder = spec.platform.compile_cache
    is_usual = not folder or absolute(folder) in (absolute("~/.cache/diloco/jax"), _usual_compile_cache())
    return {} if is_usual else {"platform.compile_cache": folder}


def flags_for_workers(spec: RunSpec) -> list[str]:
    """Returns the arguments with which a launcher vouches for its spec, to processes that may be on other machines."""
    return [FLAG] if imported_code(spec.model_dump(mode="json")) or cached_code(spec) else []


def remember(spec: RunSpec) -> None:
    """Records the code of a spec that this user is launching. Without the record, a resume only asks for the flag."""
    code = imported_code(spec.model_dump(mode="json")) | launched_code(spec) | cached_code(spec)
    with contextlib.suppress(StorageError):
        for key, value in code.items():
            _record_of(key, value).write(key.encode(), private=True, durable=False)


def untrusted(code: Code) -> Code:
    """Returns those of the settings that this user does not trust."""
    if os.environ.get(VARIABLE) == "1":
        return {}
    return {key: value for key, value in code.items() if _record_of(key, value).read() is None}


def require(code: Code, source: object) -> None:
    """Refuses the code unless all of it is trusted. `source` is where it was stored."""
    refused = untrusted(code)
    if refused:
        settings = (f"  {key}: {_shown(key, value)}" for key, value in refused.items())
        raise InputError(
            f"{source} names code to run, and you have not started a run with that code on this machine:",
            *settings,
            f"If you trust whoever made the run, add {FLAG}.",
        )


def with_trusted_cache(spec: RunSpec) -> RunSpec:
    """Returns the spec with the usual compile cache in place of an untrusted one.

    Programs can always be compiled again, so an untrusted folder of them is replaced and not refused.
    """
    if not untrusted(cached_code(spec)):
        return spec
    warn(
        f"The run's platform.compile_cache={spec.platform.compile_cache} is not used, since compiled programs are "
        f"code. If you trust them, add {FLAG}."
    )
    return spec.with_values("platform", compile_cache=_usual_compile_cache())


def _usual_compile_cache() -> str:
    return absolute(f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/diloco/jax")


def _section(config: Config, name: str) -> Config:
    section = config.get(name)
    return section if isinstance(section, Mapping) else {}


def _plugins_in(key: str, node: object) -> Iterator[tuple[str, object]]:
    """Yields each plug-in under this node of a config, with its key.

    Each plug-in comes whole, since its arguments decide what it does, and may be plug-ins themselves.
    """
    if isinstance(node, Mapping) and TARGET in node:
        yield key, node
    elif isinstance(node, Mapping):
        for name, inner in node.items():
            yield from _plugins_in(f"{key}.{name}", inner)


def _record_of(key: str, value: object) -> Location:
    """Returns the file whose existence says that this user trusts this value of this key."""
    described = json.dumps([key, value], sort_keys=True, default=str)
    return state_folder() / "trusted" / hashlib.sha256(described.encode()).hexdigest()


def _shown(key: str, value: Any) -> str:
    """Returns a setting's value for a message. Of platform.env it shows only the names."""
    return json.dumps(list(value) if key == "platform.env" else value, default=str)
