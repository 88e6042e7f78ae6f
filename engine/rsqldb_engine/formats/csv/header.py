"""Finding a CSV file's separator and header from its first lines."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Final, NamedTuple

import polars as pl

from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.formats.cells import read_cells
from rsqldb_engine.formats.csv.dialect import Dialect
from rsqldb_engine.formats.csv.numbers import plain_number
from rsqldb_engine.formats.options import flag
from rsqldb_engine.formats.text.value_format import ValueFormat, computed

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_ROWS = 50
_NULLS = ("", "NULL", "null", "\\N")


class CsvRow(NamedTuple):
    cells: list[str]
    last_line: int


def first_rows(head: str, options: Mapping[str, str]) -> dict[str, list[CsvRow]]:
    """For each separator that the file may have, its first rows that are not empty. `head` is the file's start."""
    dialect = Dialect.of(options, (), in_file=True)
    is_given = "csv.field-delimiter" in options
    separators = dialect.separator if is_given else _SEPARATORS.replace(dialect.quote or "?", "")
    return {separator: _rows(head, replace(dialect, separator=separator)) for separator in separators}


def column_names(cells: Sequence[str]) -> list[str]:
    """A header's cells as names that can be declared: an empty one is `column3`, and a second `a` is `a_2`."""
    names: dict[str, None] = {}
    for number, cell in enumerate(cells, 1):
        printable = "".join(character if character.isprintable() else " " for character in cell)
        name = re.sub(r"\.|\$(?=\{)", "_", " ".join(printable.split())) or f"column{number}"
        name = base = name + "_" * (name.lower() == WEIGHT)
        for copy in count(2):
            if name not in names:
                break
            name = f"{base}_{copy}"
        names[name] = None
    return list(names)


def find_header(
    head: str, options: Mapping[str, str], types: Mapping[str, pl.DataType], optional: Collection[str] = ()
) -> tuple[Dialect, int]:
    """A file's dialect, and how many of its lines stand above the data.

    `types` has the declared columns. A file with no header may leave out those that are `optional`, all or none.
    """
    declared, has_header = tuple(types), flag(options, "csv.header")
    tables = first_rows(head, options)
    widths = {len(rows[0].cells) for rows in tables.values() if rows}
    order = declared if len(declared) in widths else tuple(name for name in declared if name not in optional)
    dialect = Dialect.of(options, order, in_file=True)
    candidates = [
        (names, separator, number)
        for separator, rows in tables.items()
        for number, row in enumerate(rows if has_header is not False else ())
        for names in [_match_names(row.cells, declared, is_header=bool(has_header))]
        if _names_enough(names, order, is_first=bool(has_header) or not number)
    ]
    for names, separator, number in sorted(candidates, key=lambda candidate: -sum(map(bool, candidate[0]))):
        rows, plain = tables[separator], replace(dialect, separator=separator)
        headed = _under_header(plain, names, rows[number].cells, head.split("\n")[rows[number].last_line - 1])
        if (lines_above := _lines_above_data(rows[: number + 1], plain, headed, types, options)) is not None:
            return headed, lines_above
    separator = max(tables, key=lambda each: any(len(row.cells) == len(order) for row in tables[each][:1]))
    rows, dialect = tables[separator], replace(dialect, separator=separator)
    if has_header is False or (not has_header and all(types[name] == pl.String for name in order)):
        dialect = replace(dialect, header=())  # A row that spells the columns' names is data like any other.
    return dialect, rows[0].last_line if has_header and rows else 0


def _lines_above_data(
    rows: Sequence[CsvRow],
    plain: Dialect,
    headed: Dialect,
    types: Mapping[str, pl.DataType],
    options: Mapping[str, str],
) -> int | None:
    """How many lines to skip if the last of these rows is the header, or None if it is data."""
    *above, candidate = rows
    names_all = set(plain.names) <= set(headed.names)
    if not above and (names_all or flag(options, "csv.header")):
        return candidate.last_line
    fits = _fits(candidate.cells, plain, types, options)
    if fits and all(fits) and not names_all:
        return None
    could_be_data = fits is not None and all(fits)
    for number, row in enumerate(above):
        fits = _fits(row.cells, plain if could_be_data else headed, types, options)
        is_title = names_all and len(headed.names) > 1 and not any(map(str.strip, row.cells[1:]))
        if fits is not None and (any(fits) or not (fits or is_title)):
            # A header below data, as in a sorted file, is skipped where it stands.
            return None if could_be_data else above[number - 1].last_line if number else 0
    return candidate.last_line


def _fits(
    cells: Sequence[str], dialect: Dialect, types: Mapping[str, pl.DataType], options: Mapping[str, str]
) -> list[bool] | None:
    """For each filled cell of a column that is not text, whether it has that type. None for a row of another width."""
    if len(cells) < len(dialect.names) or any(map(str.strip, cells[len(dialect.names) :])):
        return None
    value_format, fits = ValueFormat.of(options, "UTC"), []
    for name, cell in zip(dialect.names, cells, strict=False):
        if name and types[name] not in (pl.String, pl.Binary) and cell.strip() not in (*_NULLS, dialect.null):
            text = pl.Series([cell])
            if types[name].is_numeric():
                text = computed(text, plain_number(pl.first(), dialect))
            fits.append(not read_cells(text, types[name], value_format, name)[1])
    return fits


def _under_header(dialect: Dialect, names: tuple[str, ...], cells: list[str], line: str) -> Dialect:
    width = max(number for number, cell in enumerate(cells) if cell.strip()) + 1
    padded = width > 1 and all(cell != cell.strip() for cell in cells[1:width])
    all_quoted = dialect.separator.join(dialect.quote + cell + dialect.quote for cell in cells)
    quotes_all = line.startswith(all_quoted) and any(dialect.separator not in cell for cell in cells)
    return replace(dialect, names=names[:width], padded=padded, quotes_all=quotes_all, header=tuple(cells[:width]))


def _match_names(cells: Sequence[str], declared: Sequence[str], *, is_header: bool) -> tuple[str, ...]:
    """The declared name that each cell spells: exactly, else in another case, else with other spaces and marks."""
    names = [""] * len(cells)
    if is_header:
        usable = column_names(cells)
        cells = [name if name in declared else cell for cell, name in zip(cells, usable, strict=True)]
    for simplify in (str, _folded, simplest_name):
        unmatched = {simplify(name): name for name in declared if name not in names}
        names = [name or unmatched.pop(simplify(cell), "") for name, cell in zip(names, cells, strict=True)]
    return tuple(names)


def simplest_name(name: str) -> str:
    """Two spellings of a column's name match if they are equal in this form."""
    return re.sub(r"[\s_.-]+", "", _folded(name))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().strip('"').casefold()


def _names_enough(names: Sequence[str], declared: Sequence[str], *, is_first: bool) -> bool:
    """A header names two columns. In the first row one will do, in its own place or in a row of another width."""
    matches = sum(map(bool, names))
    in_place = any(name == column for name, column in zip(names, declared, strict=False))
    is_enough = matches >= max(min(2, len(declared)), 1)
    return is_enough or (is_first and matches == 1 and (in_place or len(names) != len(declared)))


def _rows(head: str, dialect: Dialect) -> list[CsvRow]:
    quoting: Final = csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE
    reader = csv.reader(
        io.StringIO(head), delimiter=dialect.separator, quotechar=dialect.quote or None, quoting=quoting
    )
    rows: list[CsvRow] = []
    try:
        while len(rows) < _HEADER_WITHIN_ROWS:
            cells = next(reader)
            if any(map(str.strip, cells)) and not (dialect.has_comments and cells[0].startswith("#")):
                rows.append(CsvRow(cells, reader.line_num))
    except (csv.Error, StopIteration):
        pass  # What cannot be read here is no header. The decoder will say what is wrong with it.
    return rows
