"""The separator and the column names of a CSV file for which no columns are declared."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from rsqldb.common import types
from rsqldb.connectors.inference.text import MISSING_VALUE_MARKS, cell_type
from rsqldb_engine.formats.csv.header import CsvRow, column_names, first_rows
from rsqldb_engine.formats.options import flag


class CsvLayout(NamedTuple):
    names: list[str]
    options: dict[str, str]
    header_line: int
    """The line on which the header ends, or 0."""


def csv_layout(head: str, options: Mapping[str, str]) -> CsvLayout:
    """`head` is the start of the file."""
    tables = first_rows(head, options)
    separator = max(tables, key=lambda each: _regularity(tables[each]))
    if not (rows := tables[separator]):
        return CsvLayout([], {}, 0)
    added = {} if separator == "," else {"csv.field-delimiter": separator.replace("\t", "\\t")}
    width = _usual_width(rows)[0]
    rows = [row for row in rows if len(row.cells) >= width or _filled(row.cells) * 2 > width]
    # A title, or a row that names groups of columns, fills at most half of its cells.
    most_filled = max(_filled(row.cells) for row in rows)
    least_filled = min(most_filled, max(most_filled // 2 + 1, 3))
    first = next(at for at, row in enumerate(rows) if _filled(row.cells) >= least_filled or _is_index_header(row.cells))
    cells, has_header = rows[first].cells, flag(options, "csv.header")
    if has_header is None:
        has_header = _is_header(cells, [row.cells for row in rows[first + 1 :]], {**options, **added})
    if not has_header:
        return CsvLayout([f"column{number}" for number in range(1, width + 1)], {**added, "csv.header": "false"}, 0)
    names = column_names(cells[: max(at for at, cell in enumerate(cells) if cell.strip()) + 1])
    is_renamed = any(name != cell.strip() for name, cell in zip(names, cells, strict=False))
    return CsvLayout(names, {**added, **({"csv.header": "true"} if is_renamed else {})}, rows[first].last_line)


def _usual_width(rows: Sequence[CsvRow]) -> tuple[int, int]:
    """The most common number of cells, and how many rows have it."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts.items(), key=lambda item: (item[1], item[0]), default=(0, 0))


def _regularity(rows: Sequence[CsvRow]) -> tuple[bool, int, bool, int]:
    """Of two separators that split as many rows alike, the better leaves fewer of the other kinds in its cells."""
    width, count = _usual_width(rows)
    has_others = any(mark in cell for row in rows[:1] for cell in row.cells for mark in ";\t|")
    return width > 1, count, not has_others, width


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_index_header(cells: Sequence[str]) -> bool:
    """pandas writes no name above its index."""
    return not cells[0].strip() and _filled(cells) == len(cells) - 1


def _is_header(cells: Sequence[str], below: Sequence[Sequence[str]], options: Mapping[str, str]) -> bool:
    """It is if it has text above a column of another type, or is all text that does not come again below."""
    columns = {at: [row[at] for row in below if at < len(row)] for at, cell in enumerate(cells) if cell.strip()}
    words = [at for at in columns if cell_type(pl.Series([cells[at]]), options) == types.STRING]
    words = [at for at in words if cells[at].strip() not in ("NULL", "null", "\\N", *MISSING_VALUE_MARKS)]
    without_repeats = [[cell for cell in columns[at] if cell != cells[at]] for at in words]
    without_repeats = [[cell for cell in column if cell not in MISSING_VALUE_MARKS] for column in without_repeats]
    if any(cell_type(pl.Series(column, dtype=pl.String), options) != types.STRING for column in without_repeats):
        return True
    others = [row for row in below if row != cells]
    is_repeated = any(at < len(row) and row[at] == cells[at] for at in words for row in others)
    return len(words) == len(columns) and not is_repeated and not any(cells[at].strip().isdigit() for at in words)
