"""SQL types, and the Polars types that hold them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

import polars as pl

from rsqldb.common.serde import TRANSIENT, stored
from rsqldb_engine.core.batch import INSTANT
from rsqldb_engine.core.batch import TIMESTAMP as TIMESTAMP_DTYPE

MAX_DECIMAL_DIGITS = 38
UNSTATED_SECOND_DIGITS = 6
"""The precision of a TIMESTAMP that is written with none."""


@stored("Kind")
class TypeKind(StrEnum):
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
    kind: TypeKind
    precision: int = 0
    scale: int = 0
    members: tuple["SqlType", ...] = ()
    """An array's element, a map's key and value, or a row's fields."""
    names: tuple[str, ...] = ()
    """A row's field names."""
    second_digits: int | None = field(default=None, compare=False, metadata=TRANSIENT)
    """A timestamp's precision, where a declaration gave it. Only binding uses it, for casts to text."""

    def with_digits(self, second_digits: int | None) -> "SqlType":
        """With that precision for each timestamp in it."""
        if self.is_timestamp:
            return replace(self, second_digits=second_digits)
        return replace(self, members=tuple(member.with_digits(second_digits) for member in self.members))

    @property
    def most_second_digits(self) -> int | None:
        """The greatest precision of the timestamps in it, where any has one."""
        known = (self.second_digits, *(member.most_second_digits for member in self.members))
        return max((digits for digits in known if digits is not None), default=None)

    def __str__(self) -> str:
        match self.kind:
            case TypeKind.DECIMAL:
                return f"DECIMAL({self.precision}, {self.scale})"
            case TypeKind.ARRAY | TypeKind.MAP:
                return f"{self.kind}<{', '.join(map(str, self.members))}>"
            case TypeKind.ROW:
                return f"ROW<{', '.join(f'{n} {t}' for n, t in zip(self.names, self.members, strict=True))}>"
        return str(self.kind)

    @property
    def is_integer(self) -> bool:
        return self.kind in (TypeKind.TINYINT, TypeKind.SMALLINT, TypeKind.INT, TypeKind.BIGINT)

    @property
    def is_numeric(self) -> bool:
        return self.is_integer or self.kind in (TypeKind.FLOAT, TypeKind.DOUBLE, TypeKind.DECIMAL)

    @property
    def is_float(self) -> bool:
        return self.kind in (TypeKind.FLOAT, TypeKind.DOUBLE)

    @property
    def is_interval(self) -> bool:
        return self.kind in (TypeKind.INTERVAL, TypeKind.MONTHS)

    @property
    def is_timestamp(self) -> bool:
        return self.kind in (TypeKind.TIMESTAMP, TypeKind.TIMESTAMP_LTZ)

    @property
    def dtype(self) -> pl.DataType:
        match self.kind:
            case TypeKind.DECIMAL:
                return pl.Decimal(self.precision, self.scale)
            case TypeKind.ARRAY:
                return pl.List(self.members[0].dtype)
            case TypeKind.MAP:
                return pl.Map(self.members[0].dtype, self.members[1].dtype)
            case TypeKind.ROW:
                return pl.Struct({name: member.dtype for name, member in zip(self.names, self.members, strict=True)})
        return _DTYPES[self.kind]


_DTYPES: dict[TypeKind, pl.DataType] = {
    TypeKind.NULL: pl.Null(),
    TypeKind.BOOLEAN: pl.Boolean(),
    TypeKind.TINYINT: pl.Int8(),
    TypeKind.SMALLINT: pl.Int16(),
    TypeKind.INT: pl.Int32(),
    TypeKind.BIGINT: pl.Int64(),
    TypeKind.FLOAT: pl.Float32(),
    TypeKind.DOUBLE: pl.Float64(),
    TypeKind.STRING: pl.String(),
    TypeKind.BYTES: pl.Binary(),
    TypeKind.DATE: pl.Date(),
    TypeKind.TIME: pl.Time(),
    TypeKind.TIMESTAMP: TIMESTAMP_DTYPE,
    TypeKind.TIMESTAMP_LTZ: INSTANT,
    TypeKind.INTERVAL: pl.Duration("us"),
    TypeKind.MONTHS: pl.Int32(),
}

NULL = SqlType(TypeKind.NULL)
BOOLEAN = SqlType(TypeKind.BOOLEAN)
TINYINT = SqlType(TypeKind.TINYINT)
SMALLINT = SqlType(TypeKind.SMALLINT)
INT = SqlType(TypeKind.INT)
BIGINT = SqlType(TypeKind.BIGINT)
FLOAT = SqlType(TypeKind.FLOAT)
DOUBLE = SqlType(TypeKind.DOUBLE)
STRING = SqlType(TypeKind.STRING)
BYTES = SqlType(TypeKind.BYTES)
DATE = SqlType(TypeKind.DATE)
TIME = SqlType(TypeKind.TIME)
TIMESTAMP = SqlType(TypeKind.TIMESTAMP)
TIMESTAMP_LTZ = SqlType(TypeKind.TIMESTAMP_LTZ)
INTERVAL = SqlType(TypeKind.INTERVAL)
MONTHS = SqlType(TypeKind.MONTHS)


def decimal(precision: int, scale: int) -> SqlType:
    return SqlType(TypeKind.DECIMAL, precision, scale)


def array_of(element: SqlType) -> SqlType:
    return SqlType(TypeKind.ARRAY, members=(element,))


def map_of(key: SqlType, value: SqlType) -> SqlType:
    return SqlType(TypeKind.MAP, members=(key, value))


def row_of(fields: Mapping[str, SqlType]) -> SqlType:
    return SqlType(TypeKind.ROW, members=tuple(fields.values()), names=tuple(fields))


def entries_of(map_type: SqlType) -> SqlType:
    return array_of(row_of({"key": map_type.members[0], "value": map_type.members[1]}))
