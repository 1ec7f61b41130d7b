"""Reading a stretch of a file, so that several workers can share a large one.

A stretch is given in bytes, and so begins and ends anywhere. Its reader moves both ends on to the next boundary, such
as the end of a line. Neighbours find the same boundary between them, so together they read everything once.
"""

import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from diloco_cli.data.files import File
from diloco_cli.data.text import BLOCK_BYTES, decoded

LINE_END = re.compile(rb"\n")
WORD_END = re.compile(rb"(?<=\w)(?=\s)")  # no token reaches across it


class Stretch(NamedTuple):
    """A range of a file's bytes. By default it is the whole file."""

    file: File
    start: int = 0
    end: int | None = None

    @property
    def size(self) -> int:
        return (self.end or self.file.size) - self.start

    @property
    def is_whole(self) -> bool:
        return self.size == self.file.size


def separator_boundary(separator: str) -> re.Pattern[bytes]:
    """Returns the pattern of those occurrences of a separator that cannot overlap an earlier one."""
    escaped = re.escape(separator.encode())
    return re.compile(rb"(?<![%s])%s" % (escaped, escaped))


def between_boundaries(stream: BinaryIO, stretch: Stretch, boundary: re.Pattern[bytes]) -> range | None:
    """Returns the bytes that belong to the stretch, or None if no boundary is in it, so that an earlier one has all."""
    size = stretch.file.size
    first = _next_match(stream, boundary, stretch.start, stretch.end or size) if stretch.start else range(0)
    if first is None:
        return None
    last = _next_match(stream, boundary, stretch.end or size, size)
    return range(first.stop, size if last is None else last.start)


def blocks_of(stream: BinaryIO, places: range) -> Iterator[bytes]:
    stream.seek(places.start)
    for start in places[::BLOCK_BYTES]:
        yield stream.read(min(BLOCK_BYTES, places.stop - start))


def with_true_lines(message: str, stretch: Stretch, boundary: re.Pattern[bytes]) -> str:
    """Returns a message about a stretch with its line counted from the start of the file.

    That takes reading all before the stretch, and so is left until a message is going to be shown.
    """
    mention = re.search(rf"{re.escape(stretch.file.path)}, (?:after )?line (\d+)", message)
    if not (mention and stretch.start):
        return message
    with stretch.file.opened() as stream:
        places = between_boundaries(stream, stretch, boundary)
        before = blocks_of(stream, range(places.start if places else 0))
        lines = sum(text.count("\n") for text in decoded(stretch.file.path, before, "utf-8", "", is_lenient=True))
    return f"{message[: mention.start(1)]}{int(mention[1]) + lines}{message[mention.end(1) :]}"


def _next_match(stream: BinaryIO, pattern: re.Pattern[bytes], start: int, end: int) -> range | None:
    """Returns the place of the first match that begins from `start` on and before `end`. `start` is above zero."""
    for place in range(start, end, BLOCK_BYTES):
        stream.seek(place - 1)  # the pattern may look back by one byte
        length = min(BLOCK_BYTES, end - place)
        match = pattern.search(stream.read(1 + length + len(pattern.pattern)), 1)
        if match and match.start() <= length:
            return range(place - 1 + match.start(), place - 1 + match.end())
    return None
