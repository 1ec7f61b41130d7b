"""The documents in a file: plain text, JSON Lines or Parquet. Each is read as a stream of pieces."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

from diloco_cli.data.files import File
from diloco_cli.data.text import Unreadable, check_expansion, decoded, decompressed
from diloco_cli.errors import InputError
from diloco_cli.spec.data import TextData

# Tokenizers slow down on long text, and take a hundred bytes for each character of it.
PIECE_CHARACTERS = 2**11
MAX_PIECE_CHARACTERS = 2**14
MAX_RECORD_CHARACTERS = 2**26
MAX_NESTING = 500

_PARQUET_ROWS = 256
_SUFFIX = re.compile(r"\.(\w+)(\.(gz|gzip|zst|zstd|bz2|xz))?$")
_FORMATS = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "parquet": "parquet"}
# Places that no token reaches across, surest first.
_SEAMS = [re.compile(pattern) for pattern in (r"\n(?<=\w\n)", r"\s(?<=\w\s)", r"\s(?<=\S\s)")]
_ENCODING_REMEDY = "Name the files' encoding with data.encoding."
_DECODER = json.JSONDecoder(strict=False)


class Piece(NamedTuple):
    text: str  # empty for a document that has none, so that it can be counted
    starts_document: bool


def pieces(file: File, settings: TextData) -> Iterator[Piece]:
    suffix = _SUFFIX.search(file.path.lower())
    kind = _FORMATS.get(suffix[1] if suffix else "", "text") if settings.format == "auto" else settings.format
    with file.opened() as stream:
        is_parquet = kind == "parquet" or (settings.format == "auto" and stream.read(5) == b"PAR1\x15")
        stream.seek(0)
        text = decoded(file.path, decompressed(stream, settings.max_expansion), settings.encoding, _ENCODING_REMEDY)
        if is_parquet:
            yield from of_records(_parquet_records(file.path, stream, settings), settings.field)
        elif kind == "jsonl":
            yield from of_records(_json_records(file.path, text), settings.field)
        else:
            yield from of_document(_with_tidy_ends(text))


def of_document(blocks: Iterable[str]) -> Iterator[Piece]:
    """Where it is cut depends on the text alone, and not on how it arrives."""
    rest, is_first = "", True
    for block in blocks:
        rest, start = rest + block, 0
        while len(rest) - start > MAX_PIECE_CHARACTERS:
            seams = (each.search(rest, start + PIECE_CHARACTERS, start + MAX_PIECE_CHARACTERS) for each in _SEAMS)
            end = next((seam.start() for seam in seams if seam), start + MAX_PIECE_CHARACTERS)
            yield Piece(rest[start:end], is_first)
            start, is_first = end, False
        rest = rest[start:]
    yield Piece(rest, is_first)


def of_records(records: Iterable[tuple[str, Any]], field: str) -> Iterator[Piece]:
    """Each record comes with the words that say where it is."""
    for place, record in records:
        text = _text_of(place, record, field)
        if len(text) > MAX_RECORD_CHARACTERS:
            raise _too_long(place)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            escape = f"\\u{ord(text[error.start]):04x}"
            raise InputError(f"{place}: {escape} is half of a surrogate pair, and no character.") from None
        yield from of_document([text if text.strip() else ""])


def _text_of(place: str, record: Any, field: str) -> str:
    value = record
    for name in [field] if isinstance(record, Mapping) and field in record else field.split("."):
        if not isinstance(value, Mapping):
            raise InputError(f"{place}: data.field={field} needs an object, but this is {_kind_of(value)}.")
        if name not in value:
            raise _no_field(place, field, value)
        value = value[name]
    if not isinstance(value, str | None):
        raise InputError(f"{place}: the field {field} holds {_kind_of(value)}, not text. Choose one with data.field.")
    return value or ""


def _with_tidy_ends(blocks: Iterable[str]) -> Iterator[str]:
    """No blank lines at either end and one final newline, since editors differ about those."""
    blank, has_begun = "", False
    for block in blocks:
        if body := block.rstrip():
            text = blank + body
            yield text if has_begun else text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]
            blank, has_begun = "", True
        blank += block[len(body) :]
        if len(blank) > MAX_RECORD_CHARACTERS:
            yield blank
            blank = ""
    yield "\n" if has_begun else ""


def _lines(name: str, blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    parts: list[str] = []
    number, length = 1, 0
    for block in itertools.chain(blocks, ["\n"]):
        *whole, unfinished = block.split("\n")
        for line in whole:
            yield number, "".join([*parts, line])
            number, parts, length = number + 1, [], 0
        parts.append(unfinished)
        if (length := length + len(unfinished)) > MAX_RECORD_CHARACTERS:
            raise _too_long(f"{name}, line {number}")


def _json_records(name: str, blocks: Iterable[str]) -> Iterator[tuple[str, Any]]:
    for number, line in _lines(name, blocks):
        # Files that were joined with `cat` keep their byte-order marks.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        place = f"{name}, line {number}"
        try:
            record = _DECODER.decode(line)
            is_too_deep = line.count("[") + line.count("{") > MAX_NESTING and _depth(record) > MAX_NESTING
        except RecursionError:
            is_too_deep = True
        except ValueError as error:
            cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            hint = " JSON Lines has one whole object on each line." if line[0] in "[{" and line[-1] in "[{," else ""
            raise InputError(f"{place}: invalid JSON ({cause}).{hint}") from None
        if is_too_deep:
            raise InputError(f"{place}: the JSON is nested more than {MAX_NESTING} deep.")
        yield place, record


def _depth(record: Any) -> int:
    level, depth = [record], 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


def _parquet_records(name: str, stream: BinaryIO, settings: TextData) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    row, produced, size = 0, 0, stream.seek(0, 2)
    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        columns = table.schema_arrow.names
        if (column := settings.field if settings.field in columns else settings.field.split(".")[0]) not in columns:
            raise _no_field(name, settings.field, columns)
        groups = (table.metadata.row_group(index) for index in range(table.num_row_groups))
        check_expansion(sum(group.total_byte_size for group in groups), size, settings.max_expansion)
        for batch in table.iter_batches(_PARQUET_ROWS, columns=[column], use_threads=False):
            check_expansion(produced := produced + batch.nbytes, size, settings.max_expansion)
            for record in batch.to_pylist():
                yield f"{name}, row {(row := row + 1)}", record
    except Unreadable as error:
        raise InputError(f"{name}, after row {row}: {error}.") from None
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{name}, after row {row}: not Parquet, or truncated or damaged ({error}).") from None


def _no_field(place: str, field: str, present: Iterable[str]) -> InputError:
    names = ", ".join(itertools.islice(present, 50)) or "none"
    return InputError(f"{place}: there is no field {field}. Those present: {names}. Choose one with data.field.")


def _too_long(place: str) -> InputError:
    return InputError(
        f"{place}: the record has over {MAX_RECORD_CHARACTERS:,} characters. Split it, or use a text file."
    )


def _kind_of(value: Any) -> str:
    kinds = {
        list: "an array",
        dict: "an object",
        str: "a string",
        bytes: "bytes",
        bool: "a boolean",
        type(None): "null",
    }
    return kinds.get(type(value), "a number")
