"""Converts a Parquet file's columns to the declared types."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import frame_of
from rsqldb_engine.formats.cells import read_cells
from rsqldb_engine.formats.json.writer import plain_text
from rsqldb_engine.formats.parsed import Parsed, RowErrors, errors_at, nulls
from rsqldb_engine.formats.protocols import Field
from rsqldb_engine.formats.text.spans import readable, values_of
from rsqldb_engine.formats.text.value_format import ValueFormat, computed


def stored_names(fields: Sequence[Field], stored: Sequence[str]) -> dict[str, str]:
    """For each field that the file has, in any letter case, its name there."""
    lowered = {name.lower(): name for name in stored}
    matched = (field.name for field in fields if field.name.lower() in lowered)
    return {name: name if name in stored else lowered[name.lower()] for name in matched}


def convert(stored: Mapping[str, pl.Series], height: int, fields: Sequence[Field], value_format: ValueFormat) -> Parsed:
    """`stored` has the file's columns under the fields' names."""
    columns, errors = [], []
    for field in fields:
        column, found = _column(stored.get(field.name, nulls(field.dtype, height)), field, value_format)
        columns.append(column.alias(field.column))
        errors += found
    return Parsed(frame_of(columns, height), np.zeros(height, np.bool_), errors)


def _column(stored: pl.Series, field: Field, value_format: ValueFormat) -> tuple[pl.Series, RowErrors]:
    """A value of another type goes through its text, so that it converts, or fails, as in any other format."""
    if stored.dtype == field.dtype:
        return stored, []
    if stored.dtype == pl.Binary and field.dtype == pl.String:
        text = readable(values_of(stored))
        changed = text.cast(pl.Binary).ne_missing(stored).to_numpy()
        return text, errors_at(changed, f"column {field.name}: the text is not UTF-8")
    if stored.dtype == pl.String and field.dtype == pl.Binary:
        return stored.cast(pl.Binary), []
    if stored.dtype.is_integer() and field.dtype.is_integer():
        column = stored.cast(field.dtype, strict=False)
        if column.null_count() == stored.null_count():
            return column, []
    return read_cells(
        computed(stored, plain_text(pl.first(), stored.dtype, None)), field.dtype, value_format, field.name
    )
