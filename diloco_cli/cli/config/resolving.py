"""From a composed config to plain values, with its `${...}` filled in."""

import contextlib
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from diloco_cli.cli.config.key_types import KeyPath, holds_text
from diloco_cli.cli.config.overrides import parse_override
from diloco_cli.errors import InputError
from diloco_cli.spec.checks.validation import MISSING


def plain_values(config: DictConfig, problems: list[str]) -> dict[str, Any]:
    """Returns the config as plain values, with a problem for each interpolation that fails.

    Hydra's own settings are left out, but are first set up for `${hydra:...}` to read.
    """
    raw: Any = OmegaConf.to_container(config.hydra)
    config.hydra.job.override_dirname = raw["job"]["override_dirname"].replace("++", "")
    if raw["runtime"]["output_dir"] == MISSING:
        config.hydra.runtime.output_dir = "${hydra.run.dir}"
    HydraConfig.instance().set_config(config)
    return resolved_again(config, problems)


def resolved_again(config: DictConfig, problems: list[str]) -> dict[str, Any]:
    """Does what `plain_values` does, for a config that has been through it before."""
    return {str(key): value_at(config, (str(key),), problems) for key in config if key != "hydra"}


def value_at(parent: DictConfig, path: KeyPath, problems: list[str], key: Any = None) -> Any:
    """Returns the plain value of the key at `path`, which is in `parent`, or MISSING if it cannot be resolved.

    `key` is the last part of the path as the config has it, which need not be text.
    """
    key = path[-1] if key is None else key
    try:
        value = parent[key]
        if isinstance(value, DictConfig):
            return {str(inner): value_at(value, (*path, str(inner)), problems, inner) for inner in value}
        if isinstance(value, ListConfig):
            return OmegaConf.to_container(value, resolve=True)
    except MissingMandatoryValue:
        return MISSING
    except OmegaConfBaseException as error:
        problems.append(f"{'.'.join(path)} cannot be resolved: {str(error).splitlines()[0]}")
        return MISSING
    is_interpolated_text = isinstance(value, str) and OmegaConf.is_interpolation(parent, key)
    if is_interpolated_text and (value == "null" or not holds_text(path)):
        # An environment variable is always text. Here it means what it would if it were typed.
        with contextlib.suppress(InputError):
            typed = parse_override(f"value={value}")
            return value if typed.is_sweep_override() else typed.value()
    return value
