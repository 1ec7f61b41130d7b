"""Spares Hydra the work that is the same for most specs that `make_spec` builds. No test of configs goes through it."""

import copy
import functools
from pathlib import Path
from unittest import mock

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

from diloco_cli.cli.arguments import CONFIG_NAME
from diloco_cli.cli.config import compose
from diloco_cli.cli.config.overrides import key_of

_through_hydra = compose._compose


@functools.cache
def _merged(choices):
    return _through_hydra(list(choices))


def _compose_or_copy(overrides, folders=(), config_name=CONFIG_NAME):
    if folders or config_name != CONFIG_NAME or any(mark in text for text in overrides for mark in ("hydra", "@")):
        return _through_hydra(overrides, folders, config_name)
    values = [text for text in overrides if "." in key_of(text)]
    config = copy.deepcopy(_merged(tuple(text for text in overrides if text not in values)))
    config.hydra.runtime.cwd = str(Path.cwd())
    with compose.using_hydra():
        ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(values), config)
    return config


def merging_each_choice_of_options_once():
    """Hydra merges the chosen files first, and sets single keys afterwards. Only that last part is repeated."""
    return mock.patch.object(compose, "_compose", _compose_or_copy)
