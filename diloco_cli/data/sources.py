"""What a run's `data` names: sources that are mixed, each made of parts that are read in turn."""

import functools
import os
import sysconfig
import tokenize
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from diloco_cli.data import files, formats
from diloco_cli.data.formats import Piece
from diloco_cli.errors import InputError, collecting
from diloco_cli.spec.data import HubData, TextData, Untokenized

# Not every Python ships these, or they are not the standard library.
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "__pycache__"}


class SourcePart(NamedTuple):
    name: str
    size: int  # in bytes; 0 if it is not known
    version: str  # changes when the text does
    read: Callable[[], Iterator[Piece]]


class TextSource(NamedTuple):
    name: str
    parts: Sequence[SourcePart]


def sources(data: Untokenized) -> list[TextSource]:
    """With weights, one for each of `data.paths`. Without, all of them together are one."""
    if not isinstance(data, TextData | HubData):
        return [TextSource("Python's standard library", list(_stdlib_parts()))]
    with collecting() as problems:
        found = [
            _file_parts(path, data) if isinstance(data, TextData) else [_dataset(path, data)] for path in data.paths
        ]
        problems += (
            f"data.paths: {path} matches no file." for path, each in zip(data.paths, found, strict=True) if not each
        )
    everything = {os.path.realpath(part.name): part for parts in found for part in parts}
    if data.weights is None:
        return [TextSource(", ".join(data.paths), list(everything.values()))]
    if len(everything) < sum(map(len, found)):
        names = [os.path.realpath(part.name) for parts in found for part in parts]
        twice = everything[next(name for name in names if names.count(name) > 1)].name
        raise InputError(f"{twice} is in two of data.paths. One could hold out what the other trains on.")
    return [TextSource(path, parts) for path, parts in zip(data.paths, found, strict=True)]


def _file_parts(pattern: str, data: TextData) -> list[SourcePart]:
    how = f"{data.format} {data.field} {data.encoding}"
    return [
        SourcePart(file.path, file.size, f"{file.version} {how}", functools.partial(formats.pieces, file, data))
        for file in files.expand(pattern)
    ]


def _stdlib_parts() -> Iterator[SourcePart]:
    def read(path: str) -> Iterator[Piece]:
        with tokenize.open(path) as source:
            return formats.of_document([source.read()])

    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - _NOT_STDLIB)
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("_sysconfigdata"):
                file = files.local_file(Path(folder, name))
                yield SourcePart(*file, functools.partial(read, file.path))


def _dataset(name: str, data: HubData) -> SourcePart:
    """One on the hub is taken to stay as it is until `data.revision` changes."""

    def read() -> Iterator[Piece]:
        try:
            import datasets
        except ImportError:
            raise InputError("data=hf needs diloco's `hf` extra (in a clone: pip install '.[hf]').") from None
        try:
            rows = datasets.load_dataset(name, data.subset, split=data.split, revision=data.revision, streaming=True)
            yield from formats.of_records(((f"{name}, row {n}", row) for n, row in enumerate(rows, 1)), data.field)
        except InputError:
            raise
        except Exception as error:  # the library passes on those of the hub, the network and each format
            raise InputError(f"The dataset {name} cannot be read: {error}") from None

    local = files.expand(name) if Path(name).is_dir() else []
    return SourcePart(name, 0, f"{data.subset} {data.split} {data.revision} {data.field} {local}", read)
