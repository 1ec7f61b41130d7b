"""Settings that have no effect on the files given. Each shows that the files are not what the user thinks."""

import itertools
from collections.abc import Collection, Iterator, Sequence

from diloco_cli.data import sources
from diloco_cli.data.files import File
from diloco_cli.data.readers import formats
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.readers.stretches import Stretch
from diloco_cli.data.sources import Reader
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import refuse
from diloco_cli.spec.data import Data, FileData, PathData, TokenData
from diloco_cli.wording import one_of

_WITH_RECORDS = "jsonl", "csv", "parquet", "arrow"
# Each key's default, and the formats that read it.
_READ_BY: dict[str, tuple[object, Collection[str]]] = {
    "field": ("text", _WITH_RECORDS),
    "skip_bad_records": (False, _WITH_RECORDS),
    "separator": (None, ["text"]),
    "csv_quotes": ("auto", ["csv"]),
    "encoding": ("utf-8", ["text", *formats.TEXT_READERS]),
}


def check_settings(data: Data, tokenizer: Tokenizer, keys: Collection[str] | None = None) -> None:
    """Refuses settings that are not at their default and have no effect, and paths that match no file.

    If `keys` is given, only those settings are checked.
    """
    if not isinstance(data, PathData):
        return
    all_sources = sources.sources(data) + sources.eval_sources(data)
    files = [file for source in all_sources if not source.is_of_folders for file in source.files]
    if isinstance(data, FileData):
        refuse(_unused_for_text(data, files, sources.reader_for(data, tokenizer), keys))
    else:
        refuse(_unused_for_tokens(data, files, keys))


def _is_checked(key: str, keys: Collection[str] | None) -> bool:
    return keys is None or f"data.{key}" in keys


def _unused_for_text(
    data: FileData, files: Sequence[File], read: Reader, keys: Collection[str] | None
) -> Iterator[str]:
    """Yields a problem for each setting that changes how none of the files is read."""
    for key, (default, kinds) in _READ_BY.items():
        value = getattr(data, key, default)
        if value == default or not _is_checked(key, keys):
            continue
        if key == "csv_quotes" and value:  # `true` reads what the default reads, and older option files have it
            continue
        setting = f"data.{key}={str(value).lower() if isinstance(value, bool) else value}"
        affected = (Stretch(file) for file in files if _is_read_as(kinds, file, read, data))
        first = next(affected, None)
        if first is None:
            yield (
                f"{setting} has no effect: it applies to {one_of(kinds)} files, and none of the files is read as "
                "one. If their names hide their format, set data.format."
            )
        elif key == "separator" and not any(_is_divided(read(whole)) for whole in itertools.chain([first], affected)):
            yield f"{setting} has no effect: it is in none of the files."


def _is_read_as(kinds: Collection[str], file: File, read: Reader, data: FileData) -> bool:
    """Says whether the file is read as one of these formats. It is opened only if its name does not tell."""
    format_by_name = formats.format_of(file.path, head=b"", data=data)
    if format_by_name in kinds:
        return True
    return format_by_name == "text" and next(read(Stretch(file))).format in kinds


def _is_divided(pieces: Iterator[Piece]) -> bool:
    """Says whether the pieces make up more than one document."""
    return any(piece.starts_document for piece in itertools.islice(pieces, 1, None))


def _unused_for_tokens(data: TokenData, files: Sequence[File], keys: Collection[str] | None) -> Iterator[str]:
    """Yields a problem for each setting of files of ids, if the paths name only prepared folders."""
    if files:
        return
    for key, default in {"dtype": "auto", "document_token": None}.items():
        value = getattr(data, key)
        if value != default and _is_checked(key, keys):
            yield f"data.{key}={value} has no effect on prepared folders. It applies to files of token ids."
