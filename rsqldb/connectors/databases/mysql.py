"""The client for MySQL and MariaDB, on PyMySQL. A value in a statement is a number or a hexadecimal literal."""

import re
import ssl
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, reduce
from operator import itemgetter
from typing import Any

import polars as pl
import pymysql

from rsqldb.common import types
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.connectors.databases.address import DatabaseAddress
from rsqldb.connectors.databases.client import (
    CONNECT_TIMEOUT_S,
    Comparison,
    DatabaseClient,
    DatabaseError,
    RowsRefusedError,
)
from rsqldb.connectors.databases.schema import RemoteColumn, RemoteTable, decimal_type
from rsqldb.connectors.databases.text_rows import ESCAPES, NULL
from rsqldb_engine.connectors.job_context import RemoteDownError
from rsqldb_storage.common.values import Values

_SESSION = (
    "SET time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO', net_write_timeout = 86400,"
    " default_storage_engine = InnoDB"
)
_INTEGERS = {
    "tinyint": (types.TINYINT, types.SMALLINT),
    "smallint": (types.SMALLINT, types.INT),
    "mediumint": (types.INT, types.INT),
    "int": (types.INT, types.BIGINT),
    "bigint": (types.BIGINT, types.decimal(20, 0)),
}
"""Each signed, and unsigned."""
_BINARIES = (
    "binary varbinary tinyblob blob mediumblob longblob vector geometry point linestring polygon multipoint"
    " multilinestring multipolygon geometrycollection geomcollection"
)
_TYPES = dict.fromkeys(_BINARIES.split(), types.BYTES) | {
    "float": types.FLOAT,
    "double": types.DOUBLE,
    "date": types.DATE,
    "time": types.TIME,
    "datetime": types.TIMESTAMP,
    "timestamp": types.TIMESTAMP_LTZ,
    "year": types.INT,
}
_DEFINITIONS = {
    TypeKind.STRING: "LONGTEXT CHARACTER SET utf8mb4",
    TypeKind.BYTES: "LONGBLOB",
    TypeKind.TIME: "TIME(6)",
    TypeKind.TIMESTAMP: "DATETIME(6)",
    TypeKind.TIMESTAMP_LTZ: "TIMESTAMP(6)",
    TypeKind.INTERVAL: "VARCHAR(40)",
    TypeKind.MONTHS: "INT",
}
# Error numbers, from the manuals' "Server Error Message Reference" and "Client Error Message Reference".
_TRANSIENT = {0, 1021, 1040, 1053, 1114, 1152, 1158, 1159, 1160, 1161, 1203, 1205, 1213, 1290, 1317, 1836, 1927, 4031}
_TRANSIENT |= {2002, 2003, 2006, 2013, 2055}
_ABOUT_A_ROW = {1048, 1062, 1118, 1264, 1265, 1292, 1300, 1366, 1367, 1406, 1411, 1416, 1451, 1452, 1526, 1586, 1644}
_ABOUT_A_ROW |= {1690, 3140, 3819, 4025}
_STATEMENT_BYTES = 512 << 10
_BLOCK_ROWS = 8192


@contextmanager
def translated_errors(address: DatabaseAddress) -> Iterator[None]:
    try:
        yield
    except pymysql.MySQLError as error:
        code, text = error.args if len(error.args) == 2 else (0, str(error))
        if code in _TRANSIENT and "SSL" not in text:
            raise RemoteDownError(f"{address} is not available: {text or 'the connection is closed'}") from None
        raise (RowsRefusedError if code in _ABOUT_A_ROW else DatabaseError)(f"{address}: {text}", code) from None
    except OSError as error:
        raise RemoteDownError(f"{address} is not available: {error}") from None


def open_connection(address: DatabaseAddress) -> Any:
    tls: dict[str, object] = {"ssl_disabled": True} if address.ssl_mode == "disable" else {}
    if address.ssl_mode not in ("disable", "prefer"):
        tls = {"ssl": _tls_context(address.ssl_mode, address.ssl_root_cert)}
    with translated_errors(address):
        return pymysql.connect(
            host=address.host,
            port=address.port,
            user=address.user,
            password=address.password.encode(),
            database=address.database,
            charset="utf8mb4",
            autocommit=True,
            init_command=_SESSION,
            connect_timeout=CONNECT_TIMEOUT_S,
            **tls,
        )


@cache
def _tls_context(mode: str, root_cert: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=root_cert)
    except OSError as error:
        raise DatabaseError(f"'sslrootcert' cannot be read: {error}") from None
    context.check_hostname = mode == "verify-full"
    context.verify_mode = ssl.CERT_NONE if mode == "require" else ssl.CERT_REQUIRED
    return context


class Client(DatabaseClient):
    def __init__(self, address: DatabaseAddress) -> None:
        super().__init__(address)
        self.connection = open_connection(address)
        self.is_mariadb = "MariaDB" in self.connection.get_server_info()
        self._max_statement_bytes = int(self.execute("SELECT @@max_allowed_packet")[0][0])

    def execute(self, sql: str, parameters: Sequence[object] | None = None) -> list[tuple[Any, ...]]:
        with translated_errors(self.address), self.connection.cursor() as cursor:
            cursor.execute(sql, parameters)
            return list(cursor.fetchall())

    def quote(self, *names: str) -> str:
        return ".".join("`" + name.replace("`", "``") + "`" for name in names)

    def describe(self, schema: str | None, name: str) -> RemoteTable | None:
        named, given = "table_schema = %s AND table_name = %s", [schema or self.address.database, name]
        found = self.execute(
            "SELECT table_schema, table_name, table_type, transactions"
            f" FROM information_schema.tables LEFT JOIN information_schema.engines USING (engine) WHERE {named}",
            given,
        )
        if not found:
            return None
        schema, name, table_type, transactions = found[0]
        columns = self.execute(
            "SELECT column_name, column_type, data_type, character_set_name FROM information_schema.columns"
            f" WHERE {named} ORDER BY ordinal_position",
            given,
        )
        keys: dict[str, tuple[str, ...]] = {}
        for index, column in self.execute(
            "SELECT index_name, column_name FROM information_schema.statistics"
            f" WHERE {named} AND non_unique = 0 ORDER BY seq_in_index",
            given,
        ):
            keys[index] = (*keys.get(index, ()), column or "")
        return RemoteTable(
            str(schema),
            name,
            tuple(
                RemoteColumn(each, _type_of(native, base), native, base, set_) for each, native, base, set_ in columns
            ),
            keys.get("PRIMARY", ()),
            tuple(keys.values()),
            "view" if "VIEW" in table_type else "table" if transactions == "YES" else "non-transactional",
        )

    def select(
        self,
        table: RemoteTable,
        columns: Sequence[RemoteColumn],
        where: Sequence[Comparison] = (),
        first_by_key: int | None = None,
    ) -> Generator[Values]:
        """The server builds each line, since the driver's cost is by the cell."""
        cells = (f"IFNULL({self._cell(column)}, {_text(NULL)})" for column in columns)
        line = f"CONCAT_WS({_text(chr(9))}, {', '.join(cells)})" if columns else "''"
        sql = f"SELECT CAST({line} AS BINARY) FROM {self.quote(table.schema, table.name)}"
        if where:
            sql += " WHERE " + " AND ".join(map(self._condition, where))
        if first_by_key:
            sql += f" ORDER BY {', '.join(map(self._operand, table.columns_named(table.key)))} LIMIT {first_by_key}"
        with translated_errors(self.address):
            cursor = self.connection.cursor(pymysql.cursors.SSCursor)
            cursor.execute(sql)
            while lines := list(map(itemgetter(0), cursor.fetchmany(_BLOCK_ROWS))):
                if None in lines:
                    raise DatabaseError(
                        f"a row of {table} is too large as text: raise max_allowed_packet of {self.address}"
                    )
                yield Values.from_list(lines)

    def _cell(self, column: RemoteColumn) -> str:
        name = self.quote(column.name)
        if column.type == types.BYTES:
            return f"CONCAT({_text(ESCAPES[chr(92)] + 'x')}, LOWER(HEX({name})))"
        if _is_number(column):  # The sum has no ZEROFILL, and shows all the digits of a FLOAT.
            return f"{name} + {'0e0' if column.type.is_float else '0'}"
        text = f"CONVERT({name} USING utf8mb4)"
        if column.type != types.STRING:
            return text
        return reduce(
            lambda inner, pair: f"REPLACE({inner}, {_text(pair[0])}, {_text(pair[1])})", ESCAPES.items(), text
        )

    def _operand(self, column: RemoteColumn) -> str:
        """An ENUM or a SET sorts by its number, yet compares with a string as text."""
        return f"CONCAT({self.quote(column.name)})" if column.base in ("enum", "set") else self.quote(column.name)

    def _condition(self, comparison: Comparison) -> str:
        names = [
            f"CONVERT({self.quote(c.name)} USING utf8mb4)" if c.name in comparison.as_text else self._operand(c)
            for c in comparison.columns
        ]
        literals = _literals(comparison.values, comparison.columns)
        if comparison.operator == "in":
            return f"({', '.join(names)}) IN ({_tuples(literals).str.join(',').item()})"
        # Written out, since a comparison of rows would not use the index.
        pairs = list(zip(names, literals.row(0), strict=True))
        cases = (
            " AND ".join([*(f"{a} = {b}" for a, b in pairs[:at]), f"{name} {comparison.operator} {value}"])
            for at, (name, value) in enumerate(pairs)
        )
        return f"({' OR '.join(cases)})"

    def column_definition(self, type_: SqlType, is_key: bool) -> str:
        if is_key and type_ == types.STRING:  # Keys that differ in case or in trailing spaces must stay apart.
            return f"VARCHAR(255) COLLATE {'utf8mb4_nopad_bin' if self.is_mariadb else 'utf8mb4_0900_bin'}"
        if is_key and type_ == types.BYTES:
            return "VARBINARY(255)"
        return ("JSON" if type_.members else _DEFINITIONS.get(type_.kind, str(type_))) + " NULL" * (not is_key)

    def insert(self, table: RemoteTable, rows: pl.DataFrame, key: Sequence[str] = ()) -> None:
        updates = ", ".join(f"{name} = VALUES({name})" for name in map(self.quote, rows.columns))
        head = f"INSERT INTO {self.quote(table.schema, table.name)} ({self.name_list(rows.columns)}) VALUES "
        self._in_statements(head, table, rows, f" ON DUPLICATE KEY UPDATE {updates}" if key else "")

    def delete(self, table: RemoteTable, keys: pl.DataFrame) -> None:
        head = f"DELETE FROM {self.quote(table.schema, table.name)} WHERE ({self.name_list(keys.columns)}) IN ("
        self._in_statements(head, table, keys, ")")

    def _in_statements(self, head: str, table: RemoteTable, rows: pl.DataFrame, tail: str) -> None:
        tuples = _tuples(_literals(rows, table.columns_named(rows.columns)))
        sizes = tuples.str.len_bytes().cast(pl.Int64) + 1
        # The server would close the connection, which looks like an outage.
        if (sizes + len(head) + len(tail) + _STATEMENT_BYTES * (rows.height > 1) > self._max_statement_bytes).any():
            raise RowsRefusedError(f"the row is too large for max_allowed_packet of {self.address}")
        parts = pl.DataFrame({"part": (sizes.cum_sum() - sizes) // _STATEMENT_BYTES, "row": tuples})
        for values in parts.group_by("part", maintain_order=True).agg(pl.col("row").str.join(","))["row"]:
            self.execute(head + values + tail)

    def close(self) -> None:
        with suppress(pymysql.MySQLError):
            self.connection.close()


def _type_of(native: str, base: str) -> SqlType:
    digits = [int(number) for number in re.findall(r"\d+", native)] if base in ("decimal", "bit") else []
    if native.startswith("tinyint(1)") or native == "bit(1)":
        return types.BOOLEAN
    if base in _INTEGERS:
        return _INTEGERS[base]["unsigned" in native]
    if base == "bit":
        return _INTEGERS["bigint"][digits[0] == 64]
    return decimal_type(*digits) if base == "decimal" else _TYPES.get(base, types.STRING)


def _is_number(column: RemoteColumn) -> bool:
    return column.type.is_numeric or column.type == types.BOOLEAN or column.base == "decimal"


def _text(value: str) -> str:
    return f"_utf8mb4 x'{value.encode().hex()}'"


def _literals(rows: pl.DataFrame, columns: Sequence[RemoteColumn]) -> pl.DataFrame:
    literals = []
    for place, column in enumerate(columns):
        text = pl.nth(place).cast(pl.String)
        literal = pl.format("_utf8mb4 x'{}'", text.cast(pl.Binary).bin.encode("hex"))
        if _is_number(column):
            literal = pl.when(text.str.contains(r"^-?[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?$")).then(text).otherwise(literal)
        elif column.type == types.BYTES:
            is_hex = text.str.contains(r"^\\x([0-9a-f]{2})*$")
            literal = pl.when(is_hex).then(pl.format("x'{}'", text.str.slice(2))).otherwise(literal)
        literals.append(literal.fill_null("NULL").alias(str(place)))
    return rows.select(literals)


def _tuples(literals: pl.DataFrame) -> pl.Series:
    return literals.select("(" + pl.concat_str(pl.all(), separator=",") + ")").to_series()
