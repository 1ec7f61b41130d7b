"""Telling whether stored files are as they were written."""

from collections.abc import Mapping

from diloco_cli.store.files.location import Disk, Location

FileList = Mapping[str, tuple[int, int | None]]  # by relative path: the size, and the CRC-32 if one was taken


def list_files(folder: Location, name: str) -> FileList:
    """Lists the file `name` in the folder, or all files under `name`, with their sizes and checksums.

    Only a disk gets checksums. An object store checks its own bits, so they are not fetched again.
    """
    takes_checksums = isinstance(folder, Disk)
    return {
        path: (size, (folder / path).crc32() if takes_checksums else None) for path, size in folder.files(name).items()
    }


def first_difference(folder: Location, files: FileList) -> str | None:
    """Describes the first file that is not as it is listed, or returns None if all of them are."""
    sizes: dict[str, int] = {}
    top_level_names = {path.partition("/")[0] for path in files}
    for name in top_level_names:
        sizes |= folder.files(name)
    for path, (size, checksum) in files.items():
        if path not in sizes:
            return f"{path} is missing"
        if sizes[path] != size:
            return f"{path} has {sizes[path]:,} bytes, and was written with {size:,}"
        if checksum is not None and (folder / path).crc32() != checksum:
            return f"{path} does not match its checksum"
    return None
