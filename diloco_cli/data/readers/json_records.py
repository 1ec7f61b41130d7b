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
    """Returns the pieces of a JSON file's records."""
    return records.of_records(records_in(name, blocks), schema, data.skip_bad_records)


def records_in(name: str, blocks: Iterator[str]) -> Iterator[Record]:
    """Returns the records of a JSON file. Its beginning shows whether it has one on each line."""
    first = next(blocks, "")
    parse = _records_by_line if is_by_lines(first) else _records_by_value
    return parse(name, itertools.chain([first], blocks))


def read_lines(name: str, blocks: Iterator[str], data: FileData, schema: Schema) -> Iterator[Piece]:
    """Returns the pieces of text that is known to have one record on each line."""
    return records.of_records(_records_by_line(name, blocks), schema, data.skip_bad_records)


def is_by_lines(beginning: str) -> bool:
    return not _NOT_BY_LINES.match(beginning)


def _records_by_line(name: str, blocks: Iterable[str]) -> Iterator[Record]:
    """Yields the record on each line that is not blank. A line that is not JSON becomes a BadRecord."""
    for number, line in enumerate(map(str.strip, records.lines(name, blocks)), 1):
        if not line:
            continue
        try:
            record = _unless_too_deep(_DECODER.decode(line), line)
        except RecursionError:
            record = BadRecord(_TOO_DEEP)
        except ValueError as error:
            cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            record = BadRecord(f"invalid JSON ({cause}). JSON Lines has one whole object on each line.")
        yield f"{name}, line {number}", record


def _records_by_value(name: str, blocks: Iterator[str]) -> Iterator[Record]:
    """Yields the JSON values that follow each other in the file. An array gives its elements in its place."""
    cursor = _JsonCursor(name, blocks)
    arrays = 0
    while cursor.next_character():
        if not cursor.skip_if_next("["):
            yield cursor.value()
            continue
        arrays += 1
        if arrays > 1 and cursor.next_character() == '"':
            raise InputError(f"{cursor.place}: its records are arrays, which have no fields. Save them as objects.")
        while not cursor.skip_if_next("]"):
            yield cursor.value()
            if not cursor.skip_if_next(",") and cursor.next_character() != "]":
                raise InputError(f"{cursor.place}: invalid JSON (expected , or ] after a record). It may be truncated.")


class _JsonCursor:
    """A place in a JSON file. It runs the standard library's decoder over as much text as one value needs."""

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
        """Skips any space, and returns the next character without consuming it, or "" at the end of the file."""
        while True:
            match = _SPACE.match(self._text, self._at)
            self._advance(match.end() if match else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip_if_next(self, character: str) -> bool:
        """Consumes the character if it comes next, and says whether it did."""
        is_next = self.next_character() == character
        if is_next:
            self._at += 1
        return is_next

    def value(self) -> Record:
        """Consumes the next value, reading more of the file until it is complete, and returns it as a record."""
        self.next_character()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise InputError(f"{self.place}: {_TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                may_be_cut_off = error.msg.startswith("Unterminated") or len(self._text) - error.pos <= _LONGEST_LITERAL
                line = self._line + self._text.count("\n", self._at, error.pos)
                if not (may_be_cut_off and self._read_more()):
                    raise InputError(f"{self._name}, line {line}: invalid JSON ({error.msg}).") from None
            except ValueError as error:
                raise InputError(f"{self.place}: invalid JSON ({error}).") from None
            else:
                record = self.place, _unless_too_deep(value, self._text[self._at : end])
                self._advance(end)
                return record

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """Reads more text, and says whether there was any.

        It doubles the text that is not yet consumed, so that a long value is parsed only a few times.
        """
        unconsumed = self._text[self._at :]
        if len(unconsumed) > records.MAX_RECORD_CHARACTERS:
            raise InputError(f"{self.place}: {records.too_long()}")
        texts = [unconsumed]
        added = 0
        for block in self._blocks:
            texts.append(block)
            added += len(block)
            if added > len(unconsumed):
                break
        self._text = "".join(texts)
        self._at = 0
        return added > 0


def _unless_too_deep(record: Any, spelling: str) -> Any:
    """Returns the record, or a BadRecord if it is nested too deeply. `spelling` is its JSON text."""
    may_be_too_deep = spelling.count("[") + spelling.count("{") > MAX_NESTING
    if may_be_too_deep and _depth(record) > MAX_NESTING:
        return BadRecord(_TOO_DEEP)
    return record


def _depth(record: Any) -> int:
    """Returns how deeply arrays and objects are nested. It goes level by level, so that no recursion can overflow."""
    depth = 0
    level = [record]
    while containers := [value for value in level if isinstance(value, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth
