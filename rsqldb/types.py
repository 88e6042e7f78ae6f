"""SQL types, and the Polars types that hold them."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

import polars as pl

from rsqldb.records import stored
from rsqldb_engine.core.batch import INSTANT
from rsqldb_engine.core.batch import TIMESTAMP as TIMESTAMP_DTYPE

MAX_DECIMAL_DIGITS = 38


@stored("Kind")
class Kind(StrEnum):
    NULL = "NULL"
    BOOLEAN = "BOOLEAN"
    TINYINT = "TINYINT"
    SMALLINT = "SMALLINT"
    INT = "INT"
    BIGINT = "BIGINT"
    FLOAT = "FLOAT"
    DOUBLE = "DOUBLE"
    DECIMAL = "DECIMAL"
    STRING = "STRING"
    BYTES = "BYTES"
    DATE = "DATE"
    TIME = "TIME"
    TIMESTAMP = "TIMESTAMP"
    TIMESTAMP_LTZ = "TIMESTAMP_LTZ"
    INTERVAL = "INTERVAL DAY TO SECOND"
    MONTHS = "INTERVAL YEAR TO MONTH"
    ARRAY = "ARRAY"
    MAP = "MAP"
    ROW = "ROW"


@stored("SqlType")
@dataclass(frozen=True)
class SqlType:
    kind: Kind
    precision: int = 0
    scale: int = 0
    members: tuple["SqlType", ...] = ()
    """An array's element, a map's key and value, or a row's fields."""
    names: tuple[str, ...] = ()
    """A row's field names."""

    def __str__(self) -> str:
        match self.kind:
            case Kind.DECIMAL:
                return f"DECIMAL({self.precision}, {self.scale})"
            case Kind.ARRAY | Kind.MAP:
                return f"{self.kind}<{', '.join(map(str, self.members))}>"
            case Kind.ROW:
                return f"ROW<{', '.join(f'{n} {t}' for n, t in zip(self.names, self.members, strict=True))}>"
        return str(self.kind)

    @property
    def is_integer(self) -> bool:
        return self.kind in (Kind.TINYINT, Kind.SMALLINT, Kind.INT, Kind.BIGINT)

    @property
    def is_numeric(self) -> bool:
        return self.is_integer or self.kind in (Kind.FLOAT, Kind.DOUBLE, Kind.DECIMAL)

    @property
    def is_float(self) -> bool:
        return self.kind in (Kind.FLOAT, Kind.DOUBLE)

    @property
    def is_interval(self) -> bool:
        return self.kind in (Kind.INTERVAL, Kind.MONTHS)

    @property
    def is_timestamp(self) -> bool:
        return self.kind in (Kind.TIMESTAMP, Kind.TIMESTAMP_LTZ)

    @property
    def dtype(self) -> pl.DataType:
        match self.kind:
            case Kind.DECIMAL:
                return pl.Decimal(self.precision, self.scale)
            case Kind.ARRAY:
                return pl.List(self.members[0].dtype)
            case Kind.MAP:
                return pl.Map(self.members[0].dtype, self.members[1].dtype)
            case Kind.ROW:
                return pl.Struct({name: member.dtype for name, member in zip(self.names, self.members, strict=True)})
        return _DTYPES[self.kind]


_DTYPES: dict[Kind, pl.DataType] = {
    Kind.NULL: pl.Null(),
    Kind.BOOLEAN: pl.Boolean(),
    Kind.TINYINT: pl.Int8(),
    Kind.SMALLINT: pl.Int16(),
    Kind.INT: pl.Int32(),
    Kind.BIGINT: pl.Int64(),
    Kind.FLOAT: pl.Float32(),
    Kind.DOUBLE: pl.Float64(),
    Kind.STRING: pl.String(),
    Kind.BYTES: pl.Binary(),
    Kind.DATE: pl.Date(),
    Kind.TIME: pl.Time(),
    Kind.TIMESTAMP: TIMESTAMP_DTYPE,
    Kind.TIMESTAMP_LTZ: INSTANT,
    Kind.INTERVAL: pl.Duration("us"),
    Kind.MONTHS: pl.Int32(),
}

NULL = SqlType(Kind.NULL)
BOOLEAN = SqlType(Kind.BOOLEAN)
TINYINT = SqlType(Kind.TINYINT)
SMALLINT = SqlType(Kind.SMALLINT)
INT = SqlType(Kind.INT)
BIGINT = SqlType(Kind.BIGINT)
FLOAT = SqlType(Kind.FLOAT)
DOUBLE = SqlType(Kind.DOUBLE)
STRING = SqlType(Kind.STRING)
BYTES = SqlType(Kind.BYTES)
DATE = SqlType(Kind.DATE)
TIME = SqlType(Kind.TIME)
TIMESTAMP = SqlType(Kind.TIMESTAMP)
TIMESTAMP_LTZ = SqlType(Kind.TIMESTAMP_LTZ)
INTERVAL = SqlType(Kind.INTERVAL)
MONTHS = SqlType(Kind.MONTHS)


def decimal(precision: int, scale: int) -> SqlType:
    return SqlType(Kind.DECIMAL, precision, scale)


def array_of(element: SqlType) -> SqlType:
    return SqlType(Kind.ARRAY, members=(element,))


def map_of(key: SqlType, value: SqlType) -> SqlType:
    return SqlType(Kind.MAP, members=(key, value))


def row_of(fields: Mapping[str, SqlType]) -> SqlType:
    return SqlType(Kind.ROW, members=tuple(fields.values()), names=tuple(fields))


def entries_of(map_type: SqlType) -> SqlType:
    return array_of(row_of({"key": map_type.members[0], "value": map_type.members[1]}))
