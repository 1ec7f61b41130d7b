"""A file or a folder in an object store."""

import contextlib
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diloco_cli.errors import StorageError
from diloco_cli.store.buckets.failures import reporting
from diloco_cli.store.buckets.object_stores import filesystem
from diloco_cli.store.files.location import Location, if_present


class Bucket(Location):
    """A place in an object store. An object appears whole, and can be neither renamed, appended to nor locked."""

    def read(self, start: int = 0, end: int | None = None) -> bytes | None:
        with self._asking("read") as store, if_present():
            return store.cat_file(self.path, start=start or None, end=end)
        return None

    def entries(self) -> dict[str, int]:
        with self._asking("read") as store, if_present():
            sizes = {}
            for details in store.ls(f"{self.path}/", detail=True):
                path = details["name"].rstrip("/")
                is_this_folder = self.path.endswith(f"://{path}")
                if not is_this_folder:
                    sizes[posixpath.basename(path)] = details["size"]
            return sizes
        return {}

    def files(self, name: str) -> dict[str, int]:
        with self._asking("read") as store:
            found = store.find(str(self / name), detail=True)
        root = f"{self.path.partition('://')[2]}/".lstrip("/")
        return {path.partition(root)[2]: details["size"] for path, details in found.items() if not path.endswith("/")}

    def write(self, content: bytes, private: bool = False, durable: bool = True) -> None:
        with self._asking("written") as store:
            store.pipe_file(self.path, content)

    def create(self, content: bytes) -> bool:
        with self._asking("written") as store, contextlib.suppress(FileExistsError):
            store.pipe_file(self.path, content, mode="create")
            return True
        return self.read() == content  # a request whose answer was lost is sent again, and finds its own object

    def extend(self, offset: int, content: bytes) -> None:
        # A store that is recovering can deny having the file. Writing then would replace all that it holds.
        earlier = self.read()
        if earlier is None:
            raise StorageError(self, "the store does not find its earlier part")
        self.write(earlier[:offset] + content)

    def remove(self) -> None:
        with self._asking("removed") as store:
            for name in store.find(self.path):
                with if_present():
                    store.rm_file(name)
            if store.exists(self.path):  # in a bucket that has real folders
                with if_present():
                    store.rm(self.path, recursive=True)

    def upload(self, file: Path) -> None:
        """Writes the content of a local file, which need not fit in memory."""
        with self._asking("written") as store:
            store.put_file(str(file), self.path)

    @contextlib.contextmanager
    def _asking(self, action: str) -> Iterator[Any]:
        """Gives the fsspec file system, and turns the block's errors into StorageErrors. A change is guarded first."""
        if action != "read":
            self.guard()
        store = filesystem(self.path)
        with reporting(self.path, action):
            yield store
