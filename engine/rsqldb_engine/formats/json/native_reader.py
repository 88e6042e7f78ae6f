"""Integers, timestamps and strings in their usual spellings, which the compiled scanner reads."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from rsqldb_engine import native
from rsqldb_engine.formats.spans import Spans
from rsqldb_engine.formats.times import as_instant, as_local
from rsqldb_engine.formats.value_format import UNITS_NS, ValueFormat
from rsqldb_storage.common.values import Bytes, Mask


class NativeColumn(IntEnum):
    ABSENT = 0
    READ = 1
    INSTANT = 2
    """A timestamp that tells its offset."""
    UNREAD = 3


def read_usual(
    data: Bytes, spans: Spans, dtype: pl.DataType, spelling: ValueFormat
) -> tuple[pl.Series, Mask | None] | None:
    """The column, and the values that are left as nulls for their spelling, if any. None for any other type."""
    if native.library is None:
        return None
    readings = np.empty(len(spans), np.uint8)

    def read(function: str, *more: Any) -> int:
        return native.call(function, data, len(data), spans.starts, spans.ends, len(spans), *more, readings)

    if isinstance(dtype, pl.String):
        column, met = _strings(read, spans, readings)
    elif isinstance(dtype, pl.Datetime):
        column, met = _timestamps(read, readings, dtype, spelling)
    elif dtype.is_integer():
        numbers = np.empty(len(spans), np.int64)
        met = read("read_integers", numbers)
        column = _series(pa.int64(), readings, met, numbers)
        if (narrow := column.cast(dtype, strict=False)).null_count() > column.null_count():
            return narrow, narrow.is_null().to_numpy() & (readings != NativeColumn.ABSENT)
        column = narrow
    else:
        return None
    return column, readings == NativeColumn.UNREAD if met >> NativeColumn.UNREAD & 1 else None


def _strings(read: Callable[..., int], spans: Spans, readings: Bytes) -> tuple[pl.Series, int]:
    text, size = np.empty((spans.ends - spans.starts).sum(), np.uint8), np.zeros(1, np.int64)
    views = np.zeros(2 * len(spans), np.int64)
    met = read("read_strings", text, size, views)
    return _series(pa.string_view(), readings, met, views, text[: size[0]]), met


def _timestamps(
    read: Callable[..., int], readings: Bytes, dtype: pl.Datetime, spelling: ValueFormat
) -> tuple[pl.Series, int]:
    times_us = np.empty(len(readings), np.int64)
    met = read("read_timestamps", UNITS_NS[spelling.unit] // 1000 * spelling.in_message, times_us)
    column = _series(pa.int64(), readings, met, times_us)
    other_kind, convert = (NativeColumn.READ, as_instant) if dtype.time_zone else (NativeColumn.INSTANT, as_local)
    if spelling.zone != "UTC" and met >> other_kind & 1:
        converted = pl.when(pl.Series(readings == other_kind)).then(convert(pl.first(), spelling.zone))
        column = column.to_frame().select(converted.otherwise(pl.first())).to_series()
    return column.cast(dtype), met


def _series(arrow_type: Any, readings: Bytes, met: int, *buffers: Any) -> pl.Series:
    valid = None
    if met & (1 << NativeColumn.ABSENT | 1 << NativeColumn.UNREAD):
        valid = pa.py_buffer(
            np.packbits((readings == NativeColumn.READ) | (readings == NativeColumn.INSTANT), bitorder="little")
        )
    elif len(buffers) == 1:
        return pl.Series(buffers[0])
    return pl.Series(pa.Array.from_buffers(arrow_type, len(readings), [valid, *map(pa.py_buffer, buffers)]))
