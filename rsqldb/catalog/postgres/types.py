"""PostgreSQL's types, and which of them stands for each of ours."""

from typing import NamedTuple

from rsqldb.common import types
from rsqldb.common.types import SqlType, TypeKind


class PgType(NamedTuple):
    oid: int
    name: str
    sql_name: str
    size: int
    """In bytes, or -1 where it varies."""
    category: str
    type: SqlType
    """What its values become."""
    array_oid: int = 0
    element: "PgType | None" = None


NUMERIC = types.decimal(38, 9)
"""Stands for a `numeric` that states no precision."""

_SCALARS = (
    PgType(16, "bool", "boolean", 1, "B", types.BOOLEAN, 1000),
    PgType(17, "bytea", "bytea", -1, "U", types.BYTES, 1001),
    PgType(18, "char", '"char"', 1, "Z", types.STRING, 1002),
    PgType(19, "name", "name", 64, "S", types.STRING, 1003),
    PgType(20, "int8", "bigint", 8, "N", types.BIGINT, 1016),
    PgType(21, "int2", "smallint", 2, "N", types.SMALLINT, 1005),
    PgType(23, "int4", "integer", 4, "N", types.INT, 1007),
    PgType(25, "text", "text", -1, "S", types.STRING, 1009),
    PgType(26, "oid", "oid", 4, "N", types.BIGINT, 1028),
    PgType(114, "json", "json", -1, "U", types.STRING, 199),
    PgType(700, "float4", "real", 4, "N", types.FLOAT, 1021),
    PgType(701, "float8", "double precision", 8, "N", types.DOUBLE, 1022),
    PgType(1042, "bpchar", "character", -1, "S", types.STRING, 1014),
    PgType(1043, "varchar", "character varying", -1, "S", types.STRING, 1015),
    PgType(1082, "date", "date", 4, "D", types.DATE, 1182),
    PgType(1083, "time", "time without time zone", 8, "D", types.TIME, 1183),
    PgType(1114, "timestamp", "timestamp without time zone", 8, "D", types.TIMESTAMP, 1115),
    PgType(1184, "timestamptz", "timestamp with time zone", 8, "D", types.TIMESTAMP_LTZ, 1185),
    PgType(1186, "interval", "interval", 16, "T", types.INTERVAL, 1187),
    PgType(1700, "numeric", "numeric", -1, "N", NUMERIC, 1231),
    PgType(2950, "uuid", "uuid", 16, "U", types.STRING, 2951),
    PgType(3802, "jsonb", "jsonb", -1, "U", types.STRING, 3807),
)
_ARRAYS = tuple(
    PgType(each.array_oid, f"_{each.name}", f"{each.sql_name}[]", -1, "A", types.array_of(each.type), element=each)
    for each in _SCALARS
)
BY_OID = {each.oid: each for each in (*_SCALARS, *_ARRAYS)}
BY_NAME = {each.name: each for each in BY_OID.values()}

_NAMES = {
    TypeKind.NULL: "text",
    TypeKind.BOOLEAN: "bool",
    TypeKind.TINYINT: "int2",
    TypeKind.SMALLINT: "int2",
    TypeKind.INT: "int4",
    TypeKind.BIGINT: "int8",
    TypeKind.FLOAT: "float4",
    TypeKind.DOUBLE: "float8",
    TypeKind.DECIMAL: "numeric",
    TypeKind.STRING: "text",
    TypeKind.BYTES: "bytea",
    TypeKind.DATE: "date",
    TypeKind.TIME: "time",
    TypeKind.TIMESTAMP: "timestamp",
    TypeKind.TIMESTAMP_LTZ: "timestamptz",
    TypeKind.INTERVAL: "interval",
    TypeKind.MONTHS: "interval",
}


def pg_type_of(type_: SqlType) -> PgType:
    """Maps, rows and arrays of anything but scalars are `json`."""
    if type_.kind == TypeKind.ARRAY and not type_.members[0].members:
        return BY_OID[pg_type_of(type_.members[0]).array_oid]
    return BY_NAME[_NAMES.get(type_.kind, "json")]


def type_modifier(type_: SqlType) -> int:
    """As `pg_attribute.atttypmod`."""
    return (type_.precision << 16 | type_.scale) + 4 if type_.kind == TypeKind.DECIMAL else -1
