"""The folders that hold a user's own configs: `--config-dir`, and then those of `hydra.searchpath`."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import yaml
from omegaconf import ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diloco_cli.cli.config.overrides import SEARCH_PATH_KEY, key_of, parse_override
from diloco_cli.cli.config.yaml_files import load_yaml
from diloco_cli.data.text import read_text
from diloco_cli.errors import InputError


def config_folders(overrides: Sequence[str], config_dir: Path | None, config_name: str) -> tuple[Path, ...]:
    """As in Hydra, an override of the search path replaces that of the top config file."""
    typed = [parse_override(text) for text in overrides if key_of(text) == SEARCH_PATH_KEY]
    top = config_dir / f"{config_name.removesuffix('.yaml')}.yaml" if config_dir else None
    try:
        if typed:
            entries = OmegaConf.create({"entries": typed[-1].value()}).entries
        elif top and top.is_file():
            entries = OmegaConf.select(load_yaml(read_text(top), top, ()), SEARCH_PATH_KEY)
        else:
            entries = None
        if not isinstance(entries, ListConfig | None):
            raise InputError(f"{SEARCH_PATH_KEY}={entries} must be a list, such as [file://my_configs].")
        return (*filter(None, [config_dir]), *(_folder(str(entry)) for entry in entries or ()))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"The config cannot be composed: {error}") from None


def _folder(entry: str) -> Path:
    try:
        if entry.startswith("pkg://"):
            package = resources.files(entry.removeprefix("pkg://").replace("/", "."))
            return Path(str(next(package.iterdir()))).parent  # a namespace package has no path of its own
    except (ImportError, StopIteration, TypeError, ValueError):
        raise InputError(f"{SEARCH_PATH_KEY}: {entry} is not a package that can be imported.") from None
    if not (folder := Path(entry.removeprefix("file://")).expanduser()).is_dir():
        raise InputError(f"{SEARCH_PATH_KEY}: {entry} is not a directory.")
    return folder
