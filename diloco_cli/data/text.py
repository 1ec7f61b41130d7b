"""Finding and decoding text files."""

import codecs
import glob
import os
import sysconfig
import tokenize
from collections.abc import Iterator, Sequence
from pathlib import Path

from diloco_cli.errors import InputError, collecting

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Not every Python ships these, or they are not the standard library.
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "__pycache__"}


def stdlib_documents() -> Iterator[str]:
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - _NOT_STDLIB)
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("_sysconfigdata"):
                with tokenize.open(Path(folder, name)) as file:
                    yield file.read()


def file_documents(patterns: Sequence[str], encoding: str) -> list[str]:
    """The text of every file that the patterns name, each once. Reports all the bad ones together."""
    found = {pattern: _expand(pattern) for pattern in patterns}
    documents = []
    with collecting() as problems:
        problems += (f"data.paths: {pattern} matches no file." for pattern, paths in found.items() if not paths)
        for path in dict.fromkeys(path for paths in found.values() for path in paths):
            with problems.noting():
                documents.append(read_text(path, encoding, remedy="Name the files' encoding with data.encoding."))
    return documents


def read_text(path: Path, encoding: str, remedy: str) -> str:
    """A byte-order mark overrides `encoding`. Every kind of line end becomes a newline."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    encoding = next((marked for mark, marked in _MARKS if raw.startswith(mark)), encoding)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        text = error.object[: error.start].decode(encoding, errors="replace")
        if b"\0" not in raw:
            line = text.count("\n") + 1
            raise InputError(f"{path}, line {line}: not valid {encoding} ({error.reason}). {remedy}") from None
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not {encoding} text: it is binary, compressed or in another encoding. {remedy}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _expand(pattern: str) -> list[Path]:
    """A name that exists is taken as it is, even with `[` in it. As in a shell, hidden files need naming."""
    if Path(pattern).is_file():
        return [Path(pattern)]
    if Path(pattern).is_dir():
        pattern = f"{glob.escape(pattern)}/**"
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207 - Path.glob takes no absolute pattern
    return sorted(path for path in matches if path.is_file())
