"""What the formats with records share: finding what a record holds, and what to do about a bad one."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from diloco_cli.data.readers.pieces import Piece, of_document
from diloco_cli.errors import InputError

MAX_RECORD_CHARACTERS = 2**26
_MAX_LISTED_NAMES = 50
_MAX_LISTED_CHARACTERS = 40  # of each name

Record = tuple[str, Any]  # the words that say where it is, and its value or a BadRecord


class BadRecord(Exception):
    """Says what is wrong with one record, of a file whose other records can still be read."""


class Cells(dict[str, str]):
    """A record from a table that has only text in its cells, so that a list has to be JSON inside one."""


class Schema(Protocol):
    """Decides what the records of a file are taken for: texts or conversations."""

    def columns(self, names: Collection[str]) -> list[str]:
        """Returns the names that it reads, or an empty list if one that it needs is missing."""

    def missing(self, names: Iterable[str]) -> str:
        """Returns a sentence that says why records with these fields are of no use."""

    def pieces(self, record: Any) -> Iterable[Piece]:
        """Returns the record's pieces. It raises BadRecord at once, and not while they are iterated."""


class TextField(NamedTuple):
    """The schema that takes one field of each record for a document. Dots in `field` lead into nested objects."""

    field: str

    def columns(self, names: Collection[str]) -> list[str]:
        outermost_field = self.field.partition(".")[0]
        column = matching_name(names, self.field) or matching_name(names, outermost_field)
        return [column] if column else []

    def missing(self, names: Iterable[str]) -> str:
        return f"there is no field {self.field}. Those present: {listed(names)}. Choose one with data.field."

    def pieces(self, record: Any) -> Iterable[Piece]:
        text = record if isinstance(record, str) else self._text_in(record)
        check_text(text)
        return of_document([text if text.strip() else ""])

    def _text_in(self, record: Any) -> str:
        """Returns the text in the record's field. A field with a dot in its own name comes before a nested one."""
        field = self.field
        is_at_top_level = isinstance(record, Mapping) and matching_name(record, field)
        path = [field] if is_at_top_level else field.split(".")
        value = record
        for wanted in path:
            if not isinstance(value, Mapping):
                raise BadRecord(f"data.field={field} needs an object, but this is {kind_of(value)}.")
            name = matching_name(value, wanted)
            if name is None:
                raise BadRecord(self.missing(value))
            value = value[name]
        if not isinstance(value, str | None):
            raise BadRecord(f"the field {field} holds {kind_of(value)}, not text. Choose one with data.field.")
        return value or ""


def of_records(records: Iterable[Record], schema: Schema, skips_bad: bool) -> Iterator[Piece]:
    """Yields the pieces of each record. A bad record is an error, or with `skips_bad` a piece with a warning."""
    for place, record in records:
        try:
            if isinstance(record, BadRecord):
                raise record
            pieces = schema.pieces(record)
        except BadRecord as error:
            if not skips_bad:
                raise InputError(f"{place}: {error} With data.skip_bad_records=true, it is skipped.") from None
            pieces = [Piece(is_bad_record=True, warning=f"Skipped {place}: {error}")]
        yield from pieces


def matching_name(names: Collection[str], wanted: str) -> str | None:
    """Returns `wanted` if it is among the names, or else the only name that differs in case and surrounding spaces."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().casefold() == wanted.casefold()]
    return alike[0] if len(alike) == 1 else None


def listed(names: Iterable[str]) -> str:
    """Lists the names for a message, shortened and with unprintable characters escaped."""
    shown = [name[:_MAX_LISTED_CHARACTERS] for name in itertools.islice(names, _MAX_LISTED_NAMES)]
    escaped = [repr(name)[1:-1] for name in shown]  # without repr's quotation marks
    return ", ".join(escaped) or "none"


def too_long() -> str:
    """Returns the message for a record that is too long."""
    return f"the record has over {MAX_RECORD_CHARACTERS:,} characters. Split it, or use a text file."


def lines(name: str, blocks: Iterable[str]) -> Iterator[str]:
    """Yields the text's lines, each ending in a newline.

    Files that were joined with `cat` keep their byte-order marks, which are dropped.
    """
    line_so_far: list[str] = []
    number = 1
    length = 0
    for block in itertools.chain(blocks, ["\n"]):
        *line_ends, unfinished = block.split("\n")
        for line_end in line_ends:
            yield "".join([*line_so_far, line_end, "\n"]).lstrip("\ufeff")
            number += 1
            line_so_far = []
            length = 0
        line_so_far.append(unfinished)
        length += len(unfinished)
        if length > MAX_RECORD_CHARACTERS:
            raise InputError(f"{name}, line {number}: {too_long()}")


def check_text(text: str) -> None:
    """Raises BadRecord if the text is too long, or cannot be encoded as UTF-8."""
    if len(text) > MAX_RECORD_CHARACTERS:
        raise BadRecord(too_long())
    try:
        text.encode()
    except UnicodeEncodeError as error:
        escape = f"\\u{ord(text[error.start]):04x}"
        raise BadRecord(f"{escape} is half of a surrogate pair or an invalid byte, and no character.") from None


def kind_of(value: Any) -> str:
    """Names the type of a value for a message, in the terms of JSON."""
    kinds = {
        list: "an array",
        dict: "an object",
        str: "a string",
        bytes: "bytes",
        bool: "a boolean",
        type(None): "null",
    }
    return kinds.get(type(value), "a number")
