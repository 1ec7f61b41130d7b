"""The folders that hold a user's own configs: `--config-dir`, and then those of `hydra.searchpath`.

They are searched before the packaged configs. Hydra by itself would search them afterwards.
"""

import contextlib
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import ClassVar

import yaml
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diloco_cli.cli.config.catalogue import config_file
from diloco_cli.cli.config.overrides import SEARCH_PATH_KEY, key_of, parse_override
from diloco_cli.cli.config.yaml_files import load_yaml
from diloco_cli.data.text import read_text
from diloco_cli.errors import InputError


class _UsersFolders(SearchPathPlugin):
    folders: ClassVar[Sequence[Path]] = ()  # set on the class, since Hydra makes the instance

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.prepend("command-line", f"file://{folder.absolute()}", SearchPathQuery(provider="main"))


@contextlib.contextmanager
def searching_first(folders: Sequence[Path]) -> Iterator[None]:
    """Puts the folders before the packaged configs, for a Hydra that is set up inside the block."""
    Plugins.instance().register(_UsersFolders)
    outer = _UsersFolders.folders
    _UsersFolders.folders = folders
    try:
        yield
    finally:
        _UsersFolders.folders = outer


def config_folders(overrides: Sequence[str], config_dir: Path | None, config_name: str) -> tuple[Path, ...]:
    """Returns the folders of the user's configs, in the order in which they are searched.

    As in Hydra, an override of the search path replaces that of the top config file.
    """
    typed = [parse_override(text) for text in overrides if key_of(text) == SEARCH_PATH_KEY]
    top = config_file(config_dir, config_name) if config_dir else None
    try:
        if typed:
            entries = OmegaConf.create({"entries": typed[-1].value()}).entries
        elif top:
            entries = OmegaConf.select(load_yaml(read_text(top), top, package=()), SEARCH_PATH_KEY)
        else:
            entries = None
        if not isinstance(entries, ListConfig | None):
            raise InputError(f"{SEARCH_PATH_KEY}={entries} must be a list, such as [file://my_configs].")
        folders = tuple(_folder(str(entry)) for entry in entries or ())
        return (config_dir, *folders) if config_dir else folders
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"The config cannot be composed: {error}") from None


def _folder(entry: str) -> Path:
    """Returns the folder of one entry of the search path: pkg://PACKAGE, file://PATH or a plain path."""
    try:
        if entry.startswith("pkg://"):
            package = resources.files(entry.removeprefix("pkg://").replace("/", "."))
            return Path(str(next(package.iterdir()))).parent  # a namespace package has no path of its own
    except (ImportError, StopIteration, TypeError, ValueError):
        raise InputError(f"{SEARCH_PATH_KEY}: {entry} is not a package that can be imported.") from None
    folder = Path(entry.removeprefix("file://")).expanduser()
    if not folder.is_dir():
        raise InputError(f"{SEARCH_PATH_KEY}: {entry} is not a directory.")
    return folder
