"""Reads messages in Confluent's wire format, each by the parser for its schema's id."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from rsqldb_engine.formats.confluent import HEADER_BYTES
from rsqldb_engine.formats.parsed import Parsed, Parser, errors_at, merged
from rsqldb_engine.formats.protocols import Field, FormatError
from rsqldb_engine.formats.text.spans import Spans, cut
from rsqldb_storage.common.values import Integers, Mask, Values

_NO_HEADER = "the message lacks Confluent's header"


class FramedParser:
    """`parser_for` raises `FormatError` for an id that it cannot read, whose messages are then rejected."""

    def __init__(self, fields: Sequence[Field], parser_for: Callable[[int], Parser], unframed: Parser | str) -> None:
        """`unframed` parses the messages that have no header, or is the advice with which to reject them."""
        self._fields = fields
        self._parser_for = parser_for
        self._unframed = unframed
        self._parsers: dict[int, Parser] = {}
        self._lock = threading.Lock()

    def parse(self, values: Values) -> Parsed:
        framed, ids = headers(values)
        parts, errors, blank = [], [], values.lengths() == 0
        if isinstance(self._unframed, str):
            errors += errors_at(~framed & ~blank, _NO_HEADER + self._unframed)
        elif len(rows := (~framed).nonzero()[0]):
            parts.append((rows, self._unframed.parse(values if len(rows) == len(values) else values.take(rows))))
        for schema_id in np.unique(ids[framed]).tolist():
            chosen = framed & (ids == schema_id)
            try:
                parser = self._parser(schema_id)
            except FormatError as error:
                errors += errors_at(chosen, str(error))
            else:
                rows = chosen.nonzero()[0]
                parts.append((rows, parser.parse(without_prefix(values, rows, HEADER_BYTES))))
        return merged(parts, self._fields, blank, errors)

    def _parser(self, schema_id: int) -> Parser:
        with self._lock:  # Blocks are parsed side by side, and one request is enough.
            if schema_id not in self._parsers:
                self._parsers[schema_id] = self._parser_for(schema_id)
            return self._parsers[schema_id]


def headers(values: Values) -> tuple[Mask, Integers]:
    """Which messages have a header, and the id in each."""
    if not len(values):
        return np.zeros(0, np.bool_), np.zeros(0, np.int64)
    header = values.data.take(values.offsets[:-1, None] + np.arange(HEADER_BYTES), mode="clip")
    ids = header[:, 1:].copy().view(">i4").ravel().astype(np.int64)
    return (header[:, 0] == 0) & (ids >= 0) & (values.lengths() >= HEADER_BYTES), ids


def without_prefix(values: Values, rows: Integers, size: int | Integers) -> Values:
    """The chosen messages, less their first bytes."""
    spans = Spans.of(values)[rows]
    return Values.from_arrow(cut(values.data, Spans(spans.starts + size, spans.ends), binary=True))


def header(schema_id: int) -> bytes:
    return schema_id.to_bytes(HEADER_BYTES)
