"""The raw format: a whole message is one column's value, as bytes or as text."""

from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from rsqldb_engine.formats.cells import read_cells
from rsqldb_engine.formats.json.writer import plain_text
from rsqldb_engine.formats.parsed import Parsed, set_aside_invalid_text
from rsqldb_engine.formats.protocols import DecodeOptions, EncodeOptions, Field, FormatError
from rsqldb_engine.formats.text.spans import Spans, cut, values_of
from rsqldb_engine.formats.text.value_format import ValueFormat
from rsqldb_storage.common.values import Values


@dataclass(frozen=True)
class RawParser:
    field: Field | None
    value_format: ValueFormat

    @staticmethod
    def of(reading: DecodeOptions) -> "RawParser":
        _require_one(reading.names or [""])
        return RawParser(reading.fields[0] if reading.fields else None, ValueFormat.of(reading.options, reading.zone))

    def parse(self, values: Values) -> Parsed:
        missing = values.is_missing()
        if self.field is None:
            return Parsed(pl.DataFrame(height=len(values)), missing, [])
        if self.field.dtype == pl.Binary:
            return Parsed(pl.Series(self.field.column, values.to_arrow()).to_frame(), missing, [])
        spans, errors = set_aside_invalid_text(values.data, Spans.of(values))
        present = ~missing if self.field.dtype == pl.String else spans.is_filled()
        text = pl.Series(cut(values.data, spans, present))
        column, found = read_cells(text, self.field.dtype, self.value_format, self.field.name)
        return Parsed(column.to_frame(self.field.column), missing, errors + found)


class RawWriter:
    def __init__(self, writing: EncodeOptions) -> None:
        _require_one(writing.columns)
        [(self._name, dtype)] = writing.columns.items()
        self._text = pl.first() if dtype == pl.Binary else plain_text(pl.first(), dtype, writing.shown_zone)

    def write(self, frame: pl.DataFrame) -> Values:
        """NULL is written as an empty message, since one with no value would be no row."""
        values = values_of(frame[self._name].to_frame().select(self._text).to_series())
        return Values(values.data, values.offsets)


def _require_one(columns: Collection[str]) -> None:
    if len(columns) != 1:
        raise FormatError(f"The format 'raw' needs a table of one column, but this has {len(columns)}.")
