"""Small files that a run cannot do without, and the backups from which they are got back."""

import base64

from diloco_cli.errors import warn
from diloco_cli.store.files.formats import read_if_intact, write_document
from diloco_cli.store.files.location import Location


class BackedUpFiles:
    """A folder in which each file has a backup with a checksum. If the two differ, the backup is the one used."""

    def __init__(self, folder: Location, backups: Location) -> None:
        self._folder = folder
        self._backups = backups

    def names(self) -> set[str]:
        """Returns the names of the files that are in the folder or have a backup, but for hidden ones."""
        backed_up = (name.removesuffix(".json") for name in self._backups.entries())
        return {name for name in (*self._folder.entries(), *backed_up) if not name.startswith(".")}

    def back_up(self, name: str, content: bytes, private: bool = False) -> None:
        fields = {"content": base64.b64encode(content).decode()}
        write_document(self._backups / f"{name}.json", "backup", fields, private)

    def write(self, name: str, content: bytes, private: bool = False) -> None:
        self.back_up(name, content, private)
        (self._folder / name).write(content, private)

    def read(self, name: str) -> bytes | None:
        """Returns the backup's content, and warns if the file differs. With no intact backup, it returns the file's."""
        found = (self._folder / name).read()
        backup_file = self._backups / f"{name}.json"
        backup = read_if_intact(backup_file, "backup")
        if not backup:
            return found
        content = base64.b64decode(backup["content"])
        if content != found:
            problem = "is missing" if found is None else "is damaged or was edited"
            warn(f"{self._folder / name} {problem}, so its backup is used. To keep an edit, delete {backup_file}.")
        return content
