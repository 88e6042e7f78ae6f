"""Formats in which a message is one row: as inserts or, under a key, as upserts and deletes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

import numpy as np
import polars as pl
import pyarrow as pa

from rsqldb_engine.core.batch import INDEX, WEIGHT
from rsqldb_engine.core.step import REASON
from rsqldb_engine.formats.changes import BEFORE, DELETE, OP, ROW, order_changes
from rsqldb_engine.formats.keys import PLAIN_KEYS_OPTION, KeyReader, KeyWriter
from rsqldb_engine.formats.parsed import Parsed, Parser, RowErrors, first_errors, moved, nulls, parse_in_blocks
from rsqldb_engine.formats.protocols import Decoded, DecodeOptions, Encoded, EncodeOptions, FormatError
from rsqldb_engine.formats.text.value_format import overlay
from rsqldb_storage.common.pieces import join
from rsqldb_storage.messages import Messages, Values


class RowWriter(Protocol):
    def write(self, frame: pl.DataFrame) -> Values: ...


class RowDecoder:
    def __init__(self, parser: Parser, reading: DecodeOptions) -> None:
        self._parser = parser
        self._reading = reading
        self._key = reading.key_fields()
        self._key_reader = KeyReader(reading)

    def decode(self, values: Values, keys: Values | None = None) -> Decoded:
        parsed = parse_in_blocks(self._parser, values, self._reading.fields)
        return (parsed if self._reading.deleted is None else self._with_deletes(parsed, values, keys)).decoded()

    def _with_deletes(self, parsed: Parsed, values: Values, keys: Values | None) -> Parsed:
        deleted = np.zeros(len(values), np.bool_)
        if keys is not None and self._key:
            deleted = parsed.blank & (values.lengths() == 0) & (keys.lengths() > 0)
        marks = pl.Series(self._reading.deleted, deleted)
        frame = parsed.frame.with_columns(marks)
        if keys is None or not deleted.any():
            return Parsed(frame, parsed.blank, parsed.errors)
        rows = deleted.nonzero()[0]
        gone = self._key_reader.parse(keys.take(rows))
        frame = frame.with_columns(overlay(frame[key.name], marks, key) for key in gone.frame)
        return Parsed(frame, parsed.blank & ~deleted, parsed.errors + moved(gone.errors, rows))


class RowEncoder:
    def __init__(self, writer: RowWriter, writing: EncodeOptions) -> None:
        if writing.updating and writing.key is None:
            raise FormatError("An updating result needs a PRIMARY KEY on its table, or 'format' = 'debezium-json'.")
        self._writer = writer
        self._key = writing.key
        self._key_writer = key_writer(writing)

    def encode(self, frame: pl.DataFrame) -> Encoded:
        if WEIGHT not in frame.columns or not (frame[WEIGHT] < 0).any():
            return Encoded(Messages(self._writer.write(frame), self._keys(frame)))
        changes = order_changes(frame, self._key).filter(pl.col(OP) != BEFORE)
        frame = frame[changes[ROW]]
        deletes = int((changes[OP] == DELETE).sum())
        values = self._writer.write(frame.slice(deletes))
        if deletes:
            values = Values.concat([Values.repeat(None, deletes), values])
        return Encoded(Messages(values, self._keys(frame)), changes[ROW])

    def _keys(self, frame: pl.DataFrame) -> Values | None:
        return None if self._key_writer is None else self._key_writer.write(frame)


class CheckedWriter(Protocol):
    def write(self, rows: pl.DataFrame) -> tuple[Any, RowErrors]:
        """An Arrow array with each row's bytes, and the rows that the schema refuses."""


class _Placeholders:
    def write(self, frame: pl.DataFrame) -> Values:
        return Values.repeat(b"", frame.height)


class CheckedEncoder:
    """For a format with a schema, which can refuse a row, as for a NULL in a field that allows none."""

    def __init__(self, writer: CheckedWriter, writing: EncodeOptions, header: Callable[[], bytes] = bytes) -> None:
        """`header` gives what precedes each message. It may ask a registry, so it is called once, for the first row."""
        self._writer = writer
        self._names = list(writing.columns)
        self._header = cache(header)
        self._changes = RowEncoder(_Placeholders(), writing)

    def encode(self, frame: pl.DataFrame) -> Encoded:
        changes = self._changes.encode(frame)
        deletes = int(changes.messages.values.is_missing().sum())  # They come first.
        rows = pl.DataFrame([frame[name] for name in self._names] or None, height=frame.height)
        rows = rows if changes.rows is None else rows[changes.rows.slice(deletes)]
        records, errors = self._writer.write(rows)
        if len(records) and (header := self._header()):
            records = join(pa.repeat(pa.scalar(header, pa.large_binary()), len(records)), records)
        values = Values.concat([Values.repeat(None, deletes), Values.from_arrow(records)])
        reasons = None
        if (first := first_errors(errors)) is not None:
            reasons = nulls(pl.String(), len(values)).scatter(first[INDEX] + deletes, first[REASON])
        return Encoded(replace(changes.messages, values=values), changes.rows, reasons)


def key_writer(writing: EncodeOptions) -> KeyWriter | None:
    dtypes, is_plain = {**writing.columns, **writing.hidden_key}, PLAIN_KEYS_OPTION in writing.options
    return None if writing.key is None else KeyWriter({name: dtypes[name] for name in writing.key}, is_plain=is_plain)
