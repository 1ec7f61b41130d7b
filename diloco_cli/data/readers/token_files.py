"""Token ids that another tool wrote: flat as nanoGPT and Megatron have them, with llm.c's header, or as .npy."""

import math
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from diloco_cli.data.files import File
from diloco_cli.data.readers import signatures
from diloco_cli.data.readers.pieces import Piece, of_format
from diloco_cli.data.text import compression_of
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from diloco_cli.spec.data import TokenData

EXTENSIONS = ".bin", ".npy"

_BLOCK_IDS = 2**18
_HEAD_BYTES = 4096
_LLM_C_HEADER_BYTES = 1024
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the number that the file begins with


class _IdLayout(NamedTuple):
    format: str
    dtype: np.dtype
    offset: int  # the bytes before the first id
    ids: int  # how many there are


def pieces(file: File, data: TokenData, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Yields the ids of a file in pieces, and refuses a file whose size or ids are not as they should be."""
    with file.opened() as stream:
        layout = _layout(file, stream, data, tokenizer)
        expected_size = layout.offset + layout.ids * layout.dtype.itemsize
        if expected_size != file.size:
            raise InputError(f"{file.path} is truncated, or does not hold {layout.dtype.name} ids. {_advice(layout)}")
        stream.seek(layout.offset)
        yield from of_format(
            f"{layout.format} of {layout.dtype.name}", _checked_pieces(file.path, stream, layout, tokenizer)
        )


def _layout(file: File, stream: BinaryIO, data: TokenData, tokenizer: Tokenizer) -> _IdLayout:
    """Returns where the file's ids are and what type they have, from its header if it has one."""
    head = stream.read(_HEAD_BYTES)
    llm_c_dtype = _LLM_C_DTYPES.get(int.from_bytes(head[:4], "little"))
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        layout = _npy_layout(file.path, stream)
    elif llm_c_dtype:
        id_count = int.from_bytes(head[8:12], "little")
        layout = _IdLayout("llm.c", np.dtype(llm_c_dtype), _LLM_C_HEADER_BYTES, id_count)
    else:
        return _flat_layout(file, head, data, tokenizer)
    if data.dtype not in ("auto", layout.dtype.name):
        raise InputError(f"data.dtype={data.dtype} has no effect: the header of {file.path} says {layout.dtype.name}.")
    return layout


def _flat_layout(file: File, head: bytes, data: TokenData, tokenizer: Tokenizer) -> _IdLayout:
    """Returns the layout of a file with no header. Its type is data.dtype, or the smallest that holds every id."""
    _check_is_flat(file.path, head)
    smallest = "uint16" if tokenizer.full_size <= 2**16 else "uint32"
    dtype = np.dtype(smallest if data.dtype == "auto" else data.dtype).newbyteorder("<")

    aligned_length = len(head) // 8 * 8  # a whole number of ids of any type
    first_ids = np.frombuffer(head[:aligned_length], dtype)
    is_every_second_zero = first_ids.any() and not first_ids[1::2].any()
    if len(first_ids) >= 16 and is_every_second_zero:
        raise InputError(f"Every second {dtype.name} in {file.path} is 0, so its ids are wider. Set data.dtype.")
    return _IdLayout("flat file", dtype, offset=0, ids=file.size // dtype.itemsize)


def _check_is_flat(name: str, head: bytes) -> None:
    """Refuses a file whose first bytes show that it holds something other than bare ids."""
    description = signatures.what_else(head)
    if description:
        raise InputError(f"{name} is {description}")
    compression = compression_of(head)
    if compression:
        raise InputError(f"{name} is compressed with {compression}. Decompress it, or use data=text if it holds text.")
    if head.startswith((b"PAR1", b"ARROW1")) or (len(head) > 16 and signatures.is_text(head)):
        raise InputError(f"{name} holds text, not token ids. Use data=text, or `diloco data prepare` it first.")


def _npy_layout(name: str, stream: BinaryIO) -> _IdLayout:
    npy = np.lib.format
    stream.seek(0)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_by_columns, dtype = read_header(stream)
    except ValueError as error:
        raise InputError(f"{name} is a damaged .npy file: {error}") from None
    if dtype.kind not in "iu":
        raise InputError(f"{name} holds {dtype.name} values, not token ids. Save one array of integers.")
    if is_by_columns and len(shape) > 1:
        raise InputError(f"{name} is stored by columns. Save numpy.ascontiguousarray of it.")
    return _IdLayout(".npy", dtype, stream.tell(), math.prod(shape))


def _checked_pieces(name: str, stream: BinaryIO, layout: _IdLayout, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Yields the ids a block at a time, and refuses any that the tokenizer does not have."""
    for start in range(0, layout.ids, _BLOCK_IDS):
        ids = np.frombuffer(stream.read(_BLOCK_IDS * layout.dtype.itemsize), layout.dtype)
        outside = np.flatnonzero((ids < 0) | (ids >= tokenizer.full_size))
        if len(outside):
            raise InputError(
                f"{name}, token {start + outside[0] + 1:,}: the id {ids[outside[0]]} is not among the "
                f"{tokenizer.full_size:,} of {tokenizer.name}. Check data.tokenizer. {_advice(layout)}".rstrip()
            )
        yield Piece(ids=ids.astype(np.uint32))


def _advice(layout: _IdLayout) -> str:
    """Returns advice about data.dtype for a flat file. A file with a header states its own type, and gets none."""
    return "" if layout.offset else "If its ids have another type, set data.dtype."
