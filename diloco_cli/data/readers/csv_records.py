"""CSV and TSV as spreadsheets save them. The header is the row that names `data.field`, and it shows the delimiter.

pyarrow's reader must be told both, and cannot say on which line a row is that has a quoted newline before it.
"""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from diloco_cli.data.readers import records
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.readers.records import BadRecord, Record
from diloco_cli.errors import InputError
from diloco_cli.spec.data import TextData

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, whose text may have any of them unquoted
_HEADER_WITHIN_LINES = 20


class _CsvHeader(NamedTuple):
    line: int  # from 0
    delimiter: str
    column: str


def read(name: str, blocks: Iterable[str], data: TextData) -> Iterator[Piece]:
    csv.field_size_limit(records.MAX_RECORD_CHARACTERS)
    lines = records.lines(name, blocks)
    top = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not any(map(str.strip, top)):
        top = list(itertools.islice(itertools.dropwhile(str.isspace, lines), _HEADER_WITHIN_LINES))
    if top:
        header = _header(name, top, data.field)
        if any(map(str.strip, top[: header.line])):
            yield Piece(warning=f"{name} has its header in line {header.line + 1}. The lines above it are left out.")
        yield from records.of_records(_rows(name, itertools.chain(top[header.line :], lines), header, data), data)


def _header(name: str, top: Sequence[str], field: str) -> _CsvHeader:
    """A title may stand above it, but no row as wide as itself: the field's name would then be only a value."""
    widest: list[str] = []
    for number, line in enumerate(top):
        parsed = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True), []) for each in _DELIMITERS}
        for delimiter, cells in parsed.items():
            named = [cell for cell in cells if cell.strip()]
            if (len(named) > len(widest) or len(widest) == 1) and (column := records.matching_name(named, field)):
                if named.count(column) > 1:
                    raise InputError(f"{name}, line {number + 1}: two columns are named {column}. Rename one.")
                return _CsvHeader(number, delimiter if len(cells) > 1 else _NO_DELIMITER, column.strip())
        widest = max(widest, *([cell for cell in cells if cell.strip()] for cells in parsed.values()), key=len)
    first_table_row = (next(csv.reader([line], delimiter=max(_DELIMITERS, key=line.count))) for line in top)
    present = next((cells for cells in first_table_row if sum(map(bool, cells)) > 1), [top[0].strip()])
    raise InputError(f"{name}: {records.no_field(field, present)} The columns need a header row.")


def _rows(name: str, lines: Iterator[str], header: _CsvHeader, data: TextData) -> Iterator[Record]:
    first, delimiter = next(lines), header.delimiter
    reader = csv.reader(
        itertools.chain([first], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if data.csv_quotes else csv.QUOTE_NONE,
        skipinitialspace=0 < first.count(delimiter) == first.count(f"{delimiter} "),
        strict=True,
    )
    line = header.line + 1
    try:
        names = next(reader)
        index = [each.strip(' "') for each in names].index(header.column)
        width = max(number for number, each in enumerate(names, 1) if each.strip())
        line = header.line + reader.line_num + 1
        for row in reader:
            if len(row) >= width and not any(row[len(names) :]):
                if row != names:  # as in files that were joined
                    yield f"{name}, line {line}", row[index]
            elif any(map(str.strip, row)):
                advice = "Text with a delimiter or a newline in it needs quotation marks."
                yield f"{name}, line {line}", BadRecord(f"it has {len(row)} cells, and the header {width}. {advice}")
            line = header.line + reader.line_num + 1
    except (csv.Error, ValueError) as error:
        # It is not skipped as a bad record, since an open quotation swallows the rows after it.
        advice = "If its quotation marks are ordinary characters, set data.csv_quotes=false."
        cause = records.too_long() if "field limit" in str(error) else f"invalid CSV ({error})."
        raise InputError(f"{name}, line {line}: {cause} {advice}") from None
