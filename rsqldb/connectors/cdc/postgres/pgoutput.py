"""Decodes the messages of PostgreSQL's `pgoutput` plugin, in version 1 of its protocol.

The manual describes them in "Streaming Replication Protocol" and "Logical Replication Message Formats".
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rsqldb.connectors.cdc.log import (
    BEFORE,
    DELETE,
    MAX_PENDING_BYTES,
    UPSERT,
    Changes,
    Invalidated,
    LogEvent,
    Progress,
    Truncated,
    big_endian,
)
from rsqldb.connectors.databases.schema import RemoteColumn, RemoteTable
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.kernels import Out, kernel, subroutine
from rsqldb_engine.kernels.intrinsics import byte_at, put_byte
from rsqldb_storage.common.values import Bytes, Integers, Values

POSTGRES_EPOCH_US = 946_684_800_000_000

_HEADER_BYTES = 25
"""Before the plugin's message: `w`, two positions and a time."""
_KEEPALIVE, _BEGIN, _COMMIT, _RELATION, _TRUNCATE, _INSERT, _UPDATE, _DELETE, _NEW = b"kBCRTIUDN"
_NULL_CELL, _UNCHANGED_CELL, _TEXT_CELL = b"nut"
_TAB, _NEWLINE, _BACKSLASH, _NULL, _UNCHANGED = b"\t\n\\NU"
_ESCAPE_LETTERS = tuple(b"btnvfr")
"""For the bytes from 8 to 13, which COPY escapes."""
_COLUMNS = 4
_KIND, _RELATION_ID, _TIME_MS, _IS_BOUNDARY = range(_COLUMNS)


class _Relation(NamedTuple):
    columns: tuple[RemoteColumn, ...]
    identity: frozenset[str]
    """The columns that an old row has."""


class Decoder:
    """Takes the stream's messages, and gives events for whole transactions, unless one is very large."""

    def __init__(self, columns_of: Callable[[Sequence[tuple[Any, ...]]], tuple[RemoteColumn, ...]]) -> None:
        self._columns_of = columns_of
        self._relations: dict[int, _Relation] = {}
        self._pending: list[tuple[bytes, Integers, Integers]] = []
        """Messages that have not been passed on: their bytes, their sizes, and what `_classify` says of them."""
        self._transaction = np.zeros(2, np.int64)
        """Whether one is open, and its time."""
        self.wants_reply = False

    def decode(self, data: bytes, sizes: Integers, tables: Mapping[str, RemoteTable]) -> Iterator[LogEvent]:
        """`data` is messages of these sizes, end to end."""
        facts = np.zeros((len(sizes), _COLUMNS), np.int64)
        self.wants_reply |= _classify(np.frombuffer(data, np.uint8), sizes, self._transaction, facts.ravel())
        if len(boundaries := np.flatnonzero(facts[:, _IS_BOUNDARY])):
            count = int(boundaries[-1]) + 1
            cut = int(sizes[:count].sum())
            self._pending.append((data[:cut], sizes[:count], facts[:count]))
            yield from self._pending_events(tables)
            is_keepalive = facts[count - 1, _KIND] == _KEEPALIVE
            at = cut - int(sizes[count - 1]) + (1 if is_keepalive else _HEADER_BYTES + 10)
            yield Progress(struct.unpack_from(">Q", data, at), self.wants_reply)
            data, sizes, facts = data[cut:], sizes[count:], facts[count:]
        if len(sizes):
            self._pending.append((data, sizes, facts))
        if sum(len(part[0]) for part in self._pending) > MAX_PENDING_BYTES:
            yield from self._pending_events(tables)

    def _pending_events(self, tables: Mapping[str, RemoteTable]) -> Iterator[LogEvent]:
        parts, self._pending = self._pending, []
        data = b"".join(part[0] for part in parts)
        sizes, facts = (np.concatenate([part[at] for part in parts]) for at in (1, 2))
        ends = sizes.cumsum()
        starts, kinds = ends - sizes + _HEADER_BYTES, facts[:, _KIND]
        first = 0
        for last in [*np.flatnonzero((kinds == _RELATION) | (kinds == _TRUNCATE)).tolist(), len(kinds)]:
            yield from self._changes(data, starts[first:last], ends[first:last], facts[first:last], tables)
            first = last + 1
            if last < len(kinds) and kinds[last] == _RELATION:
                self._read_relation(data[starts[last] + 1 : ends[last]])
            elif last < len(kinds):
                (count,) = struct.unpack_from(">I", data, starts[last] + 1)
                ids, time_ms = struct.unpack_from(f">{count}I", data, starts[last] + 6), int(facts[last, _TIME_MS])
                yield from (Truncated(name, time_ms) for name, table in tables.items() if table.id in ids)

    def _changes(
        self, data: bytes, starts: Integers, ends: Integers, facts: Integers, tables: Mapping[str, RemoteTable]
    ) -> Iterator[LogEvent]:
        for name, table in tables.items():
            if not len(chosen := np.flatnonzero(facts[:, _RELATION_ID] == table.id)):
                continue
            relation = self._relations[table.id]
            if not relation.identity >= set(table.key):
                yield Invalidated(name)
                continue
            first, last = starts[chosen], ends[chosen]
            text = np.empty(3 * int((last - first).sum()), np.uint8)
            offsets, kinds, owners = np.zeros((3, 2 * len(chosen) + 1), np.int64)
            width, bytes_ = len(relation.columns), np.frombuffer(data, np.uint8)
            count, has_unchanged = _write_rows(bytes_, first, last, width, text, offsets, kinds, owners)
            if count < 0:
                raise JobError(f"PostgreSQL has sent a change of {table} that is not well formed")
            rows, times_ms = (
                Values(text[: offsets[count]], offsets[: count + 1]),
                facts[chosen[owners[:count]], _TIME_MS],
            )
            yield Changes(name, relation.columns, rows, kinds[:count], times_ms, has_unchanged)

    def _read_relation(self, message: bytes) -> None:
        _, _, rest = message[4:].split(b"\0", 2)
        (count,), rest = struct.unpack_from(">H", rest, 1), rest[3:]
        attributes, identity = [], set()
        for _ in range(count):
            is_key, (name, rest) = rest[0] & 1, rest[1:].split(b"\0", 1)
            attributes.append((name.decode(), *struct.unpack_from(">Ii", rest), False))
            identity |= {name.decode()} if is_key else set()
            rest = rest[8:]
        self._relations[int.from_bytes(message[:4])] = _Relation(self._columns_of(attributes), frozenset(identity))


@kernel
def _classify(data: Bytes, sizes: Integers, transaction: Out[Integers], facts: Out[Integers]) -> bool:
    """Fills `_COLUMNS` facts for each message. Gives whether a keepalive asks for a reply."""
    at, wants_reply = 0, False
    for number in range(len(sizes)):
        size, row = sizes[number], number * _COLUMNS
        if size >= 18 and byte_at(data, at) == _KEEPALIVE:
            facts[row + _KIND], facts[row + _IS_BOUNDARY] = _KEEPALIVE, 1 - transaction[0]
            wants_reply |= byte_at(data, at + 17) == 1
        elif size >= _HEADER_BYTES + 6:
            kind = facts[row + _KIND] = byte_at(data, at + _HEADER_BYTES)
            if kind == _BEGIN and size >= _HEADER_BYTES + 17:
                transaction[0] = 1
                transaction[1] = (big_endian(data, at + _HEADER_BYTES + 9, 8) + POSTGRES_EPOCH_US) // 1000
            elif kind == _COMMIT:
                transaction[0], facts[row + _IS_BOUNDARY] = 0, 1
            elif kind in (_INSERT, _UPDATE, _DELETE):
                facts[row + _RELATION_ID] = big_endian(data, at + _HEADER_BYTES + 1, 4)
            facts[row + _TIME_MS] = transaction[1]
        at += size
    return wants_reply


@kernel
def _write_rows(
    data: Bytes,
    starts: Integers,
    ends: Integers,
    width: int,
    text: Out[Bytes],
    offsets: Out[Integers],
    kinds: Out[Integers],
    owners: Out[Integers],
) -> tuple[int, bool]:
    """Writes the one or two tuples of each message as lines, at most three times their size. Gives -1 for a bad one."""
    count, out, has_unchanged = 0, 0, False
    for number in range(len(starts)):
        at, end = starts[number] + 5, ends[number]
        is_delete = byte_at(data, starts[number]) == _DELETE
        for _ in range(2):
            if at == end:
                break
            if at + 3 > end or width == 0 or big_endian(data, at + 1, 2) != width:
                return -1, False
            kinds[count] = DELETE if is_delete else UPSERT if byte_at(data, at) == _NEW else BEFORE
            at += 3
            for column in range(width):
                cell = byte_at(data, at) if at < end else 0
                at += 1
                if cell == _TEXT_CELL and at + 4 <= end and at + 4 + big_endian(data, at, 4) <= end:
                    size = big_endian(data, at, 4)
                    out = _put_escaped(data, at + 4, size, text, out)
                    at += 4 + size
                elif cell in (_NULL_CELL, _UNCHANGED_CELL):
                    has_unchanged |= cell == _UNCHANGED_CELL
                    put_byte(text, out, _BACKSLASH)
                    put_byte(text, out + 1, _NULL if cell == _NULL_CELL else _UNCHANGED)
                    out += 2
                else:
                    return -1, False
                put_byte(text, out, _TAB if column < width - 1 else _NEWLINE)
                out += 1
            owners[count] = number
            count += 1
            offsets[count] = out
    return count, has_unchanged


@subroutine
def _put_escaped(data: Bytes, start: int, size: int, text: Out[Bytes], out: int) -> int:
    for at in range(start, start + size):
        byte = byte_at(data, at)
        if byte == _BACKSLASH or 8 <= byte <= 13:
            put_byte(text, out, _BACKSLASH)
            out += 1
            byte = byte if byte == _BACKSLASH else _ESCAPE_LETTERS[byte - 8]
        put_byte(text, out, byte)
        out += 1
    return out
