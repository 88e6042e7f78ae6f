"""Finds the times and dates that ptars lets through though no column can hold them."""

from collections.abc import Callable, Iterator, Mapping
from datetime import date
from typing import Any

import polars as pl
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from rsqldb_engine.core.zones import DAY_US
from rsqldb_engine.formats.protobuf.schema import Descriptor
from rsqldb_engine.formats.text.types import instance
from rsqldb_storage.common.values import Mask

_FIRST_US, _LAST_US = -719_162 * DAY_US, 2_932_897 * DAY_US - 1  # The years 1 to 9999.

_Test = Callable[[pl.Expr, pl.DataType], pl.Expr | None]


def invalid_times(column: pl.Series, message: Descriptor, payloads: Any) -> Mask:
    """The rows in which a field, which gives the column its name, has one at any depth."""
    invalid = _rows_with(column, _is_out_of_range)
    # ptars reads a date that does not exist as 1970-01-01, so Google's library looks again at those rows.
    for row in _rows_with(
        column, lambda value, dtype: value.to_physical() == 0 if dtype == pl.Date else None
    ).nonzero()[0]:
        try:
            for found in _dates(getattr(GetMessageClass(message).FromString(payloads[row].as_py()), column.name)):
                date(found.year, found.month, found.day)
        except (ValueError, DecodeError):
            invalid[row] = True
    return invalid


def _is_out_of_range(value: pl.Expr, dtype: pl.DataType) -> pl.Expr | None:
    if dtype == pl.Datetime:
        return ~value.to_physical().is_between(_FIRST_US, _LAST_US)
    if dtype == pl.Date:
        return ~value.to_physical().is_between(_FIRST_US // DAY_US, _LAST_US // DAY_US)
    return ~value.to_physical().is_between(0, DAY_US * 1000 - 1) if dtype == pl.Time else None


def _rows_with(column: pl.Series, test: _Test) -> Mask:
    found = _anywhere(pl.first(), column.dtype, test)
    marks = pl.repeat(False, len(column)) if found is None else found.fill_null(False)
    return column.to_frame().select(marks).to_series().to_numpy(writable=True)


def _anywhere(value: pl.Expr, dtype: pl.DataType, test: _Test) -> pl.Expr | None:
    """Whether the test holds for a value or any part of it. None if it applies to no part of the type."""
    if isinstance(dtype, pl.Map):
        return _anywhere(value.map.entries().list.eval(pl.element().struct[1]), pl.List(dtype.value), test)
    if isinstance(dtype, pl.List):
        inner = _anywhere(pl.element(), instance(dtype.inner), test)
        return None if inner is None else value.list.eval(inner).list.any()
    if isinstance(dtype, pl.Struct):
        parts = (_anywhere(value.struct[at], instance(field.dtype), test) for at, field in enumerate(dtype.fields))
        applying = [part for part in parts if part is not None]
        return pl.any_horizontal(applying) if applying else None
    return test(value, dtype)


def _dates(value: Any) -> Iterator[Any]:
    if isinstance(value, Message) and value.DESCRIPTOR.full_name == "google.type.Date":
        yield value
    elif isinstance(value, Message):
        for _, member in value.ListFields():
            yield from _dates(member)
    elif not isinstance(value, str | bytes | int | float):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _dates(item)
