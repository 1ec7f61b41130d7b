"""Writes a model as a folder that transformers loads, or an adapter as one that PEFT loads."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from huggingface_hub.serialization import split_state_dict_into_shards_factory

from diloco_cli.errors import InputError, StorageError
from diloco_cli.spec.adapter import Lora
from diloco_cli.spec.architecture import Portable
from diloco_cli.store.checkpointing.saved_model import SavedModel
from diloco_cli.weights.from_hugging_face import CONFIG, GENERATION, INDEX, SPECIAL_TOKENS, parts_by_tensor
from diloco_cli.weights.lora import as_peft
from diloco_cli.weights.source import ModelSource, RunModel, load

SHARD_BYTES = 2 * 10**9


def export(source: ModelSource, out: Path, dtype: str, shard_bytes: int = SHARD_BYTES) -> int:
    """Returns the bytes of its weights."""
    architecture, generation = _portable(source), source.generation_config()
    config = {"max_position_embeddings": source.context} | architecture.hugging_face_config() | {"dtype": dtype}
    config |= {key: generation.get(key) for key in SPECIAL_TOKENS}
    with _new_folder(out, source) as folder:
        parameters, tensors = load(source), {}
        for theirs, parts in parts_by_tensor(architecture).items():
            first, *rest = (parameters[ours] if layer is None else parameters[ours][layer] for ours, layer, _ in parts)
            tensor = np.concatenate([first, *rest]) if rest else first
            tensors[theirs] = tensor.T if parts[0].is_transposed else tensor
        _write_json(folder / CONFIG, config)
        return _write_weights(folder, "model", tensors, np.dtype(dtype), shard_bytes)


def export_adapter(source: ModelSource, out: Path, dtype: str) -> int:
    """In PEFT's format. Returns the bytes of its weights."""
    if not (isinstance(source, RunModel) and isinstance(lora := source.spec.adapter, Lora)):
        raise InputError(f"{source.name} is not a run with adapter=lora, so it has no adapter. Leave --adapter out.")
    _portable(source)
    with _new_folder(out, source) as folder:
        trained = SavedModel(source.run, source.checkpoint).parameters()
        config, tensors = as_peft(lora, source.model.architecture(), trained)
        base = str(source.spec.init.source)
        name, _, revision = (base, "", "") if base.startswith("/") else base.partition("@")
        config |= {"base_model_name_or_path": name, "revision": revision or None}
        _write_json(folder / "adapter_config.json", config)
        return _write_weights(folder, "adapter_model", tensors, np.dtype(dtype), sys.maxsize)


def _portable(source: ModelSource) -> Portable:
    if not isinstance(architecture := source.model.architecture(), Portable):
        raise InputError(f"{source.model.target} does not say how transformers names its config and tensors.")
    return architecture


@contextlib.contextmanager
def _new_folder(out: Path, source: ModelSource) -> Iterator[Path]:
    """With the source's tokenizer and generation config. It appears whole, and nothing is ever overwritten."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Export to a new one.")
    files, partial = source.tokenizer_files(), out.absolute().with_name(f".{out.absolute().name}.{os.getpid()}")
    try:
        partial.mkdir(parents=True)
        yield partial
        _write_json(partial / GENERATION, source.generation_config())
        for name, content in files.items():
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_bytes(content)
        partial.replace(out.absolute())
    except (OSError, safetensors.SafetensorError) as error:
        raise StorageError(out, error) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_weights(
    folder: Path, stem: str, tensors: dict[str, np.ndarray], dtype: np.dtype[Any], shard_bytes: int
) -> int:
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.size * dtype.itemsize,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for file, names in split.filename_to_tensors.items():
        contiguous = {name: np.asarray(tensors[name], dtype, order="C") for name in names}
        safetensors.numpy.save_file(contiguous, folder / file, metadata={"format": "pt"})
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # the library leaves it to its owner alone
    if split.is_sharded:
        _write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})
    return sum(tensor.size for tensor in tensors.values()) * dtype.itemsize


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")
