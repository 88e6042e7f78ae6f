"""Rows as JSON objects."""

import json
from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from rsqldb_engine import native
from rsqldb_engine.core.arrays import project
from rsqldb_engine.formats.json.objects import ValueKind, join_objects
from rsqldb_engine.formats.spans import values_of
from rsqldb_engine.formats.times import as_local
from rsqldb_engine.formats.to_text import to_text
from rsqldb_engine.formats.types import instance
from rsqldb_storage.common.values import Values

_FEW_ROWS = 500
"""Arrow's kernels take longer to start than so many rows take without them."""


class JsonWriter:
    def __init__(self, columns: Mapping[str, pl.DataType], zone: str | None) -> None:
        """`zone` is that of `to_text`."""
        self._columns = dict(columns)
        values = {name: (pl.nth(number), dtype) for number, (name, dtype) in enumerate(columns.items())}
        self._object = json_object(values, zone)
        self._openings = [np.frombuffer(opening.encode(), np.uint8) for opening in _openings(columns)]
        preparations = {name: _preparation(value, dtype, zone) for name, (value, dtype) in values.items()}
        self._kinds = [kind for kind, _ in preparations.values()]
        self._prepared = [value.alias(name) for name, (_, value) in preparations.items() if value is not None]

    def write(self, frame: pl.DataFrame) -> Values:
        if not self._columns or not frame.height:
            return Values.repeat("{}", frame.height)
        frame = frame if frame.columns == list(self._columns) else project(frame, list(self._columns))
        if native.library is not None and frame.dtypes == list(self._columns.values()):
            prepared = frame.with_columns(self._prepared) if self._prepared else frame
            if (values := join_objects(self._openings, self._kinds, prepared.get_columns())) is not None:
                return values
        return lines(frame.select(self._object))


def _preparation(value: pl.Expr, dtype: pl.DataType, zone: str | None) -> tuple[ValueKind, pl.Expr | None]:
    """How the compiled encoder takes a column, and what it gets if that is not the column itself."""
    if dtype == pl.String:
        return ValueKind.STRING, None
    if dtype in (pl.Int8, pl.Int16, pl.Int32, pl.Int64):
        return ValueKind.INTEGER, None
    if dtype.is_float():
        return ValueKind.FLOAT, value.cast(pl.String)
    if not isinstance(dtype, pl.Datetime) or dtype.time_unit != "us":
        return ValueKind.SPELT, json_text(value, dtype, zone)
    if dtype.time_zone is None:
        return ValueKind.TIMESTAMP, None
    return (ValueKind.INSTANT, None) if zone is None else (ValueKind.TIMESTAMP, as_local(value.to_physical(), zone))


def _openings(names: Iterable[str]) -> list[str]:
    return [("," if number else "{") + json.dumps(name, ensure_ascii=False) + ":" for number, name in enumerate(names)]


def lines(texts: pl.DataFrame) -> Values:
    """One column of texts, none of them null or with a line break."""
    if texts.height <= _FEW_ROWS:
        return Values.from_lines("\n".join([*texts.to_series().to_list(), ""]).encode())
    return values_of(texts.to_series())


def json_object(members: Mapping[str, tuple[pl.Expr, pl.DataType]], zone: str | None) -> pl.Expr:
    parts = []
    for opening, (value, dtype) in zip(_openings(members), members.values(), strict=True):
        parts += [pl.lit(opening), json_text(value, dtype, zone).fill_null("null")]
    return pl.concat_str(*parts, pl.lit("}")) if parts else pl.lit("{}")


def json_text(value: pl.Expr, dtype: pl.DataType, zone: str | None) -> pl.Expr:
    """Each value's JSON, and null for NULL. JSON has no NaN or Infinity, so they become strings."""
    match dtype:
        case pl.String():
            encoded = pl.struct(value.alias("s")).struct.json_encode()
            return pl.when(value.is_not_null()).then(encoded.str.strip_prefix('{"s":').str.strip_suffix("}"))
        case pl.Categorical() | pl.Enum():
            return json_text(value.cast(pl.String), pl.String(), zone)
        case pl.Array():
            return json_text(value.arr.to_list(), pl.List(dtype.inner), zone)
        case pl.Float32() | pl.Float64():
            text = to_text(value, dtype)
            return pl.when(value.is_finite()).then(text).otherwise('"' + text + '"')
        case pl.Struct():
            fields = {each.name: (value.struct[n], instance(each.dtype)) for n, each in enumerate(dtype.fields)}
            return pl.when(value.is_not_null()).then(json_object(fields, zone))
        case pl.List():
            element = json_text(pl.element(), instance(dtype.inner), zone).fill_null("null")
            return "[" + value.list.eval(element).list.join(",") + "]"
        case pl.Map():
            key = plain_text(pl.element().struct[0], instance(dtype.key), zone)
            item = json_text(pl.element().struct[1], instance(dtype.value), zone).fill_null("null")
            entry = json_text(key, pl.String(), zone) + ":" + item
            return "{" + value.map.entries().list.eval(entry).list.join(",") + "}"
        case _ if dtype.is_temporal() or dtype == pl.Binary:
            return '"' + to_text(value, dtype, zone) + '"'
    return value.cast(pl.String)


def plain_text(value: pl.Expr, dtype: pl.DataType, zone: str | None) -> pl.Expr:
    """A value of any type as it stands by itself, in a cell or a key: only nested ones are JSON."""
    return json_text(value, dtype, zone) if dtype.is_nested() else to_text(value, dtype, zone)
