"""A text file is one document, or several with `data.separator` between them."""

import itertools
import operator
import re
from collections.abc import Iterable, Iterator

from diloco_cli.data.readers import records
from diloco_cli.data.readers.pieces import Piece, of_document
from diloco_cli.spec.data import TextData

_USUAL_SEPARATOR = re.compile(r"<\|(endoftext|end_of_text)\|>")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')


def read(name: str, blocks: Iterable[str], data: TextData) -> Iterator[Piece]:
    if data.separator:
        separator = data.separator.replace(r"\n", "\n").replace(r"\t", "\t")
        for _, parts in itertools.groupby(_numbered_parts(blocks, separator), operator.itemgetter(0)):
            yield from of_document(with_tidy_ends((text for _, text in parts), last=""))
        return
    doubt = ""
    for piece in of_document(with_tidy_ends(blocks, last="\n")):
        if not doubt and (doubt := _doubt(piece, data)):
            piece = piece._replace(warning=f"{name} is read as one plain document, but {doubt}")
        yield piece


def with_tidy_ends(blocks: Iterable[str], last: str) -> Iterator[str]:
    """No blank lines at either end, and then `last`, since editors differ about those."""
    blank, has_begun = "", False
    for block in blocks:
        if body := block.rstrip():
            text = blank + body
            yield text if has_begun else text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]
            blank, has_begun = "", True
        blank += block[len(body) :]
        if len(blank) > records.MAX_RECORD_CHARACTERS:
            yield blank
            blank = ""
    yield last if has_begun else ""


def _numbered_parts(blocks: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """Text, with the number of its document. The end of a block waits, since a separator may begin in it."""
    number, rest = 0, ""
    for block in blocks:
        *whole, rest = (rest + block).split(separator)
        yield from enumerate(whole, number)
        number, certain = number + len(whole), max(0, len(rest) - len(separator))
        yield number, rest[:certain]
        rest = rest[certain:]
    yield number, rest


def _doubt(piece: Piece, data: TextData) -> str:
    if piece.starts_document and data.format == "auto":
        if _JSON_START.match(piece.text):
            return "it looks like JSON. Set data.format=jsonl to read its records, or data.format=text if it is text."
        cells = [cell.strip('" ') for cell in re.split(r"[,;\t]", piece.text.partition("\n")[0])]
        if len(cells) > 1 and records.matching_name(cells, data.field):
            return "it looks like a table. Set data.format=csv to read its rows, or data.format=text if it is text."
    if not data.parse_special_tokens and (found := _USUAL_SEPARATOR.search(piece.text)):
        return f"it contains {found[0]}. If that divides documents, set 'data.separator={found[0]}'."
    return ""
