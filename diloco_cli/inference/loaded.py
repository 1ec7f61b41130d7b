"""A source's model and tokenizer, ready to run."""

import importlib.util
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from diloco_cli.spec.abstract_model import AbstractModel
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import REFERENCE_PREFIX, arrays_of
from diloco_cli.store.checkpointing.saved_model import SavedModel
from diloco_cli.train import allocator
from diloco_cli.weights.source import ModelSource, RunModel, initial_model_of, load


class Loaded(NamedTuple):
    """A model with its parameters on the device."""

    abstract_model: AbstractModel
    params: dict[str, Any]  # a list stands for the layers of a stacked weight


def load_model(source: ModelSource, dtype: str, unrolled: bool = False, with_reference: bool = False) -> Loaded:
    """Loads the source's parameters onto the device. If `unrolled`, each layer gets its own arrays.

    `with_reference` also loads the model that a run started from. An adapter then stays apart from its base, as it
    always does from a quantized one, which would not fit if it were expanded whole.
    """
    _pass_over_an_absent_tpu()
    allocator.keep_freed_memory(devices=1)
    if isinstance(source, RunModel) and (with_reference or _is_quantized(source.spec)):
        return _load_as_trained(source, dtype, unrolled)
    return _load_merged(source, dtype, unrolled)


def _load_merged(source: ModelSource, dtype: str, unrolled: bool) -> Loaded:
    """Loads one array for each of the model's weights, with any adapter merged into it."""
    abstract_model = AbstractModel(source.model.architecture(), dtype)
    on_host = load(source)
    params = {
        weight.name: _on_device(on_host.pop(weight.name), by_layer=unrolled and weight.is_stacked)
        for weight in abstract_model.weights
    }
    return Loaded(abstract_model, params)


def _load_as_trained(source: RunModel, dtype: str, unrolled: bool) -> Loaded:
    """Loads what an island holds: the trained weights from a checkpoint, and the frozen ones from the run's start."""
    spec = source.spec
    params = jax.device_put(SavedModel(source.run, source.checkpoint).parameters())
    with initial_model_of(source.run, spec) as initial:
        for array in arrays_of(spec.frozen_weights()):
            values = np.array(initial.read(array.name.removeprefix(REFERENCE_PREFIX)))  # its file may be removed
            params[array.name] = _on_device(values, by_layer=unrolled and array.is_stacked)
    return Loaded(AbstractModel(source.model.architecture(), dtype, spec.adapter), params)


def _on_device(values: Any, by_layer: bool) -> Any:
    return jax.device_put(list(values) if by_layer else values)


def _is_quantized(spec: RunSpec) -> bool:
    return any(weight.quantized_as for weight in spec.weights())


def tokenizer_for(source: ModelSource, chosen: str | None) -> Tokenizer:
    """Returns the `chosen` tokenizer, or else the source's. It refuses one that is too large for the model."""
    tokenizer = Tokenizer.load(chosen) if chosen else source.tokenizer()
    if tokenizer is None:
        raise InputError(f"{source.name} has no tokenizer. Name a tokenizer with --tokenizer.")
    known = source.model.architecture().vocab_size
    if tokenizer.size > known:
        raise InputError(f"The tokenizer has {tokenizer.size:,} tokens, but {source.name} knows only {known:,}.")
    return tokenizer


def _pass_over_an_absent_tpu() -> None:
    """Keeps JAX from starting libtpu on a machine that has no TPU.

    libtpu may be installed only as a compiler. JAX would start it all the same, and it would print errors.
    """
    has_tpu = any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))
    if importlib.util.find_spec("libtpu") and not has_tpu and not os.environ.get("JAX_PLATFORMS"):
        has_gpu = Path("/dev/nvidiactl").exists() and importlib.util.find_spec("jax_plugins")
        jax.config.update("jax_platforms", "cuda,cpu" if has_gpu else "cpu")
