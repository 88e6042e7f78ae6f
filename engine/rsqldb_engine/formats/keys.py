"""Encodes a row's key as a message's key: one column as its bare text, and several as a JSON object."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import frame_of, project
from rsqldb_engine.core.step import REASON
from rsqldb_engine.formats.cdc.connect import ConnectReader, ConnectType, by_schema, is_object, only
from rsqldb_engine.formats.cdc.events import either, fields_of
from rsqldb_engine.formats.cells import read_cells
from rsqldb_engine.formats.json.columns import ColumnReader
from rsqldb_engine.formats.json.members import find_members
from rsqldb_engine.formats.json.parser import open_documents
from rsqldb_engine.formats.json.writer import JsonWriter
from rsqldb_engine.formats.parsed import Parsed, Parser, errors_at, merged
from rsqldb_engine.formats.protocols import DecodeOptions
from rsqldb_engine.formats.text.spans import Spans, cut, values_of, without_carriage_returns
from rsqldb_engine.formats.text.to_text import to_text
from rsqldb_engine.formats.text.value_format import ValueFormat, computed, overlay
from rsqldb_storage.common.values import Values

PLAIN_KEYS_OPTION = "plain-keys"
"""Set for a topic that only we write, whose bare keys are never in the form of another serializer. Not for users."""

_JSON_STRING = r'^"(?:[^"\\]|\\.)*"$'
_CONNECT_STRUCT = r"^Struct\{.*\}$"
"""What Connect's StringConverter makes of a key, which escapes nothing."""
_UNREADABLE = "the key of the delete cannot be read"


class KeyWriter:
    def __init__(self, columns: Mapping[str, pl.DataType], *, is_plain: bool = False) -> None:
        """Unless `is_plain`, text that would read as the key of another serializer is written as an object."""
        self._names = list(columns)
        # Minus zero equals zero, so both must give one key.
        floats = [pl.nth(place) for place, dtype in enumerate(columns.values()) if dtype.is_float()]
        self._zeros = [pl.when(value == 0).then(value.abs()).otherwise(value) for value in floats]
        self._objects = JsonWriter(columns, None)
        self._bare = None
        if len(columns) == 1 and not (only := next(iter(columns.values()))).is_nested():
            text = to_text(pl.first(), only, None)
            misread = r"^\s*\{|\r$" + ("" if is_plain else rf"|^\x00|{_JSON_STRING}|{_CONNECT_STRUCT}")
            self._bare = pl.when(text.str.contains(r"^[^{\x{FEFF}]") & ~text.str.contains(misread)).then(text)

    def write(self, frame: pl.DataFrame) -> Values:
        if not self._names:
            return Values.repeat("{}", frame.height)
        frame = project(frame, self._names)
        frame = frame.with_columns(self._zeros) if self._zeros else frame
        if self._bare is None:
            return self._objects.write(frame)
        keys = frame.select(self._bare).to_series()
        if keys.has_nulls():
            objects = self._objects.write(frame.filter(keys.is_null()))
            keys = overlay(keys, keys.is_null(), pl.Series(cut(objects.data, Spans.of(objects))))
        return values_of(keys)


class KeyReader:
    """Reads the keys of deletes: our own, and those of Kafka Connect's and Confluent's serializers."""

    def __init__(self, reading: DecodeOptions) -> None:
        self._fields = reading.key_fields()
        self._value_format = ValueFormat.of(reading.options, reading.zone)
        self._is_plain = PLAIN_KEYS_OPTION in reading.options
        self._reading = reading

    def parse(self, keys: Values) -> Parsed:
        is_framed = keys.data[keys.offsets[:-1]] == 0
        if self._is_plain or not is_framed.any():
            return self._parse_text(keys)
        framed, text = is_framed.nonzero()[0], (~is_framed).nonzero()[0]
        parts = [(framed, self._parse_framed(keys.take(framed)))]
        parts += [(text, self._parse_text(keys.take(text)))] if len(text) else []
        return merged(parts, self._fields, np.zeros(len(keys), np.bool_), [])

    def _parse_framed(self, keys: Values) -> Parsed:
        parsed = self._framed.parse(keys)
        lacks_field = parsed.frame.select(pl.any_horizontal(pl.all().is_null())).to_series().to_numpy()
        errors = [each.with_columns((f"{_UNREADABLE}: " + pl.col(REASON)).alias(REASON)) for each in parsed.errors]
        errors += errors_at(lacks_field | parsed.blank, f"{_UNREADABLE}: it has no value for {self._names}")
        return Parsed(parsed.frame, np.zeros(len(keys), np.bool_), errors)

    @cached_property
    def _framed(self) -> Parser:
        from rsqldb_engine.formats.writer_schemas import key_parser

        return key_parser(self._reading)

    @property
    def _names(self) -> str:
        return ", ".join(field.name for field in self._fields)

    def _parse_text(self, keys: Values) -> Parsed:
        data, documents, errors = open_documents(keys)
        documents, reader = without_carriage_returns(data, documents), ColumnReader(data, self._value_format)
        names = tuple(field.name for field in self._fields)
        members = find_members(data, documents, names)
        is_named = np.logical_and.reduce([spans.is_filled() for spans in members.values])
        rows = is_named.nonzero()[0]
        parts = [(rows, reader.rows(documents[rows], self._fields))] if len(rows) else []
        if not is_named.all():
            envelope = find_members(data, only(documents, ~is_named), ("schema", "payload"))
            schemas, payloads = envelope.values
            is_wrapped = schemas.is_filled() & payloads.is_filled()
            if len(wrapped := is_wrapped.nonzero()[0]):
                for schema, at in by_schema(data, schemas[wrapped]):
                    parts.append((wrapped[at], self._unwrap(schema, reader, payloads[wrapped[at]])))
            is_bare = ~is_named & ~is_wrapped
            if len(self._fields) > 1:
                errors += errors_at(is_bare, f"the key of a delete must be a JSON object with {self._names}")
            elif len(rows := is_bare.nonzero()[0]):
                parts.append((rows, self._parse_bare(pl.Series(cut(data, documents[rows])))))
        return merged(parts, self._fields, np.zeros(len(keys), np.bool_), errors)

    def _unwrap(self, schema: ConnectType, json: ColumnReader, payloads: Spans) -> Parsed:
        """The payload of Connect's envelope is a struct of the key's fields, or the one value."""
        reader = ConnectReader(json, self._value_format.unit, "string")
        members, is_struct = (
            fields_of(json, payloads, (field.name for field in self._fields)),
            is_object(json, payloads),
        )
        columns, errors = [], []
        for field, spans in zip(self._fields, members, strict=True):
            spans = either(is_struct, spans, payloads) if len(self._fields) == 1 else spans
            type_ = schema.member(field.name) if schema.fields else schema
            column, found = reader.column(spans, type_, field.dtype, field.name)
            columns.append(column.alias(field.column))
            errors += found + errors_at(~spans.is_filled(), f"{_UNREADABLE}: it has no value for {field.name}")
        return Parsed(frame_of(columns, len(payloads)), np.zeros(len(payloads), np.bool_), errors)

    def _parse_bare(self, text: pl.Series) -> Parsed:
        (field,), errors = self._fields, []
        if not self._is_plain:
            is_other = text.str.contains(f"^$|{_CONNECT_STRUCT}")
            if not field.dtype.is_nested():
                objects = computed(text, pl.when(pl.first().str.contains(r"^\s*\{")).then(pl.first()))
                is_other |= objects.str.json_path_match("$").is_not_null()
            is_quoted = text.str.contains(_JSON_STRING)
            if is_quoted.any():
                text = overlay(text, is_quoted, text.filter(is_quoted).str.json_path_match("$"))
            advice = f"it must be the bare value, a JSON string, or a JSON object with {field.name}"
            errors = errors_at((is_other | text.is_null()).to_numpy(), f"{_UNREADABLE}: {advice}")
        column, found = read_cells(text, field.dtype, self._value_format, field.name)
        return Parsed(column.to_frame(field.column), np.zeros(len(text), np.bool_), errors + found)
