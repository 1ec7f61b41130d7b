"""What every reader yields: documents, cut into pieces so that one of any length takes little memory."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from diloco_cli.data.tokenizer import Ids

# Tokenizers slow down on long text, and take a hundred bytes for each character of it.
PIECE_CHARACTERS = 2**11
MAX_PIECE_CHARACTERS = 2**14

# Places that no token reaches across, surest first: a newline after a word, any space after a word, and any space
# after another character.
_SEAMS = [re.compile(pattern) for pattern in (r"\n(?<=\w\n)", r"\s(?<=\w\s)", r"\s(?<=\S\s)")]


Span = tuple[int, int]  # of characters


class Example(NamedTuple):
    """One text of a conversation, and the spans of it that the loss is on."""

    text: str
    trained: tuple[Span, ...]


class Piece(NamedTuple):
    """A stretch of one document, or a note about the file that it comes from."""

    text: str = ""  # empty for a document that has none, so that it can be counted
    starts_document: bool = False
    ends_document: bool = False
    ids: Ids | None = None  # in place of text, from a file that is tokenized already
    examples: tuple[Example, ...] = ()  # of a conversation, whose text is all of theirs
    is_pair: bool = False  # its two examples are a chosen and a rejected side, which have to stay together
    is_unwanted: bool = False  # a record that says that it is not to be trained on
    is_bad_record: bool = False
    warning: str = ""
    is_misread: bool = False  # the first such piece of a file has the reason as its warning
    format: str = ""  # on the first piece of a file


def of_document(blocks: Iterable[str]) -> Iterator[Piece]:
    """Cuts one document into pieces. Where it is cut depends on the text alone, and not on the sizes of the blocks."""
    rest = ""
    is_first = True
    for block in blocks:
        rest += block
        start = 0
        while len(rest) - start > MAX_PIECE_CHARACTERS:
            end = _end_of_piece(rest, start)
            yield Piece(rest[start:end], starts_document=is_first)
            start = end
            is_first = False
        rest = rest[start:]
    yield Piece(rest, starts_document=is_first, ends_document=True)


def _end_of_piece(text: str, start: int) -> int:
    """Returns where the piece that begins at `start` ends: at the surest seam, or else at its greatest length."""
    for pattern in _SEAMS:
        seam = pattern.search(text, start + PIECE_CHARACTERS, start + MAX_PIECE_CHARACTERS)
        if seam:
            return seam.start()
    return start + MAX_PIECE_CHARACTERS


def of_format(name: str, pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Yields a file's pieces, with the name of its format on the first. A file with none gets an empty one."""
    yield next(pieces, Piece())._replace(format=name)
    yield from pieces
