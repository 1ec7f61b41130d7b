"""Spares Hydra the work that is the same for each of the thousand specs that the tests compose."""

import contextlib
import copy
import functools
import io
from pathlib import Path
from unittest import mock

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from diloco_cli.cli.arguments import CONFIG_NAME
from diloco_cli.cli.config import compose
from diloco_cli.cli.config.overrides import key_of


@contextlib.contextmanager
def parsing_each_packaged_file_once():
    load, parsed = OmegaConf.load, {}

    def load_or_copy(file):
        if not isinstance(file, io.TextIOWrapper):  # a user's own, which the product has decoded
            return load(file)
        if (text := file.read()) not in parsed:
            parsed[text] = load(io.StringIO(text))
        return copy.deepcopy(parsed[text])

    with mock.patch.object(OmegaConf, "load", load_or_copy):
        yield


@contextlib.contextmanager
def merging_each_choice_of_options_once():
    """Hydra merges the chosen files first, and sets single keys afterwards. Only that last part is repeated."""
    afresh = compose._compose
    merged = functools.cache(lambda choices: afresh(list(choices)))

    def compose_or_copy(overrides, folders=(), config_name=CONFIG_NAME):
        if folders or config_name != CONFIG_NAME or any(mark in each for each in overrides for mark in ("hydra", "@")):
            return afresh(overrides, folders, config_name)
        values = [each for each in overrides if "." in key_of(each)]
        config = copy.deepcopy(merged(tuple(each for each in overrides if each not in values)))
        config.hydra.runtime.cwd = str(Path.cwd())
        with compose.using_hydra():
            ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(values), config)
        return config

    with mock.patch.object(compose, "_compose", compose_or_copy):
        yield
