"""What a run's `data` names: sources that are mixed, each made of parts that are read in turn."""

import fnmatch
import functools
import glob
import os
import posixpath
import sysconfig
import tokenize
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from diloco_cli.data import files, hub
from diloco_cli.data.chat.conversations import Conversations
from diloco_cli.data.chat.preferences import Preferences
from diloco_cli.data.chat.template import template_of
from diloco_cli.data.files import File
from diloco_cli.data.readers import formats, token_files
from diloco_cli.data.readers.pieces import Piece, of_document, of_format
from diloco_cli.data.readers.records import Schema, TextField, of_records
from diloco_cli.data.shards import MANIFEST
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, collecting
from diloco_cli.spec.data import (
    CachedData,
    FileData,
    HubData,
    PathData,
    PreferenceData,
    TextData,
    TokenData,
    eval_paths_of,
)

# Not every Python ships these, or they are not the standard library.
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "__pycache__"}


class SourcePart(NamedTuple):
    """One file of a source, or one dataset."""

    name: str
    size: int  # in bytes; 0 if it is not known
    version: str  # changes when the text does
    read: Callable[[], Iterator[Piece]]


class TextSource(NamedTuple):
    """What is prepared into one folder of tokens."""

    name: str
    parts: Sequence[SourcePart]  # none if the name is that of a prepared folder
    left_out: tuple[tuple[str, str], ...] = ()  # files, each with the reason
    listings: tuple[tuple[str, str], ...] = ()  # patterns, each with the digest of the files that it matched


def sources(data: CachedData, tokenizer: Tokenizer) -> list[TextSource]:
    """Returns the sources to train on. Text without weights is one source, and otherwise each of `data.paths` is."""
    if not isinstance(data, PathData | HubData):
        return [_stdlib_source()]

    held_out = {os.path.realpath(part.name) for source in eval_sources(data, tokenizer) for part in source.parts}
    found = _sources("data.paths", data.paths, data, tokenizer, held_out)
    parts_by_real_path = {os.path.realpath(part.name): part for source in found for part in source.parts}
    if data.weights is None and not isinstance(data, TokenData):
        return [_as_one_source(", ".join(data.paths), found, parts_by_real_path)]

    if len(parts_by_real_path) < sum(len(source.parts) for source in found):
        real_paths = [os.path.realpath(part.name) for source in found for part in source.parts]
        repeated_path = next(path for path in real_paths if real_paths.count(path) > 1)
        name = parts_by_real_path[repeated_path].name
        raise InputError(f"{name} is in two of data.paths. One could hold out what the other trains on.")
    return found


def eval_sources(data: CachedData, tokenizer: Tokenizer) -> list[TextSource]:
    """Returns one source for each of `data.eval_paths`."""
    if not isinstance(data, PathData):
        return []
    return _sources("data.eval_paths", eval_paths_of(data), data, tokenizer, held_out=set())


def is_prepared(path: str) -> bool:
    """Says whether an entry of data=tokens stands for a prepared folder, and not for files of ids."""
    found = files.expand(path)
    has_manifest = any(file.path == posixpath.join(path, MANIFEST) for file in found)
    return has_manifest or not any(_holds_ids(file, path) for file in found)


def _as_one_source(name: str, found: Sequence[TextSource], parts_by_real_path: dict[str, SourcePart]) -> TextSource:
    """Joins the sources. A file counts as left out only if none of them reads it."""
    left_out = {}
    for source in found:
        for path, reason in source.left_out:
            if os.path.realpath(path) not in parts_by_real_path:
                left_out[path] = reason
    listings = tuple(listing for source in found for listing in source.listings)
    return TextSource(name, list(parts_by_real_path.values()), tuple(left_out.items()), listings)


def _sources(
    key: str, paths: Sequence[str], data: PathData | HubData, tokenizer: Tokenizer, held_out: set[str]
) -> list[TextSource]:
    """Returns a source for each path of the config key `key`, and refuses the paths that give nothing to read.

    `held_out` has the real paths of the files to leave out.
    """
    with collecting() as problems:
        found = [_source(path, data, tokenizer, held_out) for path in paths]
        for source in found:
            if source.parts:
                continue
            if source.left_out:
                _, reason = source.left_out[0]
                problems.append(f"{key}: every file in {source.name} is left out for {reason}.")
            elif not isinstance(data, TokenData):
                problems.append(f"{key}: {source.name} matches no file.")
    return found


def _source(path: str, data: PathData | HubData, tokenizer: Tokenizer, held_out: set[str]) -> TextSource:
    """Returns the source that one path names: a dataset, a prepared folder, or the files that it matches."""
    if isinstance(data, HubData):
        listings = ((path, files.digest(files.expand(path))),) if Path(path).is_dir() else ()
        return TextSource(path, [_dataset(path, data)], listings=listings)
    if isinstance(data, TokenData) and is_prepared(path):
        return TextSource(path, [])

    reasons = {file: _why_left_out(file, path, data, held_out) for file in files.expand(path)}
    parts = [_file_part(file, data, tokenizer) for file, reason in reasons.items() if not reason]
    left_out = tuple((file.path, reason) for file, reason in reasons.items() if reason)
    listing = (path, files.digest(list(reasons)))
    return TextSource(path, parts, left_out, listings=(listing,))


def _why_left_out(file: File, pattern: str, data: PathData, held_out: set[str]) -> str | None:
    """Returns the words that complete "left out for ...", or None if the file is to be read."""
    if held_out and os.path.realpath(file.path) in held_out:
        return "being in data.eval_paths"
    if isinstance(data, TokenData):
        return None if _holds_ids(file, pattern) else "not ending in .bin or .npy"
    name = posixpath.basename(file.path).casefold()
    is_named_outright = file.path == pattern
    matches_exclude = any(fnmatch.fnmatchcase(name, excluded.casefold()) for excluded in data.exclude)
    return "matching data.exclude" if matches_exclude and not is_named_outright else None


def _holds_ids(file: File, pattern: str) -> bool:
    """Says whether a file is taken for token ids: it is named outright, or has one of their extensions."""
    return file.path == pattern or file.path.lower().endswith(token_files.EXTENSIONS)


def _file_part(file: File, data: PathData, tokenizer: Tokenizer) -> SourcePart:
    """Returns the part that reads the file. Its version includes the settings that decide how it is read."""
    if isinstance(data, TokenData):
        settings = f"ids {data.dtype}"
        read = functools.partial(token_files.pieces, file, data, tokenizer)
    else:
        settings = formats.settings_for(file.path, data)
        read = functools.partial(formats.pieces, file, data, _schema(data, tokenizer))
    return SourcePart(file.path, file.size, f"{file.version} {settings}", read)


def _schema(data: FileData, tokenizer: Tokenizer) -> Schema:
    if isinstance(data, TextData):
        return TextField(data.field)
    if isinstance(data, PreferenceData):
        return Preferences(data, template_of(tokenizer), tokenizer)
    return Conversations(data.fields, template_of(tokenizer))


def _stdlib_source() -> TextSource:
    pattern = f"{glob.escape(sysconfig.get_path('stdlib'))}/*.py"
    listing = (pattern, files.digest(files.expand(pattern)))
    return TextSource("Python's standard library", list(_stdlib_parts()), listings=(listing,))


def _stdlib_parts() -> Iterator[SourcePart]:
    def read(path: str) -> Iterator[Piece]:
        with tokenize.open(path) as source:
            return of_format("text", of_document([source.read()]))

    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - _NOT_STDLIB)
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("_sysconfigdata"):
                file = files.local_file(Path(folder, name))
                yield SourcePart(file.path, file.size, file.version, functools.partial(read, file.path))


def _dataset(name: str, data: HubData) -> SourcePart:
    """Returns the part that streams a dataset.

    One on the hub is taken to stay as it is until `data.revision` changes.
    """

    def read() -> Iterator[Piece]:
        try:
            import datasets
        except ImportError:
            raise InputError("data=hf needs diloco's `hf` extra (in a clone: pip install '.[hf]').") from None
        try:
            rows = datasets.load_dataset(name, data.subset, split=data.split, revision=data.revision, streaming=True)
            numbered = ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
            yield from of_format("dataset", of_records(numbered, TextField(data.field), data.skip_bad_records))
        except InputError:
            raise
        except Exception as error:  # the library passes on those of the hub, the network and each format
            raise InputError(f"The dataset {name} cannot be read: {error}") from None

    if not data.revision:
        hub.refuse_local_path(name, way_out="set data.revision=main")
    local_files = files.expand(name) if Path(name).is_dir() else []
    version = f"{data.subset} {data.split} {data.revision} {data.field} {local_files}"
    if data.skip_bad_records:
        version += " skips"
    return SourcePart(name, size=0, version=version, read=read)
