"""Parses messages that each hold one Avro record."""

import numpy as np
import polars as pl

from rsqldb_engine.formats.avro import ID_OPTION
from rsqldb_engine.formats.avro.columns import ColumnReader
from rsqldb_engine.formats.avro.framing import HEADER_BYTES, Framing
from rsqldb_engine.formats.avro.walk import MAX_ITEMS, Walk
from rsqldb_engine.formats.parquet import convert, stored_names
from rsqldb_engine.formats.parsed import Faults, Parsed, faults_at, moved
from rsqldb_engine.formats.protocols import DecodeOptions
from rsqldb_engine.formats.value_format import ValueFormat
from rsqldb_storage.common.values import Integers, Mask, Values


class AvroParser:
    def __init__(self, reading: DecodeOptions) -> None:
        dtypes = {field.name: field.dtype for field in reading.fields}
        self._framing = Framing.of(reading.options, {name: dtypes.get(name, pl.Null()) for name in reading.names})
        self._fields = reading.fields
        self._value_format = ValueFormat.of(reading.options, reading.zone)
        self._wanted = stored_names(reading.fields, self._framing.record.names)

    def parse(self, values: Values) -> Parsed:
        walk, record, blank = Walk(values), self._framing.record, values.lengths() == 0
        if (branch := self._framing.branch) is not None:  # The union's null is no row either.
            size = 1 + HEADER_BYTES * self._framing.is_confluent
            blank |= (values.lengths() == size) & (walk.data.take(walk.ends - 1, mode="clip") == 2 * (1 - branch))
        starts, sound, errors = self._find_fields(walk, values.offsets[:-1], ~blank)
        messages = np.flatnonzero(sound)
        stored = {}
        for name, stored_name in self._wanted.items():
            number, reader = record.names.index(stored_name), ColumnReader(walk, name)
            stored[name] = reader.column(record.members[number], starts[number][messages], messages)
            errors += reader.faults
        parsed = convert(stored, len(messages), self._fields, self._value_format)
        frame = parsed.frame
        if len(messages) < len(values):
            rows = pl.Series(sound.cumsum() - 1).set(pl.Series(~sound), None)
            frame = frame.select(pl.all().gather(rows)) if frame.width else pl.DataFrame(height=len(values))
        return Parsed(frame, blank, errors + moved(parsed.faults, messages))

    def _find_fields(self, walk: Walk, firsts: Integers, filled: Mask) -> tuple[list[Integers], Mask, Faults]:
        """Where each field starts in each message, and which messages hold just one record."""
        record, messages = self._framing.record, np.arange(len(firsts))
        at, sound, errors = self._unframe(walk, firsts, filled) if self._framing.is_confluent else (firsts, filled, [])
        if (branch := self._framing.branch) is not None:
            others = sound & (walk.data.take(at, mode="clip") != 2 * branch)
            errors += self._misfits(walk, firsts, others, "is neither null nor the record of the Avro schema")
            at, sound = at + 1, sound & ~others
        starts = []
        for name, member in zip(record.names, record.members, strict=True):
            starts.append(at)
            at = walk.past(member, np.where(sound, at, walk.ends + 1), messages)
            if (broken := sound & (at > walk.ends)).any():
                too_many = f"the message's arrays and maps have more than {MAX_ITEMS:,} items, or it is damaged"
                errors += faults_at(broken & (walk.item_counts > MAX_ITEMS), too_many)
                errors += self._misfits(walk, firsts, broken, f"does not fit the Avro schema at the field {name}")
                sound = sound & ~broken
        errors += self._misfits(walk, firsts, sound & (at < walk.ends), "goes on after the Avro schema's last field")
        return starts, sound & (at == walk.ends), errors

    def _unframe(self, walk: Walk, firsts: Integers, filled: Mask) -> tuple[Integers, Mask, Faults]:
        header = walk.data.take(firsts[:, None] + np.arange(HEADER_BYTES), mode="clip")
        framed = filled & (header[:, 0] == 0) & (firsts + HEADER_BYTES <= walk.ends)
        errors = faults_at(filled & ~framed, "the message lacks Confluent's header; is its 'format' plain 'avro'?")
        if (expected := self._framing.schema_id) is not None:
            ids = header[:, 1:].copy().view(">i4").ravel().astype(np.int64)
            others = framed & (ids != expected)
            reasons = "the message has schema id " + pl.Series(ids[others]).cast(pl.String)
            errors += faults_at(others, reasons + f", but '{ID_OPTION}' is {expected}")
            framed &= ~others
        return firsts + HEADER_BYTES, framed, errors

    def _misfits(self, walk: Walk, firsts: Integers, where: Mask, reason: str) -> Faults:
        if not where.any():
            return []
        errors = faults_at(where & (walk.data[firsts] == ord("{")), f"the message {reason}; is it JSON?")
        if not self._framing.is_confluent:
            framed = where & (walk.data[firsts] == 0) & (walk.data.take(firsts + 1, mode="clip") == 0)
            errors += faults_at(framed, f"the message {reason}; is its 'format' 'avro-confluent'?")
        return errors + faults_at(where, f"the message {reason}")
