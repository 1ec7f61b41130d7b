"""A source's model and tokenizer, ready to run."""

import dataclasses
from typing import Any, NamedTuple

import jax

from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from diloco_cli.spec.blueprint import Blueprint, Params
from diloco_cli.weights.source import Source, load


class Loaded(NamedTuple):
    blueprint: Blueprint
    params: Params


def load_model(source: Source, dtype: str, unrolled: bool = False) -> Loaded:
    architecture: Any = source.model.architecture()
    if unrolled and hasattr(architecture, "scan"):
        architecture = dataclasses.replace(architecture, scan=False)
    on_host = load(source)
    return Loaded(Blueprint(architecture, dtype), {name: jax.device_put(on_host.pop(name)) for name in list(on_host)})


def tokenizer_for(source: Source, chosen: str | None) -> Tokenizer:
    if (tokenizer := Tokenizer.load(chosen) if chosen else source.tokenizer()) is None:
        raise InputError(f"{source.name} has no tokenizer.json. Name a tokenizer with --tokenizer.")
    if tokenizer.size > (known := source.model.architecture().vocab_size):
        raise InputError(f"The tokenizer has {tokenizer.size:,} tokens, but {source.name} knows only {known:,}.")
    return tokenizer
