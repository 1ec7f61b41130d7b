"""CSV and TSV as spreadsheets save them. The header is the row that names the fields, and it shows the delimiter.

pyarrow's reader must be told both, and cannot say on which line a row is that has a quoted newline before it.
"""

import csv
import itertools
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from diloco_cli.data.readers import records
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.readers.records import BadRecord, Record, Schema
from diloco_cli.errors import InputError
from diloco_cli.spec.data import FileData

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, whose text may have any of them unquoted
_HEADER_WITHIN_LINES = 20
_UNQUOTE = "If its quotation marks are ordinary characters, set data.csv_quotes=false."


class _CsvHeader(NamedTuple):
    line: int  # from 0
    delimiter: str
    columns: list[str]


def read(name: str, blocks: Iterable[str], data: FileData, schema: Schema) -> Iterator[Piece]:
    csv.field_size_limit(records.MAX_RECORD_CHARACTERS)
    lines = records.lines(name, blocks)
    top = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not any(map(str.strip, top)):
        top = list(itertools.islice(itertools.dropwhile(str.isspace, lines), _HEADER_WITHIN_LINES))
    if top:
        header = _header(name, top, schema)
        if any(map(str.strip, top[: header.line])):
            yield Piece(warning=f"{name} has its header in line {header.line + 1}. The lines above it are left out.")
        rows = _rows(name, itertools.chain(top[header.line :], lines), header, data)
        yield from records.of_records(rows, schema, data.skip_bad_records)


def _header(name: str, top: Sequence[str], schema: Schema) -> _CsvHeader:
    """The first row that names the fields, with the delimiter that gives it the most cells."""
    by_delimiter = {each: list(_numbered_rows(top, each)) for each in _DELIMITERS}
    found = [(*row, each) for each, rows in by_delimiter.items() if (row := _row_naming(schema, rows))]
    if not found:
        tables = (cells for rows in by_delimiter.values() for _, cells in rows if sum(map(bool, cells)) > 1)
        raise InputError(f"{name}: {schema.missing(next(tables, [top[0].strip()]))} It needs a header row.")
    line, cells, columns, delimiter = min(found, key=lambda each: (each[0], -len(each[1])))
    column = next((each for each in columns if cells.count(each) > 1), None)
    if column:
        raise InputError(f"{name}, line {line + 1}: two columns are named {column}. Rename one.")
    return _CsvHeader(line, delimiter if len(cells) > 1 else _NO_DELIMITER, [each.strip() for each in columns])


def _numbered_rows(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 0
    for cells in reader:
        yield line, cells
        line = reader.line_num


def _row_naming(schema: Schema, rows: Iterable[tuple[int, list[str]]]) -> tuple[int, list[str], list[str]] | None:
    """A title may stand above it, but no row as wide as itself: the field's name would then be only a value."""
    widest = 0
    for line, cells in rows:
        if (_width(cells) > widest or widest == 1) and (columns := schema.columns(cells)):
            return line, cells, columns
        widest = max(widest, _width(cells))
    return None


def _width(cells: Sequence[str]) -> int:
    return max((number for number, each in enumerate(cells, 1) if each.strip()), default=0)


def _rows(name: str, lines: Iterator[str], header: _CsvHeader, data: FileData) -> Iterator[Record]:
    first = next(lines)
    delimiter = header.delimiter
    reader = csv.reader(
        itertools.chain([first], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if data.csv_quotes else csv.QUOTE_NONE,
        skipinitialspace=0 < first.count(delimiter) == first.count(f"{delimiter} "),
        strict=True,
    )
    line = header.line + 1
    # Tab-separated files are often written with no quoting at all, so that a quotation mark can be a stray one.
    is_tsv = delimiter == "\t" or (delimiter == _NO_DELIMITER and ".tsv" in posixpath.basename(name).lower())
    checks_quotes = is_tsv and data.csv_quotes == "auto"
    try:
        names = next(reader)
        indices = {column: [each.strip(' "') for each in names].index(column) for column in header.columns}
        width = _width(names)
        line = header.line + reader.line_num + 1
        for row in reader:
            if checks_quotes and _may_be_several_rows(row, width):
                raise InputError(
                    f"{name}, line {line}: a quotation mark joins the lines up to {header.line + reader.line_num} "
                    f"into one row, but each of them could be a row of its own. {_UNQUOTE} If they enclose cells, "
                    "set data.csv_quotes=true."
                )
            if len(row) >= width and not any(row[len(names) :]):
                if row != names:  # as in files that were joined
                    yield f"{name}, line {line}", {column: row[index] for column, index in indices.items()}
            elif any(map(str.strip, row)):
                advice = "Text with a delimiter or a newline in it needs quotation marks."
                yield f"{name}, line {line}", BadRecord(f"it has {len(row)} cells, and the header {width}. {advice}")
            line = header.line + reader.line_num + 1
    except (csv.Error, ValueError) as error:
        # It is not skipped as a bad record, since an open quotation swallows the rows after it.
        cause = records.too_long() if "field limit" in str(error) else f"invalid CSV ({error})."
        raise InputError(f"{name}, line {line}: {cause} {_UNQUOTE}") from None


def _may_be_several_rows(row: Sequence[str], width: int) -> bool:
    """Says whether a row of a TSV file spans several lines that each have all the header's cells."""
    lines = [line for line in "\t".join(row).split("\n") if line]
    return len(lines) > 1 and all(line.count("\t") >= width - 1 for line in lines)
