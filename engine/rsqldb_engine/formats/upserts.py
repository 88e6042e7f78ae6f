"""Formats in which a message is one row: as inserts or, under a key, as upserts and deletes."""

from typing import Protocol

import numpy as np
import polars as pl

from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.formats.changes import BEFORE, DELETE, OP, ROW, order_changes
from rsqldb_engine.formats.keys import KeyWriter, parse_keys
from rsqldb_engine.formats.parsed import Parsed, Parser, moved, parse_in_blocks
from rsqldb_engine.formats.protocols import Decoded, DecodeOptions, Encoded, EncodeOptions, FormatError
from rsqldb_engine.formats.value_format import ValueFormat, overlay
from rsqldb_storage.messages import Messages, Values


class RowWriter(Protocol):
    def write(self, frame: pl.DataFrame) -> Values: ...


class RowDecoder:
    def __init__(self, parser: Parser, reading: DecodeOptions) -> None:
        self._parser = parser
        self._reading = reading
        self._key = reading.key_fields()
        self._spelling = ValueFormat.of(reading.options, reading.zone)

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
            return Parsed(frame, parsed.blank, parsed.faults)
        rows = deleted.nonzero()[0]
        gone = parse_keys(keys.take(rows), self._key, self._spelling)
        frame = frame.with_columns(overlay(frame[key.name], marks, key) for key in gone.frame)
        return Parsed(frame, parsed.blank & ~deleted, parsed.faults + moved(gone.faults, rows))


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


def key_writer(writing: EncodeOptions) -> KeyWriter | None:
    dtypes = {**writing.columns, **writing.hidden_key}
    return None if writing.key is None else KeyWriter({name: dtypes[name] for name in writing.key})
