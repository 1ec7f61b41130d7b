"""Telling whether stored files are as they were written, and getting small ones back if they are not."""

import base64
from collections.abc import Mapping

from diloco_cli.errors import warn
from diloco_cli.store.formats import read_if_intact, write_document
from diloco_cli.store.location import Disk, Location

FileList = Mapping[str, tuple[int, int | None]]  # by relative path: the size, and the CRC-32 if one was taken


def list_files(folder: Location, name: str) -> FileList:
    """Of the file or folder of that name. An object store checks its own bits, and they are not fetched again."""
    takes_checksums = isinstance(folder, Disk)
    return {
        path: (size, (folder / path).crc32() if takes_checksums else None) for path, size in folder.files(name).items()
    }


def first_difference(folder: Location, files: FileList) -> str | None:
    sizes: dict[str, int] = {}
    for name in {path.partition("/")[0] for path in files}:
        sizes |= folder.files(name)
    for path, (size, checksum) in files.items():
        if path not in sizes:
            return f"{path} is missing"
        if sizes[path] != size:
            return f"{path} has {sizes[path]:,} bytes, and was written with {size:,}"
        if checksum is not None and (folder / path).crc32() != checksum:
            return f"{path} does not match its checksum"
    return None


class BackedUpFiles:
    """Small files that a run cannot do without. Each has a backup with a checksum, which counts if the two differ."""

    def __init__(self, folder: Location, backups: Location) -> None:
        self._folder, self._backups = folder, backups

    def names(self) -> set[str]:
        backed_up = (name.removesuffix(".json") for name in self._backups.entries())
        return {name for name in (*self._folder.entries(), *backed_up) if not name.startswith(".")}

    def back_up(self, name: str, content: bytes) -> None:
        write_document(self._backups / f"{name}.json", "backup", {"content": base64.b64encode(content).decode()})

    def write(self, name: str, content: bytes) -> None:
        self.back_up(name, content)
        (self._folder / name).write(content)

    def read(self, name: str) -> bytes | None:
        found, backup = (self._folder / name).read(), read_if_intact(file := self._backups / f"{name}.json", "backup")
        if not backup:
            return found
        if (content := base64.b64decode(backup["content"])) != found:
            problem = "is missing" if found is None else "is damaged or was edited"
            warn(f"{self._folder / name} {problem}, so its backup is used. To keep an edit, delete {file}.")
        return content
