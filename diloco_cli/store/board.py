"""Small notes that processes leave for each other, with a conditional write to settle their races."""

from pathlib import Path

import tensorstore

from diloco_cli.errors import StorageError


class Board:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # A note is worthless after a power cut, so it need not wait for the disk.
        spec = {"driver": "file", "path": f"{directory.absolute()}/", "file_io_sync": False}
        self._store = tensorstore.KvStore.open(spec).result()

    def names(self) -> list[str]:
        return [key.decode() for key in self._store.list().result()]

    def read(self, key: str) -> bytes:
        return self._store.read(key).result().value

    def create(self, key: str, value: bytes) -> bool:
        """True for exactly one of those who create a key."""
        before = self._store.read(key).result()
        return before.state == "missing" and self.write(key, value, before.stamp.generation)

    def write(self, key: str, value: bytes, if_equal: bytes | None = None) -> bool:
        try:
            return bool(self._store.write(key, value, if_equal=if_equal).result().generation)
        except ValueError as error:
            raise StorageError(self._directory, error) from None
