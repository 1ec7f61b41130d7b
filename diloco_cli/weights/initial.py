"""`init.source`: the launcher copies the model into the run, so that islands need reach nothing else."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from diloco_cli.algorithm.fragments import Values
from diloco_cli.errors import InputError, StorageError
from diloco_cli.spec.sections import Model
from diloco_cli.store.location import Disk, Location
from diloco_cli.weights.source import ModelSource, shapes_of

_OF_NO_WEIGHT = ("scan",)
_COMPLETE = "complete"


def mismatches(source: ModelSource, model: Model) -> Iterator[str]:
    """A source's vocabulary may be larger, as the padded ones of the multimodal checkpoints are."""
    advice = "Leave `model` unset to take its own."
    if source.model.target != model.target:
        yield f"model={model.name} is a {model.target}, but {source.name} is a {source.model.target}. {advice}"
        return
    ours, theirs = model.architecture(), source.model.architecture()
    for key in (key for key in model.settings if key not in _OF_NO_WEIGHT):
        value, other = getattr(ours, key), getattr(theirs, key)
        if value > other if key == "vocab_size" else value != other:
            shown = source.model.settings.get(key, other)
            yield f"model.{key}={model.settings[key]}, but {source.name} has {shown}. {advice}"


def is_staged(folder: Location) -> bool:
    return _COMPLETE in folder.entries()


def stage(source: ModelSource, model: Model, folder: Location) -> None:
    """One .npy file for each parameter. An object store cannot be written piecemeal, and gets them by way of a disk."""
    try:
        if isinstance(folder, Disk):
            _write_files(source, model, Path(folder))
        else:
            with tempfile.TemporaryDirectory() as scratch:
                _write_files(source, model, Path(scratch))
                for file in Path(scratch).iterdir():
                    (folder / file.name).write(file.read_bytes())
        (folder / _COMPLETE).write(b"")
    except BaseException:
        with contextlib.suppress(StorageError):
            folder.remove()
        raise


def staged(folder: Location, name: str) -> Values:
    """From a disk, only the parts that are then used are read."""
    file = folder / f"{name}.npy"
    try:
        return np.load(str(file), mmap_mode="r") if isinstance(file, Disk) else np.load(io.BytesIO(file.read() or b""))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{file} is missing or damaged: {error}") from None


def _write_files(source: ModelSource, model: Model, folder: Path) -> None:
    """Only a few rows are in memory at a time."""
    shapes = shapes_of(model)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        offsets = {
            name: np.lib.format.open_memmap(folder / f"{name}.npy", "w+", np.float32, shape).offset
            for name, shape in shapes.items()
        }
        for rows in source.rows(shapes_of(source.model)):
            kept = rows.values[: max(0, int(np.prod(shapes[rows.tensor][:-1])) - rows.first)]
            with (folder / f"{rows.tensor}.npy").open("r+b") as file:
                file.seek(offsets[rows.tensor] + 4 * rows.first * kept.shape[1])
                file.write(kept.tobytes())
    except OSError as error:
        raise StorageError(folder, error) from None
