"""Every use of a private name of Hydra."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig

from diloco_cli.cli.config.yaml_files import load_yaml
from diloco_cli.data.text import read_text

BASIC_LAUNCHER = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"
BASIC_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"
_IS_ABOVE_THE_KEYS = re.compile(r"\s*(#|$)|---")
grid_points = BasicSweeper.split_arguments


class _TolerantFileSource(FileConfigSource):
    """Hydra's own takes only plain UTF-8, and a byte-order mark, `---` or a comment hides `# @package` from it."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_text(path)
        top = itertools.takewhile(_IS_ABOVE_THE_KEYS.match, text.splitlines())
        header = self._get_header_dict("\n".join(line for line in top if line.lstrip("# ").startswith("@package")))
        group = ".".join(Path(config_path).parent.parts[:1])
        package = (header.get("package") or "_group_").replace("_group_", group).removeprefix("_global_")
        config = load_yaml(text, path, tuple(filter(None, package.split("."))))
        return ConfigResult(self.provider, f"file://{self.path}", config, header)


def read_files_as_people_save_them() -> None:
    Plugins.instance()  # registers Hydra's own source, and no public call replaces one
    SourcesRegistry.instance().types["file"] = _TolerantFileSource


def add_to_search_path(folders: Sequence[Path]) -> None:
    """As Hydra's own --config-dir does. Its `hydra.searchpath` comes too late to find a top config file."""
    loader: Any = GlobalHydra.instance().config_loader()
    for folder in folders:
        loader.get_search_path().prepend("command-line", f"file://{folder.absolute()}", SearchPathQuery("schema"))
    if folders:
        loader.repository.initialize_sources(loader.get_search_path())


def context_with(launcher: type[Launcher], loader: ConfigLoader, config: DictConfig) -> HydraContext:
    """For a sweeper. Hydra takes no launcher from outside its own packages, so ours replaces the basic one."""
    Plugins.instance().class_name_to_class[BASIC_LAUNCHER] = launcher
    return HydraContext(loader, Callbacks(config))
