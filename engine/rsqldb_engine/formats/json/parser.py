"""Messages that each hold one JSON object."""

from collections.abc import Sequence
from dataclasses import dataclass

from rsqldb_engine.formats.json.columns import ColumnReader
from rsqldb_engine.formats.json.text import JsonText
from rsqldb_engine.formats.parsed import Faults, Parsed, set_aside_invalid_text
from rsqldb_engine.formats.protocols import Field
from rsqldb_engine.formats.spans import Spans, without_byte_order_marks
from rsqldb_engine.formats.spelling import Spelling
from rsqldb_storage.values import Values


@dataclass(frozen=True)
class JsonParser:
    fields: Sequence[Field]
    spelling: Spelling

    def parse(self, values: Values) -> Parsed:
        text, documents, faults = open_documents(values)
        parsed = ColumnReader(text, self.spelling).rows(documents, self.fields)
        return Parsed(parsed.frame, parsed.blank, faults + parsed.faults)


def open_documents(values: Values) -> tuple[JsonText, Spans, Faults]:
    text = JsonText(values.data)
    documents, faults = set_aside_invalid_text(text.data, without_byte_order_marks(text.data, Spans.of(values)))
    carriage_returns = documents.is_filled() & (text.data[documents.ends - 1] == ord("\r"))
    return text, Spans(documents.starts, documents.ends - carriage_returns), faults
