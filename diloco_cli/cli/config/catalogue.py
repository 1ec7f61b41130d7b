"""Which config files there are, read without Hydra."""

import functools
import itertools
import re
import sys
from collections import defaultdict
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from diloco_cli.data.text import read_text
from diloco_cli.errors import refuse

CONFIG_MODULE = "diloco_cli.conf"
PACKAGED = Path(str(resources.files(CONFIG_MODULE)))
ADDED_GROUPS = ("experiment", "rehearse")  # not in the defaults list, so Hydra takes them only with a plus


def option_files(*folders: Path | None) -> dict[str, dict[str, Path]]:
    """By group and option. A packaged file wins, and then that of an earlier folder, as in Hydra."""
    refuse(f"--config-dir {folder} is not a directory." for folder in folders if folder and not folder.is_dir())
    files = defaultdict[str, dict[str, Path]](dict)
    for root in filter(None, [*reversed(folders), PACKAGED]):
        for path in root.glob("*/**/*.yaml"):
            group, *rest = path.relative_to(root).with_suffix("").parts
            files[group]["/".join(rest)] = path
    return {group: dict(sorted(options.items())) for group, options in sorted(files.items())}


def group_options(*folders: Path | None) -> dict[str, list[str]]:
    return {group: list(options) for group, options in option_files(*folders).items()}


def default_options() -> dict[str, str]:
    entries = (each for each in read_config(PACKAGED / "config.yaml")["defaults"] if isinstance(each, dict))
    return {group: option for entry in entries for group, option in entry.items()}


def read_config(file: Path) -> dict[str, Any]:
    return yaml.safe_load(file.read_bytes()) or {}


def description(file: Path) -> str:
    """The first sentence of the comment at its top."""
    lines = read_text(file).removeprefix("---\n").splitlines()
    comments = (line.lstrip("# ") for line in itertools.takewhile(lambda line: line.startswith("#"), lines))
    first, period, _ = " ".join(line for line in comments if not line.startswith("@package")).partition(". ")
    return first + period.strip()


@functools.cache
def warn_of_unread(config_dir: Path | None) -> None:
    for path in sorted(config_dir.rglob("*.yaml")) if config_dir else ():
        if (packaged := PACKAGED / path.relative_to(str(config_dir))).exists() and not packaged.samefile(path):
            print(f"Warning: {path} is hidden by the packaged file of that name. Rename yours.", file=sys.stderr)
    for path in sorted(config_dir.rglob("*.*")) if config_dir else ():
        if path.suffix != ".yaml" and re.search(r"\.ya?ml(\.txt)?$", path.name.lower()):
            print(f"Warning: {path} is not read. Hydra takes only names that end in .yaml.", file=sys.stderr)
