"""A text file is one document, or several with `data.separator` between them."""

import csv
import itertools
import operator
import re
from collections.abc import Iterable, Iterator

from diloco_cli.data.readers import records
from diloco_cli.data.readers.csv_records import DELIMITERS
from diloco_cli.data.readers.pieces import Piece, of_document
from diloco_cli.spec.data import TextData

_USUAL_SEPARATOR = re.compile(r"<\|(endoftext|end_of_text)\|>")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_COLUMN_NAME = re.compile(r'"?\w([\w .-]{0,38}\w)?"?')
_TABLE_LINES = 20
_OR_TEXT = "or data.format=text if it is text."


def read(
    name: str, blocks: Iterable[str], data: TextData, starts_file: bool = True, ends_file: bool = True
) -> Iterator[Piece]:
    """Yields a text's pieces. From the first that looks like another format on, they are marked as misread."""
    separator = separator_of(data)
    pieces = _of_documents(blocks, separator) if separator else _of_one_document(blocks, starts_file, ends_file)
    doubt = ""
    for number, piece in enumerate(pieces):
        if not doubt:
            doubt = _doubt(piece.text, data, starts_file=starts_file and number == 0)
            if doubt:
                piece = piece._replace(warning=f"{name} is read as plain text, but {doubt}")
        yield piece._replace(is_misread=True) if doubt else piece


def separator_of(data: TextData) -> str:
    """Returns `data.separator` with its escapes replaced, or "" if it is not set."""
    return (data.separator or "").replace(r"\n", "\n").replace(r"\t", "\t")


def _of_one_document(blocks: Iterable[str], starts_file: bool, ends_file: bool) -> Iterator[Piece]:
    text = with_tidy_ends(blocks, last="\n" if ends_file else "", has_begun=not starts_file)
    for piece in of_document(text):
        yield piece._replace(
            starts_document=piece.starts_document and starts_file, ends_document=piece.ends_document and ends_file
        )


def _of_documents(blocks: Iterable[str], separator: str) -> Iterator[Piece]:
    documents = itertools.groupby(_numbered_parts(blocks, separator), key=operator.itemgetter(0))
    for _, numbered_texts in documents:
        texts = (text for _, text in numbered_texts)
        yield from of_document(with_tidy_ends(texts, last=""))


def with_tidy_ends(blocks: Iterable[str], last: str, has_begun: bool = False) -> Iterator[str]:
    """Yields the text without blank lines at its start, and with `last` in place of any space at its end.

    Editors differ about both. If the text `has_begun` before these blocks, their start stays as it is.
    """
    held_space = ""  # it is passed on only if more text follows
    for block in blocks:
        body = block.rstrip()
        if body:
            text = held_space + body
            yield text if has_begun else _without_leading_blank_lines(text)
            held_space = ""
            has_begun = True
        held_space += block[len(body) :]
        if len(held_space) > records.MAX_RECORD_CHARACTERS:  # too much to hold in memory
            yield held_space
            held_space = ""
    yield last if has_begun else ""


def _without_leading_blank_lines(text: str) -> str:
    """Removes the blank lines at the start, and keeps the indentation of the first line that has text."""
    first_visible = len(text) - len(text.lstrip())
    line_start = text.rfind("\n", 0, first_visible) + 1
    return text[line_start:]


def _numbered_parts(blocks: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """Yields stretches of text, each after the number of its document.

    The end of a block waits for the next block, since a separator may begin in it.
    """
    number = 0
    rest = ""
    for block in blocks:
        *document_ends, rest = (rest + block).split(separator)
        yield from enumerate(document_ends, number)
        number += len(document_ends)
        safe_length = max(0, len(rest) - len(separator))
        yield number, rest[:safe_length]
        rest = rest[safe_length:]
    yield number, rest


def _doubt(text: str, data: TextData, starts_file: bool) -> str:
    """Returns why the file may not be plain text, or "". With data.format=text, the user has said that it is."""
    if data.format != "auto":
        return ""
    if starts_file and _JSON_START.match(text):
        return f"it looks like JSON. Set data.format=jsonl to read its records, {_OR_TEXT}"
    if starts_file and _is_table(text, data.field):
        return f"it looks like a table. Set data.format=csv to read its rows, {_OR_TEXT}"
    separator = _USUAL_SEPARATOR.search(text)
    if separator and not data.parse_special_tokens:
        return f"it contains {separator[0]}. Set 'data.separator={separator[0]}' to divide documents there, {_OR_TEXT}"
    return ""


def _is_table(text: str, field: str) -> bool:
    """Says whether the text begins with a header that names the field, or with any header and rows as wide as that."""
    header, *rows = text.splitlines()[:_TABLE_LINES] or [""]
    for delimiter in DELIMITERS:
        names = [cell.strip('" ') for cell in header.split(delimiter)]
        if len(names) < 2:
            continue
        if records.matching_name(names, field):
            return True

        # Prose has a space after a comma, and code has nothing after a semicolon. pandas leaves its index unnamed.
        columns = header.removeprefix(delimiter).split(delimiter)
        is_header = len(columns) > 1 and all(_COLUMN_NAME.fullmatch(column) for column in columns)
        widths = [len(cells) for cells in csv.reader(filter(None, rows), delimiter=delimiter)]
        rows_needed = max(2, len(widths) - 1)  # the last row may be cut off
        if is_header and widths.count(len(names)) >= rows_needed:
            return True
    return False
