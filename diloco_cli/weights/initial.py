"""`init.source`: the launcher copies the model into the run, so that islands need reach nothing else.

Under an adapter that copy is the frozen base. It stays for as long as the run does, and has a checksum.
"""

import contextlib
import io
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
from numpy.typing import NDArray

from diloco_cli.errors import DamageError, InputError, StorageError
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import Weight
from diloco_cli.store.checkpointing.integrity import first_difference, list_files
from diloco_cli.store.checkpointing.saved_model import Rows
from diloco_cli.store.files.formats import read_document, write_document
from diloco_cli.store.files.location import Disk, Location
from diloco_cli.store.paths import location_of

COMPLETE = "complete"
_STORED_AS = {"float32": "<f4", "bfloat16": "<u2"}  # .npy has no bfloat16


class InitialModel:
    """One .npy file for each of the model's own weights."""

    def __init__(
        self, folder: Location, spec: RunSpec, download: Callable[[Location], bytes | None] = lambda file: file.read()
    ) -> None:
        """`download` fetches a file from a bucket. It is asked for the same files in the same order on every host."""
        self.folder = folder
        self._spec = spec
        self._download = download
        self.weights = {each.name: each for each in spec.weights() if each.is_frozen or not spec.has_adapter}
        self._checksums: dict[str, int] = {}

    @property
    def is_staged(self) -> bool:
        return COMPLETE in self.folder.entries()

    def stage(self, rows: Iterable[Rows]) -> str | None:
        """Returns a base's checksum. An object store cannot be written piecemeal, and is filled by way of a disk."""
        try:
            with tempfile.TemporaryDirectory() as scratch:
                written = Path(self.folder if isinstance(self.folder, Disk) else scratch)
                _write_files(rows, self.weights, written)
                on_disk = InitialModel(location_of(written), self._spec)
                checksum = on_disk.checked(f"init.source={self._spec.init.source} has changed since the run began")
                for file in Path(scratch).iterdir():
                    (self.folder / file.name).write(file.read_bytes())
            files = {
                path: each for name in self.weights for path, each in list_files(self.folder, f"{name}.npy").items()
            }
            write_document(self.folder / COMPLETE, "files", {"files": files})
        except BaseException:
            with contextlib.suppress(StorageError):
                self.folder.remove()
            raise
        return checksum

    def damage(self) -> str | None:
        if not (self.folder / COMPLETE).read(0, 1):  # earlier versions listed nothing
            return None
        try:
            return first_difference(self.folder, (read_document(self.folder / COMPLETE, "files") or {})["files"])
        except DamageError:
            return "its list of files cannot be read"

    def read(self, name: str) -> NDArray[Any]:
        """From a disk, only the parts that are then used are read. A base is read whole, for its checksum."""
        file = self.folder / f"{name}.npy"
        weight = self.weights[name]
        try:
            if isinstance(file, Disk):
                whole = np.load(str(file), mmap_mode="r")
            else:
                whole = np.load(io.BytesIO(self._download(file) or b""))
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{file} is missing or damaged: {error}") from None
        if (whole.shape, whole.dtype) != (weight.shape, _STORED_AS[weight.dtype]):
            raise InputError(f"{file} is of another model: it holds {whole.dtype} {list(whole.shape)}.")
        if weight.is_frozen:
            self._checksums[name] = zlib.crc32(whole.data)
        return whole.view(weight.dtype)

    def checked(self, problem: str | None = None) -> str | None:
        """A base's checksum, unless it is not the run's. What was read before is not read again."""
        if not self._spec.has_adapter:
            return None
        for name in sorted(self.weights.keys() - self._checksums.keys()):
            self.read(name)
        found = f"{zlib.crc32(repr(sorted(self._checksums.items())).encode()):08x}"
        wanted = self._spec.init.checksum
        if wanted not in (None, found):
            cause = problem or f"{self.folder} holds another base model than the run's, or is damaged"
            way_out = "Put that model back" if problem else f"Remove it, to have {self._spec.init.source} copied again"
            raise InputError(f"{cause}: its checksum is {found}, and the adapter is for {wanted}. {way_out}.")
        return found


def _write_files(source: Iterable[Rows], weights: Mapping[str, Weight], folder: Path) -> None:
    """Only a few rows are in memory at a time."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        offsets = {
            name: np.lib.format.open_memmap(folder / f"{name}.npy", "w+", _STORED_AS[each.dtype], each.shape).offset
            for name, each in weights.items()
        }
        for rows in source:
            weight = weights[rows.tensor]
            kept = rows.values[: max(0, int(np.prod(weight.shape[:-1])) - rows.first)].astype(weight.dtype, copy=False)
            with (folder / f"{rows.tensor}.npy").open("r+b") as file:
                file.seek(offsets[rows.tensor] + kept.itemsize * rows.first * kept.shape[1])
                file.write(kept.tobytes())
    except OSError as error:
        raise StorageError(folder, error) from None
