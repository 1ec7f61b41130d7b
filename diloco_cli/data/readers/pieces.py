"""What every reader yields: documents, cut into pieces so that one of any length takes little memory."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from diloco_cli.data.tokenizer import Ids

# Tokenizers slow down on long text, and take a hundred bytes for each character of it.
PIECE_CHARACTERS = 2**11
MAX_PIECE_CHARACTERS = 2**14

# Places that no token reaches across, surest first.
_SEAMS = [re.compile(pattern) for pattern in (r"\n(?<=\w\n)", r"\s(?<=\w\s)", r"\s(?<=\S\s)")]


class Piece(NamedTuple):
    text: str = ""  # empty for a document that has none, so that it can be counted
    starts_document: bool = False
    ends_document: bool = False
    ids: Ids | None = None  # in place of text, from a file that is tokenized already
    trained: tuple[tuple[int, int], ...] = ()  # of a conversation: the spans of its text that the loss is on
    is_bad_record: bool = False
    warning: str = ""
    is_misread: bool = False  # the first such piece of a file has the reason as its warning
    format: str = ""  # on the first piece of a file


def of_document(blocks: Iterable[str]) -> Iterator[Piece]:
    """Where it is cut depends on the text alone, and not on how it arrives."""
    rest = ""
    is_first = True
    for block in blocks:
        rest = rest + block
        start = 0
        while len(rest) - start > MAX_PIECE_CHARACTERS:
            seams = (each.search(rest, start + PIECE_CHARACTERS, start + MAX_PIECE_CHARACTERS) for each in _SEAMS)
            end = next((seam.start() for seam in seams if seam), start + MAX_PIECE_CHARACTERS)
            yield Piece(rest[start:end], is_first)
            start = end
            is_first = False
        rest = rest[start:]
    yield Piece(rest, is_first, ends_document=True)


def of_format(name: str, pieces: Iterator[Piece]) -> Iterator[Piece]:
    yield next(pieces, Piece())._replace(format=name)
    yield from pieces
