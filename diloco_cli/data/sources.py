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
from diloco_cli.data.chat.template import template_of
from diloco_cli.data.files import File
from diloco_cli.data.readers import formats, token_files
from diloco_cli.data.readers.pieces import Piece, of_document, of_format
from diloco_cli.data.readers.records import TextField, of_records
from diloco_cli.data.shards import MANIFEST
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, collecting
from diloco_cli.spec.data import CachedData, ChatData, HubData, PathData, TokenData, eval_paths_of

# Not every Python ships these, or they are not the standard library.
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "__pycache__"}


class SourcePart(NamedTuple):
    name: str
    size: int  # in bytes; 0 if it is not known
    version: str  # changes when the text does
    read: Callable[[], Iterator[Piece]]


class TextSource(NamedTuple):
    name: str
    parts: Sequence[SourcePart]  # none if the name is that of a prepared folder
    left_out: tuple[tuple[str, str], ...] = ()  # files, each with the reason
    listings: tuple[tuple[str, str], ...] = ()  # patterns, each with the digest of the files that it matched


def sources(data: CachedData, tokenizer: Tokenizer) -> list[TextSource]:
    """Those to train on. Text without weights is one source, and otherwise each of `data.paths` is."""
    if not isinstance(data, PathData | HubData):
        modules = f"{glob.escape(sysconfig.get_path('stdlib'))}/*.py"
        listing = modules, files.digest(files.expand(modules))
        return [TextSource("Python's standard library", list(_stdlib_parts()), listings=(listing,))]
    held_out = {os.path.realpath(part.name) for each in eval_sources(data, tokenizer) for part in each.parts}
    found = _sources("data.paths", data.paths, data, tokenizer, held_out)
    everything = {os.path.realpath(part.name): part for each in found for part in each.parts}
    if data.weights is None and not isinstance(data, TokenData):
        left_out = {
            name: why for each in found for name, why in each.left_out if os.path.realpath(name) not in everything
        }
        listings = tuple(listing for source in found for listing in source.listings)
        return [TextSource(", ".join(data.paths), list(everything.values()), tuple(left_out.items()), listings)]
    if len(everything) < sum(len(each.parts) for each in found):
        names = [os.path.realpath(part.name) for each in found for part in each.parts]
        twice = everything[next(name for name in names if names.count(name) > 1)].name
        raise InputError(f"{twice} is in two of data.paths. One could hold out what the other trains on.")
    return found


def eval_sources(data: CachedData, tokenizer: Tokenizer) -> list[TextSource]:
    """One for each of `data.eval_paths`."""
    if not isinstance(data, PathData):
        return []
    return _sources("data.eval_paths", eval_paths_of(data), data, tokenizer, set())


def is_prepared(path: str) -> bool:
    """Whether an entry of data=tokens stands for a prepared folder, and not for files of ids."""
    found = files.expand(path)
    has_manifest = any(file.path == posixpath.join(path, MANIFEST) for file in found)
    return has_manifest or not any(_holds_ids(file, path) for file in found)


def _sources(
    key: str, paths: Sequence[str], data: PathData | HubData, tokenizer: Tokenizer, held_out: set[str]
) -> list[TextSource]:
    with collecting() as problems:
        found = [_source(path, data, tokenizer, held_out) for path in paths]
        for each in found:
            if not each.parts and each.left_out:
                problems.append(f"{key}: every file in {each.name} is left out for {each.left_out[0][1]}.")
            elif not each.parts and not isinstance(data, TokenData):
                problems.append(f"{key}: {each.name} matches no file.")
    return found


def _source(path: str, data: PathData | HubData, tokenizer: Tokenizer, held_out: set[str]) -> TextSource:
    if isinstance(data, HubData):
        listings = ((path, files.digest(files.expand(path))),) if Path(path).is_dir() else ()
        return TextSource(path, [_dataset(path, data)], listings=listings)
    if isinstance(data, TokenData) and is_prepared(path):
        return TextSource(path, [])
    reasons = {file: _why_left_out(file, path, data, held_out) for file in files.expand(path)}
    parts = [_file_part(file, data, tokenizer) for file, reason in reasons.items() if not reason]
    left_out = tuple((file.path, reason) for file, reason in reasons.items() if reason)
    return TextSource(path, parts, left_out, listings=((path, files.digest(list(reasons))),))


def _why_left_out(file: File, pattern: str, data: PathData, held_out: set[str]) -> str | None:
    if held_out and os.path.realpath(file.path) in held_out:
        return "being in data.eval_paths"
    if isinstance(data, TokenData):
        return None if _holds_ids(file, pattern) else "not ending in .bin or .npy"
    name = posixpath.basename(file.path).casefold()
    is_excluded = file.path != pattern and any(fnmatch.fnmatchcase(name, each.casefold()) for each in data.exclude)
    return "matching data.exclude" if is_excluded else None


def _holds_ids(file: File, pattern: str) -> bool:
    return file.path == pattern or file.path.lower().endswith(token_files.EXTENSIONS)


def _file_part(file: File, data: PathData, tokenizer: Tokenizer) -> SourcePart:
    if isinstance(data, TokenData):
        settings = f"ids {data.dtype}"
        read = functools.partial(token_files.pieces, file, data, tokenizer)
    else:
        schema = (
            Conversations(data.fields, template_of(tokenizer)) if isinstance(data, ChatData) else TextField(data.field)
        )
        settings = formats.settings_for(file.path, data)
        read = functools.partial(formats.pieces, file, data, schema)
    return SourcePart(file.path, file.size, f"{file.version} {settings}", read)


def _stdlib_parts() -> Iterator[SourcePart]:
    def read(path: str) -> Iterator[Piece]:
        with tokenize.open(path) as source:
            return of_format("text", of_document([source.read()]))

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
            numbered = ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
            yield from of_format("dataset", of_records(numbered, TextField(data.field), data.skip_bad_records))
        except InputError:
            raise
        except Exception as error:  # the library passes on those of the hub, the network and each format
            raise InputError(f"The dataset {name} cannot be read: {error}") from None

    if not data.revision:
        hub.refuse_local_path(name, way_out="set data.revision=main")
    local = files.expand(name) if Path(name).is_dir() else []
    skips = " skips" * data.skip_bad_records
    return SourcePart(name, 0, f"{data.subset} {data.split} {data.revision} {data.field} {local}{skips}", read)
