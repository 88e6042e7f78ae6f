"""What the formats of change events share: from the rows before and after each change to added and deleted rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from rsqldb_engine.core.batch import INDEX, INSTANT
from rsqldb_engine.formats.cdc.connect import is_object, only
from rsqldb_engine.formats.cdc.logical_types import convert
from rsqldb_engine.formats.json.columns import ColumnReader
from rsqldb_engine.formats.json.members import find_members
from rsqldb_engine.formats.json.parser import open_documents
from rsqldb_engine.formats.parsed import RowErrors, first_errors, map_blocks, moved, nulls, size_errors
from rsqldb_engine.formats.protocols import Decoded, DecodeOptions, Field
from rsqldb_engine.formats.text.spans import Spans, without_carriage_returns
from rsqldb_engine.formats.text.value_format import ValueFormat
from rsqldb_storage.common.values import Bytes, Integers, Mask, Values

_DELETED = "_deleted"

ReadColumn = Callable[[Spans, Field], tuple[pl.Series, RowErrors]]


class MetadataSource(NamedTuple):
    """Where an event has the value of a metadata column."""

    member: str
    """A member of the event, or `outer.inner`."""
    dtype: pl.DataType
    unit: str = "ms"


@dataclass(frozen=True)
class Changes:
    """Changes of one row each, in order."""

    messages: Integers
    before: Sequence[Spans]
    """The value of each wanted field."""
    after: Sequence[Spans]
    removes: Mask
    adds: Mask
    truncates: Mask
    read: ReadColumn


@dataclass(frozen=True)
class Events:
    """A block of messages, as a format has taken them apart."""

    changes: Iterable[Changes]
    members: Mapping[str, Spans]
    """Members of each message, by name. Among them are those that hold metadata."""
    errors: RowErrors


@dataclass(frozen=True)
class EventDecoder:
    """Gives a row for each row that a change deletes or adds. A truncation is a row whose `deleted` mark is null."""

    reading: DecodeOptions
    parse: Callable[[ColumnReader, Spans], Events]
    metadata: Mapping[str, MetadataSource]

    def decode(self, values: Values, keys: Values | None = None) -> Decoded:
        frames, errors = [], []
        for first, (frame, found) in map_blocks(self._decode_block, values):
            frames.append(frame.with_columns(pl.col(INDEX) + first) if first else frame)
            errors += [each.with_columns(pl.col(INDEX) + first) for each in found]
        rows = pl.concat(frames, rechunk=True)
        if (rejected := first_errors(errors)) is not None:
            rows = rows.filter(~pl.col(INDEX).is_in(rejected[INDEX].implode()))
        return Decoded(rows.drop(INDEX, _DELETED, strict=False), rows[INDEX], rejected)

    def _decode_block(self, values: Values) -> tuple[pl.DataFrame, RowErrors]:
        if too_large := size_errors(values):
            return self._decode_block(Values.repeat(None, 1))[0], too_large
        data, documents, errors = open_documents(values)
        reader = ColumnReader(data, ValueFormat.of(self.reading.options, self.reading.zone))
        events = self.parse(reader, without_carriage_returns(data, documents))
        errors += events.errors
        parts = []
        for changes in events.changes:
            part, found = self._rows(changes)
            parts.append(part)
            errors += found
        rows = pl.concat(parts).sort(INDEX, maintain_order=True) if len(parts) > 1 else parts[0]
        messages = rows[INDEX].to_numpy()
        for field in self.reading.metadata:
            column, found = self._metadata(reader, events, field, messages)
            rows = rows.with_columns(column.alias(field.column))
            errors += moved(found, messages)
        return rows, errors

    def _rows(self, changes: Changes) -> tuple[pl.DataFrame, RowErrors]:
        removes = changes.removes & ~self._keeps_key(changes)
        slots = np.column_stack((removes | changes.truncates, changes.adds)).ravel().nonzero()[0]
        chosen, is_added = slots // 2, slots % 2 == 1
        messages, truncates = changes.messages[chosen], changes.truncates[chosen]
        columns, errors = [], []
        for field, before, after in zip(self.reading.fields, changes.before, changes.after, strict=True):
            column, found = changes.read(only(either(is_added, after[chosen], before[chosen]), ~truncates), field)
            if found and self.reading.key and field.name not in self.reading.key:  # A delete needs only its key.
                found = [kept for each in found if (kept := each.filter(is_added[each[INDEX].to_numpy()])).height]
            columns.append(column.alias(field.column))
            errors += moved(found, messages)
        deleted = pl.Series(self.reading.deleted or _DELETED, ~is_added).set(pl.Series(truncates), None)
        return pl.DataFrame([*columns, deleted, pl.Series(INDEX, messages)]), errors

    def _keeps_key(self, changes: Changes) -> Mask:
        """The updates whose new row replaces the old one by its primary key."""
        keeps = changes.removes & changes.adds & bool(self.reading.key_fields())
        updates = keeps.nonzero()[0]
        for field, before, after in zip(self.reading.fields, changes.before, changes.after, strict=True):
            if len(updates) and field.name in self.reading.key:
                old, new = (changes.read(spans[updates], field)[0] for spans in (before, after))
                keeps[updates] &= old.eq_missing(new).to_numpy()
        return keeps

    def _metadata(
        self, reader: ColumnReader, events: Events, field: Field, messages: Integers
    ) -> tuple[pl.Series, RowErrors]:
        source = self.metadata[field.name]
        outer, _, inner = source.member.partition(".")
        spans = events.members[outer][messages]
        if not len(spans):
            return nulls(field.dtype, 0), []
        if inner:
            (spans,) = fields_of(reader, spans, [inner])
        if source.dtype != INSTANT:
            return reader.column(spans, field.dtype, field.name)
        times, errors = ColumnReader(reader.data, replace(reader.value_format, unit=source.unit)).column(
            spans, INSTANT, field.name
        )
        column, misfits = convert(times, field.dtype, reader.value_format, field.name)
        return column, errors + misfits


def fields_of(
    reader: ColumnReader, objects: Spans, names: Iterable[str], declared: tuple[str, ...] = ()
) -> list[Spans]:
    """The named members of those values that are objects."""
    return find_members(reader.data, only(objects, is_object(reader, objects)), tuple(names), declared=declared).values


def either(where: Mask, one: Spans, other: Spans) -> Spans:
    return Spans(np.where(where, one.starts, other.starts), np.where(where, one.ends, other.ends))


def without_nulls(data: Bytes, documents: Spans) -> Spans:
    """The documents, with those that are just `null` made empty: they are tombstones."""
    is_null = documents.ends - documents.starts == len("null")
    for place, letter in enumerate(b"null"):
        is_null &= data.take(documents.starts + place, mode="clip") == letter
    return only(documents, ~is_null)
