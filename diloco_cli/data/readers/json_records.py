"""JSON Lines, and JSON whose records are in an array or span several lines. Neither is held in memory whole."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from diloco_cli.data.readers import records
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.readers.records import BadRecord, Record, Schema
from diloco_cli.errors import InputError
from diloco_cli.spec.data import FileData

MAX_NESTING = 500

_DECODER = json.JSONDecoder(strict=False)
_NOT_BY_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")
_SPACE = re.compile(r"[\s\ufeff]*")
_TOO_DEEP = f"the JSON is nested more than {MAX_NESTING} deep."
_LONGEST_LITERAL = 12  # such as -Infinity, or two \u escapes: an error this near the end may be one that is cut off


def read(name: str, blocks: Iterator[str], data: FileData, schema: Schema) -> Iterator[Piece]:
    first = next(blocks, "")
    parse = _values if _NOT_BY_LINES.match(first) else _lines
    return records.of_records(parse(name, itertools.chain([first], blocks)), schema, data.skip_bad_records)


def _lines(name: str, blocks: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(map(str.strip, records.lines(name, blocks)), 1):
        if line:
            try:
                record = _unless_too_deep(_DECODER.decode(line), line)
            except RecursionError:
                record = BadRecord(_TOO_DEEP)
            except ValueError as error:
                cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                record = BadRecord(f"invalid JSON ({cause}). JSON Lines has one whole object on each line.")
            yield f"{name}, line {number}", record


def _values(name: str, blocks: Iterator[str]) -> Iterator[Record]:
    """Values that follow each other. One that is an array gives its elements."""
    cursor = _JsonCursor(name, blocks)
    arrays = 0
    while cursor.next_character():
        if not cursor.takes("["):
            yield cursor.value()
            continue
        arrays = arrays + 1
        if arrays > 1 and cursor.next_character() == '"':
            raise InputError(f"{cursor.place}: its records are arrays, which have no fields. Save them as objects.")
        while not cursor.takes("]"):
            yield cursor.value()
            if not cursor.takes(",") and cursor.next_character() != "]":
                raise InputError(f"{cursor.place}: invalid JSON (expected , or ] after a record). It may be truncated.")


class _JsonCursor:
    """The standard library's decoder, over as much of the file as one value needs."""

    def __init__(self, name: str, blocks: Iterator[str]) -> None:
        self._name = name
        self._blocks = blocks
        self._text = ""
        self._at = 0
        self._line = 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def next_character(self) -> str:
        """After any space. Empty at the end of the file."""
        while True:
            match = _SPACE.match(self._text, self._at)
            self._advance(match.end() if match else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def takes(self, character: str) -> bool:
        is_next = self.next_character() == character
        self._at += is_next
        return is_next

    def value(self) -> Record:
        self.next_character()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise InputError(f"{self.place}: {_TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or len(self._text) - error.pos <= _LONGEST_LITERAL
                line = self._line + self._text.count("\n", self._at, error.pos)
                if not (may_go_on and self._read_more()):
                    raise InputError(f"{self._name}, line {line}: invalid JSON ({error.msg}).") from None
            except ValueError as error:
                raise InputError(f"{self.place}: invalid JSON ({error}).") from None
            else:
                record = self.place, _unless_too_deep(value, self._text[self._at : end])
                self._advance(end)
                return record

    def _advance(self, end: int) -> None:
        self._line = self._line + self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """Doubles what is left, so that a long value is parsed only a few times."""
        parts = [self._text[self._at :]]
        added = 0
        if len(parts[0]) > records.MAX_RECORD_CHARACTERS:
            raise InputError(f"{self.place}: {records.too_long()}")
        for block in self._blocks:
            parts.append(block)
            added = added + len(block)
            if added > len(parts[0]):
                break
        self._text = "".join(parts)
        self._at = 0
        return added > 0


def _unless_too_deep(record: Any, spelling: str) -> Any:
    level = [record] if spelling.count("[") + spelling.count("{") > MAX_NESTING else []
    depth = 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return BadRecord(_TOO_DEEP) if depth > MAX_NESTING else record
