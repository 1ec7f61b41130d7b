"""Which format a file has, and the reader for each."""

import itertools
import re
from collections.abc import Iterator

from diloco_cli.data.files import File
from diloco_cli.data.readers import columnar, csv_records, json_records, plain_text, signatures
from diloco_cli.data.readers.pieces import Piece, of_format
from diloco_cli.data.readers.records import Schema
from diloco_cli.data.text import Unreadable, compression_of, decoded, decompressed
from diloco_cli.errors import InputError
from diloco_cli.spec.data import FileData, TextData

# A reader takes the file's name, its text or the open file, the settings and the records' schema. It yields pieces.
TEXT_READERS = {"jsonl": json_records.read, "csv": csv_records.read}
BINARY_READERS = {"parquet": columnar.read_parquet, "arrow": columnar.read_arrow}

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


def pieces(file: File, data: FileData, schema: Schema) -> Iterator[Piece]:
    """Opens the file, finds its format, and yields the pieces of its documents."""
    with file.opened() as stream:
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
        if kind in BINARY_READERS:
            stream.seek(0)
            compression = compression_of(stream.read(16))
            if compression:
                raise InputError(f"{file.path} is {kind} inside {compression}. Decompress it first.")
            yield from of_format(kind, BINARY_READERS[kind](file.path, stream, data, schema))
            return

        is_lenient = data.skip_bad_records and kind != "text"
        text = decoded(file.path, itertools.chain([head], blocks), data.encoding, _ENCODING_REMEDY, is_lenient)
        if kind == "text" and isinstance(data, TextData):
            yield from of_format(kind, plain_text.read(file.path, text, data))
        else:
            yield from of_format(kind, TEXT_READERS[kind](file.path, text, data, schema))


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
