"""`init.source`: the launcher copies the model into the run, so that islands need reach nothing else."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from diloco_cli.errors import StorageError
from diloco_cli.spec.sections import Model
from diloco_cli.weights.source import Source, shapes_of

_OF_NO_WEIGHT = ("scan",)


def mismatches(source: Source, model: Model) -> Iterator[str]:
    """A source's vocabulary may be larger, as the padded ones of the multimodal checkpoints are."""
    if source.model.target != model.target:
        yield f"model._target_={model.target}, but init.source={source.name} is a {source.model.target}."
        return
    theirs = source.model.settings
    for key, value in model.settings.items():
        if key not in _OF_NO_WEIGHT and (value > theirs[key] if key == "vocab_size" else value != theirs.get(key)):
            yield f"model.{key}={value}, but {source.name} has {theirs.get(key)}. Leave `model` unset to take its own."


def stage(source: Source, model: Model, folder: Path) -> None:
    """One .npy file for each parameter. Only a few rows are in memory at a time, and the folder appears whole."""
    shapes, partial = shapes_of(model), folder.with_name(f".{folder.name}")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        offsets = {
            name: np.lib.format.open_memmap(partial / f"{name}.npy", "w+", np.float32, shape).offset
            for name, shape in shapes.items()
        }
        for rows in source.rows(shapes_of(source.model)):
            kept = rows.values[: max(0, int(np.prod(shapes[rows.tensor][:-1])) - rows.first)]
            with (partial / f"{rows.tensor}.npy").open("r+b") as file:
                file.seek(offsets[rows.tensor] + 4 * rows.first * kept.shape[1])
                file.write(kept.tobytes())
        partial.rename(folder)
    except OSError as error:
        raise StorageError(folder, error) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
