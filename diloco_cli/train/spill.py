"""Copies of arrays on a CPU, in a file that has no name. The kernel can drop their pages whenever memory is short."""

import contextlib
import mmap
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np
from jax import Array

from diloco_cli.errors import StorageError

_ALIGNMENT = 64  # JAX takes memory over without a copy if it is aligned to this many bytes
_UNMAP_SECONDS = 0.05


class Spill:
    """Writes this host's shards of some arrays to a file, and offers them as `arrays` that are mapped from there."""

    def __init__(self, originals: Mapping[str, Array], folder: Path | None) -> None:
        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                offsets = []
                for array in originals.values():
                    for shard in array.addressable_shards:
                        padding = -file.tell() % _ALIGNMENT
                        offsets.append(file.seek(padding, os.SEEK_CUR))
                        file.write(np.asarray(shard.data).reshape(-1).view(np.uint8).data)
                file.flush()
                self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise StorageError(folder or Path(tempfile.gettempdir()), error) from None
        remaining = iter(offsets)
        self.arrays = {name: self._mapped_like(array, remaining) for name, array in originals.items()}

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Keeps dropping the pages that are read inside the block. They would stay, and count as this process's."""

        def unmap() -> None:
            while not done.wait(_UNMAP_SECONDS):
                self._mapped.madvise(mmap.MADV_DONTNEED)

        done = threading.Event()
        threading.Thread(target=unmap, name="spill").start()
        try:
            yield
        finally:
            done.set()

    def _mapped_like(self, array: Array, offsets: Iterator[int]) -> Array:
        """Returns the mapped copy of an array, and takes one of the `offsets` for each of its shards."""
        shards = []
        for shard in array.addressable_shards:
            values = np.ndarray(shard.data.shape, array.dtype, self._mapped, next(offsets))
            shards.append(jax.device_put(values, shard.device, may_alias=True))
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
