"""Encodes rows as Protobuf messages."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl
import pyarrow as pa

from rsqldb_engine.formats.parquet import convert
from rsqldb_engine.formats.parsed import RowErrors, errors_at
from rsqldb_engine.formats.protobuf.schema import Descriptor, converter
from rsqldb_engine.formats.protocols import Field, FormatError
from rsqldb_engine.formats.text.types import instance
from rsqldb_engine.formats.text.value_format import ValueFormat

_Check = tuple[pl.Expr, str]
"""Where a value does not fit, and why."""


class MessageWriter:
    """ptars leaves out whatever does not suit the schema, so each column is converted and checked beforehand."""

    def __init__(self, message: Descriptor, columns: Mapping[str, pl.DataType], value_format: ValueFormat) -> None:
        self._converter = converter(message)
        self._value_format = value_format
        self._schema = self._converter.schema()
        dtypes = pl.DataFrame(self._schema.empty_table()).schema
        _check_names(columns, dtypes, "")
        sources = {name if name in dtypes else _loosely(name, dtypes): name for name in columns}
        self._fields = [Field(sources.get(name, name), name, dtype) for name, dtype in dtypes.items()]
        self._checks = list(_checks(pl.struct(pl.all()), pl.Struct(dtypes), message, ""))

    def write(self, rows: pl.DataFrame) -> tuple[Any, RowErrors]:
        parsed = convert(rows.to_dict(), rows.height, self._fields, self._value_format)
        errors = list(parsed.errors)
        for test, reason in self._checks:
            errors += errors_at(parsed.frame.select(test.fill_null(False)).to_series().to_numpy(), reason)
        table = parsed.frame.to_arrow(compat_level=pl.CompatLevel.oldest())
        arrays = [table[field.name].combine_chunks().cast(_nullable(field.type)) for field in self._schema]
        batch = pa.RecordBatch.from_arrays(arrays, names=self._schema.names)
        return self._converter.record_batch_to_array(batch).cast(pa.large_binary()), errors


def _loosely(name: str, names: Mapping[str, Any]) -> str | None:
    return next((other for other in names if other.lower() == name.lower()), None)


def _check_names(columns: Mapping[str, Any], fields: Mapping[str, Any], prefix: str) -> None:
    for name, own in columns.items():
        if (field := name if name in fields else _loosely(name, fields)) is None:
            raise FormatError(f"The Protobuf schema has no field for the column {prefix}{name}.")
        own, wanted = _item_type(instance(own)), _item_type(instance(fields[field]))
        if isinstance(own, pl.Struct) and isinstance(wanted, pl.Struct):
            _check_names(own.to_schema(), wanted.to_schema(), f"{prefix}{name}.")


def _item_type(dtype: pl.DataType) -> pl.DataType:
    if isinstance(dtype, pl.List):
        return instance(dtype.inner)
    return instance(dtype.value) if isinstance(dtype, pl.Map) else dtype


def _checks(row: pl.Expr, dtype: pl.Struct, message: Descriptor, prefix: str) -> Iterator[_Check]:
    values = {field.name: row.struct[position] for position, field in enumerate(message.fields)}
    for oneof in message.oneofs:
        if len(oneof.fields) > 1:
            filled = pl.sum_horizontal(values[field.name].is_not_null() for field in oneof.fields)
            yield filled > 1, f"more than one column of the oneof {prefix}{oneof.name} has a value"
    for field, held in zip(message.fields, dtype.fields, strict=True):
        value, own, place = values[field.name], instance(held.dtype), prefix + field.name
        if field.is_required:
            yield row.is_not_null() & value.is_null(), f"column {place}: the Protobuf schema requires a value"
        if not isinstance(own, pl.List | pl.Map):
            yield from _value_checks(value, own, field, place)
            continue
        if isinstance(own, pl.Map):
            value, field = value.map.entries().list.eval(pl.element().struct[1]), field.message_type.fields[1]
        no_null = pl.element().is_null(), f"column {place}: a Protobuf array or map cannot hold NULL"
        for test, reason in (no_null, *_value_checks(pl.element(), _item_type(own), field, place)):
            yield value.list.eval(test).list.any(), reason


def _value_checks(value: pl.Expr, dtype: pl.DataType, field: Any, place: str) -> Iterator[_Check]:
    if field.enum_type is not None:
        yield (
            ~value.is_in(list(field.enum_type.values_by_name)),
            f"column {place}: the value is not in the Protobuf enum",
        )
    elif isinstance(dtype, pl.Struct):
        yield from _checks(value, dtype, field.message_type, f"{place}.")


def _nullable(arrow_type: Any) -> Any:
    """The type with every field of a struct nullable, as a column's are."""
    if pa.types.is_struct(arrow_type):
        return pa.struct([(field.name, _nullable(field.type)) for field in arrow_type])
    if pa.types.is_map(arrow_type):
        return pa.map_(arrow_type.key_type, _nullable(arrow_type.item_type))
    return pa.list_(_nullable(arrow_type.value_type)) if pa.types.is_list(arrow_type) else arrow_type
