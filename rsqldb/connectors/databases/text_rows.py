r"""Rows in the text format of PostgreSQL's COPY, in which we take all rows from both databases.

A row is one line, with tabs between its cells. `\N` is NULL, and a backslash escapes itself, tabs and line breaks. A
cell holds the text that the database prints, in a session whose time zone is UTC; bytes are `\x` and hex digits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from rsqldb.common.types import SqlType, TypeKind
from rsqldb_engine.core.arrays import frame_of
from rsqldb_engine.formats.cells import read_cells
from rsqldb_engine.formats.json.writer import plain_text
from rsqldb_engine.formats.parsed import Parsed, RowErrors, errors_at, lists_of, moved, nulls
from rsqldb_engine.formats.protocols import Field
from rsqldb_engine.formats.text.spans import values_of
from rsqldb_engine.formats.text.times import as_instant, as_local
from rsqldb_engine.formats.text.to_text import to_text
from rsqldb_engine.formats.text.types import instance
from rsqldb_engine.formats.text.value_format import ValueFormat, computed
from rsqldb_storage.common import pieces
from rsqldb_storage.common.values import Values

NULL = r"\N"
UNCHANGED = r"\U"
"""Ours: a long value that PostgreSQL left out of an update. It is read as NULL."""

ESCAPES = {"\\": "\\\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"}
_UNESCAPES = {escape: plain for plain, escape in ESCAPES.items()} | {r"\b": "\b", r"\f": "\f", r"\v": "\v"}
_TAB = ord("\t")
_CELL = pl.first()
_ARRAY_ELEMENT = r'(?s)"(?:[^"\\]|\\.)*"|[^,{}]+'


class Cells:
    """The cells of rows that each have `width` of them."""

    def __init__(self, rows: Values, width: int) -> None:
        self._rows = rows
        self._ends = np.flatnonzero(rows.data - np.uint8(_TAB) < 2).reshape(len(rows), width)  # Tab or newline.

    def __len__(self) -> int:
        return len(self._rows)

    def escaped(self, column: int) -> Any:
        """An Arrow array of a column's cells as they stand."""
        starts = self._ends[:, column - 1] + 1 if column else self._rows.offsets[:-1]
        return pieces.stretches(self._rows.data, starts, self._ends[:, column], text=True)

    def text(self, column: int) -> pl.Series:
        cells = pl.Series(self.escaped(column))
        if not cells.str.contains("\\", literal=True).any():
            return cells
        return computed(cells, pl.when(~_CELL.is_in([NULL, UNCHANGED])).then(_CELL.str.replace_many(_UNESCAPES)))


def escape(text: pl.Expr) -> pl.Expr:
    return text.str.replace_many(ESCAPES).fill_null(NULL)


def join_cells(escaped: pl.DataFrame) -> Values:
    return values_of(escaped.select(pl.concat_str(pl.all(), separator="\t")).to_series())


def decode(cells: Cells, wanted: Sequence[tuple[Field, int | None, SqlType]], zone: str) -> Parsed:
    """`wanted` gives each field's place among the cells, or None where it is NULL, and its type in the database."""
    columns, errors = [], []
    for field, place, source in wanted:
        column = nulls(field.dtype, len(cells))
        if place is not None:
            column, found = _decode_column(cells.text(place), source, field.dtype, zone, field.name)
            errors += found
        columns.append(column.alias(field.column))
    return Parsed(frame_of(columns, len(cells)), np.zeros(len(cells), np.bool_), errors)


def _decode_column(
    text: pl.Series, source: SqlType, dtype: pl.DataType, zone: str, name: str
) -> tuple[pl.Series, RowErrors]:
    if source.kind == TypeKind.ARRAY and isinstance(dtype, pl.List):
        return _decode_array(text, source.members[0], dtype, zone, name)
    if dtype == pl.Binary:
        is_hex = source.kind == TypeKind.BYTES
        return (text.str.slice(2).str.decode("hex") if is_hex else text.cast(pl.Binary)), []
    if source.kind == TypeKind.BOOLEAN and dtype != pl.String:  # MySQL's is a number, and true unless it is 0.
        if dtype == pl.Boolean:
            return computed(text, (_CELL != "f") & (_CELL != "0")), []
        text = text.replace({"t": "1", "f": "0"})
    if dtype.is_temporal() and text.str.starts_with("0000-00-00").any():  # MySQL's stand-in for NULL.
        text = computed(text, pl.when(~_CELL.str.starts_with("0000-00-00")).then(_CELL))
    if source.kind == TypeKind.TIMESTAMP_LTZ and dtype != pl.String:
        text = text.str.strip_suffix("+00") + "Z"
    return read_cells(text, dtype, ValueFormat(zone), name)


def _decode_array(
    text: pl.Series, element: SqlType, dtype: pl.List, zone: str, name: str
) -> tuple[pl.Series, RowErrors]:
    """PostgreSQL's array literal, such as `{1,NULL,"a b"}`, which may begin with its bounds."""
    literals = text.str.replace(r"^[\[\]0-9:-]+=", "")
    items = literals.str.extract_all(_ARRAY_ELEMENT)
    lengths = items.list.len().fill_null(0).to_numpy()
    flat = pl.Series(items.to_arrow().flatten()).cast(pl.String)
    inside = _CELL.str.slice(1).str.strip_suffix('"').str.replace_all(r"(?s)\\(.)", "$1")
    flat = computed(flat, pl.when(_CELL.str.starts_with('"')).then(inside).when(_CELL != "NULL").then(_CELL))
    values, errors = _decode_column(flat, element, instance(dtype.inner), zone, name)
    owners = np.repeat(np.arange(len(text)), lengths)
    lists = lists_of(values, owners, len(text))
    column = pl.select(pl.when(text.is_not_null()).then(lists)).to_series()
    is_nested = literals.str.starts_with("{{").fill_null(False).to_numpy()
    too_deep = errors_at(is_nested, f"column {name}: the array has several dimensions; declare it as a STRING")
    return column, too_deep + moved(errors, np.repeat(np.arange(len(text)), lengths))


def encode(value: pl.Expr, dtype: pl.DataType, target: SqlType, zone: str) -> pl.Expr:
    """Our value as the text that the database reads into a column of type `target`. It is not escaped."""
    match dtype:
        case pl.Boolean() if target.kind != TypeKind.STRING:
            return value.cast(pl.Int8).cast(pl.String)
        case pl.Binary():
            return "\\x" + value.bin.encode("hex")
        case pl.Datetime(time_zone=None) if target.kind == TypeKind.TIMESTAMP_LTZ:
            return to_text(as_instant(value.to_physical(), zone).cast(dtype), dtype)
        case pl.Datetime(time_zone=str()) if target.kind != TypeKind.STRING:
            local = (
                value.to_physical() if target.kind == TypeKind.TIMESTAMP_LTZ else as_local(value.to_physical(), zone)
            )
            return to_text(local.cast(pl.Datetime("us")), pl.Datetime("us"))
        case pl.Duration():
            return value.to_physical().cast(pl.String) + " microseconds"
        case pl.List() if target.kind == TypeKind.ARRAY:
            element = encode(pl.element(), instance(dtype.inner), target.members[0], zone)
            quoted = '"' + element.str.replace_many({"\\": "\\\\", '"': '\\"'}) + '"'
            return "{" + value.list.eval(quoted.fill_null("NULL")).list.join(",") + "}"
    return plain_text(value, dtype, None)
