"""A JAX profiler trace of some steps."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from diloco_cli.errors import StorageError
from diloco_cli.store.files.location import Location


@contextlib.contextmanager
def tracing(folder: Location) -> Iterator[None]:
    """Profiles the block, and writes the trace into `folder`.

    The trace goes by way of a local folder, since the run's directory may be in a bucket.
    """
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch):
            yield
        try:
            for file in filter(Path.is_file, Path(scratch).rglob("*")):
                # Without the prefix, hosts that share a machine would give their files the same name.
                name = file.with_name(f"host-{jax.process_index()}.{file.name}").relative_to(scratch)
                (folder / name.as_posix()).write(file.read_bytes())
        except StorageError as error:
            print(f"The profile is lost: {error}.", file=sys.stderr)
