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
from diloco_cli.data.readers.records import BadRecord, Cells, Record, Schema
from diloco_cli.errors import InputError
from diloco_cli.spec.data import FileData

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, whose text may have any of them unquoted
_HEADER_WITHIN_LINES = 20
_UNQUOTE = "If its quotation marks are ordinary characters, set data.csv_quotes=false."


class _CsvHeader(NamedTuple):
    line: int  # from 0
    delimiter: str
    columns: list[str]  # those that the schema reads


class _HeaderCandidate(NamedTuple):
    """A row that names the schema's fields when it is split at this delimiter."""

    line: int  # from 0
    delimiter: str
    cells: list[str]
    columns: list[str]


def read(name: str, blocks: Iterable[str], data: FileData, schema: Schema) -> Iterator[Piece]:
    """Finds the header among the first lines of a CSV or TSV file, and yields the pieces of the rows below it."""
    csv.field_size_limit(records.MAX_RECORD_CHARACTERS)
    lines = records.lines(name, blocks)
    top = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if _are_blank(top):
        top = list(itertools.islice(itertools.dropwhile(str.isspace, lines), _HEADER_WITHIN_LINES))
    if not top:
        return

    header = _header(name, top, schema)
    if not _are_blank(top[: header.line]):
        yield Piece(warning=f"{name} has its header in line {header.line + 1}. The lines above it are left out.")
    rows = _rows(name, itertools.chain(top[header.line :], lines), header, data)
    yield from records.of_records(rows, schema, data.skip_bad_records)


def _are_blank(texts: Iterable[str]) -> bool:
    return not any(map(str.strip, texts))


def _header(name: str, top: Sequence[str], schema: Schema) -> _CsvHeader:
    """Returns the first row that names the fields, with the delimiter that gives it the most cells."""
    rows_by_delimiter = {delimiter: list(_numbered_rows(top, delimiter)) for delimiter in DELIMITERS}
    candidates = []
    for delimiter, rows in rows_by_delimiter.items():
        candidate = _header_candidate(schema, rows, delimiter)
        if candidate:
            candidates.append(candidate)
    if not candidates:
        all_rows = (cells for rows in rows_by_delimiter.values() for _, cells in rows)
        table_rows = (cells for cells in all_rows if sum(map(bool, cells)) > 1)
        likely_names = next(table_rows, [top[0].strip()])
        raise InputError(f"{name}: {schema.missing(likely_names)} It needs a header row.")

    best = min(candidates, key=lambda candidate: (candidate.line, -len(candidate.cells)))
    repeated = next((column for column in best.columns if best.cells.count(column) > 1), None)
    if repeated:
        raise InputError(f"{name}, line {best.line + 1}: two columns are named {repeated}. Rename one.")
    delimiter = best.delimiter if len(best.cells) > 1 else _NO_DELIMITER
    return _CsvHeader(best.line, delimiter, [column.strip() for column in best.columns])


def _numbered_rows(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the line, from 0, at which each row begins, and the row's cells."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 0
    for cells in reader:
        yield line, cells
        line = reader.line_num


def _header_candidate(schema: Schema, rows: Iterable[tuple[int, list[str]]], delimiter: str) -> _HeaderCandidate | None:
    """Returns the first row that names the schema's fields, if there is one.

    A title may stand above it, but no row as wide as itself: the field's name would then be only a value.
    """
    widest = 0
    for line, cells in rows:
        has_only_titles_above = widest == 1
        if _width(cells) > widest or has_only_titles_above:
            columns = schema.columns(cells)
            if columns:
                return _HeaderCandidate(line, delimiter, cells, columns)
        widest = max(widest, _width(cells))
    return None


def _width(cells: Sequence[str]) -> int:
    """Returns the number of cells up to the last one that is not blank."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _rows(name: str, lines: Iterator[str], header: _CsvHeader, data: FileData) -> Iterator[Record]:
    """Yields each row below the header as a record of the header's columns. `lines` begins with the header."""
    header_line = next(lines)
    delimiter = header.delimiter
    has_space_after_each_delimiter = 0 < header_line.count(delimiter) == header_line.count(f"{delimiter} ")
    reader = csv.reader(
        itertools.chain([header_line], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if data.csv_quotes else csv.QUOTE_NONE,
        skipinitialspace=has_space_after_each_delimiter,
        strict=True,
    )
    # Tab-separated files are often written with no quoting at all, so that a quotation mark can be a stray one.
    is_tsv = delimiter == "\t" or (delimiter == _NO_DELIMITER and ".tsv" in posixpath.basename(name).lower())
    checks_quotes = is_tsv and data.csv_quotes == "auto"

    line = header.line + 1  # where the row that is being read begins, from 1
    try:
        names = next(reader)
        bare_names = [cell.strip(' "') for cell in names]
        indices = {column: bare_names.index(column) for column in header.columns}
        width = _width(names)
        line = header.line + reader.line_num + 1
        for row in reader:
            if checks_quotes and _may_be_several_rows(row, width):
                raise InputError(
                    f"{name}, line {line}: a quotation mark joins the lines up to {header.line + reader.line_num} "
                    f"into one row, but each of them could be a row of its own. {_UNQUOTE} If they enclose cells, "
                    "set data.csv_quotes=true."
                )
            fits_header = len(row) >= width and not any(row[len(names) :])
            if fits_header:
                if row != names:  # files that were joined repeat their header
                    yield f"{name}, line {line}", Cells({column: row[index] for column, index in indices.items()})
            elif not _are_blank(row):
                advice = "Text with a delimiter or a newline in it needs quotation marks."
                yield f"{name}, line {line}", BadRecord(f"it has {len(row)} cells, and the header {width}. {advice}")
            line = header.line + reader.line_num + 1
    except (csv.Error, ValueError) as error:
        # This is never skipped as a bad record, since an open quotation swallows the rows after it.
        cause = records.too_long() if "field limit" in str(error) else f"invalid CSV ({error})."
        raise InputError(f"{name}, line {line}: {cause} {_UNQUOTE}") from None


def _may_be_several_rows(row: Sequence[str], width: int) -> bool:
    """Says whether a row of a TSV file spans several lines that each have all the header's cells."""
    lines = [line for line in "\t".join(row).split("\n") if line]
    return len(lines) > 1 and all(line.count("\t") >= width - 1 for line in lines)
