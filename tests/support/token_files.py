"""Writes ids as Megatron and datatrove do. `just bench corpus` reads files that datatrove itself has written."""

import struct
from pathlib import Path

import numpy as np

_MEGATRON_CODES = {"<u2": 8, "<i4": 4}


def megatron_index(stem, lengths, dtype="<u2"):
    lengths = np.array(lengths, "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _MEGATRON_CODES[dtype], len(lengths), len(lengths) + 1)
    edges = np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{stem}.idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + edges.tobytes())


def megatron(stem, documents, dtype="<u2"):
    np.concatenate(documents).astype(dtype).tofile(f"{stem}.bin")
    megatron_index(stem, list(map(len, documents)), dtype)


def datatrove(stem, documents, dtype="<u2"):
    np.concatenate(documents).astype(dtype).tofile(f"{stem}.ds")
    np.cumsum(list(map(len, documents)), dtype="<u8").tofile(f"{stem}.ds.index")
    Path(f"{stem}.ds.metadata").write_text("bytes|2\n")


def sparse_corpus(folder, files, tokens_per_file):
    """Megatron's files, of which only the first ids take room on the disk."""
    folder.mkdir(parents=True)
    for number in range(files):
        with (folder / f"{number:05d}.bin").open("wb") as file:
            file.write(np.array([256, *str(number).encode()], "<u2").tobytes())
            file.truncate(2 * tokens_per_file)
        megatron_index(folder / f"{number:05d}", [tokens_per_file])
