"""Writes a model as a folder that transformers loads."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from huggingface_hub.serialization import split_state_dict_into_shards_factory

from diloco_cli.errors import InputError, StorageError
from diloco_cli.spec.architecture import Portable
from diloco_cli.weights.from_hugging_face import CONFIG, GENERATION, INDEX, SPECIAL_TOKENS, parts_by_tensor
from diloco_cli.weights.source import ModelSource, load

SHARD_BYTES = 2 * 10**9


def export(source: ModelSource, out: Path, dtype: str, shard_bytes: int = SHARD_BYTES) -> int:
    """Returns the bytes of its weights. The folder appears whole, and nothing is ever overwritten."""
    if not isinstance(architecture := source.model.architecture(), Portable):
        raise InputError(f"{source.model.target} does not say how transformers names its config and tensors.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Export to a new one.")
    files, generation, parameters = source.tokenizer_files(), source.generation_config(), load(source)
    config = {"max_position_embeddings": source.context} | architecture.hugging_face_config() | {"dtype": dtype}
    config |= {key: generation.get(key) for key in SPECIAL_TOKENS}
    tensors = {}
    for theirs, parts in parts_by_tensor(architecture).items():
        first, *rest = (parameters[ours] if layer is None else parameters[ours][layer] for ours, layer, _ in parts)
        tensor = np.concatenate([first, *rest]) if rest else first
        tensors[theirs] = tensor.T if parts[0].is_transposed else tensor

    partial = out.absolute().with_name(f".{out.absolute().name}.{os.getpid()}")
    try:
        partial.mkdir(parents=True)
        size = _write_weights(partial, tensors, np.dtype(dtype), shard_bytes)
        _write_json(partial / CONFIG, config)
        _write_json(partial / GENERATION, generation)
        for name, content in files.items():
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_bytes(content)
        partial.replace(out.absolute())
    except (OSError, safetensors.SafetensorError) as error:
        raise StorageError(out, error) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return size


def _write_weights(folder: Path, tensors: dict[str, np.ndarray], dtype: np.dtype[Any], shard_bytes: int) -> int:
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.size * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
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
