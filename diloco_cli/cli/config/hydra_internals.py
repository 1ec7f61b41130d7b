"""Every use of a private name of Hydra."""

import contextlib
import itertools
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, ListConfig

from diloco_cli.cli.config.catalogue import PACKAGED, config_file, without_ending
from diloco_cli.cli.config.key_types import KeyPath
from diloco_cli.cli.config.yaml_files import load_yaml
from diloco_cli.data.text import read_text

BASIC_LAUNCHER = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"
BASIC_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"
_IS_ABOVE_THE_KEYS = re.compile(r"\s*(#|$)|---")
_PACKAGED_MARK = "-as-packaged"  # after a name, for the packaged config that a user's file replaces
grid_points = BasicSweeper.split_arguments
_compose_config = Hydra.compose_config


class _TolerantFileSource(FileConfigSource):
    """Reads config files in place of Hydra's own source.

    Hydra's takes only plain UTF-8, and a byte-order mark, `---` or a comment hides `# @package` from it. Nor does it
    read a file that ends in .yml.
    """

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        if path is None:
            raise ConfigLoadError(f"Config not found: {config_path}")
        text = read_text(path)
        top = itertools.takewhile(_IS_ABOVE_THE_KEYS.match, text.splitlines())
        package_lines = [line for line in top if line.lstrip("# ").startswith("@package")]
        header = self._get_header_dict("\n".join(package_lines))
        config = load_yaml(text, path, _place_in_the_spec(config_path, header.get("package")))
        if not config_path.endswith(_PACKAGED_MARK) and config_file(PACKAGED, config_path):
            _point_at_packaged(config, without_ending(config_path))
        return ConfigResult(self.provider, f"file://{self.path}", config, header)

    def _file(self, config_path: str) -> Path | None:
        if config_path.endswith(_PACKAGED_MARK):
            return config_file(PACKAGED, config_path.removesuffix(_PACKAGED_MARK))
        return config_file(Path(self.path), config_path)


def _place_in_the_spec(config_path: str, declared_package: str | None) -> KeyPath:
    """Returns where a file's keys go: where its `# @package` line says, or else under its group."""
    folders = Path(config_path).parent.parts
    group = folders[0] if folders else ""
    package = (declared_package or "_group_").replace("_group_", group).removeprefix("_global_")
    return tuple(name for name in package.split(".") if name)


def _point_at_packaged(config: DictConfig | ListConfig, name: str) -> None:
    """Lets a file that lists its own name under `defaults` extend the packaged config that it replaces."""
    defaults = config.get("defaults") if isinstance(config, DictConfig) else None
    if not isinstance(defaults, ListConfig):
        return
    for index, entry in enumerate(defaults):
        if isinstance(entry, str) and without_ending(entry) in (Path(name).name, f"/{name}"):
            defaults[index] = without_ending(entry) + _PACKAGED_MARK


def read_files_as_people_save_them() -> None:
    """Makes Hydra read config files with `_TolerantFileSource`."""
    Plugins.instance()  # registers Hydra's own source, and no public call replaces one
    SourcesRegistry.instance().types["file"] = _TolerantFileSource


@contextlib.contextmanager
def editing_printed_configs(edit: Callable[[DictConfig], None]) -> Iterator[None]:
    """Has `edit` change each config that Hydra composes inside the block for its own flags, such as --cfg and --info.

    Hydra prints those without a hook in between. `hydra.compose`, which we use for all else, is not `from_shell`.
    """

    def compose_config(hydra: Hydra, *arguments: Any, **options: Any) -> DictConfig:
        config = _compose_config(hydra, *arguments, **options)
        if options.get("from_shell", True):
            edit(config)
        return config

    outer = Hydra.compose_config
    Hydra.compose_config = compose_config  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        Hydra.compose_config = outer  # type: ignore[method-assign]


def with_values_set(merged: DictConfig, values: Sequence[str], all_overrides: Sequence[str]) -> DictConfig:
    """Returns what Hydra would compose from all the overrides, given what it has from all but the single `values`."""
    config = pickle.loads(pickle.dumps(merged))  # this is several times as fast as `copy.deepcopy`
    parsed = OverridesParser.create().parse_overrides(list(all_overrides))
    ConfigLoaderImpl._apply_overrides_to_config([found for found in parsed if found.input_line in values], config)

    of_the_run = [override for override in parsed if not override.is_hydra_override()]
    config.hydra.overrides.task = [override.input_line for override in of_the_run]
    config.hydra.overrides.hydra = [override.input_line for override in parsed if override.is_hydra_override()]
    config.hydra.runtime.cwd = str(Path.cwd())
    naming = config.hydra.job.config.override_dirname
    config.hydra.job.override_dirname = get_overrides_dirname(
        overrides=of_the_run, kv_sep=naming.kv_sep, item_sep=naming.item_sep, exclude_keys=naming.exclude_keys
    )
    return config


def context_with(launcher: type[Launcher], loader: ConfigLoader, config: DictConfig) -> HydraContext:
    """Returns the context for a sweeper that is to use our launcher.

    Hydra takes no launcher from outside its own packages, so ours replaces the basic one.
    """
    Plugins.instance().class_name_to_class[BASIC_LAUNCHER] = launcher
    return HydraContext(loader, Callbacks(config))
