"""Makes Hydra read users' YAML as people save it.

Hydra's own file source takes only plain UTF-8, and a byte-order mark or `---` silently hides `# @package` from it.
"""

import io
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from diloco_cli.data.text import read_text


class _TolerantFileSource(FileConfigSource):
    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_text(path, "utf-8", remedy="Save it as UTF-8.")
        stream = io.StringIO(text)
        stream.name = str(path)  # for YAML's error messages
        header = self._get_header_dict(text.removeprefix("---\n"))
        return ConfigResult(self.provider, f"file://{self.path}", OmegaConf.load(stream), header)


def install() -> None:
    Plugins.instance()  # registers Hydra's own source, and no public call replaces one
    SourcesRegistry.instance().types["file"] = _TolerantFileSource
