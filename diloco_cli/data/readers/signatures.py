"""Files that are known by their first bytes to hold no text that can be read as it is, and the way out for each."""

import codecs
import re

_UNPACK = "Unpack it, and name its folder."
_AS_TOKENS = "Use data=tokens, and name the tokenizer that made them with data.tokenizer."
_EXPORT = "Save it as CSV, JSON Lines or plain text."
_KNOWN = {
    rb"version https://git-lfs\.github\.com/spec/": "a Git LFS pointer, not the file itself. Run `git lfs pull`.",
    rb"/annex/objects/": "a git-annex pointer, not the file itself. Run `git annex get`.",
    rb"PK\x03\x04.{26}(\[Content_Types]|_rels/|docProps/|xl/|word/|mimetype)": f"an office document. {_EXPORT}",
    rb"\xd0\xcf\x11\xe0": f"an office document. {_EXPORT}",
    rb"PK(\x03\x04|\x05\x06)": f"a zip archive. {_UNPACK}",
    rb".{257}ustar(\x0000|  \x00)": f"a tar archive. {_UNPACK}",
    rb"7z\xbc\xaf": f"a 7z archive. {_UNPACK}",
    rb"Rar!\x1a\x07": f"a RAR archive. {_UNPACK}",
    rb"\x04\x22\x4d\x18": "compressed with LZ4. Decompress it, or use gzip, zstd, bzip2 or xz.",
    rb"%PDF-\d": "a PDF. Extract its text first, for example with pdftotext.",
    rb"SQLite format 3\x00": f"a SQLite database. {_EXPORT}",
    rb"\x89HDF\r\n": f"an HDF5 file. {_EXPORT}",
    rb"\x80[\x04\x05]\x95": f"a Python pickle. {_EXPORT}",
    rb"MMIDIDX": "an index of Megatron's token ids. Name the .bin file beside it, with data=tokens.",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a]")


def what_else(head: bytes) -> str | None:
    """Returns what the file is and what to do about it, if its first bytes are those of a known unreadable kind."""
    return next((words for magic, words in _KNOWN.items() if re.match(magic, head, re.DOTALL)), None)


def what_else_than_text(name: str, head: bytes) -> str | None:
    """Does as `what_else`, and also recognises files of token ids, which cannot be read as text."""
    is_npy = head.startswith(b"\x93NUMPY")
    if is_npy or (name.lower().endswith((".bin", ".ds")) and not is_text(head)):
        return what_else(head) or f"binary, and most likely holds token ids. {_AS_TOKENS}"
    return what_else(head)


def is_text(head: bytes) -> bool:
    """Says whether the bytes are UTF-8 without control characters. They may end in the middle of a character."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeError:
        return False
    return not _CONTROL_CHARACTER.search(text)
