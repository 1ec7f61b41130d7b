"""Which config files there are, read without Hydra."""

import glob
import itertools
import re
from collections import defaultdict
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from diloco_cli.data.text import read_text
from diloco_cli.errors import InputError, refuse

CONFIG_MODULE = "diloco_cli.conf"
PACKAGED = Path(str(resources.files(CONFIG_MODULE)))
ADDED_GROUPS = ("experiment", "rehearse")  # not in the defaults list, so Hydra takes them only with a plus
_ENDING = re.compile(r"\.ya?ml(\.txt)?$", re.IGNORECASE)  # Notepad adds .txt unasked


def option_files(*folders: Path | None) -> dict[str, dict[str, Path]]:
    """Returns the files by group and option. An earlier folder's file wins, and a packaged one comes last."""
    refuse(f"--config-dir {folder} is not a directory." for folder in folders if folder and not folder.is_dir())
    files = defaultdict[str, dict[str, Path]](dict)
    for root in filter(None, [PACKAGED, *reversed(folders)]):
        for path in root.glob("*/**/*.*"):
            if _ENDING.search(path.name):
                group, *rest = path.relative_to(root).parts
                files[group][without_ending("/".join(rest))] = path
    return {group: dict(sorted(options.items())) for group, options in sorted(files.items())}


def as_typed(group: str) -> str:
    """Returns a group's name as an override spells it, which for some groups takes a plus."""
    return f"+{group}" if group in ADDED_GROUPS else group


def without_ending(name: str) -> str:
    return _ENDING.sub("", name)


def config_file(folder: Path, name: str) -> Path | None:
    """Returns the file in the folder that holds the config of that name, such as `model/mine`."""
    wanted = folder / without_ending(name)
    candidates = wanted.parent.glob(f"{glob.escape(wanted.name)}.*")
    files = sorted(file for file in candidates if without_ending(file.name) == wanted.name and file.is_file())
    if len(files) > 1:
        raise InputError(f"{files[0]} and {files[1]} are both the config {without_ending(name)}. Keep one of them.")
    return files[0] if files else None


def group_options(*folders: Path | None) -> dict[str, list[str]]:
    """Returns the names of each group's options."""
    return {group: list(options) for group, options in option_files(*folders).items()}


def default_options() -> dict[str, str]:
    """Returns the option that the packaged top config chooses for each group."""
    defaults: dict[str, str] = {}
    for entry in read_config(PACKAGED / "config.yaml")["defaults"]:
        if isinstance(entry, dict):
            defaults |= entry
    return defaults


def read_config(file: Path) -> dict[str, Any]:
    return yaml.safe_load(file.read_bytes()) or {}


def description(file: Path) -> str:
    """Returns the first sentence of the comment at the top of a config file."""
    lines = read_text(file).removeprefix("---\n").splitlines()
    top_comments = itertools.takewhile(lambda line: line.startswith("#"), lines)
    texts = (line.lstrip("# ") for line in top_comments)
    comment = " ".join(text for text in texts if not text.startswith("@package"))
    first_sentence, period, _ = comment.partition(". ")
    return first_sentence + period.strip()
