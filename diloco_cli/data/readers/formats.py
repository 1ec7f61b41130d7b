"""Which format a file has, and the reader for each."""

import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import BinaryIO

from diloco_cli.data.readers import columnar, csv_records, json_records, plain_text, signatures, stretches
from diloco_cli.data.readers.pieces import Piece, of_format
from diloco_cli.data.readers.records import Schema
from diloco_cli.data.readers.stretches import Stretch
from diloco_cli.data.text import Unreadable, compression_of, decoded, decompressed, marked_encoding
from diloco_cli.errors import InputError
from diloco_cli.spec.data import FileData, TextData

# A reader takes the file's name, its text, the settings and the records' schema. It yields pieces.
TEXT_READERS = {"jsonl": json_records.read, "csv": csv_records.read}
BINARY_FORMATS = "parquet", "arrow"

_COMPRESSED = r"\.(gz|gzip|zst|zstd|bz2|xz)"
_NUMBERED = r"[._-](part[._-]?)?(\d+(-of-\d+)?|a[a-z])"  # as `split` and sharded writers name their parts
# For each data.reader_version, the pattern of the file names of each format.
_EXTENSIONS = {
    1: {"jsonl": rf"\.(jsonl?|ndjson)({_COMPRESSED})?$", "parquet": rf"\.parquet({_COMPRESSED})?$"},
    2: {
        kind: rf"\.({extensions})({_COMPRESSED}|{_NUMBERED})*$"
        for kind, extensions in {
            "jsonl": "jsonl?|ndjson|jsonlines",
            "csv": "csv|tsv",
            "parquet": "parquet",
            "arrow": "arrows?|feather",
        }.items()
    },
}
_FIRST_BYTES = {"parquet": rb"PAR1\x15", "arrow": rb"ARROW1\0\0|\xff\xff\xff\xff"}
_ENCODING_REMEDY = "Name the files' encoding with data.encoding."


def pieces(stretch: Stretch, data: FileData, schema: Schema) -> Iterator[Piece]:
    """Opens the stretch's file, finds its format, and yields the pieces of the documents that belong to the stretch.

    If the file turns out to be one that can only be read from its start, all of it belongs to its first stretch.
    """
    file = stretch.file
    with file.opened() as stream:
        compression = compression_of(stream.read(16))
        stream.seek(0)
        blocks = decompressed(stream, data.max_expansion)
        try:
            head = next(blocks, b"")
        except Unreadable as error:
            raise InputError(f"{file.path}: {error}.") from None
        if data.reader_version > 1:
            description = signatures.what_else_than_text(file.path, head)
            if description:
                raise InputError(f"{file.path} is {description}")

        kind = format_of(file.path, head, data)
        if compression and kind in BINARY_FORMATS:
            raise InputError(f"{file.path} is {kind} inside {compression}. Decompress it first.")
        if kind == "parquet":
            found = columnar.read_parquet(stretch, stream, data, schema)
        elif not stretch.is_whole and not compression and _can_be_entered(kind, head, data):
            found = _pieces_between_boundaries(stretch, stream, kind, data, schema)
        elif stretch.start:
            return
        elif kind == "arrow":
            found = columnar.read_arrow(file.path, stream, data, schema)
        else:
            text = _text(file.path, itertools.chain([head], blocks), kind, data)
            if kind == "text" and isinstance(data, TextData):
                found = plain_text.read(file.path, text, data)
            else:
                found = TEXT_READERS[kind](file.path, text, data, schema)
        yield from found if stretch.start else of_format(kind, found)


def may_be_cut(path: str, data: FileData) -> bool:
    """Says whether a file, to judge by its name, can be read from the middle."""
    kind = format_of(path, b"", data)
    is_compressed = re.search(rf"{_COMPRESSED}\b", posixpath.basename(path).lower())
    return kind == "parquet" or (kind in ("jsonl", "text") and data.encoding == "utf-8" and not is_compressed)


def boundary_in(path: str, data: FileData) -> re.Pattern[bytes]:
    """Returns the pattern of the places at which a file of JSON Lines or plain text can be cut."""
    if not isinstance(data, TextData) or format_of(path, b"", data) != "text":
        return stretches.LINE_END
    separator = plain_text.separator_of(data)
    return stretches.separator_boundary(separator) if separator else stretches.WORD_END


def _can_be_entered(kind: str, head: bytes, data: FileData) -> bool:
    """Says whether an uncompressed file that begins like this can be read from any of its boundaries on."""
    if marked_encoding(head) not in (None, "utf-8-sig"):
        return False
    beginning = re.sub(r"\r\n?", "\n", head.decode("utf-8-sig", "replace"))
    if kind == "text" and isinstance(data, TextData):
        # A file that looks like another format is read whole, or only its first stretch would count as misread.
        first_piece = next(plain_text.read("", [beginning], data))
        return not first_piece.is_misread
    return kind == "jsonl" and json_records.is_by_lines(beginning)


def _pieces_between_boundaries(
    stretch: Stretch, stream: BinaryIO, kind: str, data: FileData, schema: Schema
) -> Iterator[Piece]:
    file = stretch.file
    places = stretches.between_boundaries(stream, stretch, boundary_in(file.path, data))
    if places is None:
        return iter(())
    text = _text(file.path, stretches.blocks_of(stream, places), kind, data)
    if kind == "text" and isinstance(data, TextData):
        return plain_text.read(file.path, text, data, starts_file=not places.start, ends_file=places.stop == file.size)
    return json_records.read_lines(file.path, text, data, schema)


def _text(name: str, blocks: Iterator[bytes], kind: str, data: FileData) -> Iterator[str]:
    is_lenient = data.skip_bad_records and kind != "text"
    return decoded(name, blocks, data.encoding, _ENCODING_REMEDY, is_lenient)


def format_of(path: str, head: bytes, data: FileData, version: int | None = None) -> str:
    """Returns a file's format: by data.format, or else by its first bytes, or else by its name.

    `version` overrides data.reader_version.
    """
    if data.format != "auto":
        return "jsonl" if data.format == "json" else data.format
    for kind, magic in _FIRST_BYTES.items():
        if re.match(magic, head):
            return kind
    for kind, pattern in _EXTENSIONS[version or data.reader_version].items():
        if re.search(pattern, path.lower()):
            return kind
    return "text" if isinstance(data, TextData) else "jsonl"


def settings_for(path: str, data: FileData) -> str:
    """Returns all the settings that decide a file's text, as a string for the recipe of its tokens.

    Those of reader_version 1 keep their spelling, and later ones appear only if they apply, so old tokens stay cached.
    """
    fields = data.field if isinstance(data, TextData) else repr(data.fields)
    settings = [data.format, fields, data.encoding]

    kind = format_of(path, b"", data)
    if kind != format_of(path, b"", data, version=1):
        settings.append(f"format={kind!r}")
    if kind == "text" and isinstance(data, TextData) and data.separator:
        settings.append(f"separator={data.separator!r}")
    if kind == "csv" and not data.csv_quotes:
        settings.append("no_quotes=True")
    if kind == "csv" and data.csv_quotes == "auto":
        settings.append("checks_quotes=True")
    if data.skip_bad_records:
        settings.append("skips=True")
    return " ".join(settings)
