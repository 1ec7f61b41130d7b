"""Fetches a file once for a whole island: each host downloads a part, and they exchange the parts."""

import io

import jax
import numpy as np
from jax.experimental import multihost_utils

from diloco_cli.algorithm.integers import ceil_div
from diloco_cli.errors import DilocoError
from diloco_cli.store.files.location import Location

_EXCHANGE_BYTES = 2**27  # about the most of a file that a device holds at a time
_WORD_BYTES = 4


def download_together(file: Location) -> bytes | None:
    """Returns the whole file, or None if there is no such file. Every host of the runtime must call this."""
    host_count = jax.process_count()
    this_host = jax.process_index()
    if host_count == 1:
        return file.read()
    size = file.parent.entries().get(file.name)
    if size is None:
        return None

    # In each exchange, every host gives a part of the same whole number of words.
    part_words = max(1, ceil_div(min(size, _EXCHANGE_BYTES), host_count * _WORD_BYTES))
    part_bytes = part_words * _WORD_BYTES
    whole = io.BytesIO()
    for offset in range(0, size, host_count * part_bytes):
        start = min(size, offset + this_host * part_bytes)
        end = min(size, start + part_bytes)
        part = b""
        if start < end:
            part = file.read(start, end) or b""
        if len(part) != end - start:
            raise DilocoError(f"{file} has changed while it was read.")
        padded_part = np.frombuffer(part.ljust(part_bytes), np.uint32)
        whole.write(multihost_utils.process_allgather(padded_part).tobytes())
    whole.truncate(size)  # cuts the padding off
    return whole.getvalue()
