"""Turns the events of MySQL's binary log into those of a `ChangeLog`.

The log has the types of a table's columns, but not their names. So we keep no history of schemas: any statement that
may change what a table's rows mean, or changes rows that the log does not list, leads to a new snapshot of the table.
"""

import re
import struct
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from rsqldb.connectors.cdc.log import (
    BEFORE,
    DELETE,
    MAX_PENDING_BYTES,
    UPSERT,
    Changes,
    Invalidated,
    LogEvent,
    Position,
    PositionLostError,
    Progress,
)
from rsqldb.connectors.cdc.mysql import rows
from rsqldb.connectors.databases.schema import RemoteTable

_HEADER = struct.Struct("<IBIIIH")
_QUERY, _ROTATE, _FORMAT, _XID, _LOAD_QUERY, _TABLE_MAP, _INCIDENT, _XA_PREPARE = 2, 4, 15, 16, 18, 19, 26, 38
_MYSQL_GTIDS, _MARIADB_GTID, _HEARTBEATS = (33, 34, 42), 162, (27, 41)
_ROW_KINDS = {23: UPSERT, 24: BEFORE, 25: DELETE, 30: UPSERT, 31: BEFORE, 32: DELETE}
"""`BEFORE` stands for an update, whose images come in pairs."""
_UNREADABLE_ROWS = (39, 166, 167, 168, 169, 170, 171)
"""Partial updates of JSON, and MariaDB's compressed rows."""
_UNREADABLE = (_INCIDENT, 40, 165)
"""Also a compressed transaction or statement. Any table may have changed."""

_COMMENT = re.compile(r"/\*(?!M?!).*?\*/|^\s*(?:--|#).*?$", re.DOTALL | re.MULTILINE)
_CHANGES_NO_ROWS = re.compile(
    r"(?i)(SAVEPOINT|XA END|GRANT|REVOKE|ANALYZE|OPTIMIZE|FLUSH|(CREATE|DROP) (UNIQUE |FULLTEXT |SPATIAL )?"
    r"INDEX(?! `?PRIMARY)"
    r"|(CREATE|ALTER) (ALGORITHM|DEFINER|VIEW|TRIGGER|USER)|CREATE TABLE IF NOT EXISTS)\b"
)
_ALTERS_ROWS = re.compile(
    r"(?i)\b(DROP|MODIFY|CHANGE|RENAME|FIRST|AFTER|CONVERT|PARTITION|TABLESPACE|IGNORE|PRIMARY|SYSTEM|DELETE)\b"
)


class _Rows(NamedTuple):
    table: tuple[str, str]
    types: tuple[bytes, bytes] | None
    """The column types and their metadata. None if the rows cannot be read."""
    kind: int
    images: bytes
    time_s: int


class _Statement(NamedTuple):
    text: str | None
    """None if it may have changed any table."""


class EventReader:
    def __init__(self, position: Position, has_checksum: bool) -> None:
        """A position is a file's number, an offset, and when the file was begun, or 0 if that is not known."""
        self._file, self._offset, self._begun_at = position
        self._position = position
        self._checksum_bytes = 4 * has_checksum
        self._maps: dict[bytes, tuple[tuple[str, str], tuple[bytes, bytes]]] = {}
        self._open: list[_Rows | _Statement] = []
        self._open_bytes = 0
        self._is_in_group = self._awaits_commit = False

    def read(self, events: list[bytes], tables: Mapping[str, RemoteTable]) -> Iterator[LogEvent]:
        done, before = list[_Rows | _Statement](), self._position
        for event in events:
            self._take(event)
            if not self._is_in_group:
                done += self._open
                self._open, self._open_bytes = [], 0
                self._position = self._file, self._offset, self._begun_at
        if self._position != before:
            yield from _events_of(done, tables)
            yield Progress(self._position)
        if self._open_bytes > MAX_PENDING_BYTES:
            done, self._open, self._open_bytes = self._open, [], 0
            yield from _events_of(done, tables)

    def _take(self, event: bytes) -> None:
        time_s, kind, _, _, end, _ = _HEADER.unpack_from(event)
        if kind == _FORMAT:
            if self._begun_at not in (0, time_s):
                raise PositionLostError("the binary log has been reset")
            self._begun_at, self._checksum_bytes = time_s, 4 * (event[-5] == 1)
        body = event[_HEADER.size : len(event) - self._checksum_bytes]
        if kind in _ROW_KINDS or kind in _UNREADABLE_ROWS:
            self._take_rows(kind, body, time_s)
        elif kind == _TABLE_MAP:
            self._maps[body[:6]] = _table_map(body)
        elif kind in (_XID, _XA_PREPARE):
            self._is_in_group = self._awaits_commit = False
        elif kind in _MYSQL_GTIDS or kind == _MARIADB_GTID:
            self._maps.clear()
            self._is_in_group, self._awaits_commit = True, kind == _MARIADB_GTID and not body[12] & 1
        elif kind in (_QUERY, _LOAD_QUERY):
            start = (13 if kind == _QUERY else 26) + int.from_bytes(body[11:13], "little") + body[8] + 1
            self._take_statement(body[start:].decode(errors="replace"))
        elif kind in _UNREADABLE:
            self._open.append(_Statement(None))
            self._is_in_group = self._awaits_commit
        if kind == _ROTATE and (file := int(body[8:].rpartition(b".")[2])) != self._file:
            self._file, self._offset, self._begun_at = file, int.from_bytes(body[:8], "little"), 0
            self._open, self._is_in_group = [], False  # A crash has cut short any transaction that is still open.
        elif kind != _ROTATE and kind not in _HEARTBEATS:
            self._offset = max(self._offset, end)

    def _take_rows(self, kind: int, body: bytes, time_s: int) -> None:
        table, types = self._maps[body[:6]]
        if kind in _UNREADABLE_ROWS:
            self._open.append(_Rows(table, None, UPSERT, b"", time_s))
            return
        count, at = _packed_integer(body, 8 + (int.from_bytes(body[8:10], "little") if kind >= 30 else 0))
        size, is_whole, every = (count + 7) // 8, True, (1 << count) - 1
        for _ in range(1 + (_ROW_KINDS[kind] == BEFORE)):  # Which columns the images have.
            is_whole, at = is_whole and int.from_bytes(body[at : at + size], "little") & every == every, at + size
        self._open.append(_Rows(table, types if is_whole else None, _ROW_KINDS[kind], body[at:], time_s))
        self._open_bytes += len(body)

    def _take_statement(self, text: str) -> None:
        if text == "BEGIN" or text.startswith("XA START") or text.endswith(" START TRANSACTION"):
            self._is_in_group = self._awaits_commit = True
        elif text == "COMMIT":
            self._is_in_group = self._awaits_commit = False
        else:  # The rows of a prepared XA transaction are in the log before it is decided.
            self._open.append(_Statement(None if text.startswith(("ROLLBACK", "XA ROLLBACK")) else text))
            self._is_in_group = self._awaits_commit = self._awaits_commit and text != "ROLLBACK"


def _table_map(body: bytes) -> tuple[tuple[str, str], tuple[bytes, bytes]]:
    name_at = 10 + body[8]
    name_end = name_at + 1 + body[name_at]
    count, at = _packed_integer(body, name_end + 1)
    size, metadata_at = _packed_integer(body, at + count)
    table = body[9 : name_at - 1].decode(), body[name_at + 1 : name_end].decode()
    return table, (body[at : at + count], body[metadata_at : metadata_at + size])


def _packed_integer(data: bytes, at: int) -> tuple[int, int]:
    size = {252: 2, 253: 3, 254: 8}.get(data[at], 0)
    return int.from_bytes(data[at + 1 : at + 1 + size], "little") if size else data[at], at + 1 + size


def _events_of(entries: list[_Rows | _Statement], tables: Mapping[str, RemoteTable]) -> Iterator[LogEvent]:
    statements = [entry.text for entry in entries if isinstance(entry, _Statement)]
    by_table: dict[tuple[str, str], list[_Rows]] = {}
    for entry in entries:
        if isinstance(entry, _Rows):
            by_table.setdefault(entry.table, []).append(entry)
    for name, table in tables.items():
        own = by_table.get((table.schema, table.name), [])
        is_unreadable = any(entry.types is None or len(entry.types[0]) < len(table.columns) for entry in own)
        cascades = any(entry.kind == DELETE for parent in table.cascades_from for entry in by_table.get(parent, ()))
        if is_unreadable or cascades or any(text is None or _may_change(text, table) for text in statements):
            yield Invalidated(name)
            continue
        for types, group in groupby(own, lambda entry: entry.types):
            assert types is not None
            yield _changes(name, table, rows.plan_of(types[0], types[1], table.columns), list(group))


def _changes(name: str, table: RemoteTable, plan: rows.Plan, events: list[_Rows]) -> Changes:
    lines, owners = rows.decode([event.images for event in events], plan, table.columns)
    kinds = np.array([event.kind for event in events], np.int64)[owners]
    kinds[np.flatnonzero(kinds == BEFORE)[1::2]] = UPSERT
    return Changes(name, table.columns, lines, kinds, np.array([e.time_s * 1000 for e in events], np.int64)[owners])


def _may_change(statement: str, table: RemoteTable) -> bool:
    """It errs towards yes, which costs only a snapshot."""
    text = " ".join(_COMMENT.sub(" ", statement).split())
    name = table.schema if re.match(r"(?i)DROP (DATABASE|SCHEMA)\b", text) else table.name
    named = rf"""(?<![\w$])[`"]?{re.escape(name).replace("`", "``?")}[`"]?(?![\w$])"""
    if _CHANGES_NO_ROWS.match(text) or not re.search(named, text, re.IGNORECASE):
        return False
    if re.match(r"(?i)CREATE (OR REPLACE )?TABLE ", text):  # Its columns may refer to the table, or be named alike.
        return bool(re.search(named, text.partition("(")[0], re.IGNORECASE))
    return not re.match(r"(?i)ALTER TABLE ", text) or bool(_ALTERS_ROWS.search(text))
