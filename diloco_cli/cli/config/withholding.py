"""Keeps secrets out of a config that Hydra prints, as `store.personal.environment` keeps them out of a stored spec."""

from typing import cast

from omegaconf import DictConfig, OmegaConf, read_write

from diloco_cli.cli.config.overrides import key_of
from diloco_cli.spec.sections import WITHHELD

# An override of one of these keys, or of a key inside it, has a secret for its value.
_SECRET_PREFIXES = "alerts.", "platform.env."


def withhold_secrets(config: DictConfig) -> None:
    """Puts a placeholder for `alerts.url` and for each value of `platform.env`, wherever the config has them."""
    if OmegaConf.select(config, "alerts.url", throw_on_resolution_failure=False):
        config.alerts.url = WITHHELD
    variables = OmegaConf.select(config, "platform.env", throw_on_resolution_failure=False)
    if isinstance(variables, DictConfig):
        for name in variables:
            variables[name] = WITHHELD
    with read_write(config.hydra):
        _withhold_overrides(config.hydra)


def _withhold_overrides(settings: DictConfig) -> None:
    """Withholds the secrets in Hydra's own settings, which repeat the command line twice."""
    overrides = cast(list[str], OmegaConf.to_container(settings.overrides.task))
    for index, override in enumerate(overrides):
        if _may_hold_a_secret(override):
            typed_key, _, _ = override.partition("=")
            settings.overrides.task[index] = f"{typed_key}={WITHHELD}"
            settings.job.override_dirname = WITHHELD


def _may_hold_a_secret(override: str) -> bool:
    key = key_of(override)
    is_whole_platform = key == "platform" and "{" in override  # as opposed to the choice of a platform
    return is_whole_platform or ("=" in override and f"{key}.".startswith(_SECRET_PREFIXES))
