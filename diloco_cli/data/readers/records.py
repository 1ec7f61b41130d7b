"""What the formats with records share: finding a record's text, and what to do about a bad one."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from diloco_cli.data.readers.pieces import Piece, of_document
from diloco_cli.errors import InputError
from diloco_cli.spec.data import HubData, TextData

MAX_RECORD_CHARACTERS = 2**26

Record = tuple[str, Any]  # the words that say where it is, and its value or a BadRecord


class BadRecord(Exception):
    """What is wrong with one record, of a file whose other records can still be read."""


def of_records(records: Iterable[Record], data: TextData | HubData) -> Iterator[Piece]:
    for place, record in records:
        try:
            text = _text_of(record, data.field)
        except BadRecord as error:
            if not data.skip_bad_records:
                raise InputError(f"{place}: {error} With data.skip_bad_records=true, it is skipped.") from None
            yield Piece(is_bad_record=True, warning=f"Skipped {place}: {error}")
        else:
            yield from of_document([text if text.strip() else ""])


def matching_name(names: Collection[str], wanted: str) -> str | None:
    """The name itself, or the only one that differs from it in letter case and surrounding spaces."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().casefold() == wanted.casefold()]
    return alike[0] if len(alike) == 1 else None


def no_field(field: str, present: Iterable[str]) -> str:
    names = ", ".join(repr(name[:40])[1:-1] for name in itertools.islice(present, 50)) or "none"
    return f"there is no field {field}. Those present: {names}. Choose one with data.field."


def too_long() -> str:
    return f"the record has over {MAX_RECORD_CHARACTERS:,} characters. Split it, or use a text file."


def lines(name: str, blocks: Iterable[str]) -> Iterator[str]:
    """Each ends in a newline. Files that were joined with `cat` keep their byte-order marks, which are dropped."""
    parts: list[str] = []
    number, length = 1, 0
    for block in itertools.chain(blocks, ["\n"]):
        *whole, unfinished = block.split("\n")
        for line in whole:
            yield "".join([*parts, line, "\n"]).lstrip("\ufeff")
            number, parts, length = number + 1, [], 0
        parts.append(unfinished)
        if (length := length + len(unfinished)) > MAX_RECORD_CHARACTERS:
            raise InputError(f"{name}, line {number}: {too_long()}")


def _text_of(record: Any, field: str) -> str:
    if isinstance(record, BadRecord):
        raise record
    text = record if isinstance(record, str) else _field_of(record, field)
    if len(text) > MAX_RECORD_CHARACTERS:
        raise BadRecord(too_long())
    try:
        text.encode()
    except UnicodeEncodeError as error:
        escape = f"\\u{ord(text[error.start]):04x}"
        raise BadRecord(f"{escape} is half of a surrogate pair or an invalid byte, and no character.") from None
    return text


def _field_of(record: Any, field: str) -> str:
    value = record
    for wanted in [field] if isinstance(record, Mapping) and field in record else field.split("."):
        if not isinstance(value, Mapping):
            raise BadRecord(f"data.field={field} needs an object, but this is {_kind_of(value)}.")
        if (name := matching_name(value, wanted)) is None:
            raise BadRecord(no_field(field, value))
        value = value[name]
    if not isinstance(value, str | None):
        raise BadRecord(f"the field {field} holds {_kind_of(value)}, not text. Choose one with data.field.")
    return value or ""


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
