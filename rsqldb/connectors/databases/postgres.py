"""The PostgreSQL client, on psycopg. Rows travel by COPY, and other values as bound parameters."""

import io
import re
import selectors
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat, takewhile
from operator import itemgetter
from typing import Any

import polars as pl
import psycopg
from psycopg import pq
from psycopg.conninfo import make_conninfo
from psycopg.errors import error_from_result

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
from rsqldb_engine.connectors.job_context import RemoteDownError
from rsqldb_storage.common.values import Values

Connection = psycopg.Connection[tuple[Any, ...]]

_SESSION = (
    "SET TimeZone = 'UTC'; SET DateStyle = 'ISO'; SET IntervalStyle = 'postgres'; SET bytea_output = 'hex';"
    "SET extra_float_digits = 3; SET statement_timeout = 0"
)
_TYPES = {
    "boolean": types.BOOLEAN,
    "smallint": types.SMALLINT,
    "integer": types.INT,
    "bigint": types.BIGINT,
    "oid": types.BIGINT,
    "real": types.FLOAT,
    "double precision": types.DOUBLE,
    "numeric": types.decimal(38, 18),
    "bytea": types.BYTES,
    "date": types.DATE,
    "time without time zone": types.TIME,
    "timestamp without time zone": types.TIMESTAMP,
    "timestamp with time zone": types.TIMESTAMP_LTZ,
}
_DEFINITIONS = {type_.kind: name for name, type_ in reversed(_TYPES.items())} | {
    TypeKind.TINYINT: "smallint",
    TypeKind.STRING: "text",
    TypeKind.INTERVAL: "interval",
    TypeKind.MONTHS: "integer",
}
_KINDS = {"r": "table", "p": "partitioned"}
# SQLSTATE classes and codes, from the manual's appendix "PostgreSQL Error Codes".
_TRANSIENT = ("08", "40", "530", "531", "532", "533", "57", "58", "55006", "55P03", "25006", "25P03")
_ABOUT_A_ROW = ("21", "22", "23", "44", "54000", "P0001")
_BLOCK_BYTES = 1 << 20
"""Small enough for the socket to hold what the server sends while a block is being handled."""

_COLUMN_TYPES = """
    WITH RECURSIVE resolved (place, oid, modifier, dimensions) AS (
        SELECT place, oid, modifier, 0 FROM unnest(%s::oid[], %s::int[]) WITH ORDINALITY AS given (oid, modifier, place)
        UNION ALL
        SELECT place, CASE WHEN typtype = 'd' THEN typbasetype ELSE typelem END,
               CASE WHEN typtype = 'd' THEN typtypmod ELSE modifier END, dimensions + (typtype <> 'd')::int
        FROM resolved JOIN pg_type USING (oid) WHERE typtype = 'd' OR typinput = 'array_in'::regproc
    )
    SELECT format_type(oid, modifier), format_type(oid, -1), dimensions
    FROM resolved LEFT JOIN pg_type USING (oid)
    WHERE typtype IS NULL OR (typtype <> 'd' AND typinput <> 'array_in'::regproc) ORDER BY place
"""
_UNIQUE_KEYS = """
    SELECT indisprimary, array(
        SELECT attname::text FROM unnest(indkey::int[]) WITH ORDINALITY AS part (attnum, place)
        JOIN pg_attribute USING (attnum) WHERE attrelid = indrelid AND place <= indnkeyatts ORDER BY place)
    FROM pg_index
    WHERE indrelid = %s AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL AND indexprs IS NULL
"""


@contextmanager
def translated_errors(address: DatabaseAddress) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        state, told = error.sqlstate or "", error.diag
        text = " ".join(
            "; ".join(
                filter(None, [told.message_primary or str(error), told.message_detail, told.message_hint])
            ).split()
        )
        if state.startswith(_TRANSIENT) or (not state and isinstance(error, psycopg.OperationalError)):
            raise RemoteDownError(f"{address} is not available: {text}") from None
        kind = RowsRefusedError if state.startswith(_ABOUT_A_ROW) else DatabaseError
        raise kind(f"{address}: {text}", state) from None


def open_connection(address: DatabaseAddress, **parameters: str) -> Connection:
    given = {"user": address.user, "password": address.password, "sslrootcert": address.ssl_root_cert}
    if address.ssl_mode == "verify-full" and not address.ssl_root_cert:
        given["sslrootcert"] = "system"
    if address.password_only:
        given |= {"sslcertmode": "disable", "gssencmode": "disable", "require_auth": "!gss,!sspi"}
    info = make_conninfo(
        host=address.host,
        port=address.port,
        dbname=address.database,
        sslmode=address.ssl_mode,
        client_encoding="UTF8",
        application_name="rsqldb",
        connect_timeout=CONNECT_TIMEOUT_S,
        keepalives_idle=20,
        keepalives_interval=5,
        keepalives_count=4,
        **{key: value for key, value in given.items() if value},
        **parameters,
    )
    with translated_errors(address):
        try:
            connection = psycopg.connect(info, autocommit=True, prepare_threshold=None)
        except psycopg.OperationalError:
            # libpq gives no SQLSTATE here. A server that answers a ping and still refuses has refused the login.
            if pq.PGconn.ping(info.encode()) != pq.Ping.OK:
                raise
            try:
                connection = psycopg.connect(info, autocommit=True, prepare_threshold=None)
            except psycopg.OperationalError as error:
                is_full = re.search("too many|slots are reserved|exceeds max_wal_senders", str(error))
                if is_full or pq.PGconn.ping(info.encode()) != pq.Ping.OK:
                    raise
                cause = " ".join(str(error).rpartition("FATAL:")[2].split())
                raise DatabaseError(f"{address} has refused the login: {cause}") from None
        connection.execute(_SESSION)
    return connection


def start_copy(connection: Connection, sql: str) -> None:
    """Send a statement that answers with COPY data, which `receive_copy` then reads."""
    result = connection.pgconn.exec_(sql.encode())
    if result.status == pq.ExecStatus.FATAL_ERROR:
        raise _error_of(result)


def receive_copy(connection: Connection, data: io.BytesIO) -> tuple[list[int], bool]:
    """Append the COPY messages that have arrived, without waiting. Gives their sizes, and whether they are the last.

    It calls libpq from a loop in C, since psycopg's own `Copy` runs Python code for each row.
    """
    libpq = connection.pgconn
    libpq.consume_input()
    has_bytes: Any = (1,).__le__  # A message is its size and its bytes.
    arrived = takewhile(has_bytes, map(libpq.get_copy_data, repeat(1)))
    sizes = list(map(data.write, map(itemgetter(1), arrived)))
    while (result := libpq.get_result()) is not None:
        if result.status in (pq.ExecStatus.COPY_OUT, pq.ExecStatus.COPY_BOTH):
            return sizes, False
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise _error_of(result)
        if result.status == pq.ExecStatus.COPY_IN:  # The server has ended its half of a replication stream.
            break
    return sizes, True


def _error_of(result: Any) -> psycopg.Error:
    error = error_from_result(result)
    return error if error.sqlstate else psycopg.OperationalError(str(error))


class Client(DatabaseClient):
    begin = "BEGIN; SET CONSTRAINTS ALL IMMEDIATE"
    """A deferred constraint would fail the commit, and not name its row."""

    def __init__(self, address: DatabaseAddress) -> None:
        super().__init__(address)
        self.connection = open_connection(address)

    def execute(self, sql: str, parameters: Sequence[object] | None = None) -> list[tuple[Any, ...]]:
        with translated_errors(self.address):
            cursor = self.connection.execute(sql.encode(), parameters)
            return cursor.fetchall() if cursor.description else []

    def quote(self, *names: str) -> str:
        return psycopg.sql.Identifier(*names).as_string(self.connection)

    def describe(self, schema: str | None, name: str) -> RemoteTable | None:
        """A name that is not found as written is tried in lower case, as PostgreSQL folds one without quotes."""
        written = self.quote(name) if schema is None else self.quote(schema, name)
        found = self.execute(
            "SELECT c.oid, nspname, relname, relkind FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
            " WHERE c.oid = coalesce(to_regclass(%s), to_regclass(%s))",
            [written, written.lower()],
        )
        if not found:
            return None
        oid, schema, name, kind = found[0]
        attributes = self.execute(
            "SELECT attname, atttypid, atttypmod, attgenerated <> '' FROM pg_attribute"
            " WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
            [oid],
        )
        keys = self.execute(_UNIQUE_KEYS, [oid])
        key = next((tuple(names) for is_primary, names in keys if is_primary), ())
        unique_keys = tuple(tuple(names) for _, names in keys)
        columns = self.columns_of(attributes)
        return RemoteTable(str(schema), name, columns, key, unique_keys, _KINDS.get(kind, "view"), oid)

    def columns_of(self, attributes: Sequence[tuple[Any, ...]]) -> tuple[RemoteColumn, ...]:
        """From each column's name, type OID, type modifier, and whether it is generated."""
        resolved = self.execute(_COLUMN_TYPES, [[each[1] for each in attributes], [each[2] for each in attributes]])
        columns = []
        for (name, _, _, generated), (native, base, dimensions) in zip(attributes, resolved, strict=True):
            type_ = _TYPES.get(base, types.STRING)
            if digits := re.fullmatch(r"numeric\((\d+),(-?\d+)\)", native):
                type_ = decimal_type(int(digits[1]), int(digits[2]))
            if dimensions:
                type_, native, base = types.array_of(type_), f"{native}[]", f"{base}[]"
            columns.append(RemoteColumn(name, type_, native, base, generated=generated))
        return tuple(columns)

    def select(
        self,
        table: RemoteTable,
        columns: Sequence[RemoteColumn],
        where: Sequence[Comparison] = (),
        first_by_key: int | None = None,
    ) -> Generator[Values]:
        self.execute("BEGIN READ ONLY")
        only = "ONLY " if first_by_key and table.kind == "table" else ""
        sql = f"SELECT {self.name_list([c.name for c in columns])} FROM {only}{self.quote(table.schema, table.name)}"
        if where:
            sql += " WHERE " + " AND ".join(self._condition(number, each) for number, each in enumerate(where))
        if first_by_key:
            sql += f" ORDER BY {self.name_list(table.key)} LIMIT {first_by_key}"
        with translated_errors(self.address):
            start_copy(self.connection, f"COPY ({sql}) TO STDOUT")
            yield from self._copied_blocks()
        self.execute("COMMIT")

    def _condition(self, number: int, comparison: Comparison) -> str:
        """COPY takes no parameters, so the values are bound to settings of the transaction, which it reads."""
        is_list, operands, values = comparison.operator == "in", [], []
        for place, (column, texts) in enumerate(zip(comparison.columns, comparison.values, strict=True)):
            setting, operand = f"rsqldb.value_{number}_{place}", self.quote(column.name)
            type_name = "bigint" if column.type.is_integer and column.base != "oid" else column.base
            if column.name in comparison.as_text:
                operand, type_name = f"concat({operand})", "text"
            value, bound = (texts.to_list(), "%s::text[]::text") if is_list else (texts[0], "%s")
            self.execute(f"SELECT set_config('{setting}', {bound}, true) IS NULL", [value])
            operands.append(operand)
            values.append(f"current_setting('{setting}')::{type_name}{'[]' * is_list}")
        right = f"SELECT * FROM unnest({', '.join(values)})" if is_list else ", ".join(values)
        return f"({', '.join(operands)}) {comparison.operator} ({right})"

    def _copied_blocks(self) -> Iterator[Values]:
        block, has_ended = io.BytesIO(), False
        with selectors.DefaultSelector() as selector:
            selector.register(self.connection.pgconn.socket, selectors.EVENT_READ)
            while not has_ended:
                sizes, has_ended = receive_copy(self.connection, block)
                if block.tell() >= (1 if has_ended else _BLOCK_BYTES):
                    yield Values.from_lines(block.getvalue())
                    block = io.BytesIO()
                if not (sizes or has_ended):
                    selector.select()

    def column_definition(self, type_: SqlType, is_key: bool) -> str:
        if type_.kind == TypeKind.DECIMAL:
            return f"numeric({type_.precision}, {type_.scale})"
        if type_.kind == TypeKind.ARRAY and not type_.members[0].members:
            return f"{self.column_definition(type_.members[0], is_key)}[]"
        return _DEFINITIONS.get(type_.kind, "jsonb")

    def insert(self, table: RemoteTable, rows: pl.DataFrame, key: Sequence[str] = ()) -> None:
        target, names = self.quote(table.schema, table.name), self.name_list(rows.columns)
        if not key:
            return self._copy_in(target, rows)
        others = [self.quote(name) for name in rows.columns if name not in key]
        action = f"UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in others)}" if others else "NOTHING"
        staged = self._staged("rsqldb_upserts", target, rows)
        self.execute(
            f"INSERT INTO {target} ({names}) OVERRIDING SYSTEM VALUE SELECT {names} FROM {staged}"
            f" ON CONFLICT ({self.name_list(key)}) DO {action}; TRUNCATE {staged}"
        )
        return None

    def delete(self, table: RemoteTable, keys: pl.DataFrame) -> None:
        target, names = self.quote(table.schema, table.name), self.name_list(keys.columns)
        staged = self._staged("rsqldb_deletes", target, keys)
        self.execute(f"ANALYZE {staged}; DELETE FROM {target} WHERE ({names}) IN (TABLE {staged}); TRUNCATE {staged}")

    def _staged(self, name: str, target: str, rows: pl.DataFrame) -> str:
        """A temporary table with the rows. A client writes one table, so it keeps this one for its next call."""
        names = self.name_list(rows.columns)
        self.execute(f"CREATE TEMPORARY TABLE IF NOT EXISTS {name} AS SELECT {names} FROM {target} WITH NO DATA")
        self._copy_in(f"pg_temp.{name}", rows)
        return f"pg_temp.{name}"

    def _copy_in(self, target: str, rows: pl.DataFrame) -> None:
        data = io.BytesIO()
        rows.write_csv(data, include_header=False, quote_style="non_numeric")
        sql = f"COPY {target} ({self.name_list(rows.columns)}) FROM STDIN (FORMAT csv)"
        with translated_errors(self.address), self.connection.cursor().copy(sql.encode()) as copy:
            copy.write(data.getbuffer())

    def close(self) -> None:
        self.connection.close()
