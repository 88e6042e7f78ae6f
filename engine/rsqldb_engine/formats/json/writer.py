"""Encodes rows as JSON objects. JSON has no NaN or Infinity, so they become strings."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import as_lists, as_texts
from rsqldb_engine.formats.json import objects
from rsqldb_engine.formats.text.spans import values_of
from rsqldb_engine.formats.text.times import as_local
from rsqldb_engine.formats.text.to_text import to_text
from rsqldb_engine.formats.text.value_format import computed
from rsqldb_storage.common.values import Bytes, Integers, Mask, Values

_FEW_ROWS = 500
"""Arrow's kernels take longer to start than so many rows take without them."""


class JsonWriter:
    def __init__(self, columns: Mapping[str, pl.DataType], zone: str | None, *, iso: bool = False) -> None:
        """`zone` is that of `to_text`. With `iso`, a `T` parts a timestamp's date from its time, as in ISO 8601."""
        self._names = list(columns)
        self._speller = _Speller(zone, iso)
        self._openings = Values.from_list(_openings(columns))

    def write(self, frame: pl.DataFrame) -> Values:
        if not self._names or not frame.height:
            return Values.repeat("{}", frame.height)
        return Values(*self._speller.join(self._openings, [frame.get_column(name) for name in self._names], b"}\n"))


@dataclass(frozen=True)
class _Speller:
    """Hands columns to the kernel. A nested column is spelled from the inside out."""

    zone: str | None
    iso: bool = False

    def join(self, openings: Values, columns: Sequence[pl.Series], closing: bytes) -> tuple[Bytes, Integers]:
        kinds, prepared = zip(*map(self._prepared, columns), strict=True)
        return objects.join_columns(openings, kinds, prepared, closing, "T" if self.iso else " ")

    def nested(self, column: pl.Series) -> pl.Series:
        """Each value's JSON, and NULL for NULL."""
        present = column.is_not_null().to_numpy()
        if isinstance(dtype := column.dtype, pl.Struct):
            if not dtype.fields:
                return pl.Series(["{}"]).new_from_index(0, len(column)).set(column.is_null(), None)
            return self._texts(_openings(column.struct.fields), column.struct.unnest().get_columns(), b"}", present)
        is_map = isinstance(dtype, pl.Map)
        lists = column.map.entries() if is_map else column.arr.to_list() if isinstance(dtype, pl.Array) else column
        elements = lists.explode(empty_as_null=False, keep_nulls=False)
        if is_map:
            keys, values = elements.struct.unnest().get_columns()
            texts = self._texts(["", ":"], [computed(keys, plain_text(pl.first(), keys.dtype, self.zone)), values])
        else:
            texts = self._texts([""], [elements])
        offsets = np.append(0, lists.list.len().fill_null(0).to_numpy().cumsum(dtype=np.int64))
        opening, closing = "{}" if is_map else "[]"
        return computed(as_lists(texts, offsets, present), opening + pl.first().list.join(",") + closing)

    def _texts(
        self, openings: Sequence[str], columns: Sequence[pl.Series], closing: bytes = b"", present: Mask | None = None
    ) -> pl.Series:
        return as_texts(*self.join(Values.from_list(openings), columns, closing), present)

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
            case pl.Date() | pl.Categorical() | pl.Enum():
                return objects.STRING, column.cast(pl.String)
            case pl.Datetime():
                return self._timestamps(column, dtype)
            case pl.Time() | pl.Duration() | pl.Binary():
                return objects.STRING, computed(column, to_text(pl.first(), dtype))
        return objects.SPELT, self.nested(column) if dtype.is_nested() else column.cast(pl.String)

    def _timestamps(self, column: pl.Series, dtype: pl.Datetime) -> tuple[int, pl.Series]:
        times = column.cast(pl.Datetime("us", dtype.time_zone), strict=False).to_physical()
        if dtype.time_zone is not None and self.zone not in (None, "UTC"):
            times = computed(times, as_local(pl.first(), str(self.zone)))
        if cast(int, times.min() or 0) >= objects.FIRST_US and cast(int, times.max() or 0) <= objects.LAST_US:
            return objects.INSTANT if dtype.time_zone and self.zone is None else objects.TIMESTAMP, times
        text = computed(column, to_text(pl.first(), dtype, self.zone))
        return objects.STRING, text.str.replace(" ", "T", literal=True) if self.iso else text


def _openings(names: Iterable[str]) -> list[str]:
    return [("," if number else "{") + json.dumps(name, ensure_ascii=False) + ":" for number, name in enumerate(names)]


def lines(texts: pl.DataFrame) -> Values:
    """One column of texts, none of them null or with a line break."""
    if texts.height <= _FEW_ROWS:
        return Values.from_lines("\n".join([*texts.to_series().to_list(), ""]).encode())
    return values_of(texts.to_series())


def plain_text(value: pl.Expr, dtype: pl.DataType, zone: str | None) -> pl.Expr:
    """A value of any type as it stands by itself, in a cell or a key: only nested ones are JSON."""
    if dtype.is_nested():
        return value.map_batches(_Speller(zone).nested, pl.String, is_elementwise=True)
    return to_text(value, dtype, zone)
