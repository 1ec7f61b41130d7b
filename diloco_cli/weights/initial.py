"""`init.source`: the launcher copies the model into the run, so that islands need reach nothing else.

Under an adapter that copy is the frozen base, and for DPO the reference. It then stays for as long as the run does, and
has a checksum.
"""

import contextlib
import io
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
from numpy.typing import NDArray

from diloco_cli.errors import DamageError, InputError, StorageError
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import Weight, arrays_of
from diloco_cli.store.checkpointing.integrity import first_difference, list_files
from diloco_cli.store.checkpointing.saved_model import Rows
from diloco_cli.store.files.formats import read_document, write_document
from diloco_cli.store.files.location import Disk, Location
from diloco_cli.store.paths import location_of
from diloco_cli.weights.quantizing import expanded, quantized

COMPLETE = "complete"
_STORED_AS = {"float32": "<f4", "bfloat16": "<u2", "uint8": "u1", "int8": "i1"}  # .npy has no bfloat16


class InitialModel:
    """The copy of `init.source` in a folder, with one .npy file for each array of the model's own weights."""

    def __init__(
        self, folder: Location, spec: RunSpec, download: Callable[[Location], bytes | None] = lambda file: file.read()
    ) -> None:
        """`download` fetches a file from a bucket. It is asked for the same files in the same order on every host."""
        self.folder = folder
        self._spec = spec
        self._download = download
        self.weights = {weight.name: weight for weight in spec.weights() if weight.is_frozen or not spec.has_adapter}
        self._arrays = {array.name: array for array in arrays_of(self.weights.values())}
        self._checksums: dict[str, int] = {}

    @property
    def is_staged(self) -> bool:
        return COMPLETE in self.folder.entries()

    def stage(self, rows: Iterable[Rows]) -> str | None:
        """Writes the model's rows into the folder, and returns its checksum if the run keeps it.

        An object store cannot be written piecemeal, and is filled by way of a disk.
        """
        try:
            with tempfile.TemporaryDirectory() as scratch:
                written = Path(self.folder if isinstance(self.folder, Disk) else scratch)
                _write_files(rows, self.weights, written)
                on_disk = InitialModel(location_of(written), self._spec)
                checksum = on_disk.checked(f"init.source={self._spec.init.source} has changed since the run began")
                for file in Path(scratch).iterdir():  # there are none if the folder is on a disk
                    (self.folder / file.name).write(file.read_bytes())

            files: dict[str, tuple[int, int | None]] = {}
            for name in self._arrays:
                files.update(list_files(self.folder, f"{name}.npy"))
            write_document(self.folder / COMPLETE, "files", {"files": files})
        except BaseException:
            with contextlib.suppress(StorageError):
                self.folder.remove()
            raise
        return checksum

    def damage(self) -> str | None:
        """Returns what is wrong with the staged files, or None if they are as they were written."""
        if not (self.folder / COMPLETE).read(0, 1):  # earlier versions listed nothing
            return None
        try:
            listing = read_document(self.folder / COMPLETE, "files") or {}
            return first_difference(self.folder, listing["files"])
        except DamageError:
            return "its list of files cannot be read"

    def read(self, name: str) -> NDArray[Any]:
        """Returns one array: a weight, or a quantized one's codes or scales.

        From a disk, only the parts that are then used are read. One that the run keeps is read whole, for its checksum.
        """
        file = self.folder / f"{name}.npy"
        weight = self._arrays[name]
        try:
            if isinstance(file, Disk):
                whole = np.load(str(file), mmap_mode="r")
            else:
                whole = np.load(io.BytesIO(self._download(file) or b""))
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{file} is missing or damaged: {error}") from None
        if whole.shape != weight.shape or whole.dtype != _STORED_AS[weight.dtype]:
            raise InputError(f"{file} is of another model: it holds {whole.dtype} {list(whole.shape)}.")
        if self._spec.keeps_initial_model:
            self._checksums[name] = zlib.crc32(whole.data)
        return whole.view(weight.dtype)

    def matrices(self, name: str) -> Iterator[tuple[tuple[int, ...], NDArray[np.float32]]]:
        """Yields a weight's values in float32, a matrix at a time, each with its index along the leading axes."""
        whole, *scales = (np.atleast_2d(self.read(array.name)) for array in self.weights[name].arrays())
        for index in np.ndindex(whole.shape[:-2]):
            yield index, expanded(whole[index], scales[0][index]) if scales else whole[index].astype(np.float32)

    def checked(self, problem: str | None = None) -> str | None:
        """Returns the checksum of a model that the run keeps, and refuses one that is not the run's.

        It returns None for any other run. Weights that were read before are not read again. `problem` replaces
        the usual explanation of a mismatch.
        """
        if not self._spec.keeps_initial_model:
            return None
        for name in sorted(self._arrays.keys() - self._checksums.keys()):
            self.read(name)
        listing = repr(sorted(self._checksums.items()))
        found = f"{zlib.crc32(listing.encode()):08x}"
        wanted = self._spec.init.checksum
        if wanted not in (None, found):
            cause = problem or f"{self.folder} holds another base model than the run's, or is damaged"
            user = "adapter" if self._spec.has_adapter else "run"
            way_out = "Put that model back" if problem else f"Remove it, to have {self._spec.init.source} copied again"
            raise InputError(f"{cause}: its checksum is {found}, and the {user} is for {wanted}. {way_out}.")
        return found


def _write_files(source: Iterable[Rows], weights: Mapping[str, Weight], folder: Path) -> None:
    """Writes each weight's .npy file, with only a few rows in memory at a time."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        arrays = arrays_of(weights.values())
        header_bytes = {array.name: _create_file(folder / f"{array.name}.npy", array) for array in arrays}
        for rows in source:
            weight = weights[rows.tensor]
            # The source may have more rows, since its vocabulary may be larger.
            rows_left = max(0, int(np.prod(weight.shape[:-1])) - rows.first)
            for array, stored in zip(weight.arrays(), _as_stored(rows.values[:rows_left], weight), strict=True):
                row_bytes = stored.itemsize * stored.shape[1]
                with (folder / f"{array.name}.npy").open("r+b") as file:
                    file.seek(header_bytes[array.name] + rows.first * row_bytes)
                    file.write(stored.tobytes())
    except OSError as error:
        raise StorageError(folder, error) from None


def _as_stored(values: NDArray[np.float32], weight: Weight) -> Sequence[NDArray[Any]]:
    """Returns some rows of a weight as the rows of each of its arrays."""
    if not weight.quantized_as:
        return [values.astype(weight.dtype, copy=False)]
    if not np.isfinite(values).all():
        raise InputError(f"The weight {weight.name} of init.source has values that are not finite.")
    return quantized(values, weight.quantized_as)


def _create_file(path: Path, weight: Weight) -> int:
    """Creates a .npy file of the weight's size, and returns the length of its header."""
    return np.lib.format.open_memmap(path, "w+", _STORED_AS[weight.dtype], weight.shape).offset
