"""Tokens can be turned back into their text, so they are kept as private as that text is."""

import contextlib
import stat
from collections.abc import Iterable
from pathlib import Path

from diloco_cli.data.sources import TextSource
from diloco_cli.store.files.location import is_url

_FOR_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def protect(folder: str, source: TextSource) -> None:
    """Closes the folder and its files to other users, unless every user of this machine can read the whole source."""
    if is_url(folder) or _is_public([Path(file.path) for file in source.files]):
        return
    # The folder may be another user's, or on a file system that has no modes.
    with contextlib.suppress(PermissionError):
        for path in Path(folder), *Path(folder).iterdir():
            with contextlib.suppress(FileNotFoundError):
                path.chmod(path.stat().st_mode & ~_FOR_OTHERS)


def are_private(folders: Iterable[str]) -> bool:
    """Says whether any of these folders of tokens is closed to other users, as one in a bucket is taken to be."""
    return not all(_has_mode(Path(folder), stat.S_IROTH) for folder in folders)


def _is_public(files: list[Path]) -> bool:
    """Says whether every user of this machine can read all the files.

    A source in a bucket or on the hub may have needed the user's credentials, and so is not public.
    """
    if not all(_has_mode(file, stat.S_IROTH) for file in files):
        return False
    folders = {folder for file in files for folder in file.resolve().parents}
    return all(_has_mode(folder, stat.S_IXOTH) for folder in folders)


def _has_mode(path: Path, mode: int) -> bool:
    return path.exists() and bool(path.stat().st_mode & mode)
