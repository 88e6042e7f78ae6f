"""Parses values that stand alone as text: in a CSV cell, a key or a raw message."""

import numpy as np
import polars as pl

from rsqldb_engine.formats.json.columns import ColumnReader
from rsqldb_engine.formats.json.items import ARRAY, find_items
from rsqldb_engine.formats.json.parser import open_documents
from rsqldb_engine.formats.parsed import RowErrors, errors_at, misfit, nulls
from rsqldb_engine.formats.text.from_text import read_text
from rsqldb_engine.formats.text.spans import Spans, values_of
from rsqldb_engine.formats.text.value_format import ValueFormat


def read_cells(
    text: pl.Series, dtype: pl.DataType, value_format: ValueFormat, place: str
) -> tuple[pl.Series, RowErrors]:
    if dtype.is_nested():
        return _read_nested(text, dtype, value_format, place)
    column = read_text(text, dtype, value_format)
    if column.null_count() == text.null_count():
        return column, []
    unread = column.is_null() & text.is_not_null()
    return column, errors_at(unread.to_numpy(), misfit(place, "'" + text.filter(unread) + "'", dtype, value_format))


def _read_nested(
    text: pl.Series, dtype: pl.DataType, value_format: ValueFormat, place: str
) -> tuple[pl.Series, RowErrors]:
    """In brackets, a cell that holds one JSON value is a valid array of one element."""
    if text.null_count() == len(text):
        return nulls(dtype, len(text)), []
    data, documents, _ = open_documents(values_of("[" + text + "]"))
    items = find_items(data, documents, ARRAY)
    single = np.bincount(items.owners, minlength=len(text)) == 1
    spans = Spans.empty(len(text))
    spans[single] = items.values[single[items.owners]]
    column, errors = ColumnReader(data, value_format).column(spans, dtype, place)
    unread = text.is_not_null().to_numpy() & ~single
    return column, errors_at(unread, misfit(place, "'" + text.filter(unread) + "'", dtype, value_format)) + errors
