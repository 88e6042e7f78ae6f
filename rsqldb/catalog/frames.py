"""Data frames that a program has registered as temporary tables."""

import hashlib
import io
from typing import Any
from weakref import WeakValueDictionary, finalize

import polars as pl

from rsqldb.catalog.catalog import CatalogEntry
from rsqldb.catalog.tables import check_column_names
from rsqldb.common import types
from rsqldb.common.connector_registry import SYSTEM
from rsqldb.common.errors import SqlError, SqlText
from rsqldb.common.types import SqlType
from rsqldb.sql.ir.relations import Table, TableColumn

FRAME_OPTION = "frame"
"""The option that holds a digest of the rows. A job over other rows is thus another job."""

_FRAMES: WeakValueDictionary[str, pl.DataFrame] = WeakValueDictionary()
_TYPES: dict[object, SqlType] = {
    **dict.fromkeys((pl.String, pl.Categorical, pl.Enum, pl.Null), types.STRING),
    **dict.fromkeys((pl.Int16, pl.UInt8), types.SMALLINT),
    **dict.fromkeys((pl.Int32, pl.UInt16), types.INT),
    **dict.fromkeys((pl.Int64, pl.UInt32), types.BIGINT),
    **dict.fromkeys((pl.Float16, pl.Float32), types.FLOAT),
    pl.UInt64: types.decimal(20, 0),
    pl.Int8: types.TINYINT,
    pl.Float64: types.DOUBLE,
    pl.Boolean: types.BOOLEAN,
    pl.Binary: types.BYTES,
    pl.Date: types.DATE,
    pl.Time: types.TIME,
    pl.Duration: types.INTERVAL,
}


def as_frame(rows: Any) -> pl.DataFrame:
    """From a pandas, Polars or Arrow table. The named levels of a pandas index become columns."""
    if isinstance(rows, pl.DataFrame | pl.LazyFrame):
        return rows.lazy().collect()
    if not hasattr(rows, "__arrow_c_stream__"):
        raise SqlError(f"register() takes a pandas, Polars or Arrow table, not a {type(rows).__name__}")
    try:
        if type(rows).__module__.startswith("pandas"):
            return pl.DataFrame(pl.from_pandas(rows, include_index=any(rows.index.names)))
        return pl.DataFrame(rows)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise SqlError(f"this table cannot be registered: {error}") from None


def register(temporary: dict[str, CatalogEntry], name: str, frame: pl.DataFrame) -> None:
    """Add the frame to a session's temporary tables."""
    columns = {column: _type_of(dtype, column) for column, dtype in frame.schema.items()}
    if not columns:
        raise SqlError("a table needs at least one column")
    check_column_names(columns, SqlText.of(name, "<table>").start)
    frame = pl.DataFrame([frame.get_column(column).cast(type_.dtype) for column, type_ in columns.items()]).rechunk()
    frame.write_ipc_stream(content := io.BytesIO(), compat_level=pl.CompatLevel.oldest())
    digest = hashlib.sha256(content.getbuffer()).hexdigest()
    declared = tuple(TableColumn(column, type_) for column, type_ in columns.items())
    entry = CatalogEntry(Table(name, declared, options={"connector": SYSTEM, FRAME_OPTION: digest}))
    finalize(entry, id, _FRAMES.setdefault(digest, frame))  # It holds the rows for as long as the entry lives.
    temporary[name.casefold()] = entry


def is_frame(table: Table) -> bool:
    return table.options.get("connector") == SYSTEM and FRAME_OPTION in table.options


def rows_of(table: Table) -> pl.DataFrame | None:
    """None once the session that registered them has ended."""
    return _FRAMES.get(table.options[FRAME_OPTION])


def _type_of(dtype: Any, column: str) -> SqlType:
    match dtype:
        case pl.Datetime():
            return types.TIMESTAMP_LTZ if dtype.time_zone else types.TIMESTAMP
        case pl.Decimal():
            return types.decimal(dtype.precision or types.MAX_DECIMAL_DIGITS, dtype.scale)
        case pl.Map():
            return types.map_of(_type_of(dtype.key, column), _type_of(dtype.value, column))
        case pl.List() | pl.Array():
            return types.array_of(_type_of(dtype.inner, column))
        case pl.Struct():
            return types.row_of({field.name: _type_of(field.dtype, column) for field in dtype.fields})
    if (type_ := _TYPES.get(dtype.base_type())) is None:
        raise SqlError(f"SQL has no type for the column {column}, which holds {dtype}")
    return type_
