"""PostgreSQL's write-ahead log, through a replication slot and a publication."""

import io
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import psycopg

from rsqldb.connectors.cdc.log import ChangeLog, LogEvent, LogSettings, Position, PositionLostError
from rsqldb.connectors.cdc.postgres.pgoutput import POSTGRES_EPOCH_US, Decoder
from rsqldb.connectors.databases.client import DatabaseError
from rsqldb.connectors.databases.postgres import (
    Client,
    Connection,
    open_connection,
    receive_copy,
    start_copy,
    translated_errors,
)
from rsqldb.connectors.databases.schema import RemoteTable
from rsqldb_engine.connectors.job_context import RemoteDownError

_OLDEST_VERSION = 13
_BYTES_AT_ONCE = 2 << 20
_SLOT_RELEASE_S = 10
_NO_RIGHT = "42501"

_OPEN_TRANSACTIONS = """
    SELECT transactionid::text, pid FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'transactionid' AND granted AND mode = 'ExclusiveLock'
        AND (datname = current_database() OR pid IS NULL)
"""
# The stream has only what is flushed. If more has been written, the commit of an empty message flushes it.
_NOW = """
    WITH clock AS MATERIALIZED (SELECT clock_timestamp() AS moment),
         written AS MATERIALIZED (SELECT moment, pg_current_wal_insert_lsn() AS lsn FROM clock)
    SELECT (CASE WHEN lsn > pg_current_wal_flush_lsn() THEN pg_logical_emit_message(true, 'rsqldb', '')
                 ELSE lsn END) - '0/0',
           floor(extract(epoch FROM moment) * 1000)
    FROM written
"""


class Log(ChangeLog):
    client: Client

    def __init__(self, settings: LogSettings, client: Client, pause: Callable[[str], None]) -> None:
        super().__init__(settings, client, pause)
        self._publication = settings.publication or settings.slot
        self._stream: Connection | None = None
        self._decoder = Decoder(client.columns_of)
        # A policy would hide rows from the snapshot that the log then shows.
        client.execute("SET row_security = off; SET synchronous_commit = local")

    def inspect(self, schema: str | None, name: str) -> RemoteTable:
        self._check_server()
        table = self.client.require_table(schema, name)
        quoted, user = self._quoted(table), self.client.quote(self._user())
        may_read, identity = self.client.execute(
            "SELECT has_table_privilege(oid, 'SELECT'), relreplident = 'n' OR EXISTS ("
            "SELECT FROM pg_index WHERE indrelid = oid AND indisreplident AND NOT indisprimary)"
            " FROM pg_class WHERE oid = %s",
            [table.id],
        )[0]
        columns = tuple(column for column in table.columns if not column.generated)
        if table.kind == "view":
            raise DatabaseError(f"{table} is not a table, so the log has no changes of it")
        if not may_read:
            raise DatabaseError(f"{self.client.address}: run GRANT SELECT ON {quoted} TO {user}")
        if not table.key or not set(table.key) <= {column.name for column in columns}:
            advice = f"run ALTER TABLE {quoted} ADD PRIMARY KEY (...)"
            raise DatabaseError(f"{table} needs a primary key that is neither deferrable nor generated; {advice}")
        if identity:
            advice = f"run ALTER TABLE {quoted} REPLICA IDENTITY DEFAULT"
            raise DatabaseError(f"the log would not tell the primary key of a deleted row of {table}; {advice}")
        versions = self._column_versions(table)
        known = tuple(versions.get(column.name, "") for column in columns)
        return replace(table, columns=columns, unique_keys=(), column_versions=known)

    def is_current(self, table: RemoteTable) -> bool:
        """A column that is replaced by one of its name, or rewritten by ALTER TYPE, leaves no trace in the log."""
        versions = self._column_versions(table)
        known = zip(table.columns, table.column_versions, strict=False)
        return all(versions.get(column.name, old) == old for column, old in known) and self.includes(table)

    def _column_versions(self, table: RemoteTable) -> dict[str, str]:
        sql = "SELECT attname, xmin::text FROM pg_attribute WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped"
        return dict(self.client.execute(sql, [table.id]))

    def _check_server(self) -> None:
        address = self.client.address
        if self.client.connection.info.server_version < _OLDEST_VERSION * 10_000:
            raise DatabaseError(f"{address} is older than version {_OLDEST_VERSION}, which change capture needs")
        level, is_standby, may_replicate = self.client.execute(
            "SELECT current_setting('wal_level'), pg_is_in_recovery(), EXISTS (SELECT FROM pg_roles WHERE"
            " (rolname = current_user AND (rolreplication OR rolsuper))"
            " OR (rolname = 'rds_replication' AND pg_has_role(oid, 'member')))"
        )[0]
        if level != "logical":
            advice = "run ALTER SYSTEM SET wal_level = logical, and restart it"
            raise DatabaseError(f"{address} has wal_level = {level}; {advice}")
        for name in ("max_wal_senders", "max_replication_slots"):
            if self.client.execute("SELECT current_setting(%s)", [name])[0][0] == "0":
                raise DatabaseError(f"{address} has {name} = 0; run ALTER SYSTEM SET {name} = 10, and restart it")
        if is_standby:
            raise DatabaseError(f"{address} is a standby; name the primary in 'hostname'")
        if not may_replicate:
            user = self.client.quote(self._user())
            raise DatabaseError(f"{address} does not let {user} read its log; run ALTER ROLE {user} REPLICATION")

    def include(self, table: RemoteTable) -> None:
        name, quoted = self.client.quote(self._publication), self._quoted(table)
        found = self.client.execute(
            "SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate FROM pg_publication WHERE pubname = %s",
            [self._publication],
        )
        target = quoted if table.kind == "partitioned" else f"ONLY {quoted}"
        statement = None
        if not found:
            statement = f"CREATE PUBLICATION {name} FOR TABLE {target} WITH (publish_via_partition_root = true)"
        elif not found[0][0]:
            advice = f"run ALTER PUBLICATION {name} SET (publish = 'insert, update, delete, truncate')"
            raise DatabaseError(f"the publication {name} leaves out some changes; {advice}")
        elif not self.includes(table):
            statement = f"ALTER PUBLICATION {name} ADD TABLE {target}"
        try:
            if statement:
                self.client.execute(statement)
        except DatabaseError as error:
            if error.code != _NO_RIGHT:
                raise
            advice = "" if self.settings.publication else f", and set 'publication.name' = '{self._publication}'"
            raise DatabaseError(f"{error}; have the table's owner run {statement}{advice}") from None
        if not self.includes(table):
            advice = "it must have all its rows and columns, and for partitions, publish_via_partition_root = true"
            raise DatabaseError(f"the publication {name} does not have the whole of {table}; {advice}")
        self._wait_for_open_transactions()  # What they have changed so far is not published.

    def exclude(self, table: RemoteTable) -> None:
        if not self.settings.publication and self.includes(table):
            only = "ONLY " * (table.kind == "table")
            name = self.client.quote(self._publication)
            self.client.execute(f"ALTER PUBLICATION {name} DROP TABLE {only}{self._quoted(table)}")

    def includes(self, table: RemoteTable) -> bool:
        """Row filters and column lists came with version 15, so they are read by name."""
        found = self.client.execute(
            "SELECT to_jsonb(p) FROM pg_publication_tables p WHERE pubname = %s AND schemaname = %s AND tablename = %s"
            " AND to_regclass(%s) = %s::oid",
            [self._publication, table.schema, table.name, self._quoted(table), table.id],
        )
        if not found or found[0][0].get("rowfilter"):
            return False
        listed = self.client.execute(
            "SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid"
            " WHERE pubname = %s AND prrelid = %s AND to_jsonb(r) ->> 'prattrs' IS NOT NULL",
            [self._publication, table.id],
        )
        return not listed

    def identity(self) -> str:
        return str(self._command("IDENTIFY_SYSTEM")[0][0])

    def begin(self) -> Position:
        if (slot := self._slot()) is not None and not slot[1]:
            return self.now()[0]
        if slot is not None:
            self._drop_slot()
        kind = "TEMPORARY LOGICAL" if self.settings.is_temporary else "LOGICAL"
        created = self._command(f'CREATE_REPLICATION_SLOT "{self.settings.slot}" {kind} pgoutput NOEXPORT_SNAPSHOT')
        high, _, low = str(created[0][1]).partition("/")
        return (int(high, 16) << 32 | int(low, 16),)

    def start(self, position: Position) -> None:
        name, (lsn,) = f"the replication slot {self.settings.slot} of {self.client.address}", position
        if (slot := self._slot()) is None:
            raise PositionLostError(f"{name} is gone")
        if slot[1]:
            raise PositionLostError(f"{name} has lost changes, as it lagged by more than max_slot_wal_keep_size")
        if slot[0] > lsn:
            raise PositionLostError(f"{name} has moved past changes that we lack, as another reader has used it")
        if not self.client.execute("SELECT 1 FROM pg_publication WHERE pubname = %s", [self._publication]):
            raise PositionLostError(f"the publication {self._publication} of {self.client.address} is gone")
        if self.now()[0] < position:
            raise PositionLostError(f"{self.client.address} has been set back to before changes that we have")
        options = f"""proto_version '1', publication_names '"{self._publication}"'"""
        with translated_errors(self.client.address):
            start = f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"
            start_copy(
                self._replication(), f'START_REPLICATION SLOT "{self.settings.slot}" LOGICAL {start} ({options})'
            )

    def now(self) -> tuple[Position, int]:
        lsn, time_ms = self.client.execute(_NOW)[0]
        return (int(lsn),), int(time_ms)

    def wait_until_visible(self, position: Position) -> None:
        self._wait_for_open_transactions()

    def fileno(self) -> int:
        return self._replication().pgconn.socket

    def read(self, tables: Mapping[str, RemoteTable]) -> Iterator[LogEvent]:
        data, sizes = io.BytesIO(), list[int]()
        try:
            with translated_errors(self.client.address):
                while data.tell() < _BYTES_AT_ONCE:
                    arrived, has_ended = receive_copy(self._replication(), data)
                    if has_ended:
                        raise psycopg.OperationalError("it has ended the stream")
                    if not arrived:
                        break
                    sizes += arrived
        except DatabaseError as error:
            if error.code == "42704" and "publication" in str(error):  # It was dropped at some time in the log.
                raise PositionLostError(str(error)) from None
            raise
        if sizes:
            yield from self._decoder.decode(data.getvalue(), np.array(sizes, np.int64), tables)

    def confirm(self, position: Position, *, wants_reply: bool = False) -> None:
        now_us, libpq = time.time_ns() // 1000 - POSTGRES_EPOCH_US, self._replication().pgconn
        self._decoder.wants_reply = False
        with translated_errors(self.client.address):
            libpq.put_copy_data(struct.pack(">cQQQq?", b"r", *position * 3, now_us, wants_reply))
            libpq.flush()

    def lag_bytes(self, position: Position) -> int:
        sql = "SELECT pg_current_wal_lsn() - restart_lsn FROM pg_replication_slots WHERE slot_name = %s"
        return sum(int(lag or 0) for (lag,) in self.client.execute(sql, [self.settings.slot]))

    def drop(self) -> None:
        if not self.settings.is_temporary:
            self._drop_slot()
        if not self.settings.publication:
            self.client.execute(f"DROP PUBLICATION IF EXISTS {self.client.quote(self._publication)}")

    def interrupt(self) -> None:
        for connection in filter(None, (self.client.connection, self._stream)):
            with suppress(psycopg.Error):
                connection.cancel_safe(timeout=2)

    def close(self) -> None:
        self.client.close()
        if self._stream is not None:
            self._stream.close()

    def _replication(self) -> Connection:
        self._stream = self._stream or open_connection(self.client.address, replication="database")
        return self._stream

    def _command(self, command: str) -> list[tuple[object, ...]]:
        with translated_errors(self.client.address):
            return self._replication().execute(command.encode()).fetchall()

    def _slot(self) -> tuple[int, bool] | None:
        """How far it is confirmed, and whether it has lost changes."""
        found = self.client.execute(
            "SELECT confirmed_flush_lsn - '0/0', wal_status = 'lost',"
            " plugin = 'pgoutput' AND database = current_database()"
            " FROM pg_replication_slots WHERE slot_name = %s",
            [self.settings.slot],
        )
        if found and not found[0][2]:
            reason = f"the slot {self.settings.slot} of {self.client.address} is for another database or plugin"
            raise DatabaseError(f"{reason}; choose another 'slot.name'")
        return (int(found[0][0] or 0), bool(found[0][1])) if found else None

    def _drop_slot(self) -> None:
        """The process that served our last stream may take a moment to end."""
        deadline_s = time.monotonic() + _SLOT_RELEASE_S
        while self._slot() is not None:
            try:
                self.client.execute("SELECT pg_drop_replication_slot(%s)", [self.settings.slot])
            except RemoteDownError:
                if self.client.connection.closed or time.monotonic() > deadline_s:
                    raise
                time.sleep(0.02)

    def _wait_for_open_transactions(self) -> None:
        waiting = set(self.client.execute(_OPEN_TRANSACTIONS))
        while waiting:
            process = next(iter(waiting))[1]
            self._pause(f"a snapshot can begin once the open transaction of process {process} has ended")
            waiting &= set(self.client.execute(_OPEN_TRANSACTIONS))

    def _quoted(self, table: RemoteTable) -> str:
        return self.client.quote(table.schema, table.name)

    def _user(self) -> str:
        return self.client.connection.info.user
