"""Messages that each hold one JSON object."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from rsqldb_engine import native
from rsqldb_engine.formats.json.columns import ColumnReader
from rsqldb_engine.formats.parsed import Faults, Parsed, set_aside_invalid_text
from rsqldb_engine.formats.protocols import Field
from rsqldb_engine.formats.spans import Spans, is_ascii, without_byte_order_marks
from rsqldb_engine.formats.value_format import ValueFormat
from rsqldb_storage.common.values import Bytes, Values

_NOTICEABLE_BYTES = 2 << 20


@dataclass(frozen=True)
class JsonParser:
    fields: Sequence[Field]
    spelling: ValueFormat

    def parse(self, values: Values) -> Parsed:
        if native.library is None and len(values.data) > _NOTICEABLE_BYTES:
            _warn_once()
        data, documents, faults = open_documents(values)
        parsed = ColumnReader(data, self.spelling).rows(documents, self.fields)
        return Parsed(parsed.frame, parsed.blank, faults + parsed.faults)


def open_documents(values: Values) -> tuple[Bytes, Spans, Faults]:
    data = np.ascontiguousarray(values.data)
    if is_ascii(data):
        return data, Spans.of(values), []
    return data, *set_aside_invalid_text(data, without_byte_order_marks(data, Spans.of(values)))


@cache
def _warn_once() -> None:
    logging.getLogger("rsqldb.formats").warning(
        "JSON is decoded slowly, as there was no C compiler when RSQLDB was installed. Add one, and install it again."
    )
