"""A JAX profiler trace of some steps."""

import sys
import tempfile
from pathlib import Path

import jax

from diloco_cli.errors import StorageError
from diloco_cli.store.location import Location


class Profiler:
    """The trace goes by way of a local folder, since the run's directory may be in a bucket."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    @property
    def is_on(self) -> bool:
        return self._scratch is not None

    def start(self) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        jax.profiler.start_trace(self._scratch.name)

    def stop(self) -> None:
        if self._scratch is None:
            return
        with self._scratch as scratch:
            self._scratch = None
            jax.profiler.stop_trace()
            try:
                for file in filter(Path.is_file, Path(scratch).rglob("*")):
                    # Hosts that share a machine would give their files one name.
                    name = file.with_name(f"host-{jax.process_index()}.{file.name}").relative_to(scratch)
                    (self._folder / name.as_posix()).write(file.read_bytes())
            except StorageError as error:
                print(f"The profile is lost: {error}.", file=sys.stderr)
