"""Fetches a file once for a whole island: each host downloads a part, and they exchange the parts."""

import io

import jax
import numpy as np
from jax.experimental import multihost_utils

from diloco_cli.errors import DilocoError
from diloco_cli.store.files.location import Location

_EXCHANGE_BYTES = 2**27  # that a device holds at a time
_WORD_BYTES = 4


def download_together(file: Location) -> bytes | None:
    """Every host of the runtime calls this, and gets the whole file. None if there is no such file."""
    count = jax.process_count()
    own = jax.process_index()
    if count == 1:
        return file.read()
    size = file.parent.entries().get(file.name)
    if size is None:
        return None
    part_bytes = -(-min(size, _EXCHANGE_BYTES) // (count * _WORD_BYTES)) * _WORD_BYTES or _WORD_BYTES
    whole = io.BytesIO()
    for offset in range(0, size, count * part_bytes):
        start, end = (min(size, offset + host * part_bytes) for host in (own, own + 1))
        part = (file.read(start, end) or b"") if start < end else b""
        if len(part) != end - start:
            raise DilocoError(f"{file} has changed while it was read.")
        whole.write(multihost_utils.process_allgather(np.frombuffer(part.ljust(part_bytes), np.uint32)).tobytes())
    whole.truncate(size)
    return whole.getvalue()
