"""The change events of Canal and Maxwell, which read MySQL's binlog.

Both have a `type`, the row in `data` and, for an update, the former values of the changed columns in `old`. Canal's
`data` and `old` are arrays, with an element for each row.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from rsqldb_engine.core.batch import INSTANT
from rsqldb_engine.formats.cdc.connect import ConnectReader, ConnectType, is_object, only
from rsqldb_engine.formats.cdc.events import (
    Changes,
    EventDecoder,
    Events,
    MetadataSource,
    either,
    fields_of,
    without_nulls,
)
from rsqldb_engine.formats.json.columns import ColumnReader
from rsqldb_engine.formats.json.items import ARRAY, find_items
from rsqldb_engine.formats.json.members import find_members
from rsqldb_engine.formats.parsed import RowErrors, errors_at, moved
from rsqldb_engine.formats.protocols import DecodeOptions, Field, FormatError
from rsqldb_engine.formats.text.spans import Spans
from rsqldb_engine.formats.text.value_format import overlay
from rsqldb_storage.common.values import Integers, Mask

CANAL_FILTERS = {f"canal-json.{member}.include": member for member in ("database", "table")}

_ORIGIN = {member: MetadataSource(member, pl.String()) for member in ("database", "table")}
CANAL_METADATA = _ORIGIN | {
    "sql-type": MetadataSource("sqlType", pl.Map(pl.String(), pl.Int32())),
    "pk-names": MetadataSource("pkNames", pl.List(pl.String())),
    "ingestion-timestamp": MetadataSource("ts", INSTANT),
    "event-timestamp": MetadataSource("es", INSTANT),
}
MAXWELL_METADATA = _ORIGIN | {
    "primary-key-columns": MetadataSource("primary_key_columns", pl.List(pl.String())),
    "ingestion-timestamp": MetadataSource("ts", INSTANT, "s"),
}

_CANAL_DDL = ["CREATE", "ALTER", "ERASE", "QUERY", "RENAME", "CINDEX", "DINDEX", "GTID", "MHEARTBEAT"]
_HEXADECIMAL = {chr(byte): f"{byte:02x}" for byte in range(256)}
_MAXWELL_NOTES = "^(bootstrap-(start|complete)|(table|database)-(create|alter|drop))$"


def canal_decoder(reading: DecodeOptions) -> EventDecoder:
    filters = {member: _pattern(reading, key) for key, member in CANAL_FILTERS.items() if key in reading.options}
    return EventDecoder(reading, partial(_parse_canal, reading, filters), CANAL_METADATA)


def maxwell_decoder(reading: DecodeOptions) -> EventDecoder:
    return EventDecoder(reading, partial(_parse_maxwell, reading), MAXWELL_METADATA)


def _pattern(reading: DecodeOptions, key: str) -> str:
    pattern = f"^(?:{reading.options[key]})$"
    try:
        pl.Series([""]).str.contains(pattern)
    except pl.exceptions.ComputeError:
        raise FormatError(f"'{key}' is '{reading.options[key]}', which is not a regular expression.") from None
    return pattern


def _parse_canal(reading: DecodeOptions, filters: Mapping[str, str], reader: ColumnReader, documents: Spans) -> Events:
    members, kinds, skipped, errors = _open(reader, documents, CANAL_METADATA)
    for member, pattern in filters.items():
        skipped |= ~_text(reader, members[member]).str.contains(pattern).to_numpy()
    skipped |= kinds.is_in(_CANAL_DDL).to_numpy()
    inserts, updates, deletes, truncates = (
        kinds.is_in(names).to_numpy() & ~skipped for names in (["INSERT", "INIT"], ["UPDATE"], ["DELETE"], ["TRUNCATE"])
    )
    has_rows = inserts | updates | deletes
    reason = "not a Canal change: 'type' must be INSERT, UPDATE, DELETE or TRUNCATE"
    errors += errors_at(~(has_rows | truncates | skipped), reason)
    errors += errors_at(has_rows & ~_is_array(reader, members["data"]), "the change has no 'data' array")
    owners, rows = _elements(reader, only(members["data"], has_rows))
    old_owners, old_rows = _elements(reader, only(members["old"], updates))
    counts, old_counts = (np.bincount(each, minlength=len(documents)) for each in (owners, old_owners))
    is_paired = updates & (counts == old_counts)
    # Canal leaves `old` out where an update changed nothing.
    errors += errors_at(updates & ~is_paired & (old_counts > 0), "'old' and 'data' have different numbers of rows")
    old = Spans.empty(len(owners))
    old[is_paired[owners]] = old_rows[is_paired[old_owners]]
    changes, found = _changes(reading, reader, owners, rows, old, (updates | deletes)[owners], ~deletes[owners])
    is_canals = members["mysqlType"].is_filled()[owners]  # Flink, which writes bytes in base64, leaves it out.
    if is_canals.any():
        changes = _with_latin1_bytes(changes, reading, reader, is_canals)
    at = truncates.nonzero()[0]
    nothing, never = [Spans.empty(len(at))] * len(reading.fields), np.zeros(len(at), np.bool_)
    truncations = [Changes(at, nothing, nothing, never, never, ~never, changes.read)] if len(at) else []
    return Events([changes, *truncations], members, errors + found)


def _parse_maxwell(reading: DecodeOptions, reader: ColumnReader, documents: Spans) -> Events:
    members, kinds, skipped, errors = _open(reader, documents, MAXWELL_METADATA)
    skipped |= kinds.str.contains(_MAXWELL_NOTES).to_numpy()
    adds = kinds.is_in(["insert", "bootstrap-insert", "update"]).to_numpy()
    removes = kinds.is_in(["update", "delete"]).to_numpy()
    errors += errors_at(~(adds | removes | skipped), "not a Maxwell change: 'type' must be insert, update or delete")
    at = (adds | removes).nonzero()[0]
    old = only(members["old"], adds & removes)
    changes, found = _changes(reading, reader, at, members["data"][at], old[at], removes[at], adds[at])
    return Events([changes], members, errors + found)


def _open(
    reader: ColumnReader, documents: Spans, metadata: Mapping[str, MetadataSource]
) -> tuple[dict[str, Spans], pl.Series, Mask, RowErrors]:
    """Each event's members and its type, and which events are blank."""
    names = ("type", "data", "old", "mysqlType", *(source.member for source in metadata.values()))
    found = find_members(reader.data, without_nulls(reader.data, documents), names)
    members = dict(zip(names, found.values, strict=True))
    return members, _text(reader, members["type"]), found.blank.copy(), list(found.errors)


def _changes(
    reading: DecodeOptions, reader: ColumnReader, messages: Integers, rows: Spans, old: Spans, removes: Mask, adds: Mask
) -> tuple[Changes, RowErrors]:
    names = [field.name for field in reading.fields]
    after, former = (fields_of(reader, objects, names, reading.names) for objects in (rows, old))
    # A column that `old` names was changed, even if its value there is null.
    before = [either(was.is_filled(), was, now) for was, now in zip(former, after, strict=True)]

    def read(spans: Spans, field: Field) -> tuple[pl.Series, RowErrors]:
        return ConnectReader(reader, reader.value_format.unit).column(spans, ConnectType(), field.dtype, field.name)

    errors = moved(errors_at(~is_object(reader, rows), "the change has no row in 'data'"), messages)
    return Changes(messages, before, after, removes, adds, np.zeros_like(adds), read), errors


def _with_latin1_bytes(changes: Changes, reading: DecodeOptions, reader: ColumnReader, chosen: Mask) -> Changes:
    """In the chosen changes, a BYTES value is text with a character for each byte."""
    binary = [place for place, field in enumerate(reading.fields) if field.dtype == pl.Binary]
    if not binary:
        return changes
    # A value is known by where it starts, in whatever order it is read.
    starts = np.concatenate([row[place].starts[chosen] for row in (changes.before, changes.after) for place in binary])

    def read(spans: Spans, field: Field) -> tuple[pl.Series, RowErrors]:
        if field.dtype != pl.Binary:
            return changes.read(spans, field)
        is_latin1 = np.isin(spans.starts, starts) & reader.openings(spans)[1]
        column, errors = changes.read(only(spans, ~is_latin1), field)
        content = _text(reader, spans[is_latin1]).str.replace_many(_HEXADECIMAL).str.decode("hex", strict=False)
        column = overlay(column, pl.Series(is_latin1), content)
        misfits = is_latin1 & column.is_null().to_numpy()
        return column, errors + errors_at(misfits, f"column {field.name}: the value is not bytes in ISO 8859-1")

    return replace(changes, read=read)


def _text(reader: ColumnReader, spans: Spans) -> pl.Series:
    return reader.column(spans, pl.String(), "")[0].fill_null("")


def _is_array(reader: ColumnReader, spans: Spans) -> Mask:
    first_bytes, present = reader.openings(spans)
    arrays: Mask = present & (first_bytes == ord("["))
    return arrays


def _elements(reader: ColumnReader, spans: Spans) -> tuple[Integers, Spans]:
    """The elements of those values that are arrays, each beside its value's number."""
    if not len(arrays := _is_array(reader, spans).nonzero()[0]):
        return arrays, Spans.empty(0)
    items = find_items(reader.data, spans[arrays], ARRAY)
    return arrays[items.owners], items.values
