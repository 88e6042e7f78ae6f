"""Parses messages that each hold one JSON object."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rsqldb_engine.formats.json.columns import ColumnReader
from rsqldb_engine.formats.parsed import Parsed, RowErrors, set_aside_invalid_text
from rsqldb_engine.formats.protocols import Field
from rsqldb_engine.formats.text.spans import Spans, is_ascii, without_byte_order_marks
from rsqldb_engine.formats.text.value_format import ValueFormat
from rsqldb_storage.common.values import Bytes, Values


@dataclass(frozen=True)
class JsonParser:
    fields: Sequence[Field]
    value_format: ValueFormat
    declared: tuple[str, ...] = ()
    """The names of all the table's columns, of which the fields may be a few."""

    def parse(self, values: Values) -> Parsed:
        data, documents, errors = open_documents(values)
        parsed = ColumnReader(data, self.value_format).rows(documents, self.fields, declared=self.declared)
        return Parsed(parsed.frame, parsed.blank, errors + parsed.errors)


def open_documents(values: Values) -> tuple[Bytes, Spans, RowErrors]:
    data = np.ascontiguousarray(values.data)
    if is_ascii(data):
        return data, Spans.of(values), []
    return data, *set_aside_invalid_text(data, without_byte_order_marks(data, Spans.of(values)))
