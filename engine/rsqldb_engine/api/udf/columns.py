"""Converts Python values to a typed column.

Polars alone would guess from the first value, so a row would depend on its batch.
"""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from numbers import Integral, Real
from types import NoneType
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from rsqldb_engine.formats.text.types import instance

_ACCEPTED: dict[type, tuple[type, ...]] = {
    pl.Boolean: (bool, np.bool_),
    pl.String: (str,),
    pl.Binary: (bytes,),
    pl.Datetime: (datetime,),
    pl.Date: (date,),
    pl.Time: (time,),
    pl.Duration: (timedelta,),
    pl.Decimal: (Decimal, int),
    pl.List: (list, tuple),
    pl.Map: (Mapping,),
}


def column_of(values: Sequence[Any], dtype: pl.DataType) -> pl.Series:
    """Raises unless every value is None or fits the type. A struct takes dicts, dataclasses and named tuples."""
    kinds = set(map(type, values))
    if isinstance(dtype, pl.Struct):
        return _structs(values, dtype, kinds)
    accepted = (Integral,) if dtype.is_integer() else (Real, Decimal) if dtype.is_float() else _ACCEPTED[type(dtype)]
    for kind in kinds - {NoneType}:
        if not issubclass(kind, accepted):
            raise TypeError(f"{reprlib.repr(next(v for v in values if type(v) is kind))} is not of type {dtype}")
    if isinstance(dtype, pl.Map):
        entries = [each and [{"key": key, "value": value} for key, value in each.items()] for each in values]
        return _lists(entries, pl.Struct({"key": dtype.key, "value": dtype.value})).cast(dtype)
    if isinstance(dtype, pl.List):
        return _lists(values, instance(dtype.inner))
    if dtype.is_temporal():  # Arrow takes a time with no zone as UTC, wherever it stands.
        return pl.Series(pa.array(values, pl.Series(dtype=dtype).to_arrow().type)).cast(dtype)
    return pl.Series(values, dtype=dtype)


def _lists(values: Sequence[Any], inner: pl.DataType) -> pl.Series:
    missing = np.array([each is None for each in values], np.bool_)
    lists = [each or () for each in values] if missing.any() else values
    offsets = np.zeros(len(lists) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, lists), np.int64, len(lists)), out=offsets[1:])
    elements = column_of(list(chain.from_iterable(lists)), inner).to_arrow()
    return pl.Series(pa.LargeListArray.from_arrays(offsets, elements, mask=pa.array(missing))).cast(pl.List(inner))


def _structs(values: Sequence[Any], dtype: pl.Struct, kinds: set[type]) -> pl.Series:
    records = values if kinds <= {dict} else list(map(as_record, values))
    columns = []
    for field in dtype.fields:
        name = field.name
        try:
            columns.append(column_of([record.get(name) for record in records], instance(field.dtype)).alias(name))
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
    structs = pl.DataFrame(columns).to_struct()
    if NoneType not in kinds:
        return structs
    return pl.select(pl.when(pl.Series([each is not None for each in values])).then(structs)).to_series()


def as_record(value: Any) -> Mapping[str, Any]:
    if value is None or isinstance(value, Mapping):
        return value or {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    raise TypeError(f"{reprlib.repr(value)} is not a record, such as a dict")
