"""Debezium's change events: the row before, the row after, and an `op`, with or without the schema envelope."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from rsqldb_engine.core.batch import INSTANT
from rsqldb_engine.formats.cdc.connect import ConnectReader, ConnectType, by_schema, is_object, only
from rsqldb_engine.formats.cdc.events import (
    Changes,
    EventDecoder,
    Events,
    MetadataSource,
    ReadColumn,
    either,
    fields_of,
    without_nulls,
)
from rsqldb_engine.formats.cdc.logical_types import DECIMALS_OPTION, UNITS_OPTION
from rsqldb_engine.formats.cdc.unavailable import JSON_SPELLINGS, may_be_unavailable
from rsqldb_engine.formats.json.columns import ColumnReader
from rsqldb_engine.formats.json.members import find_members
from rsqldb_engine.formats.options import choice, flag
from rsqldb_engine.formats.parsed import RowErrors, errors_at
from rsqldb_engine.formats.protocols import UNSTATED_PRECISION, DecodeOptions, Field, FormatError
from rsqldb_engine.formats.text.spans import Spans, cut
from rsqldb_engine.formats.text.value_format import ValueFormat, unit_of_precision
from rsqldb_storage.common.values import Bytes, Mask

_SCHEMA_OPTION = "debezium-json.schema-include"
OPTIONS = frozenset({_SCHEMA_OPTION, UNITS_OPTION, DECIMALS_OPTION})

METADATA = {
    "schema": MetadataSource("schema", pl.String()),
    "ingestion-timestamp": MetadataSource("ts_ms", INSTANT),
    "source.timestamp": MetadataSource("source.ts_ms", INSTANT),
    "source.database": MetadataSource("source.db", pl.String()),
    "source.schema": MetadataSource("source.schema", pl.String()),
    "source.table": MetadataSource("source.table", pl.String()),
    "source.properties": MetadataSource("source", pl.Map(pl.String(), pl.String())),
}

_MEMBERS = ("before", "after", "op", "source", "ts_ms")
_FULL = "in PostgreSQL, set the table's REPLICA IDENTITY to FULL"
_LONGEST_PLACEHOLDER = max(map(len, JSON_SPELLINGS))


def decoder(reading: DecodeOptions) -> EventDecoder:
    return EventDecoder(reading, _Parser(reading).parse, METADATA)


class _Parser:
    def __init__(self, reading: DecodeOptions) -> None:
        flag(reading.options, _SCHEMA_OPTION)  # Each message shows whether it has the envelope.
        self._reading = reading
        self._value_format = ValueFormat.of(reading.options, reading.zone, epoch_days=True)
        self._decimals = choice(reading.options, DECIMALS_OPTION, ("precise", "string", "double"))
        self._units = _units_by_column(reading)

    def parse(self, reader: ColumnReader, documents: Spans) -> Events:
        members, blank, errors = _unwrap(reader, documents)
        ops = reader.column(members["op"], pl.String(), "op")[0].fill_null("")
        creates, updates, deletes, truncates, notes = (
            ops.is_in(list(kinds)).to_numpy() for kinds in ("cr", "u", "d", "t", "m")
        )
        has_before = is_object(reader, members["before"])
        adds = creates | updates
        removes = deletes | (updates & has_before if self._reading.key else updates)
        is_known = adds | deletes | truncates | notes | blank
        errors += errors_at(~is_known, "not a Debezium change: 'op' must be c, r, u, d or t")
        errors += errors_at(removes & ~has_before, f"the change has no 'before' row; {_FULL}")
        errors += errors_at(adds & ~is_object(reader, members["after"]), "the change has no 'after' row")
        names = [field.name for field in self._reading.fields]
        before = fields_of(reader, only(members["before"], removes), names, self._reading.names)
        after = fields_of(reader, only(members["after"], adds), names, self._reading.names)
        for place, field in enumerate(self._reading.fields):
            if may_be_unavailable(field.dtype) and (updates & removes).any():
                unchanged = _is_placeholder(reader.data, only(after[place], updates & removes))
                if not self._reading.key:
                    lost = unchanged & _is_placeholder(reader.data, only(before[place], unchanged))
                    errors += errors_at(lost, f"column {field.name}: Debezium did not send the value; {_FULL}")
                # Without REPLICA IDENTITY FULL, a row before holds only the key.
                after[place] = either(unchanged & _is_telling(reader, before[place]), before[place], after[place])

        def changes() -> Iterator[Changes]:
            for schema, at in by_schema(reader.data, members["schema"]):
                old, new = ([spans[at] for spans in row] for row in (before, after))
                yield Changes(at, old, new, removes[at], adds[at], truncates[at], self._reader(reader.data, schema))

        return Events(changes(), members, errors)

    def _reader(self, data: Bytes, envelope: ConnectType) -> ReadColumn:
        row = envelope.member("after" if envelope.member("after").is_known else "before")
        json = ColumnReader(data, self._value_format)

        def read(spans: Spans, field: Field) -> tuple[pl.Series, RowErrors]:
            type_ = row.member(field.name)
            reader = ConnectReader(json, self._unit(field, type_.is_known), self._decimals)
            return reader.column(spans, type_, field.dtype, field.name)

        return read

    def _unit(self, field: Field, has_schema: bool) -> str | None:
        """For a number that has no logical type."""
        if unit := self._units.get(field.name.lower()):
            return unit
        if has_schema or field.precision is None or "timestamp.unit" in self._reading.options:
            return self._value_format.unit
        return None if field.precision == UNSTATED_PRECISION else unit_of_precision(field.precision)


def _units_by_column(reading: DecodeOptions) -> dict[str, str]:
    units = {}
    for entry in filter(str.strip, re.split("[,;]", reading.options.get(UNITS_OPTION, "").lower())):
        name, _, unit = (part.strip() for part in entry.rpartition(":"))
        if name not in map(str.lower, reading.names) or unit not in ("s", "ms", "us", "ns"):
            advice = "must list columns of the table, each with s, ms, us or ns, as in 'created:us, seen:ms'"
            raise FormatError(f"'{UNITS_OPTION}' has '{entry.strip()}', but {advice}.")
        units[name] = unit
    return units


def _unwrap(reader: ColumnReader, documents: Spans) -> tuple[dict[str, Spans], Mask, RowErrors]:
    """Each event's members and its envelope's schema, and which events are tombstones."""
    names = (*_MEMBERS, "schema", "payload")
    outer = find_members(reader.data, without_nulls(reader.data, documents), names)
    members = dict(zip(names, outer.values, strict=True))
    payload = only(members.pop("payload"), ~members["op"].is_filled())
    if (wrapped := is_object(reader, payload)).any():
        for name, inner in zip(_MEMBERS, fields_of(reader, payload, _MEMBERS), strict=True):
            members[name] = either(wrapped, inner, members[name])
    members["schema"] = only(members["schema"], wrapped)
    return members, outer.blank | (payload.is_filled() & ~reader.openings(payload)[1]), outer.errors


def _is_placeholder(data: Bytes, spans: Spans) -> Mask:
    found = spans.is_filled() & (spans.ends - spans.starts <= _LONGEST_PLACEHOLDER)
    if found.any():
        found[found] = pl.Series(cut(data, spans[found])).is_in(JSON_SPELLINGS).to_numpy()
    return found


def _is_telling(reader: ColumnReader, spans: Spans) -> Mask:
    """Which values could be long ones. Debezium fills a column that was not logged with null or an empty value."""
    return np.logical_and(reader.openings(spans)[1], spans.ends - spans.starts > len('""'))
