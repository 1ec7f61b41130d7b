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
    offset: int
    ids: int


def pieces(file: File, data: TokenData, tokenizer: Tokenizer) -> Iterator[Piece]:
    with file.opened() as stream:
        layout = _layout(file, stream, data, tokenizer)
        if layout.offset + layout.ids * layout.dtype.itemsize != file.size:
            raise InputError(f"{file.path} is truncated, or does not hold {layout.dtype.name} ids. {_advice(layout)}")
        stream.seek(layout.offset)
        yield from of_format(f"{layout.format} of {layout.dtype.name}", _checked(file.path, stream, layout, tokenizer))


def _layout(file: File, stream: BinaryIO, data: TokenData, tokenizer: Tokenizer) -> _IdLayout:
    head = stream.read(_HEAD_BYTES)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        layout = _npy_layout(file.path, stream)
    elif dtype := _LLM_C_DTYPES.get(int.from_bytes(head[:4], "little")):
        layout = _IdLayout("llm.c", np.dtype(dtype), _LLM_C_HEADER_BYTES, int.from_bytes(head[8:12], "little"))
    else:
        _check_is_flat(file.path, head)
        smallest = "uint16" if tokenizer.full_size <= 2**16 else "uint32"
        flat = np.dtype(smallest if data.dtype == "auto" else data.dtype).newbyteorder("<")
        words = np.frombuffer(head[: len(head) // 8 * 8], flat)
        if len(words) >= 16 and words.any() and not words[1::2].any():
            raise InputError(f"Every second {flat.name} in {file.path} is 0, so its ids are wider. Set data.dtype.")
        return _IdLayout("flat file", flat, 0, file.size // flat.itemsize)
    if data.dtype not in ("auto", layout.dtype.name):
        raise InputError(f"data.dtype={data.dtype} has no effect: the header of {file.path} says {layout.dtype.name}.")
    return layout


def _check_is_flat(name: str, head: bytes) -> None:
    other = signatures.what_else(head)
    if other:
        raise InputError(f"{name} is {other}")
    kind = compression_of(head)
    if kind:
        raise InputError(f"{name} is compressed with {kind}. Decompress it, or use data=text if it holds text.")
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


def _checked(name: str, stream: BinaryIO, layout: _IdLayout, tokenizer: Tokenizer) -> Iterator[Piece]:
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
    return "" if layout.offset else "If its ids have another type, set data.dtype."
