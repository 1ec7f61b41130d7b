"""Every use of a private name of Hydra."""

import io
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_loader import ConfigLoader
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from diloco_cli.data.text import read_text

BASIC_LAUNCHER = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"
BASIC_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"
grid_points = BasicSweeper.split_arguments


class _TolerantFileSource(FileConfigSource):
    """Hydra's own takes only plain UTF-8, and a byte-order mark or `---` silently hides `# @package` from it."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_text(path, "utf-8", remedy="Save it as UTF-8.")
        stream = io.StringIO(text)
        stream.name = str(path)  # for YAML's error messages
        header = self._get_header_dict(text.removeprefix("---\n"))
        return ConfigResult(self.provider, f"file://{self.path}", OmegaConf.load(stream), header)


def read_files_as_people_save_them() -> None:
    Plugins.instance()  # registers Hydra's own source, and no public call replaces one
    SourcesRegistry.instance().types["file"] = _TolerantFileSource


def context_with(launcher: type[Launcher], loader: ConfigLoader, config: DictConfig) -> HydraContext:
    """For a sweeper. Hydra takes no launcher from outside its own packages, so ours replaces the basic one."""
    Plugins.instance().class_name_to_class[BASIC_LAUNCHER] = launcher
    return HydraContext(loader, Callbacks(config))
