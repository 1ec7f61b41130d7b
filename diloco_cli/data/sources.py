"""What a run's `data` names: sources that are mixed, each made of files that are read in turn."""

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
from diloco_cli.data.manifest import MANIFEST, UNFINISHED
from diloco_cli.data.readers import formats, token_files
from diloco_cli.data.readers.pieces import Piece, of_document, of_format
from diloco_cli.data.readers.records import Schema, TextField, of_records
from diloco_cli.data.readers.stretches import Stretch
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, collecting, refuse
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
# Up to this size, bare files of ids are copied, which checks every id and gives them checksums.
_MAX_COPIED_BYTES = 500_000_000

Reader = Callable[[Stretch], Iterator[Piece]]


class TextSource(NamedTuple):
    """What is prepared into one folder of tokens.

    A dataset counts as one file, of size 0. Each file's version includes the settings that decide how it is read.
    """

    name: str
    files: Sequence[File]  # none if the name is that of a prepared folder
    left_out: tuple[tuple[str, str], ...] = ()  # files, each with the reason
    listings: tuple[tuple[str, str], ...] = ()  # patterns, each with the digest of the files that it matched
    stays_in_place: bool = False  # its tokens are read where they lie, and its folder only lists them

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_of_folders(self) -> bool:
        """Whether its files are the manifests of prepared folders."""
        return self.stays_in_place and posixpath.basename(self.files[0].path) == MANIFEST


def sources(data: CachedData) -> list[TextSource]:
    """Returns the sources to train on. Text without weights is one source, and otherwise each of `data.paths` is."""
    if not isinstance(data, PathData | HubData):
        return [_stdlib_source()]

    held_out = {path for source in eval_sources(data) for path in _real_paths(source)}
    found = _sources("data.paths", data.paths, data, held_out)
    if data.weights is None and not isinstance(data, TokenData):
        return [_as_one_source(", ".join(data.paths), found)]

    names: dict[str, str] = {}  # by real path
    for source in found:
        own_names = _real_paths(source)
        repeated = names.keys() & own_names.keys()
        if repeated:
            name = own_names[min(repeated)]
            raise InputError(f"{name} is in two of data.paths. One could hold out what the other trains on.")
        names |= own_names
    return found


def eval_sources(data: CachedData) -> list[TextSource]:
    """Returns one source for each of `data.eval_paths`."""
    if not isinstance(data, PathData):
        return []
    return _sources("data.eval_paths", eval_paths_of(data), data, held_out=set())


def files_matched(paths: Sequence[str], data: PathData) -> dict[str, str]:
    """Returns the names of the files that these of the data's paths match now, by their real paths."""
    found = (_source(path, data, held_out=set()) for path in paths)
    return {real_path: name for source in found for real_path, name in _real_paths(source).items()}


def reader_for(data: CachedData, tokenizer: Tokenizer) -> Reader:
    """Returns the function that reads a stretch of any file of this data."""
    if isinstance(data, FileData):
        return functools.partial(formats.pieces, data=data, schema=_schema(data, tokenizer))
    if isinstance(data, TokenData):
        return lambda stretch: token_files.pieces(stretch.file, data, tokenizer)
    if isinstance(data, HubData):
        return lambda stretch: _read_dataset(stretch.file.path, data)
    return lambda stretch: _read_python(stretch.file.path)


def first_prepared_folder(path: str) -> str | None:
    """Returns the first prepared folder that an entry of data=tokens stands for, or None if it is of files of ids."""
    manifests = _manifests(path)
    if manifests:
        return posixpath.dirname(manifests[0].path)
    return None if any(_holds_ids(file, path) for file in _beside_ids(path)) else path


def _manifests(pattern: str) -> list[File]:
    """Returns the manifest of each folder that the pattern matches, and refuses a folder that is not finished."""
    found = files.expand(posixpath.join(pattern, MANIFEST))
    finished = {posixpath.dirname(manifest.path) for manifest in found}
    begun = [posixpath.dirname(marker.path) for marker in files.expand(posixpath.join(pattern, UNFINISHED))]
    refuse(
        f"{folder} holds no prepared data yet. Run its `diloco data prepare` again, without --part."
        for folder in begun
        if folder not in finished
    )
    return found


def _beside_ids(pattern: str) -> list[File]:
    """Returns what a pattern of data=tokens matches, but for indexes. Megatron's users leave out a file's .bin."""
    found = files.expand(pattern) or files.expand(f"{pattern}.bin")
    return [file for file in found if file.path == pattern or not file.path.endswith(token_files.COMPANIONS)]


def _real_paths(source: TextSource) -> dict[str, str]:
    """Returns the names of the source's files, by their real paths. A prepared folder has its manifest."""
    if not source.files:
        return {os.path.realpath(posixpath.join(source.name, MANIFEST)): source.name}
    return {os.path.realpath(file.path): file.path for file in source.files}


def _as_one_source(name: str, found: Sequence[TextSource]) -> TextSource:
    """Joins the sources. A file counts as left out only if none of them reads it."""
    files_by_real_path = {os.path.realpath(file.path): file for source in found for file in source.files}
    left_out = {}
    for source in found:
        for path, reason in source.left_out:
            if os.path.realpath(path) not in files_by_real_path:
                left_out[path] = reason
    listings = tuple(listing for source in found for listing in source.listings)
    return TextSource(name, list(files_by_real_path.values()), tuple(left_out.items()), listings)


def _sources(key: str, paths: Sequence[str], data: PathData | HubData, held_out: set[str]) -> list[TextSource]:
    """Returns a source for each path of the config key `key`, and refuses the paths that give nothing to read.

    `held_out` has the real paths of the files to leave out.
    """
    with collecting() as problems:
        found = [_source(path, data, held_out) for path in paths]
        for source in found:
            if source.files:
                continue
            if source.left_out:
                _, reason = source.left_out[0]
                problems.append(f"{key}: every file in {source.name} is left out for {reason}.")
            elif not isinstance(data, TokenData):
                problems.append(f"{key}: {source.name} matches no file.")
    return found


def _source(path: str, data: PathData | HubData, held_out: set[str]) -> TextSource:
    """Returns the source that one path names: a dataset, a prepared folder, or the files that it matches."""
    if isinstance(data, HubData):
        listings = ((path, files.digest(files.expand(path))),) if Path(path).is_dir() else ()
        return TextSource(path, [_dataset(path, data)], listings=listings)
    if isinstance(data, TokenData):
        return _token_source(path, data, held_out)
    return _source_of(path, files.expand(path), data, held_out)


def _token_source(path: str, data: TokenData, held_out: set[str]) -> TextSource:
    """Returns the source of a prepared folder, of a glob of those, or of files of ids.

    A path that has none of them is taken for a prepared folder, whose reader then says what is missing.
    """
    manifests = _manifests(path)
    own_manifest = posixpath.join(path, MANIFEST)
    is_held_out = os.path.realpath(own_manifest) in held_out
    if [manifest.path for manifest in manifests] == [own_manifest] and not is_held_out:
        return TextSource(path, [])
    if manifests:
        source = _source_of(own_manifest, manifests, data, held_out)
        return source._replace(name=path, stays_in_place=True)

    found = _beside_ids(path)
    if not any(_holds_ids(file, path) for file in found):
        return TextSource(path, [])
    source = _source_of(path, [file for file in found if _holds_ids(file, path)], data, held_out)
    others = [(file.path, "not ending in .bin, .ds or .npy") for file in found if not _holds_ids(file, path)]
    is_large = sum(file.size for file in source.files) > _MAX_COPIED_BYTES
    has_index = any(token_files.has_index(file.path) for file in source.files[:1])
    return source._replace(
        left_out=(*source.left_out, *others),
        listings=((path, files.digest(files.expand(path))),),
        stays_in_place=data.encoder_version > 1 and (is_large or has_index),
    )


def _source_of(path: str, found: Sequence[File], data: PathData, held_out: set[str]) -> TextSource:
    reasons = {file: _why_left_out(file, path, data, held_out) for file in found}
    read = [_with_settings(file, data) for file, reason in reasons.items() if not reason]
    left_out = tuple((file.path, reason) for file, reason in reasons.items() if reason)
    return TextSource(path, read, left_out, listings=((path, files.digest(found)),))


def _why_left_out(file: File, pattern: str, data: PathData, held_out: set[str]) -> str | None:
    """Returns the words that complete "left out for ...", or None if the file is to be read."""
    if held_out and os.path.realpath(file.path) in held_out:
        return "being in data.eval_paths"
    if isinstance(data, TokenData):
        return None
    name = posixpath.basename(file.path).casefold()
    is_named_outright = file.path == pattern
    matches_exclude = any(fnmatch.fnmatchcase(name, excluded.casefold()) for excluded in data.exclude)
    return "matching data.exclude" if matches_exclude and not is_named_outright else None


def _holds_ids(file: File, pattern: str) -> bool:
    """Says whether a file is taken for token ids: it is named outright, or has one of their extensions."""
    return file.path == pattern or file.path.lower().endswith(token_files.EXTENSIONS)


def _with_settings(file: File, data: PathData) -> File:
    """Returns the file with a version that includes the settings that decide how it is read."""
    settings = f"ids {data.dtype}" if isinstance(data, TokenData) else formats.settings_for(file.path, data)
    return file._replace(version=f"{file.version} {settings}")


def _schema(data: FileData, tokenizer: Tokenizer) -> Schema:
    if isinstance(data, TextData):
        return TextField(data.field)
    if isinstance(data, PreferenceData):
        return Preferences(data, template_of(tokenizer), tokenizer)
    return Conversations(data.fields, template_of(tokenizer))


def _stdlib_source() -> TextSource:
    pattern = f"{glob.escape(sysconfig.get_path('stdlib'))}/*.py"
    listing = (pattern, files.digest(files.expand(pattern)))
    return TextSource("Python's standard library", list(_stdlib_files()), listings=(listing,))


def _stdlib_files() -> Iterator[File]:
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - _NOT_STDLIB)
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("_sysconfigdata"):
                yield files.local_file(Path(folder, name))


def _read_python(path: str) -> Iterator[Piece]:
    with tokenize.open(path) as source:
        return of_format("text", of_document([source.read()]))


def _dataset(name: str, data: HubData) -> File:
    """Returns a dataset as a file. One on the hub is taken to stay as it is until `data.revision` changes."""
    if not data.revision:
        hub.refuse_local_path(name, way_out="set data.revision=main")
    local_files = files.expand(name) if Path(name).is_dir() else []
    version = f"{data.subset} {data.split} {data.revision} {data.field} {local_files}"
    if data.skip_bad_records:
        version += " skips"
    return File(name, size=0, version=version)


def _read_dataset(name: str, data: HubData) -> Iterator[Piece]:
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
