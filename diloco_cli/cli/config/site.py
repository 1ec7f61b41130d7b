"""The site config: where this user's clusters, storage and data are. It fills in what a run leaves unset."""

import os
import posixpath
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diloco_cli.cli.config.key_types import KeyPath
from diloco_cli.cli.config.yaml_files import load_yaml
from diloco_cli.data.text import read_text
from diloco_cli.errors import InputError
from diloco_cli.spec.checks.validation import MISSING, validate_section
from diloco_cli.spec.keys import Section, Text

VARIABLE = "DILOCO_SITE"
# The place in the spec that each of these keys of a site config fills in.
_PLACES: dict[str, KeyPath] = {"runs": ("run", "dir"), "gke": ("platform",), "slurm": ("platform",)}
Values = dict[str, Any]


class Site(Section):
    runs: Text | None = None
    data: Values | None = None
    gke: Values | None = None
    slurm: Values | None = None


def path() -> Path:
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "diloco/site.yaml")
    return Path(os.environ.get(VARIABLE) or usual).expanduser()


def fill_in(values: Values, given: Collection[str], defaults_of: Callable[[str, str], Values]) -> None:
    """Fills the site's settings into the config of a run on GKE or Slurm.

    `given` are the keys set by overrides, and `defaults_of` gives the values of a group's option.
    """
    match values:
        case {"platform": {"name": "gke" | "slurm" as name} as platform, "data": dict(data), "run": dict(run)}:
            site = _read()
        case _:
            return

    site_platform = getattr(site, name)
    if site_platform:
        defaults = defaults_of("platform", name)
        for key, value in site_platform.items():
            if isinstance(value, dict) and isinstance(platform.get(key), dict):
                platform[key] = OmegaConf.to_container(OmegaConf.merge(value, platform[key]))
            elif f"platform.{key}" not in given and platform.get(key) == defaults.get(key):
                platform[key] = value

    if site.runs and run.get("dir") is None:
        run["dir"] = posixpath.join(site.runs, str(run.get("name") or time.strftime("%Y-%m-%d_%H-%M-%S")))

    if site.data and data.get("paths") == MISSING:
        defaults = defaults_of("data", str(site.data.get("name", data["name"])))
        kept = {key: value for key, value in data.items() if key in defaults and key != "name"}
        overridden = {key: value for key, value in data.items() if f"data.{key}" in given}
        values["data"] = defaults | kept | site.data | overridden


def _read() -> Site:
    """Reads the site config. It may be absent, unless the environment names it."""
    if not (os.environ.get(VARIABLE) or path().exists()):
        return Site()
    text = read_text(path())
    try:
        document = OmegaConf.to_container(load_yaml(text, path(), package=(), aliases=_PLACES), resolve=True)
        return validate_section("site", Site, document)
    except (yaml.YAMLError, OmegaConfBaseException, InputError, OSError) as error:
        raise InputError(f"The site config {path()} cannot be used: {error}") from None
