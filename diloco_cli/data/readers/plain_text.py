"""A text file is one document, or several with `data.separator` between them."""

import csv
import itertools
import operator
import re
from collections.abc import Iterable, Iterator

from diloco_cli.data.readers import records
from diloco_cli.data.readers.pieces import Piece, of_document
from diloco_cli.spec.data import TextData

_USUAL_SEPARATOR = re.compile(r"<\|(endoftext|end_of_text)\|>")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_COLUMN_NAME = re.compile(r'"?\w([\w .-]{0,38}\w)?"?')
_TABLE_LINES = 20
_OR_TEXT = "or data.format=text if it is text."


def read(name: str, blocks: Iterable[str], data: TextData) -> Iterator[Piece]:
    doubt = ""
    for number, piece in enumerate(_pieces(blocks, data)):
        if not doubt:
            doubt = _doubt(piece.text, data, starts_file=number == 0)
            if doubt:
                piece = piece._replace(warning=f"{name} is read as plain text, but {doubt}")
        yield piece._replace(is_misread=True) if doubt else piece


def _pieces(blocks: Iterable[str], data: TextData) -> Iterator[Piece]:
    if not data.separator:
        yield from of_document(with_tidy_ends(blocks, last="\n"))
        return
    separator = data.separator.replace(r"\n", "\n").replace(r"\t", "\t")
    for _, parts in itertools.groupby(_numbered_parts(blocks, separator), operator.itemgetter(0)):
        yield from of_document(with_tidy_ends((text for _, text in parts), last=""))


def with_tidy_ends(blocks: Iterable[str], last: str) -> Iterator[str]:
    """No blank lines at either end, and then `last`, since editors differ about those."""
    blank = ""
    has_begun = False
    for block in blocks:
        body = block.rstrip()
        if body:
            text = blank + body
            yield text if has_begun else text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]
            blank = ""
            has_begun = True
        blank += block[len(body) :]
        if len(blank) > records.MAX_RECORD_CHARACTERS:
            yield blank
            blank = ""
    yield last if has_begun else ""


def _numbered_parts(blocks: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """Text, with the number of its document. The end of a block waits, since a separator may begin in it."""
    number = 0
    rest = ""
    for block in blocks:
        *whole, rest = (rest + block).split(separator)
        yield from enumerate(whole, number)
        number = number + len(whole)
        certain = max(0, len(rest) - len(separator))
        yield number, rest[:certain]
        rest = rest[certain:]
    yield number, rest


def _doubt(text: str, data: TextData, starts_file: bool) -> str:
    """Returns why the file may not be plain text. With data.format=text, the user has said that it is."""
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
    for delimiter in ",;\t|":
        names = [cell.strip('" ') for cell in header.split(delimiter)]
        if len(names) < 2:
            continue
        if records.matching_name(names, field):
            return True
        # Prose has a space after a comma, and code has nothing after a semicolon. pandas leaves its index unnamed.
        columns = header.removeprefix(delimiter).split(delimiter)
        is_header = len(columns) > 1 and all(_COLUMN_NAME.fullmatch(column) for column in columns)
        widths = [len(cells) for cells in csv.reader(filter(None, rows), delimiter=delimiter)]
        if is_header and widths.count(len(names)) >= max(2, len(widths) - 1):  # the last row may go on
            return True
    return False
