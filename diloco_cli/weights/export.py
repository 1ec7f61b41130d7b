"""Writes a model as a folder that transformers loads, or an adapter as one that PEFT loads."""

import contextlib
import json
import math
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from huggingface_hub.serialization import split_state_dict_into_shards_factory

from diloco_cli.data import hub, tokenizer_files
from diloco_cli.errors import InputError, StorageError, as_bad_input
from diloco_cli.spec.adapter import Lora
from diloco_cli.spec.architecture import Portable
from diloco_cli.spec.sections import Init
from diloco_cli.store.buckets.location import Bucket
from diloco_cli.store.checkpointing.saved_model import SavedModel
from diloco_cli.store.files.location import temporary_name
from diloco_cli.store.paths import location_of
from diloco_cli.weights.from_hugging_face import CONFIG, GENERATION, SPECIAL_TOKENS, STEM, TUNED_OVER
from diloco_cli.weights.from_peft import ADAPTER_CONFIG, ADAPTER_STEM
from diloco_cli.weights.lora import as_peft, rows_as_peft
from diloco_cli.weights.parts import Part, axis_of_rows, stored_parts
from diloco_cli.weights.source import ModelSource, RunModel, initial_model_of, shapes_of
from diloco_cli.weights.tensor_files import index_of

SHARD_BYTES = 2 * 10**9
_WRITE_BYTES = 2**24


def export(source: ModelSource, out: Path | str, dtype: str, shard_bytes: int = SHARD_BYTES) -> int:
    """Writes the whole model to a new folder, and returns the bytes of its weights."""
    architecture = _portable(source)
    generation = source.generation_config()
    config = {"max_position_embeddings": source.context} | architecture.hugging_face_config()
    config |= {"dtype": dtype, "torch_dtype": dtype}  # as transformers 5 and 4 call it
    config |= {key: generation.get(key) for key in SPECIAL_TOKENS}
    if source.tuned_over:
        config[TUNED_OVER] = source.tuned_over

    with _new_folder(out, source) as folder:
        parameters = _on_disk(source, folder, dtype)
        tensors = {
            their_name: _their_tensor(parts, parameters) for their_name, parts in stored_parts(architecture).items()
        }
        _write_json(folder / CONFIG, config)
        return _write_weights(folder, STEM, tensors, np.dtype(dtype), shard_bytes)


def export_adapter(source: ModelSource, out: Path | str, dtype: str) -> int:
    """Writes a run's adapter to a new folder, in PEFT's format, and returns the bytes of its weights."""
    if not isinstance(source, RunModel) or not isinstance(source.spec.adapter, Lora):
        raise InputError(f"{source.name} is not a run with adapter=lora, so it has no adapter. Leave --adapter out.")
    lora = source.spec.adapter
    _portable(source)  # only to refuse a model that is not

    with _new_folder(out, source) as folder:
        trained = SavedModel(source.run, source.checkpoint).parameters()
        config, tensors = as_peft(lora, source.model.architecture(), trained)
        if lora.new_tokens:
            with initial_model_of(source.run, source.spec) as base:
                rows_config, rows = rows_as_peft(base, lora, source.model.architecture(), trained)
            config |= rows_config
            tensors |= rows
        name, revision = _name_and_revision(source.spec.init)
        config |= {"base_model_name_or_path": name, "revision": revision}
        _write_json(folder / ADAPTER_CONFIG, config)
        return _write_weights(folder, ADAPTER_STEM, tensors, np.dtype(dtype), shard_bytes=sys.maxsize)


def _on_disk(source: ModelSource, folder: Path, dtype: str) -> dict[str, np.ndarray]:
    """Returns the source's weights in nameless files in the folder, so that a large model need not fit in memory."""
    shapes = shapes_of(source.model)
    parameters: dict[str, np.ndarray] = {}
    for name, shape in shapes.items():
        with tempfile.TemporaryFile(dir=folder) as file:
            # Writing to a map of a full disk would kill the process, so the room is taken first.
            file.writelines(_zeros(math.prod(shape) * np.dtype(dtype).itemsize))
            file.flush()
            parameters[name] = np.memmap(file, dtype, "r+", shape=shape or 1).reshape(shape)
    for rows in source.rows(shapes):
        rows.copy_into(parameters[rows.tensor])
    return parameters


def _zeros(count: int) -> Iterator[bytes]:
    return (bytes(min(_WRITE_BYTES, count - start)) for start in range(0, count, _WRITE_BYTES))


def _their_tensor(parts: Sequence[Part], parameters: Mapping[str, np.ndarray]) -> np.ndarray:
    """Puts one tensor of transformers together from its parts among our parameters."""
    pieces = [parameters[part.ours][part.place] if part.place else parameters[part.ours] for part in parts]
    tensor = pieces[0]
    if len(pieces) > 1:
        tensor = np.concatenate(pieces, axis_of_rows(tensor.ndim))
    return tensor.mT if parts[0].is_transposed else tensor


def _name_and_revision(init: Init) -> tuple[str | None, str | None]:
    """Returns the base's name on the hub and the commit that was read. A local path stays whole, even with an @.

    A base that is itself an adapter is not named, since PEFT would put the new adapter in the place of that one.
    """
    base = str(init.source)
    if base.startswith("/"):
        return None if hub.fetch(base, ADAPTER_CONFIG, local_only=True) else base, None
    with hub.at_commits(init.commits):
        if hub.is_at_hand(base, ADAPTER_CONFIG):
            return None, None
    name, _, revision = base.partition("@")
    return name, dict(init.commits).get(base) or revision or None


def _portable(source: ModelSource) -> Portable:
    """Returns the source's architecture, or refuses one that cannot be written for transformers."""
    architecture = source.model.architecture()
    if not isinstance(architecture, Portable):
        raise InputError(f"{source.model.target} does not say how transformers names its config and tensors.")
    return architecture


@contextlib.contextmanager
def _new_folder(out: Path | str, source: ModelSource) -> Iterator[Path]:
    """Gives a local folder to fill, adds the source's tokenizer and generation config, and moves it to `out`.

    Nothing is ever overwritten.
    """
    target = location_of(out)
    staging = _uploaded(target) if isinstance(target, Bucket) else _renamed(Path(target.path))
    with staging as folder:
        files = tokenizer_files.for_any_reader(source.tokenizer_files())
        yield folder
        _write_json(folder / GENERATION, source.generation_config())
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


@contextlib.contextmanager
def _uploaded(out: Bucket) -> Iterator[Path]:
    """Gives a temporary folder, and uploads its files to `out` afterwards, since a bucket cannot rename a folder.

    The config goes last, since nothing loads without it. After a failure, what was uploaded is removed.
    """
    with as_bad_input():
        if out.entries():
            raise InputError(f"{out} is not an empty folder. Export to a new one.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "export")
        with _renamed(folder) as partial:
            yield partial
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        config_last = sorted(names, key=lambda name: name in (CONFIG, ADAPTER_CONFIG))
        try:
            for name in config_last:
                (out / name).upload(folder / name)
        except BaseException:
            with contextlib.suppress(StorageError):
                for name in names:
                    (out / name).remove()
            raise


@contextlib.contextmanager
def _renamed(out: Path) -> Iterator[Path]:
    """Gives a hidden folder, and renames it to `out` afterwards, so that `out` appears whole."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Export to a new one.")
    partial = out.absolute().with_name(temporary_name(out.absolute().name))
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.replace(out.absolute())
    except (OSError, safetensors.SafetensorError) as error:
        raise StorageError(out, error) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_weights(
    folder: Path, stem: str, tensors: dict[str, np.ndarray], dtype: np.dtype[Any], shard_bytes: int
) -> int:
    """Writes the tensors as safetensors files, with an index if there are several, and returns their bytes."""
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.size * dtype.itemsize,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for file, names in split.filename_to_tensors.items():
        contiguous = {name: np.asarray(tensors[name], dtype, order="C") for name in names}
        safetensors.numpy.save_file(contiguous, folder / file, metadata={"format": "pt"})
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # the library lets only its owner read it
    if split.is_sharded:
        _write_json(folder / index_of(stem), {"metadata": split.metadata, "weight_map": split.tensor_to_filename})
    return sum(tensor.size for tensor in tensors.values()) * dtype.itemsize


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")
