"""A source's model and tokenizer, ready to run."""

import dataclasses
import importlib.util
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax

from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from diloco_cli.spec.abstract_model import AbstractModel
from diloco_cli.weights.source import ModelSource, load


class Loaded(NamedTuple):
    abstract_model: AbstractModel
    params: dict[str, Any]  # a list stands for the layers of a stacked weight


def load_model(source: ModelSource, dtype: str, unrolled: bool = False) -> Loaded:
    _pass_over_an_absent_tpu()
    architecture: Any = source.model.architecture()
    if unrolled and hasattr(architecture, "scan"):
        architecture = dataclasses.replace(architecture, scan=False)
    abstract_model = AbstractModel(architecture, dtype)
    on_host = load(source)
    params = {}
    for weight in abstract_model.weights:
        values = on_host.pop(weight.name)
        params[weight.name] = jax.device_put(list(values) if unrolled and weight.is_stacked else values)
    return Loaded(abstract_model, params)


def tokenizer_for(source: ModelSource, chosen: str | None) -> Tokenizer:
    tokenizer = Tokenizer.load(chosen) if chosen else source.tokenizer()
    if tokenizer is None:
        raise InputError(f"{source.name} has no tokenizer.json. Name a tokenizer with --tokenizer.")
    if tokenizer.size > (known := source.model.architecture().vocab_size):
        raise InputError(f"The tokenizer has {tokenizer.size:,} tokens, but {source.name} knows only {known:,}.")
    return tokenizer


def _pass_over_an_absent_tpu() -> None:
    """libtpu may be installed only as a compiler. JAX would start it all the same, and it would print errors."""
    has_tpu = any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))
    if importlib.util.find_spec("libtpu") and not has_tpu and not os.environ.get("JAX_PLATFORMS"):
        has_gpu = Path("/dev/nvidiactl").exists() and importlib.util.find_spec("jax_plugins")
        jax.config.update("jax_platforms", "cuda,cpu" if has_gpu else "cpu")
