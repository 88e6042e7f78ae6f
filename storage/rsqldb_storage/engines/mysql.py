"""The storage engine on MySQL or MariaDB: two tables, and a transaction for each change."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, TypeVar

import pymysql

from rsqldb_storage.adapter import Adapter, EngineContext, ShardState
from rsqldb_storage.engines.shelf import Shelf, one_reply
from rsqldb_storage.engines.shelf_adapter import ShelfAdapter
from rsqldb_storage.errors import StorageError, UnavailableError
from rsqldb_storage.format import metadata
from rsqldb_storage.format.records import Checked, Record, Span, check
from rsqldb_storage.settings import check_number

Result = TypeVar("Result")

_PART_BYTES = 1 << 20  # Escaped, a part is still under the smallest default max_allowed_packet, 4 MiB.
# Disk full, too many connections, shutting down, table full, lock time-out, deadlock, read-only, connection killed.
_PASSING_CODES = {1021, 1040, 1053, 1114, 1205, 1213, 1290, 1927}
_CONNECTION_CODES = {2002, 2003, 2006, 2013, 2055, 4031}
_TABLES = (
    """CREATE TABLE IF NOT EXISTS rsqldb_shards (
        shard VARBINARY(64) PRIMARY KEY, state LONGBLOB NOT NULL) ENGINE = InnoDB""",
    """CREATE TABLE IF NOT EXISTS rsqldb_records (
        shard VARBINARY(64), end_offset BIGINT, part INT, span BINARY(40) NOT NULL, data MEDIUMBLOB NOT NULL,
        PRIMARY KEY (shard, end_offset, part)) ENGINE = InnoDB""",
)


def open_engine(
    context: EngineContext,
    *,
    host: str,
    user: str,
    database: str,
    password: str = "",
    port: int = 3306,
    ssl_ca: str | None = None,
    timeout_s: int = 30,
) -> Adapter:
    check_number("port", port, 1, 65535)
    check_number("timeout_s", timeout_s, 1, 3600)
    options: dict[str, Any] = {"host": host, "port": port, "user": user, "database": database}
    options |= {"password": password.encode()} | dict.fromkeys(
        ("connect_timeout", "read_timeout", "write_timeout"), timeout_s
    )
    if ssl_ca is not None:
        options |= {"ssl_ca": ssl_ca, "ssl_verify_cert": True, "ssl_verify_identity": True}
    return ShelfAdapter(MySqlShelf(options), context.clock)


class MySqlShelf(Shelf):
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._server = f"MySQL at {options['host']}:{options['port']}"
        self._lock = threading.Lock()
        self._connection: Any = None
        for statement in _TABLES:
            self._query(statement)

    def shards(self) -> list[str]:
        return [shard.decode() for (shard,) in self._query("SELECT shard FROM rsqldb_shards")]

    def load(self, shard: str) -> ShardState | None:
        # FOR UPDATE waits for a transaction of a connection that was given up, which may yet commit.
        for (state,) in self._query("SELECT state FROM rsqldb_shards WHERE shard = %s FOR UPDATE", shard):
            return ShardState.unpack(state, f"a shard's state in {self._server}")
        return None

    def save(self, shard: str, state: ShardState, records: list[Record]) -> None:
        self._store(shard, state, records, [(0, state.first_offset), *(record.span[:2] for record in records)])

    def append(self, shard: str, state: ShardState, records: list[Record], stamp: object) -> None:
        self._store(shard, state, records, [])

    def delete(self, shard: str) -> None:
        self._query("DELETE FROM rsqldb_records WHERE shard = %s", shard)
        self._query("DELETE FROM rsqldb_shards WHERE shard = %s", shard)

    def spans(self, shard: str, offset: int, limit: int) -> list[Span]:
        query = "SELECT span FROM rsqldb_records WHERE shard = %s AND end_offset > %s AND part = 0 ORDER BY end_offset"
        return [Span.unpack(span) for (span,) in self._query(f"{query} LIMIT %s", shard, offset, limit)]

    def records(self, shard: str, offset: int, limit: int) -> Iterator[Checked]:
        spans = one_reply(self.spans(shard, offset, limit))
        query = "SELECT end_offset, data FROM rsqldb_records WHERE shard = %s AND end_offset > %s AND end_offset <= %s"
        rows = self._query(f"{query} ORDER BY end_offset, part", shard, offset, spans[-1].end) if spans else []
        for end, parts in groupby(rows, key=lambda row: row[0]):
            yield check(b"".join(data for _, data in parts), f"end_offset {end} of shard {shard} in {self._server}")

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _store(self, shard: str, state: ShardState, records: list[Record], gone: list[tuple[int, int]]) -> None:
        def change(cursor: Any) -> None:
            cursor.connection.begin()
            cursor.execute("REPLACE INTO rsqldb_shards VALUES (%s, %s)", (shard, metadata.pack(state)))
            for start, end in gone:
                query = "DELETE FROM rsqldb_records WHERE shard = %s AND end_offset > %s AND end_offset <= %s"
                cursor.execute(query, (shard, start, end))
            for record in records:
                data = record.joined()
                for part, at in enumerate(range(0, len(data), _PART_BYTES)):
                    row = (shard, record.span.end, part, record.span.packed(), data[at : at + _PART_BYTES])
                    cursor.execute("REPLACE INTO rsqldb_records VALUES (%s, %s, %s, %s, %s)", row)
            cursor.connection.commit()

        self._run(change)

    def _query(self, statement: str, *arguments: object) -> list[Any]:
        def query(cursor: Any) -> list[Any]:
            cursor.execute(statement, arguments)
            return list(cursor.fetchall())

        return self._run(query)

    def _run(self, work: Callable[[Any], Result]) -> Result:
        """All work is safe to repeat, so a connection that the server closed while idle gets a second try."""
        with self._lock:
            if self._connection is not None:
                with suppress(UnavailableError):
                    return self._try(work)
            return self._try(work)

    def _try(self, work: Callable[[Any], Result]) -> Result:
        try:
            self._connection = self._connection or pymysql.connect(**self._options, autocommit=True)
            with self._connection.cursor() as cursor:
                return work(cursor)
        except BaseException as error:
            self._disconnect()  # This rolls back.
            if not isinstance(error, pymysql.MySQLError | OSError):
                raise
            reason = error.args[-1] if error.args else repr(error)
            if isinstance(error, pymysql.InterfaceError) or set(error.args[:1]) & (_PASSING_CODES | _CONNECTION_CODES):
                raise UnavailableError(f"{self._server} is not available: {reason}") from error
            raise StorageError(f"{self._server} refused: {reason}") from error

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(pymysql.MySQLError):
                connection.close()
