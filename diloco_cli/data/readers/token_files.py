"""Token ids that another tool wrote: Megatron's, datatrove's, flat as nanoGPT has them, llm.c's, or as .npy."""

import io
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from diloco_cli.data.files import File, expand
from diloco_cli.data.readers import signatures
from diloco_cli.data.readers.pieces import Piece, of_format
from diloco_cli.data.text import compression_of
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, as_bad_input
from diloco_cli.spec.data import TokenData
from diloco_cli.store.paths import location_of

EXTENSIONS = ".bin", ".ds", ".npy"
COMPANIONS = ".idx", ".ds.index", ".ds.metadata", ".ds.loss"  # they describe the file of ids beside them

_BLOCK_IDS = 2**18
_HEAD_BYTES = 4096
_LLM_C_HEADER_BYTES = 1024
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the number that the file begins with
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the code of the type, the number of sequences, and the number of documents plus one.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_DATATROVE_END = struct.Struct("<Q")  # its index has one for each document, in tokens


class IdLayout(NamedTuple):
    """Where a file's ids are, and what type they have."""

    format: str
    dtype: np.dtype
    offset: int  # the bytes before the first id
    ids: int  # how many there are
    documents: int = 0  # if an index beside the file says

    @property
    def label(self) -> str:
        return f"{self.format} of {self.dtype.name}"


def pieces(file: File, data: TokenData, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Yields the ids of a file in pieces, and refuses a file whose size or ids are not as they should be."""
    layout, _ = examine(file, data, tokenizer)
    yield from of_format(layout.label, _checked_pieces(file, layout, tokenizer))


def examine(file: File, data: TokenData, tokenizer: Tokenizer) -> tuple[IdLayout, NDArray[np.uint32]]:
    """Returns a file's layout and its first ids. It reads only a little, and refuses what that shows to be wrong."""
    head = _bytes_of(file.path, 0, _HEAD_BYTES) if file.size else b""
    layout = _stated_layout(file, head)
    if layout is None:
        layout = _flat_layout(file, head, data, tokenizer)
    elif data.dtype not in ("auto", layout.dtype.name):
        raise InputError(f"data.dtype={data.dtype} has no effect: the header of {file.path} says {layout.dtype.name}.")
    if layout.offset + layout.ids * layout.dtype.itemsize != file.size:
        raise InputError(f"{file.path} is truncated, or does not hold {layout.dtype.name} ids. {_advice(layout)}")
    first_bytes = head[layout.offset :]
    first_ids = np.frombuffer(first_bytes, layout.dtype, len(first_bytes) // layout.dtype.itemsize)
    return layout, _checked(first_ids, 0, file.path, layout, tokenizer)


def has_index(path: str) -> bool:
    """Says whether the file is datatrove's or Megatron's, to judge by its name and by what lies beside it."""
    return path.endswith(".ds") or bool(_megatron_header(path))


def _bytes_of(path: str, start: int, end: int | None = None) -> bytes:
    """Returns some bytes of a file, or none if there is no such file."""
    with as_bad_input():
        return location_of(path).read(start, end) or b""


def _stated_layout(file: File, head: bytes) -> IdLayout | None:
    """Returns the layout that the file's header or its index states, or None if it has neither."""
    llm_c_dtype = _LLM_C_DTYPES.get(int.from_bytes(head[:4], "little"))
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy_layout(file.path, head)
    if llm_c_dtype:
        return IdLayout("llm.c", np.dtype(llm_c_dtype), _LLM_C_HEADER_BYTES, int.from_bytes(head[8:12], "little"))
    return _datatrove_layout(file) if file.path.endswith(".ds") else _megatron_layout(file)


def _megatron_index(path: str) -> str:
    return f"{path.removesuffix('.bin')}.idx"


def _megatron_header(path: str) -> bytes:
    """Returns the header of the index beside the file, or nothing if it has no index of Megatron's."""
    header = _bytes_of(_megatron_index(path), 0, _MEGATRON_HEADER.size)
    return header if header.startswith(_MEGATRON_MAGIC) else b""


def _megatron_layout(file: File) -> IdLayout | None:
    """Reads the index's header, and from its two arrays the length and the first byte of the last sequence."""
    header = _megatron_header(file.path)
    if not header:
        return None
    index = _megatron_index(file.path)
    try:
        _, _, code, sequences, document_edges = _MEGATRON_HEADER.unpack(header)
        if code not in _MEGATRON_DTYPES:
            raise InputError(f"{index} says that {file.path} holds no whole numbers, and so no token ids.")
        dtype = np.dtype(_MEGATRON_DTYPES[code])
        if not sequences:
            return IdLayout("Megatron", dtype, offset=0, ids=0)
        lengths_end = len(header) + 4 * sequences
        pointers_end = lengths_end + 8 * sequences
        (last_length,) = struct.unpack("<i", _bytes_of(index, lengths_end - 4, lengths_end))
        (last_pointer,) = struct.unpack("<q", _bytes_of(index, pointers_end - 8, pointers_end))
    except (struct.error, OverflowError):
        raise InputError(f"{index} is truncated or damaged.") from None
    return IdLayout("Megatron", dtype, 0, last_pointer // dtype.itemsize + last_length, document_edges - 1)


def _datatrove_layout(file: File) -> IdLayout | None:
    """Reads where the last document ends, which gives the number of ids, and with the file's size their width."""
    if _bytes_of(f"{file.path}.loss", 0, 1):
        raise InputError(
            f"{file.path}.loss says which tokens to train on, and cannot be followed. To train on all, remove it."
        )
    indexes = expand(f"{file.path}.index")
    documents = indexes[0].size // _DATATROVE_END.size if indexes else 0
    if not documents:
        return None
    index_end = documents * _DATATROVE_END.size
    (ids,) = _DATATROVE_END.unpack(_bytes_of(indexes[0].path, index_end - _DATATROVE_END.size, index_end))
    dtype = np.dtype("<u4" if file.size > 2 * ids else "<u2")
    return IdLayout("datatrove", dtype, offset=0, ids=ids, documents=documents)


def _flat_layout(file: File, head: bytes, data: TokenData, tokenizer: Tokenizer) -> IdLayout:
    """Returns the layout of a file with no header. Its type is data.dtype, or the smallest that holds every id."""
    _check_is_flat(file.path, head)
    smallest = "uint16" if tokenizer.full_size <= 2**16 else "uint32"
    dtype = np.dtype(smallest if data.dtype == "auto" else data.dtype).newbyteorder("<")

    aligned_length = len(head) // 8 * 8  # a whole number of ids of any type
    first_ids = np.frombuffer(head[:aligned_length], dtype)
    is_every_second_zero = first_ids.any() and not first_ids[1::2].any()
    if len(first_ids) >= 16 and is_every_second_zero:
        raise InputError(f"Every second {dtype.name} in {file.path} is 0, so its ids are wider. Set data.dtype.")
    return IdLayout("flat file", dtype, offset=0, ids=file.size // dtype.itemsize)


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


def _npy_layout(name: str, head: bytes) -> IdLayout:
    npy = np.lib.format
    stream = io.BytesIO(head)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_by_columns, dtype = read_header(stream)
    except ValueError as error:
        raise InputError(f"{name} is a damaged .npy file: {error}") from None
    if dtype.kind not in "iu":
        raise InputError(f"{name} holds {dtype.name} values, not token ids. Save one array of integers.")
    if is_by_columns and len(shape) > 1:
        raise InputError(f"{name} is stored by columns. Save numpy.ascontiguousarray of it.")
    return IdLayout(".npy", dtype, stream.tell(), math.prod(shape))


def _checked_pieces(file: File, layout: IdLayout, tokenizer: Tokenizer) -> Iterator[Piece]:
    with file.opened() as stream:
        stream.seek(layout.offset)
        for start in range(0, layout.ids, _BLOCK_IDS):
            ids = np.frombuffer(stream.read(_BLOCK_IDS * layout.dtype.itemsize), layout.dtype)
            yield Piece(ids=_checked(ids, start, file.path, layout, tokenizer))


def _checked(ids: np.ndarray, start: int, name: str, layout: IdLayout, tokenizer: Tokenizer) -> NDArray[np.uint32]:
    """Returns the ids, which a file has from `start` on, and refuses any that the tokenizer does not have."""
    outside = np.flatnonzero((ids < 0) | (ids >= tokenizer.full_size))
    if len(outside):
        raise InputError(
            f"{name}, token {start + outside[0] + 1:,}: the id {ids[outside[0]]} is not among the "
            f"{tokenizer.full_size:,} of {tokenizer.name}. Check data.tokenizer. {_advice(layout)}".rstrip()
        )
    return ids.astype(np.uint32)


def _advice(layout: IdLayout) -> str:
    """Returns advice about data.dtype for a flat file. Any other states its own type, and gets none."""
    return "If its ids have another type, set data.dtype." if layout.format == "flat file" else ""
