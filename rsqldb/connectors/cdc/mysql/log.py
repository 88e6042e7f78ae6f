"""The binary log of MySQL or MariaDB, read as a replica reads it."""

import re
import ssl
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pymysql

from rsqldb.connectors.cdc.log import ChangeLog, LogEvent, LogSettings, Position, PositionLostError
from rsqldb.connectors.cdc.mysql.events import EventReader
from rsqldb.connectors.cdc.mysql.rows import CODECS, UTF8
from rsqldb.connectors.databases.client import DatabaseError
from rsqldb.connectors.databases.mysql import Client, open_connection, translated_errors
from rsqldb.connectors.databases.schema import RemoteTable
from rsqldb_engine.connectors.job_context import RemoteDownError

_NEEDED = {
    "binlog_format": "ROW",
    "binlog_row_image": "FULL",
    "binlog_row_value_options": "",
    "binlog_transaction_compression": "OFF",
    "log_bin_compress": "OFF",
}
_NAME = r'`(?:[^`]|``)+`|"(?:[^"]|"")+"'
_CASCADE = re.compile(rf" REFERENCES (?:({_NAME})\.)?({_NAME}) \(.*\) ON DELETE (?:CASCADE|SET NULL)")
_COM_BINLOG_DUMP = 0x12
_LONGEST_PACKET = 0xFFFFFF
_BYTES_AT_ONCE = 4 << 20
_HEARTBEAT_S = 5
_SILENCE_S = 60
_ANONYMOUS_COMMIT_S = 5
_SYNTAX, _NO_RIGHT, _CANNOT_SEND_LOG = 1064, (1045, 1227), 1236


class Log(ChangeLog):
    client: Client

    def __init__(self, settings: LogSettings, client: Client, pause: Callable[[str], None]) -> None:
        super().__init__(settings, client, pause)
        self._stream: Any = None
        self._received = bytearray()
        self._event = b""
        """The start of an event that takes several packets."""

    def inspect(self, schema: str | None, name: str) -> RemoteTable:
        self._check_server(schema or self.client.address.database)
        table = self.client.require_table(schema, name)
        quoted = self.client.quote(table.schema, table.name)
        if table.kind == "view":
            raise DatabaseError(f"{table} is not a table, so the log has no changes of it")
        # It fails where we may read only some columns, of which we would not know the places.
        self.client.execute(f"SELECT * FROM {quoted} LIMIT 0")
        if not table.key or any(column.type.is_float for column in table.columns_named(table.key)):
            advice = f"run ALTER TABLE {quoted} ADD PRIMARY KEY (...)"
            raise DatabaseError(f"{table} needs a primary key with no FLOAT or DOUBLE in it; {advice}")
        for column in table.columns:
            if column.charset not in (*UTF8, *CODECS):
                advice = f"run ALTER TABLE {quoted} CONVERT TO CHARACTER SET utf8mb4"
                raise DatabaseError(f"the character set {column.charset} of {table} cannot be captured; {advice}")
        return replace(table, unique_keys=(), cascades_from=self._cascading_parents(table))

    def _cascading_parents(self, table: RemoteTable) -> tuple[tuple[str, str], ...]:
        """InnoDB does not log what a foreign key does. MySQL 9.6 applies foreign keys itself, and logs that."""
        if any(value == "OFF" for _, value in self.client.execute("SHOW VARIABLES LIKE 'innodb_native_foreign_keys'")):
            return ()
        found: set[tuple[str, str]] = set()
        waiting = [(table.schema, table.name)]
        while waiting:
            child, definition = waiting.pop(), ""
            # Unlike information_schema, this needs no more than the right to read, which we may lack for a parent.
            with suppress(DatabaseError):
                definition = self.client.execute(f"SHOW CREATE TABLE {self.client.quote(*child)}")[0][1]
            for schema, name in _CASCADE.findall(definition):
                if (parent := (_unquoted(schema) or child[0], _unquoted(name))) not in found:
                    found.add(parent)
                    waiting.append(parent)
        return tuple(sorted(found))

    def _check_server(self, database: str) -> None:
        address, names = self.client.address, ("log_bin", *_NEEDED)
        found = dict(self.client.execute("SHOW GLOBAL VARIABLES WHERE Variable_name IN %s", [names]))
        if found["log_bin"] != "ON":
            advice = "add log_bin = binlog and binlog_format = ROW to its config file, and restart it"
            raise DatabaseError(f"{address} keeps no binary log; {advice}")
        for name, needed in _NEEDED.items():
            if found.get(name, needed) != needed:
                advice = (
                    f"run SET GLOBAL {name} = '{needed}', put that in its config file, and have its clients reconnect"
                )
                raise DatabaseError(f"{address} has {name} = {found[name]}; {advice}")
        _, _, only, ignored, *_ = self._status()
        if database in ignored.split(",") or (only and database not in only.split(",")):
            raise DatabaseError(f"{address} leaves {database} out of its log; change binlog_do_db or binlog_ignore_db")

    def identity(self) -> str:
        server = self.client.execute("SELECT @@server_id" if self.client.is_mariadb else "SELECT @@server_uuid")[0][0]
        return f"{server} {self._status()[0].rpartition('.')[0]}"

    def begin(self) -> Position:
        return self.now()[0]

    def start(self, position: Position) -> None:
        address = self.client.address
        file, size = next(((name, size) for name, size in self._files() if _number(name) == position[0]), (None, 0))
        if file is None or size < position[1]:
            raise PositionLostError(f"{address} has purged the file number {position[0]} of its binary log")
        checksum = self.client.execute("SELECT @@global.binlog_checksum")[0][0]
        self._reader, self._heard_s = EventReader(position, checksum != "NONE"), time.monotonic()
        self._stream, period_ns = open_connection(address), _HEARTBEAT_S * 10**9
        # Two replicas with one id would end each other's streams.
        server_id = zlib.crc32(self.settings.slot.encode()) | 1 << 31
        with translated_errors(address), self._stream.cursor() as cursor:
            cursor.execute(
                "SET @master_binlog_checksum = %s, @source_binlog_checksum = %s, @master_heartbeat_period = %s,"
                " @source_heartbeat_period = %s, @mariadb_slave_capability = 4",
                [checksum, checksum, period_ns, period_ns],
            )
            # PyMySQL has no call for this. From here on we read its socket ourselves, many packets at a time.
            self._stream._execute_command(
                _COM_BINLOG_DUMP, struct.pack("<IHI", position[1], 0, server_id) + file.encode()
            )
            self._stream._sock.setblocking(False)

    def now(self) -> tuple[Position, int]:
        time_s = int(self.client.execute("SELECT UNIX_TIMESTAMP()")[0][0])
        file, offset, *_ = self._status()
        return (_number(file), int(offset), 0), time_s * 1000

    def wait_until_visible(self, position: Position) -> None:
        reason = "a snapshot can begin once the transactions in the binary log have been committed"
        if self.client.is_mariadb:
            while self._committed_position() < position[:2]:
                self._pause(reason)
            return
        # A transaction owns its GTID, or counts as anonymous, from when it is logged until it is committed.
        owned = self._owned_gtids()
        while owned := owned and owned & self._owned_gtids():
            self._pause(reason)
        deadline_s = time.monotonic() + _ANONYMOUS_COMMIT_S
        while self._status_values("Ongoing_anonymous_transaction_count") != ["0"] and time.monotonic() < deadline_s:
            self._pause(reason)

    def fileno(self) -> int:
        return int(self._stream._sock.fileno())

    def read(self, tables: Mapping[str, RemoteTable]) -> Iterator[LogEvent]:
        try:
            with translated_errors(self.client.address):
                events = self._receive()
        except DatabaseError as error:
            if error.code in _NO_RIGHT:
                raise self._lacking_rights() from None
            if error.code == _CANNOT_SEND_LOG and not re.search(r"same server_(uu)?id", str(error)):
                raise PositionLostError(str(error)) from None
            raise
        yield from self._reader.read(events, tables)

    def lag_bytes(self, position: Position) -> int:
        return max(sum(size for name, size in self._files() if _number(name) >= position[0]) - position[1], 0)

    def close(self) -> None:
        self.client.close()
        if self._stream is not None:
            with suppress(pymysql.MySQLError):
                self._stream.close()

    def _receive(self) -> list[bytes]:
        """A packet is three bytes of length, one of sequence, and then a zero and an event, or an error."""
        received, limit, is_closed = self._received, len(self._received) + _BYTES_AT_ONCE, False
        with suppress(BlockingIOError, ssl.SSLWantReadError):
            while len(received) < limit and not is_closed:
                received += (data := self._stream._sock.recv(1 << 18))
                is_closed, self._heard_s = not data, time.monotonic()
        events, at = [], 0
        while at + 4 <= len(received) and (end := at + 4 + int.from_bytes(received[at : at + 3], "little")) <= len(
            received
        ):
            self._event += received[at + 4 : end]
            if end - at - 4 < _LONGEST_PACKET:
                packet, self._event = self._event, b""
                if packet[0] == 0xFF:
                    pymysql.err.raise_mysql_exception(packet)
                is_closed |= packet[0] != 0
                events.append(packet[1:])
            at = end
        del received[:at]
        if is_closed or time.monotonic() > self._heard_s + _SILENCE_S:
            raise RemoteDownError(f"{self.client.address} is not available: its binary log has stopped coming")
        return events

    def _status(self) -> tuple[Any, ...]:
        """MySQL 8.4 has dropped the statement's old name."""
        try:
            try:
                return self.client.execute(
                    "SHOW MASTER STATUS" if self.client.is_mariadb else "SHOW BINARY LOG STATUS"
                )[0]
            except DatabaseError as error:
                if error.code != _SYNTAX:
                    raise
                return self.client.execute("SHOW MASTER STATUS")[0]
        except DatabaseError as error:
            raise self._lacking_rights() if error.code in _NO_RIGHT else error from None

    def _lacking_rights(self) -> DatabaseError:
        user, _, host = self.client.execute("SELECT CURRENT_USER()")[0][0].rpartition("@")
        advice = f"run GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO '{user}'@'{host}'"
        return DatabaseError(f"{self.client.address} does not let {user} read its log; {advice}")

    def _files(self) -> list[tuple[str, int]]:
        return [(name, int(size)) for name, size, *_ in self.client.execute("SHOW BINARY LOGS")]

    def _committed_position(self) -> Position:
        file, offset = self._status_values("binlog_snapshot_%")
        return _number(file), int(offset)

    def _owned_gtids(self) -> set[str]:
        return set(re.findall(r"\d+#\d+", self.client.execute("SELECT @@global.gtid_owned")[0][0]))

    def _status_values(self, pattern: str) -> list[str]:
        return [value for _, value in self.client.execute("SHOW GLOBAL STATUS LIKE %s", [pattern])]


def _number(file: str) -> int:
    return int(file.rpartition(".")[2])


def _unquoted(name: str) -> str:
    return name and name[1:-1].replace(name[0] * 2, name[0])
