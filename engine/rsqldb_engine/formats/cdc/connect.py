"""Kafka Connect's JSON: the schema in a message's envelope, and values of the logical types that it names."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import frame_of
from rsqldb_engine.formats.cdc import logical_types
from rsqldb_engine.formats.cells import read_cells
from rsqldb_engine.formats.json.columns import ColumnReader
from rsqldb_engine.formats.json.items import ARRAY, find_items
from rsqldb_engine.formats.json.members import find_members
from rsqldb_engine.formats.parsed import RowErrors, errors_at, lists_of, moved
from rsqldb_engine.formats.text.spans import Spans, cut
from rsqldb_engine.formats.text.types import instance
from rsqldb_engine.formats.text.value_format import overlay
from rsqldb_storage.common.values import Bytes, Integers, Mask


@dataclass(frozen=True)
class ConnectType:
    """A Connect schema. `UNKNOWN` stands for a value that has none."""

    is_known: bool = True
    logical: str | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    fields: Mapping[str, "ConnectType"] = field(default_factory=dict)
    items: "ConnectType | None" = None

    def member(self, name: str) -> "ConnectType":
        """A struct's field, in any letter case."""
        loosely = (member for other, member in self.fields.items() if other.lower() == name.lower())
        return self.fields.get(name) or next(loosely, UNKNOWN)


UNKNOWN = ConnectType(is_known=False)


def by_schema(data: Bytes, schemas: Spans) -> Iterator[tuple[ConnectType, Integers]]:
    """Each distinct schema, and the messages that have it. A span is valid JSON, or empty."""
    if not schemas.is_filled().any():
        yield UNKNOWN, np.arange(len(schemas))
        return
    texts = pl.DataFrame({"schema": cut(data, schemas)}).with_row_index()
    groups = texts.group_by("schema", maintain_order=True).agg("index")
    for text, messages in zip(groups["schema"], groups["index"], strict=True):
        yield parse_schema(text), messages.cast(pl.Int64).to_numpy()


@lru_cache(maxsize=64)
def parse_schema(text: str) -> ConnectType:
    try:
        return _type_of(json.loads(text))
    except (ValueError, RecursionError):
        return UNKNOWN


def _type_of(schema: Any) -> ConnectType:
    match schema:
        case {"type": str(), "name": str(name)} if name in logical_types.NAMES:
            parameters = schema.get("parameters")
            return ConnectType(logical=name, parameters=parameters if isinstance(parameters, dict) else {})
        case {"type": "struct", "fields": [*fields]}:
            return ConnectType(fields={str(f.get("field")): _type_of(f) for f in fields if isinstance(f, dict)})
        case {"type": "array", "items": items}:
            return ConnectType(items=_type_of(items))
        case {"type": str()}:
            return ConnectType()
    return UNKNOWN


@dataclass(frozen=True)
class ConnectReader:
    """Reads values by their Connect types and, where they have none, by what the table declares."""

    json: ColumnReader
    unit: str | None = None
    """What a time's number counts where no logical type tells. None: its size must show that."""
    decimals: str | None = None
    """Debezium's `decimal.handling.mode`, for values with no schema."""

    def column(self, spans: Spans, type_: ConnectType, dtype: pl.DataType, place: str) -> tuple[pl.Series, RowErrors]:
        first_bytes, present = self.json.openings(spans)
        if not present.any():
            return self.json.column(spans, dtype, place)
        if dtype.is_nested():
            return self._nested(spans, type_, dtype, place)
        is_quoted, is_object = (present & (first_bytes == ord(opening)) for opening in '"{')
        is_number = present & ((first_bytes == ord("-")) | ((first_bytes >= ord("0")) & (first_bytes <= ord("9"))))
        if (type_.logical == logical_types.VARIABLE_DECIMAL or dtype.is_numeric()) and is_object.any():
            return self._partly(spans, type_, is_object, dtype, place, self._variable_decimals(spans[is_object]))
        if type_.logical is not None:
            form = logical_types.form_of(type_.logical, dtype)
            chosen = {"number": is_number, "string": is_quoted}.get(form or "", np.zeros_like(present))
            if chosen.any():
                values = logical_types.read(type_.logical, type_.parameters, self._text(spans[chosen]), dtype)
                return self._partly(spans, type_, chosen, dtype, place, (values, logical_types.refusal(type_.logical)))
        elif isinstance(dtype, pl.Datetime | pl.Time | pl.Duration) and is_number.any():
            times = logical_types.read_count(self._text(spans[is_number]), self.unit, dtype, not type_.is_known)
            return self._partly(spans, type_, is_number, dtype, place, times)
        elif not type_.is_known and dtype.is_numeric() and self.decimals != "string" and is_quoted.any():
            text = self._text(only(spans, is_quoted))
            if (chosen := logical_types.may_be_base64(text)).any():
                numbers = logical_types.read_base64_number(text.filter(chosen), self.decimals, dtype)
                return self._partly(spans, type_, chosen, dtype, place, numbers)
        return self.json.column(spans, dtype, place)

    def _partly(
        self,
        spans: Spans,
        type_: ConnectType,
        chosen: Mask,
        dtype: pl.DataType,
        place: str,
        decoded: tuple[pl.Series, str],
    ) -> tuple[pl.Series, RowErrors]:
        """`decoded` has the chosen values, and why some are null. The others are read without them."""
        column, errors = self.column(only(spans, ~chosen), type_, dtype, place)
        (values, reason), rows = decoded, chosen.nonzero()[0]
        unread = values.is_null().to_numpy()
        shown = pl.Series(cut(self.json.data, spans[rows[unread]])).str.head(60)
        found = errors_at(unread, f"column {place}: " + shown + f" {reason}")
        values, misfits = logical_types.convert(values, dtype, self.json.value_format, place)
        return overlay(column, pl.Series(chosen), values), errors + moved(found + misfits, rows)

    def _text(self, spans: Spans) -> pl.Series:
        return self.json.column(spans, pl.String(), "")[0]

    def _variable_decimals(self, objects: Spans) -> tuple[pl.Series, str]:
        scale, value = map(self._text, find_members(self.json.data, objects, ("scale", "value")).values)
        return logical_types.decimal_text(value, scale.cast(pl.Int64, strict=False)), "is not a decimal"

    def _nested(self, spans: Spans, type_: ConnectType, dtype: pl.DataType, place: str) -> tuple[pl.Series, RowErrors]:
        first_bytes, present = self.json.openings(spans)
        if (is_quoted := present & (first_bytes == ord('"'))).any():  # A json or hstore column is sent as its text.
            column, errors = self._nested(only(spans, ~is_quoted), type_, dtype, place)
            parsed, found = read_cells(self._text(spans[is_quoted]), dtype, self.json.value_format, place)
            return overlay(column, pl.Series(is_quoted), parsed), errors + moved(found, is_quoted.nonzero()[0])
        fitting = present & (first_bytes == ord("[" if isinstance(dtype, pl.List) else "{"))
        if isinstance(dtype, pl.Map) or not fitting.any():
            reader = replace(self.json, value_format=replace(self.json.value_format, unit=self.unit or "ms"))
            return reader.column(spans, dtype, place)
        column, errors = self.json.column(only(spans, ~fitting), dtype, place)
        containers, found = self._containers(spans[fitting], type_, dtype, place)
        return overlay(column, pl.Series(fitting), containers), errors + moved(found, fitting.nonzero()[0])

    def _containers(
        self, spans: Spans, type_: ConnectType, dtype: pl.DataType, place: str
    ) -> tuple[pl.Series, RowErrors]:
        if isinstance(dtype, pl.List):
            items = find_items(self.json.data, spans, ARRAY)
            elements, errors = self.column(items.values, type_.items or UNKNOWN, instance(dtype.inner), f"{place}[]")
            return lists_of(elements, items.owners, len(spans)), moved(errors, items.owners)
        assert isinstance(dtype, pl.Struct)
        members = find_members(self.json.data, spans, tuple(each.name for each in dtype.fields))
        columns, errors = [], []
        for each, values in zip(dtype.fields, members.values, strict=True):
            column, found = self.column(values, type_.member(each.name), instance(each.dtype), f"{place}.{each.name}")
            columns.append(column.alias(each.name))
            errors += found
        return frame_of(columns, len(spans)).to_struct(), errors


def only(spans: Spans, where: Mask) -> Spans:
    """The spans, made empty outside `where`."""
    return Spans(spans.starts, np.where(where, spans.ends, spans.starts))


def is_object(reader: ColumnReader, spans: Spans) -> Mask:
    first_bytes, present = reader.openings(spans)
    objects: Mask = present & (first_bytes == ord("{"))
    return objects
