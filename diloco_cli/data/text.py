"""Turns a file's bytes into its text, a block at a time, however it was compressed, encoded and line-ended.

No library does this for us: `xopen` takes zstd files that begin with a skippable frame for plain text, and
`webencodings` knows no UTF-32.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from backports import zstd

from diloco_cli.errors import InputError

BLOCK_BYTES = 2**18
UNCHECKED_BYTES = 32 * 2**20  # a file may expand to this size at any compression ratio
_MAX_ZSTD_WINDOW_LOG = 31  # the most that `zstd --long` writes; by default, a reader accepts 27

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # a frame, or one that is to be skipped
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\0",
}


class Unreadable(Exception):
    """Says what is wrong with a file. The caller that knows the line number catches it, and reports both."""


def read_text(path: Path) -> str:
    """Returns the whole text of a small file."""
    try:
        return "".join(decoded(str(path), [path.read_bytes()], "utf-8", "Save it as UTF-8."))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def compression_of(head: bytes) -> str | None:
    """Returns the name of the compression that a file's first bytes show, or None if they show none."""
    return next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, head)), None)


def decompressed(stream: BinaryIO, max_expansion: float) -> Iterator[bytes]:
    """Yields the file's bytes, decompressed. Its first bytes say how it is compressed, whatever its name."""
    compression = compression_of(stream.read(16))
    stream.seek(0)
    source = _opened(compression, stream)
    produced = 0
    while True:
        try:
            block = source.read(BLOCK_BYTES)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if compression is None:
                raise
            raise Unreadable(f"the {compression} archive is truncated or damaged ({error})") from None
        if not block:
            return
        produced += len(block)
        if compression:
            check_expansion(produced, stream.tell(), max_expansion)
        yield block


def check_expansion(produced: int, consumed: int, limit: float) -> None:
    """Refuses a file that decompresses to more than `limit` times its size, unless the result is small."""
    if produced > UNCHECKED_BYTES and produced > limit * consumed:
        raise Unreadable(
            f"it expands more than {limit:g} times, which ordinary text does not. If that is intended, raise "
            "data.max_expansion"
        )


def decoded(name: str, blocks: Iterable[bytes], encoding: str, remedy: str, is_lenient: bool = False) -> Iterator[str]:
    """Yields the text of each block. A byte-order mark overrides `encoding`. Every kind of line end becomes a newline.

    An error names the file and the line, and ends with `remedy`.
    If lenient, NULs stay and invalid bytes become lone surrogates, so that only their record is spoiled.
    """
    decoder = None
    line = 1
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for block in _ending_with_empty_block(blocks):
            if decoder is None:
                encoding = marked_encoding(block) or encoding
                decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if is_lenient else "strict")

            is_last = not block
            try:
                text = newlines.decode(decoder.decode(block, final=is_last), final=is_last)
            except UnicodeError as error:
                is_wide_encoding = "16" in encoding or "32" in encoding  # in those, ordinary text has NUL bytes
                is_binary = b"\0" in block and not is_wide_encoding
                if not is_binary:
                    line += _lines_before(error, encoding)
                    reason = getattr(error, "reason", error)
                    raise InputError(f"{name}, line {line}: not valid {encoding} ({reason}). {remedy}") from None
                text = "\0"  # so that the block is refused below, even if lenient

            if text == "\0" or ("\0" in text and not is_lenient):
                line += text.count("\n", 0, text.index("\0"))
                raise InputError(
                    f"{name}, line {line}: it has a NUL byte, so it is damaged, binary or not {encoding}. {remedy}"
                )
            line += text.count("\n")
            yield text
    except Unreadable as error:
        raise InputError(f"{name}, after line {line}: {error}.") from None


def marked_encoding(head: bytes) -> str | None:
    """Returns the encoding that the file's byte-order mark names, if it has one."""
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS if head.startswith(mark)), None)


def _ending_with_empty_block(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the blocks that are not empty, and then an empty one to mark the end."""
    yield from filter(None, blocks)
    yield b""


def _lines_before(error: UnicodeError, encoding: str) -> int:
    """Returns how many lines of the block come before the bytes that could not be decoded."""
    if not isinstance(error, UnicodeDecodeError):
        return 0
    valid_bytes = error.object[: error.start]
    codec = error.encoding if "utf" in encoding else encoding
    return valid_bytes.decode(codec, "replace").count("\n")


def _opened(compression: str | None, stream: BinaryIO) -> Any:
    """Returns a file object that decompresses the stream as it is read."""
    if compression == "zstd":
        return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: _MAX_ZSTD_WINDOW_LOG})
    openers: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    return openers[compression](stream) if compression else stream
