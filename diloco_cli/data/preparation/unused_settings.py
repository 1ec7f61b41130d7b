"""Settings that have no effect on the files given. Each shows that the files are not what the user thinks."""

import itertools
from collections.abc import Collection, Iterator, Sequence

from diloco_cli.data import sources
from diloco_cli.data.readers import formats
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.sources import SourcePart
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
    """Those in `keys`, or all that are not at their default. It also refuses paths that match no file."""
    if isinstance(data, PathData):
        found = *sources.sources(data, tokenizer), *sources.eval_sources(data, tokenizer)
        parts = [part for source in found for part in source.parts]
        refuse(_of_text(data, parts, keys) if isinstance(data, FileData) else _of_tokens(data, parts, keys))


def _of_text(data: FileData, parts: Sequence[SourcePart], keys: Collection[str] | None) -> Iterator[str]:
    for key, (default, kinds) in _READ_BY.items():
        value = getattr(data, key, default)
        if value == default or not (keys is None or f"data.{key}" in keys):
            continue
        if key == "csv_quotes" and value:  # it reads what the default reads, and older option files have it
            continue
        setting = f"data.{key}={str(value).lower() if isinstance(value, bool) else value}"
        readers = (part for part in parts if _is_of(kinds, part, data))
        first = next(readers, None)
        if first is None:
            yield (
                f"{setting} has no effect: it applies to {one_of(kinds)} files, and none of the files is read as "
                "one. If their names hide their format, set data.format."
            )
        elif key == "separator" and not any(_is_divided(part.read()) for part in itertools.chain([first], readers)):
            yield f"{setting} has no effect: it is in none of the files."


def _is_of(kinds: Collection[str], part: SourcePart, data: FileData) -> bool:
    """A file is opened only if its name does not tell."""
    by_name = formats.format_of(part.name, b"", data)
    return by_name in kinds or (by_name == "text" and next(part.read()).format in kinds)


def _is_divided(pieces: Iterator[Piece]) -> bool:
    return any(piece.starts_document for piece in itertools.islice(pieces, 1, None))


def _of_tokens(data: TokenData, parts: Sequence[SourcePart], keys: Collection[str] | None) -> Iterator[str]:
    for key, default in {"dtype": "auto", "document_token": None}.items():
        if not parts and (value := getattr(data, key)) != default and (keys is None or f"data.{key}" in keys):
            yield f"data.{key}={value} has no effect on prepared folders. It applies to files of token ids."
