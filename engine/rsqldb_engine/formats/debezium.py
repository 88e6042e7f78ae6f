"""Debezium's change events: the row before, the row after, and an `op`, with or without the schema envelope."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.connectors.protocols import INDEX
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.formats.changes import AFTER, BEFORE, DELETE, OP, ROW, order_changes
from rsqldb_engine.formats.json.columns import ColumnReader
from rsqldb_engine.formats.json.members import find_members
from rsqldb_engine.formats.json.parser import open_documents
from rsqldb_engine.formats.json.writer import JsonWriter, lines
from rsqldb_engine.formats.options import flag
from rsqldb_engine.formats.parsed import Faults, Parsed, faults_at, parse_in_blocks
from rsqldb_engine.formats.protocols import Decoded, DecodeOptions, Encoded, EncodeOptions, Field
from rsqldb_engine.formats.spans import Spans, cut, without_carriage_returns
from rsqldb_engine.formats.upserts import key_writer
from rsqldb_engine.formats.value_format import ValueFormat
from rsqldb_storage.common.values import Mask
from rsqldb_storage.messages import Messages, Values

SCHEMA_OPTION = "debezium-json.schema-include"

_REMOVES, _ADDS = "_removes", "_adds"
_NO_BEFORE = "the change has no 'before' row; in PostgreSQL, set the table's REPLICA IDENTITY to FULL"


class DebeziumDecoder:
    def __init__(self, reading: DecodeOptions) -> None:
        flag(reading.options, SCHEMA_OPTION)  # Each message shows whether it has the envelope.
        self._reading = reading
        self._before = [Field(each.name, f"_before{n}", each.dtype) for n, each in enumerate(reading.fields)]
        key = [(self._before[reading.fields.index(each)].column, each.column) for each in reading.key_fields()]
        self._parser = _EventParser(
            reading, self._before, key, ValueFormat.of(reading.options, reading.zone, epoch_days=True)
        )
        flags = [Field(name, name, pl.Boolean()) for name in (_REMOVES, _ADDS)]
        self._event_fields = [*self._before, *reading.fields, *flags]

    def decode(self, values: Values, keys: Values | None = None) -> Decoded:
        events = parse_in_blocks(self._parser, values, self._event_fields).decoded()
        frame = events.frame.with_columns(pl.int_range(pl.len()).alias(INDEX) if events.index is None else events.index)
        fields, deleted = self._reading.fields, self._reading.deleted or _REMOVES
        before = [pl.col(old.column).alias(new.column) for old, new in zip(self._before, fields, strict=True)]
        removed = frame.filter(_REMOVES).select(*before, pl.lit(True).alias(deleted), INDEX)
        added = frame.filter(_ADDS).select(*(each.column for each in fields), pl.lit(False).alias(deleted), INDEX)
        rows = pl.concat([removed, added]).sort(INDEX, maintain_order=True) if removed.height else added
        return Decoded(rows.drop(INDEX, _REMOVES, strict=False), rows[INDEX], events.faults)


@dataclass(frozen=True)
class _EventParser:
    """Gives a row for each event: its two rows side by side, and which of them count."""

    reading: DecodeOptions
    before: list[Field]
    key: list[tuple[str, str]]
    """Each key column's name before and after."""
    spelling: ValueFormat

    def parse(self, values: Values) -> Parsed:
        data, documents, faults = open_documents(values)
        reader = ColumnReader(data, self.spelling)
        (before, after, op), blank, found = _unwrap(reader, without_carriage_returns(data, documents))
        ops = reader.column(op, pl.String(), "op")[0].fill_null("")
        creates, updates, deletes = (ops.is_in(list(kinds)).to_numpy() for kinds in ("cr", "u", "d"))
        has_before, has_after = _is_object(reader, before), _is_object(reader, after)
        adds = creates | updates
        removes = deletes | (updates & has_before if self.key else updates)
        faults += found + faults_at(~(adds | deletes | blank), "not a Debezium change: 'op' must be c, r, u or d")
        faults += faults_at(removes & ~has_before, _NO_BEFORE)
        faults += faults_at(adds & ~has_after, "the change has no 'after' row")
        old = reader.rows(_only(before, removes & has_before), self.before)
        new = reader.rows(_only(after, adds & has_after), self.reading.fields)
        frame = pl.DataFrame([*old.frame, *new.frame, pl.Series(_REMOVES, removes), pl.Series(_ADDS, adds)])
        if self.key:
            keeps_key = pl.all_horizontal(pl.col(one).eq_missing(pl.col(other)) for one, other in self.key)
            frame = frame.with_columns(pl.col(_REMOVES) & ~(keeps_key & pl.col(_ADDS)))
        return Parsed(frame, blank, faults + old.faults + new.faults)


def _unwrap(reader: ColumnReader, documents: Spans) -> tuple[list[Spans], Mask, Faults]:
    """Each event's `before`, `after` and `op`, and which events are tombstones."""
    names = ("before", "after", "op")
    is_null = documents.ends - documents.starts == 4
    if is_null.any():
        is_null[is_null] = (pl.Series(cut(reader.data, documents[is_null])) == "null").to_numpy()
    outer = find_members(reader.data, _only(documents, ~is_null), (*names, "payload"))
    *parts, payload = outer.values
    wrapped = _is_object(reader, payload) & ~parts[2].is_filled()
    if wrapped.any():
        for part, inner in zip(parts, find_members(reader.data, payload[wrapped], names).values, strict=True):
            part[wrapped] = inner
    wraps_null = payload.is_filled() & ~reader.openings(payload)[1] & ~parts[2].is_filled()
    return parts, outer.blank | wraps_null, outer.faults


def _is_object(reader: ColumnReader, spans: Spans) -> Mask:
    first_bytes, present = reader.openings(spans)
    objects: Mask = present & (first_bytes == ord("{"))
    return objects


def _only(spans: Spans, where: Mask) -> Spans:
    return Spans(spans.starts, np.where(where, spans.ends, spans.starts))


class DebeziumEncoder:
    def __init__(self, writing: EncodeOptions) -> None:
        self._writer = JsonWriter(writing.columns, writing.shown_zone)
        self._key = writing.key
        self._key_writer = key_writer(writing)

    def encode(self, frame: pl.DataFrame) -> Encoded:
        if WEIGHT not in frame.columns:
            frame = frame.with_columns(pl.repeat(1, frame.height).alias(WEIGHT))
        written = self._writer.write(frame)
        changes = order_changes(frame, self._key)
        changes = changes.with_columns(text=pl.Series(cut(written.data, Spans.of(written))).gather(changes[ROW]))
        op, text = pl.col(OP), pl.col("text")
        event = (
            pl.when(op == AFTER)
            .then('{"before":' + text.shift(1) + ',"after":' + text + ',"op":"u"}')
            .when(op == DELETE)
            .then('{"before":' + text + ',"after":null,"op":"d"}')
            .otherwise('{"before":null,"after":' + text + ',"op":"c"}')
        )
        events = changes.with_columns(text=event).filter(op != BEFORE)
        keys = None if self._key_writer is None else self._key_writer.write(frame[events[ROW]])
        return Encoded(Messages(lines(events.select("text")), keys), events[ROW])
