"""What the formats with records share: finding what a record holds, and what to do about a bad one."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from diloco_cli.data.readers.pieces import Piece, of_document
from diloco_cli.errors import InputError

MAX_RECORD_CHARACTERS = 2**26

Record = tuple[str, Any]  # the words that say where it is, and its value or a BadRecord


class BadRecord(Exception):
    """What is wrong with one record, of a file whose other records can still be read."""


class Schema(Protocol):
    """What the records of a file are taken for: texts or conversations."""

    def columns(self, names: Collection[str]) -> list[str]:
        """Those that it reads. None, if one that it needs is missing."""

    def missing(self, names: Iterable[str]) -> str:
        """Why records with these fields are of no use."""

    def pieces(self, record: Any) -> Iterable[Piece]:
        """Raises BadRecord at once, and not while it is iterated."""


class TextField(NamedTuple):
    field: str

    def columns(self, names: Collection[str]) -> list[str]:
        column = matching_name(names, self.field) or matching_name(names, self.field.partition(".")[0])
        return [column] if column else []

    def missing(self, names: Iterable[str]) -> str:
        return f"there is no field {self.field}. Those present: {listed(names)}. Choose one with data.field."

    def pieces(self, record: Any) -> Iterable[Piece]:
        text = record if isinstance(record, str) else self._text_in(record)
        check_text(text)
        return of_document([text if text.strip() else ""])

    def _text_in(self, record: Any) -> str:
        field = self.field
        value = record
        for wanted in [field] if isinstance(record, Mapping) and matching_name(record, field) else field.split("."):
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
    """The name itself, or the only one that differs from it in letter case and surrounding spaces."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().casefold() == wanted.casefold()]
    return alike[0] if len(alike) == 1 else None


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40])[1:-1] for name in itertools.islice(names, 50)) or "none"


def too_long() -> str:
    return f"the record has over {MAX_RECORD_CHARACTERS:,} characters. Split it, or use a text file."


def lines(name: str, blocks: Iterable[str]) -> Iterator[str]:
    """Each ends in a newline. Files that were joined with `cat` keep their byte-order marks, which are dropped."""
    parts: list[str] = []
    number = 1
    length = 0
    for block in itertools.chain(blocks, ["\n"]):
        *whole, unfinished = block.split("\n")
        for line in whole:
            yield "".join([*parts, line, "\n"]).lstrip("\ufeff")
            number = number + 1
            parts = []
            length = 0
        parts.append(unfinished)
        length = length + len(unfinished)
        if length > MAX_RECORD_CHARACTERS:
            raise InputError(f"{name}, line {number}: {too_long()}")


def check_text(text: str) -> None:
    if len(text) > MAX_RECORD_CHARACTERS:
        raise BadRecord(too_long())
    try:
        text.encode()
    except UnicodeEncodeError as error:
        escape = f"\\u{ord(text[error.start]):04x}"
        raise BadRecord(f"{escape} is half of a surrogate pair or an invalid byte, and no character.") from None


def kind_of(value: Any) -> str:
    kinds = {
        list: "an array",
        dict: "an object",
        str: "a string",
        bytes: "bytes",
        bool: "a boolean",
        type(None): "null",
    }
    return kinds.get(type(value), "a number")
