"""Parquet, and Arrow's files and streams, which Feather and the `datasets` library write."""

import functools
import io
import json
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

from diloco_cli.data.readers import records
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.readers.records import Record, Schema
from diloco_cli.data.readers.stretches import Stretch
from diloco_cli.data.text import Unreadable, check_expansion
from diloco_cli.errors import InputError
from diloco_cli.spec.data import FileData

_ROWS_PER_BATCH = 32  # so many are turned into Python's objects at a time
_ARROW_FILE_MAGIC = b"ARROW1"  # a stream does not begin with it

# It takes the open file, and gives the number of rows that it passes over and the batches that follow them.
_Batches = Callable[[BinaryIO], tuple[int, Iterator[Any]]]


def read_parquet(stretch: Stretch, stream: BinaryIO, data: FileData, schema: Schema) -> Iterator[Piece]:
    rows = _rows(stretch.file.path, "Parquet", functools.partial(_parquet_batches, stretch, data, schema), stream, data)
    return records.of_records(rows, schema, data.skip_bad_records)


def read_arrow(name: str, stream: BinaryIO, data: FileData, schema: Schema) -> Iterator[Piece]:
    rows = _rows(name, "Arrow", lambda stream: (0, _arrow_batches(stream, data, schema)), stream, data)
    return records.of_records(rows, schema, data.skip_bad_records)


def _rows(name: str, kind: str, open_batches: _Batches, stream: BinaryIO, data: FileData) -> Iterator[Record]:
    """Yields each row of the file as a record, and turns the reader's errors into ones that name the row."""
    import pyarrow

    row = 0
    produced = 0
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    try:
        row, batches = open_batches(stream)
        for batch in batches:
            produced += batch.nbytes
            check_expansion(produced, size, data.max_expansion)
            restore = _restorer(pyarrow.struct(batch.schema))
            for record in batch.to_pylist(maps_as_pydicts="strict"):
                row += 1
                yield f"{name}, row {row}", restore(record)
    except Unreadable as error:
        raise InputError(f"{name}, after row {row}: {error}.") from None
    except MemoryError:
        raise InputError(f"{name}, after row {row}: one batch expands beyond this machine's memory.") from None
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{name}, after row {row}: not {kind}, or truncated or damaged ({error}).") from None


@functools.lru_cache(maxsize=64)
def _restorer(kind: Any, is_in_list: bool = False) -> Callable[[Any], Any]:
    """Returns the function that turns a value of this Arrow type back into what was saved.

    The objects in a list share one type, so each has the keys of all the others, as nulls. Those are dropped. Values of
    Arrow's JSON type, in which `datasets` saves what has no one type, are parsed.
    """
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return lambda text: text and json.loads(text)
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType):
        restore_item = _restorer(kind.value_type, is_in_list=True)
        return lambda items: items and [restore_item(item) for item in items]
    if isinstance(kind, pyarrow.StructType):
        restorers = {field.name: _restorer(field.type, is_in_list) for field in kind}
        return lambda fields: (
            fields and {key: restorers[key](item) for key, item in fields.items() if item is not None or not is_in_list}
        )
    return lambda value: value


def _columns(names: Sequence[str], schema: Schema) -> list[str]:
    """Returns the columns that the schema reads, and refuses a file that lacks them."""
    columns = schema.columns(names)
    if not columns:
        raise Unreadable(schema.missing(names).removesuffix("."))
    return columns


def _parquet_batches(stretch: Stretch, data: FileData, schema: Schema, stream: BinaryIO) -> tuple[int, Iterator[Any]]:
    """Opens the row groups that belong to the stretch, as if all of them had the same size."""
    import pyarrow.parquet

    size = stretch.file.size
    table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    columns = _columns(table.schema_arrow.names, schema)
    groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    check_expansion(sum(group.total_byte_size for group in groups), size, data.max_expansion)
    first = len(groups) * stretch.start // size
    end = len(groups) * (stretch.end or size) // size
    batches = table.iter_batches(_ROWS_PER_BATCH, list(range(first, end)), columns, use_threads=False)
    return sum(group.num_rows for group in groups[:first]), batches


def _arrow_batches(stream: BinaryIO, data: FileData, schema: Schema) -> Iterator[Any]:
    """Yields the rows of an Arrow file or stream, in small batches.

    A file may be one huge batch. So one on a disk is mapped, and the pages that were read are given back.
    """
    import pyarrow.ipc

    is_stream = stream.read(len(_ARROW_FILE_MAGIC)) != _ARROW_FILE_MAGIC
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    try:
        mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except io.UnsupportedOperation:
        mapped = None
    source = pyarrow.py_buffer(mapped) if mapped else stream

    reader = pyarrow.ipc.open_stream(source) if is_stream else pyarrow.ipc.open_file(source)
    columns = _columns(reader.schema.names, schema)
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        check_expansion(batch.get_total_buffer_size(), size, data.max_expansion)
        wanted = batch.select(columns)
        for start in range(0, batch.num_rows, _ROWS_PER_BATCH):
            rows = wanted.slice(start, _ROWS_PER_BATCH)
            rows.validate(full=True)  # Arrow itself trusts the offsets in a file
            yield rows
            if mapped:
                mapped.madvise(mmap.MADV_DONTNEED)
