"""The types of a CSV file's columns, from their cells as text."""

from collections.abc import Mapping

import polars as pl

from rsqldb.common import types
from rsqldb.connectors.inference.inferred import Inferred
from rsqldb.connectors.inference.text import (
    DATE_ORDER,
    DECIMAL_SEPARATOR,
    MISSING_VALUE_MARKS,
    NULL_LITERAL,
    cell_type,
    exact_type,
    settling_options,
    why_text,
)

_TOTAL = r"(?i)^\s*(?:grand |sub-?)?(?:totals?|sum)\s*:?\s*$"


def infer_cells(cells: pl.DataFrame, options: Mapping[str, str]) -> Inferred:
    found = {column.name: cell_type(column, options) for column in cells}
    texts, added = [name for name, type_ in found.items() if type_ == types.STRING], {}
    data, warnings = _without_totals(cells, texts, options)
    remarks = []
    if NULL_LITERAL not in options and (mark := _missing_value_mark(data, texts, options)):
        added[NULL_LITERAL] = mark
        remarks.append(f"{mark!a} is read as NULL")
        data = data.with_columns(pl.col(pl.String).replace(mark, None))
    if _has_units(data, texts, options):
        remarks.append("the row below the header looks like units, and is rejected where it is not data")
        data = data.slice(1)
    if remarks or warnings:
        found |= {name: cell_type(data[name], options) for name in texts}
    others = [column for column in data if found[column.name] != types.STRING]
    unsettled = [column for column in data if found[column.name] == types.STRING]
    if settling := settling_options(unsettled, options, (DECIMAL_SEPARATOR, DATE_ORDER), others):
        options = {**options, **settling}
        found = {column.name: cell_type(column, options) for column in data}
    for column in data:
        if found[column.name] == types.DOUBLE:
            found[column.name] = exact_type(column) or types.DOUBLE
        elif found[column.name] == types.STRING and (why := why_text(column.name, column, options)):
            remarks.append(why)
    return Inferred(found, added | settling, tuple(remarks), warnings=tuple(warnings))


def _without_totals(
    cells: pl.DataFrame, texts: list[str], options: Mapping[str, str]
) -> tuple[pl.DataFrame, list[str]]:
    """A spreadsheet's row of totals must not turn its first column into text."""
    first = cells.to_series()
    if first.name not in texts or not (is_total := first.str.contains(_TOTAL).fill_null(False))[-1:].any():
        return cells, []
    remark = f"the row {first[-1]!a} looks like a total, which a sum over the other rows would count again"
    data = cells.filter(~is_total)
    return cells if cell_type(data.to_series(), options) == types.STRING else data, [remark]


def _missing_value_mark(cells: pl.DataFrame, texts: list[str], options: Mapping[str, str]) -> str | None:
    """A word such as R's `NA`, if it stands only among numbers, times or Booleans. In text it could be Namibia."""
    for mark in MISSING_VALUE_MARKS:
        marked = [cells[name] for name in texts if (cells[name] == mark).any()]
        if marked and all(cell_type(column.filter(column != mark), options) != types.STRING for column in marked):
            return mark
    return None


def _has_units(cells: pl.DataFrame, texts: list[str], options: Mapping[str, str]) -> bool:
    """Whether the first row is filled only with words above numbers, in several columns."""
    filled = [column for column in cells if len(column) > 1 and (column[0] or "").strip()]
    return len(filled) > 1 and all(
        column.name in texts and not any(map(str.isdigit, column[0])) and cell_type(column.slice(1), options).is_numeric
        for column in filled
    )
