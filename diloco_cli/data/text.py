"""From a file's bytes to its text, a block at a time, however it was compressed, encoded and line-ended.

`xopen` takes zstd files that begin with a skippable frame for plain text, and `webencodings` knows no UTF-32.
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
UNCHECKED_BYTES = 32 * 2**20  # of a file that may come out of any compression ratio
_MAX_ZSTD_WINDOW_LOG = 31  # the most that `zstd --long` writes; by default, a reader accepts 27

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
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
    """What is wrong with a file, for the one who knows the line to report."""


def read_text(path: Path) -> str:
    """A small file, whole."""
    try:
        return "".join(decoded(str(path), [path.read_bytes()], "utf-8", "Save it as UTF-8."))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, head)), None)


def decompressed(stream: BinaryIO, max_expansion: float) -> Iterator[bytes]:
    """The file's first bytes say how it is compressed, whatever its name."""
    kind = compression_of(stream.read(16))
    stream.seek(0)
    source = _opened(kind, stream)
    produced = 0
    while True:
        try:
            block = source.read(BLOCK_BYTES)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if kind is None:
                raise
            raise Unreadable(f"the {kind} archive is truncated or damaged ({error})") from None
        if not block:
            return
        produced += len(block)
        if kind:
            check_expansion(produced, stream.tell(), max_expansion)
        yield block


def check_expansion(produced: int, consumed: int, limit: float) -> None:
    if produced > UNCHECKED_BYTES and produced > limit * consumed:
        raise Unreadable(
            f"it expands more than {limit:g} times, which ordinary text does not. If that is intended, raise "
            "data.max_expansion"
        )


def decoded(name: str, blocks: Iterable[bytes], encoding: str, remedy: str, is_lenient: bool = False) -> Iterator[str]:
    """A byte-order mark overrides `encoding`. Every kind of line end becomes a newline.

    If lenient, NULs stay and invalid bytes become lone surrogates, so that only their record is spoiled.
    """
    decoder = None
    line = 1
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for block in _ending_in_nothing(blocks):
            if decoder is None:
                encoding = next((marked for mark, marked in _MARKS if block.startswith(mark)), encoding)
                decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if is_lenient else "strict")
            try:
                text = newlines.decode(decoder.decode(block, final=not block), final=not block)
            except UnicodeError as error:
                is_binary = b"\0" in block and "16" not in encoding and "32" not in encoding
                if not is_binary:
                    line += _lines_before(error, encoding)
                    reason = getattr(error, "reason", error)
                    raise InputError(f"{name}, line {line}: not valid {encoding} ({reason}). {remedy}") from None
                text = "\0"
            if text == "\0" or ("\0" in text and not is_lenient):
                line += text.count("\n", 0, text.index("\0"))
                raise InputError(
                    f"{name}, line {line}: it has a NUL byte, so it is damaged, binary or not {encoding}. {remedy}"
                )
            line += text.count("\n")
            yield text
    except Unreadable as error:
        raise InputError(f"{name}, after line {line}: {error}.") from None


def _ending_in_nothing(blocks: Iterable[bytes]) -> Iterator[bytes]:
    yield from filter(None, blocks)
    yield b""


def _lines_before(error: UnicodeError, encoding: str) -> int:
    if not isinstance(error, UnicodeDecodeError):
        return 0
    return error.object[: error.start].decode(error.encoding if "utf" in encoding else encoding, "replace").count("\n")


def _opened(kind: str | None, stream: BinaryIO) -> Any:
    if kind == "zstd":
        return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: _MAX_ZSTD_WINDOW_LOG})
    openers: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    return openers[kind](stream) if kind else stream
