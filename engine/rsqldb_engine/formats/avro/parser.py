"""Parses messages that each hold one Avro record."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from rsqldb_engine.formats.avro import SCHEMA_OPTIONS, schema
from rsqldb_engine.formats.avro.columns import ColumnReader
from rsqldb_engine.formats.avro.framing import Framing, table_schema
from rsqldb_engine.formats.avro.resolution import default_of, resolved
from rsqldb_engine.formats.avro.schema import Type
from rsqldb_engine.formats.avro.walk import MAX_ITEMS, Walk
from rsqldb_engine.formats.parquet import convert, stored_names
from rsqldb_engine.formats.parsed import Parsed, RowErrors, errors_at, moved
from rsqldb_engine.formats.protocols import DecodeOptions
from rsqldb_engine.formats.text.value_format import ValueFormat
from rsqldb_storage.common.values import Integers, Mask, Values


def table_framing(reading: DecodeOptions) -> Framing:
    return Framing.of(schema.parse(table_schema(reading.options, reading.types)), reading.names)


def writer_parser(reading: DecodeOptions, text: str, references: Sequence[str]) -> "AvroParser":
    """For the messages of a writer's schema. The table's own gives aliases, and defaults for missing fields."""
    framing = Framing.of(schema.parse(text, references), reading.names, is_foreign=True)
    has_schema = any(name in reading.options for name in SCHEMA_OPTIONS)
    return AvroParser(reading, framing, is_framed=True, reader=table_framing(reading).record if has_schema else None)


class AvroParser:
    def __init__(
        self, reading: DecodeOptions, framing: Framing, *, is_framed: bool, reader: Type | None = None
    ) -> None:
        """`is_framed`: the messages had Confluent's header, which has been taken off."""
        self._framing = framing
        self._is_framed = is_framed
        self._fields = reading.fields
        self._value_format = ValueFormat.of(reading.options, reading.zone)
        self._wanted = stored_names(reading.fields, framing.record.names)
        self._defaults: dict[str, pl.Series] = {}
        self._reader_types: dict[str, Type] = {}
        if reader is not None:
            self._resolve(reader)

    def _resolve(self, reader: Type) -> None:
        for column, name in stored_names(self._fields, reader.names).items():
            self._reader_types[column] = reader.members[reader.names.index(name)]
            if column in self._wanted:
                continue
            if former := [alias for alias in reader.aliases.get(name, ()) if alias in self._framing.record.names]:
                self._wanted[column] = former[0]
            elif reader.defaults.get(name) is not None:
                self._defaults[column] = default_of(reader, name, self._value_format)

    def parse(self, values: Values) -> Parsed:
        walk, record = Walk(values), self._framing.record
        blank = (values.lengths() == 0) & (not self._is_framed)
        if (branch := self._framing.branch) is not None:  # The union's null is no row either.
            blank |= (values.lengths() == 1) & (walk.data.take(walk.ends - 1, mode="clip") == 2 * (1 - branch))
        starts, sound, errors = self._find_fields(walk, values.offsets[:-1], ~blank)
        messages = np.flatnonzero(sound)
        stored = {name: default.new_from_index(0, len(messages)) for name, default in self._defaults.items()}
        for name, stored_name in self._wanted.items():
            number, reader = record.names.index(stored_name), ColumnReader(walk, name)
            stored[name] = reader.column(record.members[number], starts[number][messages], messages)
            if name in self._reader_types:
                types = record.members[number], self._reader_types[name]
                stored[name] = resolved(stored[name], *types, self._value_format)
            errors += reader.errors
        parsed = convert(stored, len(messages), self._fields, self._value_format)
        frame = parsed.frame
        if len(messages) < len(values):
            rows = pl.Series(sound.cumsum() - 1).set(pl.Series(~sound), None)
            frame = frame.select(pl.all().gather(rows)) if frame.width else pl.DataFrame(height=len(values))
        return Parsed(frame, blank, errors + moved(parsed.errors, messages))

    def _find_fields(self, walk: Walk, firsts: Integers, filled: Mask) -> tuple[list[Integers], Mask, RowErrors]:
        """Where each field starts in each message, and which messages hold just one record."""
        record, messages = self._framing.record, np.arange(len(firsts))
        at, sound = firsts, filled
        errors: RowErrors = []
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
                errors += errors_at(broken & (walk.item_counts > MAX_ITEMS), too_many)
                errors += self._misfits(walk, firsts, broken, f"does not fit the Avro schema at the field {name}")
                sound = sound & ~broken
        errors += self._misfits(walk, firsts, sound & (at < walk.ends), "goes on after the Avro schema's last field")
        return starts, sound & (at == walk.ends), errors

    def _misfits(self, walk: Walk, firsts: Integers, where: Mask, reason: str) -> RowErrors:
        if not where.any():
            return []
        errors = errors_at(where & (walk.data[firsts] == ord("{")), f"the message {reason}; is it JSON?")
        if not self._is_framed:
            framed = where & (walk.data[firsts] == 0) & (walk.data.take(firsts + 1, mode="clip") == 0)
            errors += errors_at(framed, f"the message {reason}; is its 'format' 'avro-confluent'?")
        return errors + errors_at(where, f"the message {reason}")
