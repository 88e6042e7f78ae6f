"""Reads the fields of a client's message, and builds the server's messages."""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rsqldb.catalog.postgres.types import pg_type_of, type_modifier
from rsqldb.common.types import SqlType
from rsqldb_server.protocols.common.connection import MalformedError
from rsqldb_server.protocols.postgres.errors import PostgresError

INT32 = struct.Struct(">i")
UINT16 = struct.Struct(">H")
NULL_VALUE = INT32.pack(-1)

_FIELD = struct.Struct(">IhIhih")


class Field(NamedTuple):
    """A column of a result."""

    name: str
    type: SqlType


class Reader:
    """The fields of one message, in order. One that is cut short raises `MalformedError`."""

    __slots__ = ("at", "data")

    def __init__(self, data: bytes, start: int = 5) -> None:
        self.data = data
        self.at = start

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if size < 0 or self.at > len(self.data):
            raise MalformedError("a message ends before its fields do")
        return self.data[start : self.at]

    def int16(self) -> int:
        return int.from_bytes(self.take(2))

    def int32(self) -> int:
        return int.from_bytes(self.take(4), signed=True)

    def string(self) -> bytes:
        if (end := self.data.find(0, self.at)) < 0:
            raise MalformedError("a string in a message has no end")
        start, self.at = self.at, end + 1
        return self.data[start:end]

    def value(self) -> bytes | None:
        size = self.int32()
        return None if size == -1 else self.take(size)

    def int16s(self) -> list[int]:
        return [self.int16() for _ in range(self.int16())]

    def end(self) -> None:
        if self.at != len(self.data):
            raise MalformedError("a message goes on after its last field")


def decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise PostgresError("22021", f"byte {error.start + 1} of this text is not valid UTF-8") from None


def message(kind: bytes, body: bytes = b"") -> bytes:
    return kind + INT32.pack(len(body) + 4) + body


def strings(*texts: str) -> bytes:
    return b"".join(text.replace("\0", "\ufffd").encode(errors="replace") + b"\0" for text in texts)


def authentication(code: int, data: bytes = b"") -> bytes:
    return message(b"R", INT32.pack(code) + data)


def parameter_status(name: str, value: str) -> bytes:
    return message(b"S", strings(name, value))


def command_complete(tag: str) -> bytes:
    return message(b"C", tag.encode() + b"\0")


def error_response(error: PostgresError, severity: str = "ERROR") -> bytes:
    position = [] if error.offset is None else [f"P{error.offset + 1}"]
    return message(b"E", strings(f"S{severity}", f"V{severity}", f"C{error.sqlstate}", f"M{error}", *position, ""))


def notice(text: str, *, is_warning: bool) -> bytes:
    severity, sqlstate = ("WARNING", "01000") if is_warning else ("NOTICE", "00000")
    return message(b"N", strings(f"S{severity}", f"V{severity}", f"C{sqlstate}", f"M{text}", ""))


def parameter_description(oids: Sequence[int]) -> bytes:
    return message(b"t", struct.pack(f">H{len(oids)}I", len(oids), *oids))


def row_description(fields: Sequence[Field], binary: Iterable[bool]) -> bytes:
    parts = [UINT16.pack(len(fields))]
    for field, is_binary in zip(fields, binary, strict=True):
        pg = pg_type_of(field.type)
        parts += [strings(field.name), _FIELD.pack(0, 0, pg.oid, pg.size, type_modifier(field.type), is_binary)]
    return message(b"T", b"".join(parts))


def copy_response(kind: bytes, columns: int, is_binary: bool) -> bytes:
    return message(kind, struct.pack(f">bH{columns}h", is_binary, columns, *[is_binary] * columns))


def formats_for(codes: Sequence[int], count: int) -> tuple[bool, ...]:
    """Whether each of so many values is binary. No code means text, and one code holds for all."""
    if len(codes) not in (0, 1, count) or max(codes, default=0) > 1:
        raise PostgresError("08P01", f"the format codes {list(codes[:10])} do not fit {count} values")
    return tuple(map(bool, codes)) if len(codes) > 1 else (any(codes),) * count


PARSE_COMPLETE, BIND_COMPLETE, CLOSE_COMPLETE = message(b"1"), message(b"2"), message(b"3")
NO_DATA, EMPTY_QUERY, PORTAL_SUSPENDED, COPY_DONE = message(b"n"), message(b"I"), message(b"s"), message(b"c")
READY, READY_IN_TRANSACTION = message(b"Z", b"I"), message(b"Z", b"T")
