"""Cuts a source into parts, which any worker can tokenize by itself.

The cut depends on the files' names and sizes alone, so every machine finds the same parts without opening a file.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from diloco_cli.data.files import File
from diloco_cli.data.readers import formats
from diloco_cli.data.readers.stretches import Stretch
from diloco_cli.spec.data import CachedData, FileData

_WANTED_PARTS = 256
_MIN_PART_BYTES = 2**22
_MAX_PART_BYTES = 2**28


class Part(NamedTuple):
    """Several whole files, or one stretch of a large one."""

    number: int
    stretches: Sequence[Stretch]

    @property
    def size(self) -> int:
        return sum(stretch.size for stretch in self.stretches)


def cut(files: Sequence[File], data: CachedData) -> list[Part]:
    """Returns the parts of a source's files, in their order."""
    if data.encoder_version == 1:  # the fingerprint of such a run is that of one part
        return [Part(0, [Stretch(file) for file in files])]
    return [Part(number, stretches) for number, stretches in enumerate(_grouped(files, data))]


def _part_bytes(files: Sequence[File]) -> int:
    """Returns the least size of a part. It is a power of two, so that mending one file rarely moves the cut."""
    share = sum(file.size for file in files) // _WANTED_PARTS
    return min(max(_MIN_PART_BYTES, 1 << share.bit_length()), _MAX_PART_BYTES)


def _grouped(files: Sequence[File], data: CachedData) -> Iterator[list[Stretch]]:
    part_bytes = _part_bytes(files)
    gathered: list[Stretch] = []
    gathered_bytes = 0
    for file in files:
        count = file.size // part_bytes
        is_cut = count > 1 and isinstance(data, FileData) and formats.may_be_cut(file.path, data)
        if gathered and (is_cut or gathered_bytes >= part_bytes):
            yield gathered
            gathered = []
            gathered_bytes = 0
        if is_cut:
            for index in range(count):
                yield [Stretch(file, file.size * index // count, file.size * (index + 1) // count)]
        else:
            gathered.append(Stretch(file))
            gathered_bytes += file.size
    if gathered:
        yield gathered
