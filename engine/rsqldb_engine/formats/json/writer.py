"""Encodes rows as JSON objects."""

import json
from collections.abc import Iterable, Mapping
from typing import cast

import polars as pl

from rsqldb_engine.formats.json import objects
from rsqldb_engine.formats.text.spans import values_of
from rsqldb_engine.formats.text.times import as_local
from rsqldb_engine.formats.text.to_text import to_text
from rsqldb_engine.formats.text.types import instance
from rsqldb_engine.formats.text.value_format import computed
from rsqldb_storage.common.values import Values

_FEW_ROWS = 500
"""Arrow's kernels take longer to start than so many rows take without them."""


class JsonWriter:
    def __init__(self, columns: Mapping[str, pl.DataType], zone: str | None, *, iso: bool = False) -> None:
        """`zone` is that of `to_text`. With `iso`, a `T` parts a timestamp's date from its time, as in ISO 8601."""
        self._names = list(columns)
        self._zone, self._iso = zone, iso
        self._openings = Values.from_list(_openings(columns))

    def write(self, frame: pl.DataFrame) -> Values:
        if not self._names or not frame.height:
            return Values.repeat("{}", frame.height)
        kinds, columns = zip(*(self._prepared(frame.get_column(name)) for name in self._names), strict=True)
        return objects.join_objects(self._openings, kinds, columns, "T" if self._iso else " ")

    def _prepared(self, column: pl.Series) -> tuple[int, pl.Series]:
        """A column as the kernel takes it, and its kind."""
        match dtype := column.dtype:
            case pl.String():
                return objects.STRING, column
            case pl.Int8() | pl.Int16() | pl.Int32() | pl.Int64():
                return objects.INTEGER, column
            case pl.Boolean():
                return objects.BOOLEAN, column
            case pl.Float32() | pl.Float64():
                return objects.FLOAT, column.cast(pl.String)
            case pl.Decimal():
                return objects.SPELT, column.cast(pl.String)
            case pl.Date():
                return objects.STRING, column.cast(pl.String)
            case pl.Datetime(time_unit="us"):
                times = column.to_physical()
                if dtype.time_zone is not None and self._zone not in (None, "UTC"):
                    times = computed(times, as_local(pl.first(), str(self._zone)))
                earliest, latest = cast(int, times.min() or 0), cast(int, times.max() or 0)
                if earliest >= objects.FIRST_US and latest <= objects.LAST_US:
                    return objects.INSTANT if dtype.time_zone and self._zone is None else objects.TIMESTAMP, times
        return objects.SPELT, computed(column, json_text(pl.first(), dtype, self._zone, iso=self._iso))


def _openings(names: Iterable[str]) -> list[str]:
    return [("," if number else "{") + json.dumps(name, ensure_ascii=False) + ":" for number, name in enumerate(names)]


def lines(texts: pl.DataFrame) -> Values:
    """One column of texts, none of them null or with a line break."""
    if texts.height <= _FEW_ROWS:
        return Values.from_lines("\n".join([*texts.to_series().to_list(), ""]).encode())
    return values_of(texts.to_series())


def json_object(members: Mapping[str, tuple[pl.Expr, pl.DataType]], zone: str | None, *, iso: bool = False) -> pl.Expr:
    parts = []
    for opening, (value, dtype) in zip(_openings(members), members.values(), strict=True):
        parts += [pl.lit(opening), json_text(value, dtype, zone, iso=iso).fill_null("null")]
    return pl.concat_str(*parts, pl.lit("}")) if parts else pl.lit("{}")


def json_text(value: pl.Expr, dtype: pl.DataType, zone: str | None, *, iso: bool = False) -> pl.Expr:
    """Each value's JSON, and null for NULL. JSON has no NaN or Infinity, so they become strings."""
    match dtype:
        case pl.String():
            encoded = pl.struct(value.alias("s")).struct.json_encode()
            return pl.when(value.is_not_null()).then(encoded.str.strip_prefix('{"s":').str.strip_suffix("}"))
        case pl.Categorical() | pl.Enum():
            return json_text(value.cast(pl.String), pl.String(), zone)
        case pl.Array():
            return json_text(value.arr.to_list(), pl.List(dtype.inner), zone, iso=iso)
        case pl.Float32() | pl.Float64():
            text = to_text(value, dtype)
            return pl.when(value.is_finite()).then(text).otherwise('"' + text + '"')
        case pl.Struct():
            fields = {each.name: (value.struct[n], instance(each.dtype)) for n, each in enumerate(dtype.fields)}
            return pl.when(value.is_not_null()).then(json_object(fields, zone, iso=iso))
        case pl.List():
            element = json_text(pl.element(), instance(dtype.inner), zone, iso=iso).fill_null("null")
            return "[" + value.list.eval(element).list.join(",") + "]"
        case pl.Map():
            key = plain_text(pl.element().struct[0], instance(dtype.key), zone)
            item = json_text(pl.element().struct[1], instance(dtype.value), zone, iso=iso).fill_null("null")
            entry = json_text(key, pl.String(), zone) + ":" + item
            return "{" + value.map.entries().list.eval(entry).list.join(",") + "}"
        case pl.Datetime() if iso:
            return '"' + to_text(value, dtype, zone).str.replace(" ", "T", literal=True) + '"'
        case _ if dtype.is_temporal() or dtype == pl.Binary:
            return '"' + to_text(value, dtype, zone) + '"'
    return value.cast(pl.String)


def plain_text(value: pl.Expr, dtype: pl.DataType, zone: str | None) -> pl.Expr:
    """A value of any type as it stands by itself, in a cell or a key: only nested ones are JSON."""
    return json_text(value, dtype, zone) if dtype.is_nested() else to_text(value, dtype, zone)
