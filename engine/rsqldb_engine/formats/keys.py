"""Encodes a row's key as a message's key: one column as its bare text, and several as a JSON object."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import frame_of
from rsqldb_engine.formats.cells import read_cells
from rsqldb_engine.formats.json.columns import ColumnReader
from rsqldb_engine.formats.json.members import find_members
from rsqldb_engine.formats.json.parser import open_documents
from rsqldb_engine.formats.json.writer import json_object
from rsqldb_engine.formats.parsed import Parsed, faults_at
from rsqldb_engine.formats.protocols import Field
from rsqldb_engine.formats.spans import cut, values_of, without_carriage_returns
from rsqldb_engine.formats.to_text import to_text
from rsqldb_engine.formats.value_format import ValueFormat, overlay
from rsqldb_storage.common.values import Values


class KeyWriter:
    def __init__(self, columns: Mapping[str, pl.DataType]) -> None:
        self._names = list(columns)
        # Minus zero equals zero, so both must give one key.
        values = {
            name: (
                pl.when(pl.nth(n) == 0).then(pl.nth(n).abs()).otherwise(pl.nth(n)) if dtype.is_float() else pl.nth(n),
                dtype,
            )
            for n, (name, dtype) in enumerate(columns.items())
        }
        self._object = json_object(values, None)
        self._bare = None
        if len(values) == 1 and not (only := next(iter(values.values())))[1].is_nested():
            text = to_text(*only, None)
            self._bare = pl.when(text.str.contains(r"^[^{\x{FEFF}]") & ~text.str.contains(r"^\s*\{|\r$")).then(text)

    def write(self, frame: pl.DataFrame) -> Values:
        if not self._names:
            return Values.repeat("{}", frame.height)
        frame = pl.DataFrame([frame[name] for name in self._names])
        if self._bare is None:
            return values_of(frame.select(self._object).to_series())
        keys = frame.select(self._bare).to_series()
        if keys.has_nulls():
            keys = overlay(keys, keys.is_null(), frame.filter(keys.is_null()).select(self._object).to_series())
        return values_of(keys)


def parse_keys(keys: Values, fields: Sequence[Field], spelling: ValueFormat) -> Parsed:
    data, documents, errors = open_documents(keys)
    members = find_members(data, documents, tuple(field.name for field in fields))
    named = np.logical_and.reduce([spans.is_filled() for spans in members.values])
    columns = []
    for field, spans in zip(fields, members.values, strict=True):
        column, found = ColumnReader(data, spelling).column(spans, field.dtype, field.name)
        columns.append(column.alias(field.column))
        errors += found
    if len(fields) > 1:
        names = ", ".join(field.name for field in fields)
        errors += faults_at(~named, f"the key of a delete must be a JSON object with {names}")
    elif not named.all():
        bare = pl.Series(cut(data, without_carriage_returns(data, documents), ~named))
        column, found = read_cells(bare, fields[0].dtype, spelling, fields[0].name)
        columns = [overlay(columns[0], pl.Series(~named), column.filter(~named)).alias(fields[0].column)]
        errors += found
    return Parsed(frame_of(columns, len(keys)), np.zeros(len(keys), np.bool_), errors)
