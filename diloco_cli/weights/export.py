"""Writes a model as a folder that transformers loads."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from diloco_cli.errors import InputError, StorageError
from diloco_cli.spec.architecture import Portable
from diloco_cli.weights.from_hugging_face import CONFIG, INDEX, WEIGHTS
from diloco_cli.weights.source import ModelSource, load

SHARD_BYTES = 2 * 10**9


def export(source: ModelSource, out: Path, dtype: str, shard_bytes: int = SHARD_BYTES) -> int:
    """Returns the bytes of its weights. The folder appears whole, and nothing is ever overwritten."""
    if not isinstance(architecture := source.model.architecture(), Portable):
        raise InputError(f"{source.model.target} does not say how transformers names its config and tensors.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Export to a new one.")
    tokenizer, stops, parameters = source.tokenizer(), source.stop_tokens(), load(source)
    tokens = {"bos_token_id": tokenizer and tokenizer.start, "eos_token_id": stops or None, "pad_token_id": None}
    config = architecture.hugging_face_config() | tokens | {"max_position_embeddings": source.context, "dtype": dtype}
    tensors = {}
    for theirs, ours, layer, is_transposed in architecture.hugging_face_tensors():
        tensor = parameters[ours] if layer is None else parameters[ours][layer]
        tensors[theirs] = tensor.T if is_transposed else tensor

    partial = out.absolute().with_name(f".{out.absolute().name}.{os.getpid()}")
    try:
        partial.mkdir(parents=True)
        size = _write_weights(partial, tensors, np.dtype(dtype), shard_bytes)
        _write_json(partial / CONFIG, config)
        _write_json(partial / "generation_config.json", tokens)
        for name, content in tokenizer.as_files().items() if tokenizer else ():
            (partial / name).write_bytes(content)
        partial.replace(out.absolute())
    except (OSError, safetensors.SafetensorError) as error:
        raise StorageError(out, error) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return size


def _write_weights(folder: Path, tensors: dict[str, np.ndarray], dtype: np.dtype[Any], shard_bytes: int) -> int:
    sizes = {name: tensor.size * dtype.itemsize for name, tensor in tensors.items()}
    shards = list(_grouped(sizes, shard_bytes))
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else WEIGHTS
        contiguous = {name: np.ascontiguousarray(tensors[name], dtype) for name in names}
        safetensors.numpy.save_file(contiguous, folder / file, metadata={"format": "pt"})
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # the library leaves it to its owner alone
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        _write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})
    return sum(sizes.values())


def _grouped(sizes: dict[str, int], limit: int) -> Iterator[list[str]]:
    group: list[str] = []
    for name, size in sizes.items():
        if group and sum(sizes[each] for each in group) + size > limit:
            yield group
            group = []
        group.append(name)
    yield group


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")
