"""Decodes the row images of MySQL's binary log into the text that a `SELECT` gives for them.

The formats are those of `libbinlogevents` in MySQL's source documentation, and of MariaDB's "Replication Protocol".
"""

import ipaddress
import re
import uuid
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from rsqldb.common import types
from rsqldb.connectors.cdc.log import big_endian
from rsqldb.connectors.cdc.mysql.binary_json import json_text
from rsqldb.connectors.databases import text_rows
from rsqldb.connectors.databases.schema import RemoteColumn
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.kernels import Out, kernel, subroutine
from rsqldb_engine.kernels.intrinsics import byte_at, put_byte, shift_right
from rsqldb_storage.common.values import Bytes, Integers, Values

UTF8 = (None, "utf8", "utf8mb3", "utf8mb4", "ascii")
CODECS = {name: name for name in ("big5", "cp850", "cp852", "cp866", "cp932", "gb18030", "gb2312", "gbk", "greek")}
CODECS |= {name: name for name in ("cp1250", "cp1251", "cp1256", "cp1257", "hebrew", "latin2", "latin5", "latin7")}
CODECS |= {"euckr": "cp949", "koi8r": "koi8_r", "koi8u": "koi8_u", "latin1": "latin1", "sjis": "shift_jis"}
CODECS |= {"ucs2": "utf_16_be", "utf16": "utf_16_be", "utf16le": "utf_16_le", "utf32": "utf_32_be", "ujis": "euc_jp"}
# MySQL's latin1 is Windows-1252, with the five unused bytes as the control characters of their numbers.
_LATIN1 = {byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(0x80, 0xA0)}

_SIGNED, _UNSIGNED, _BITS, _YEAR, _DECIMAL, _DATE, _TIME, _DATETIME, _TIMESTAMP, _TEXT, _HEX = range(11)
"""How the kernel writes a cell. A step of its plan is one of these, and two numbers."""
_INTEGER_BYTES = {1: 1, 2: 2, 9: 3, 3: 4, 8: 8}
_FLOAT, _DOUBLE, _VARCHAR, _BIT, _NEW_DECIMAL, _ENUM, _SET, _STRING = 4, 5, 15, 16, 246, 247, 248, 254
_PLAIN = {13: _YEAR, 10: _DATE}
_WITH_FRACTION = {17: _TIMESTAMP, 18: _DATETIME, 19: _TIME}
_BLOBS = (242, 245, 252, 255)
_LEFTOVER_BYTES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 4)
_TAB, _NEWLINE, _RETURN, _BACKSLASH, _ZERO = b"\t\n\r\\0"
_HEX_DIGITS = tuple(b"0123456789abcdef")
_MAX_FIXED_CELL_BYTES = 600
_NO_ROOM, _MALFORMED = -1, -2

Plan = tuple[int, ...]


def plan_of(codes: bytes, metadata: bytes, columns: Sequence[RemoteColumn]) -> Plan:
    """From a table map's column types and their metadata. Columns beyond the known ones are skipped."""
    steps: list[int] = []
    for place, code in enumerate(codes):
        column = columns[place] if place < len(columns) else None
        size = (
            2
            if code in (_VARCHAR, _BIT, _NEW_DECIMAL, _STRING)
            else code in (_FLOAT, _DOUBLE, *_WITH_FRACTION, *_BLOBS)
        )
        steps += _step(code, metadata[:size], column)
        metadata = metadata[size:]
    return tuple(steps)


def _step(code: int, metadata: bytes, column: RemoteColumn | None) -> tuple[int, int, int]:
    is_text = column is not None and column.charset in UTF8[1:]
    if code in _INTEGER_BYTES:
        return _UNSIGNED if column and "unsigned" in column.native else _SIGNED, _INTEGER_BYTES[code], 0
    if code in (_FLOAT, _DOUBLE):
        return _SIGNED, metadata[0], 0
    if code in _PLAIN or code in _WITH_FRACTION:
        return (_PLAIN | _WITH_FRACTION)[code], metadata[0] if metadata else 0, 0
    if code == _NEW_DECIMAL:
        return _DECIMAL, metadata[0] - metadata[1], metadata[1]
    if code == _BIT:
        return _BITS, metadata[1] + (metadata[0] > 0), 0
    if code in _BLOBS:
        return _TEXT if is_text else _HEX, metadata[0], 0
    if code == _VARCHAR:
        return _TEXT if is_text else _HEX, 1 + (int.from_bytes(metadata, "little") > 255), 0
    if code == _STRING and metadata[0] in (_ENUM, _SET):
        return _UNSIGNED, metadata[1], 0
    if code == _STRING:  # The two high bits of its length are folded into the byte of its type.
        length = metadata[1] | ((metadata[0] & 0x30) ^ 0x30) << 4
        return _TEXT if is_text else _HEX, 1 + (length > 255), length if column and not column.charset else 0
    name = f"the column {column.name}" if column else "a column"
    raise JobError(f"{name} is compressed or has an old format (type {code} in the binary log); rebuild its table")


def decode(images: Sequence[bytes], plan: Plan, columns: Sequence[RemoteColumn]) -> tuple[Values, Integers]:
    """The rows of several events, and for each row, which event it is of."""
    data = np.frombuffer(b"".join(images), np.uint8)
    ends = np.fromiter(map(len, images), np.int64, len(images)).cumsum()
    offsets, owners = np.zeros((2, len(data) + 1), np.int64)
    count, room = _NO_ROOM, 2 * len(data) + _MAX_FIXED_CELL_BYTES
    while count == _NO_ROOM:
        text = np.empty(room := room * 2, np.uint8)
        count = _write_rows(data, ends, np.array(plan, np.int64), len(columns), text, offsets, owners)
    if count == _MALFORMED:
        raise JobError("the binary log has a row that does not fit its table's columns")
    rows = Values(text[: offsets[count]], offsets[: count + 1])
    conversions = [_conversion(column) for column in columns]
    if any(conversions):
        cells = text_rows.Cells(rows, len(columns))
        escaped = [
            pl.Series(cells.escaped(at))
            if convert is None
            else pl.select(text_rows.escape(pl.lit(convert(cells.text(at))))).to_series()
            for at, convert in enumerate(conversions)
        ]
        rows = text_rows.join_cells(pl.DataFrame({str(at): column for at, column in enumerate(escaped)}))
    return rows, owners[:count]


def _conversion(column: RemoteColumn) -> Callable[[pl.Series], pl.Series] | None:
    """For the types whose cells the kernel leaves as a number or as bytes."""
    if column.type.is_float:
        bits = pl.Int32 if column.type == types.FLOAT else pl.Int64
        return lambda text: text.cast(bits).reinterpret(dtype=column.type.dtype).cast(pl.Float64).cast(pl.String)
    if column.base in ("enum", "set"):
        labels = [_label(each) for each in re.findall(r"(?s)'((?:[^']|'')*)'", column.native)]
        if column.base == "enum":
            return _by_value(lambda number: ["", *labels][int(number)] if int(number) <= len(labels) else "")
        return _by_value(lambda mask: ",".join(label for bit, label in enumerate(labels) if int(mask) >> bit & 1))
    if column.charset in CODECS:
        return _of_bytes(lambda data: _decoded(data, str(column.charset)))
    readers: dict[str, Callable[[bytes], object]] = {
        "json": json_text,
        "uuid": lambda data: uuid.UUID(bytes=data),
        "inet4": ipaddress.IPv4Address,
        "inet6": _inet6_text,
    }
    return _of_bytes(readers[column.base]) if column.base in readers else None


def _by_value(convert: Callable[[str], object]) -> Callable[[pl.Series], pl.Series]:
    def converted(text: pl.Series) -> pl.Series:
        values = text.drop_nulls().unique()
        return text.replace(values, pl.Series([str(convert(value)) for value in values], dtype=pl.String))

    return converted


def _of_bytes(convert: Callable[[bytes], object]) -> Callable[[pl.Series], pl.Series]:
    return _by_value(lambda cell: convert(bytes.fromhex(cell[2:])))


def _decoded(data: bytes, charset: str) -> str:
    text = data.decode(CODECS[charset], "replace")
    return text.translate(_LATIN1) if charset == "latin1" else text


def _inet6_text(data: bytes) -> str:
    address = ipaddress.IPv6Address(data)
    return f"::ffff:{address.ipv4_mapped}" if address.ipv4_mapped else str(address)


def _label(quoted: str) -> str:
    return re.sub(r"''|\\(.)", lambda found: {"n": "\n", "r": "\r", "0": "\0"}.get(found[1], found[0][1]), quoted)


@kernel
def _write_rows(
    data: Bytes,
    ends: Integers,
    plan: Integers,
    width: int,
    text: Out[Bytes],
    offsets: Out[Integers],
    owners: Out[Integers],
) -> int:
    """Writes the first `width` cells of each row. An image is a bitmap of its NULLs, and then its other values."""
    count, at, out, columns = 0, 0, 0, len(plan) // 3
    for event in range(len(ends)):
        end = ends[event]
        while at < end:
            bitmap = at
            at += (columns + 7) // 8
            for column in range(columns):
                how, first, second = plan[3 * column], plan[3 * column + 1], plan[3 * column + 2]
                if at > end:
                    return _MALFORMED
                is_null = byte_at(data, bitmap + column // 8) >> column % 8 & 1 == 1
                size = 0 if is_null else _size_of(data, at, end, how, first, second)
                if at + size > end:
                    return _MALFORMED
                if out + 2 * size + _MAX_FIXED_CELL_BYTES > len(text):
                    return _NO_ROOM
                if column < width:
                    if is_null:
                        out = _put(text, _put(text, out, _BACKSLASH), ord("N"))
                    else:
                        out = _put_cell(data, at, size, how, first, second, text, out)
                    out = _put(text, out, _TAB if column < width - 1 else _NEWLINE)
                at += size
            owners[count] = event
            count += 1
            offsets[count] = out
    return count


@subroutine
def _size_of(data: Bytes, at: int, end: int, how: int, first: int, second: int) -> int:
    if how >= _TEXT:
        return first + (_little_endian(data, at, first) if at + first <= end else 0)
    if how == _DECIMAL:
        return (first // 9 + second // 9) * 4 + _LEFTOVER_BYTES[first % 9] + _LEFTOVER_BYTES[second % 9]
    if how >= _DATE:
        return (first + 1) // 2 + (5 if how == _DATETIME else 4 if how == _TIMESTAMP else 3)
    return 1 if how == _YEAR else first


@subroutine
def _put_cell(data: Bytes, at: int, size: int, how: int, first: int, second: int, text: Out[Bytes], out: int) -> int:
    if how == _TEXT:
        for place in range(at + first, at + size):
            byte = byte_at(data, place)
            if byte in (_BACKSLASH, _TAB, _NEWLINE, _RETURN):
                out = _put(text, out, _BACKSLASH)
                byte = (
                    ord("t")
                    if byte == _TAB
                    else ord("n")
                    if byte == _NEWLINE
                    else ord("r")
                    if byte == _RETURN
                    else byte
                )
            out = _put(text, out, byte)
        return out
    if how == _HEX:  # The log leaves out the zeros at the end of a BINARY, whose length is `second`.
        out = _put(text, _put(text, _put(text, out, _BACKSLASH), _BACKSLASH), ord("x"))
        for place in range(at + first, max(at + size, at + first + min(second, 255))):
            byte = byte_at(data, place) if place < at + size else 0
            out = _put(text, _put(text, out, _HEX_DIGITS[byte >> 4]), _HEX_DIGITS[byte & 15])
        return out
    if how == _DECIMAL:
        return _put_decimal(data, at, first, second, text, out)
    if how >= _DATE:
        return _put_time(data, at, size, how, first, text, out)
    value = big_endian(data, at, size) if how == _BITS else _little_endian(data, at, size)
    if how == _SIGNED and byte_at(data, at + size - 1) > 127:
        out, value = _put(text, out, ord("-")), -(value << 64 - 8 * size >> 64 - 8 * size)
    return _put_number(text, out, value + 1900 if how == _YEAR and value else value, 1)


@subroutine
def _put_decimal(data: Bytes, at: int, whole: int, scale: int, text: Out[Bytes], out: int) -> int:
    """Nine digits go into four bytes. The first bit is set unless it is negative, and then all are inverted."""
    is_negative = byte_at(data, at) < 128
    out = _put(text, out, ord("-")) if is_negative else out
    start, begun = at, False
    for part in range(2):
        left = scale if part else whole
        if part and not begun:
            out = _put(text, out, _ZERO)
        if part and left:
            out = _put(text, out, ord("."))
        while left:
            digits = min(left, 9) if part else (left - 1) % 9 + 1
            size = _LEFTOVER_BYTES[digits]
            value = big_endian(data, at, size) ^ (1 << 8 * size - 1 if at == start else 0)
            value = value ^ (1 << 8 * size) - 1 if is_negative else value
            if part or begun or value:
                out, begun = _put_number(text, out, value, digits if part or begun else 1), True
            at, left = at + size, left - digits
    return out


@subroutine
def _put_time(data: Bytes, at: int, size: int, how: int, digits: int, text: Out[Bytes], out: int) -> int:
    if how == _DATE:
        value = _little_endian(data, at, 3)
        return _put_date(text, out, value >> 9, value >> 5 & 15, value & 31)
    fraction_bits = (digits + 1) // 2 * 8
    value = big_endian(data, at, size) - (0 if how == _TIMESTAMP else 1 << 8 * size - 1)
    if value < 0:
        out, value = _put(text, out, ord("-")), -value
    whole, fraction = value >> fraction_bits, value & (1 << fraction_bits) - 1
    hours, minutes, seconds = whole >> 12, whole >> 6 & 63, whole & 63
    if how == _DATETIME:
        out = _put(text, _put_date(text, out, (whole >> 22) // 13, (whole >> 22) % 13, whole >> 17 & 31), ord(" "))
        hours &= 31
    elif how == _TIMESTAMP:
        out = _put(text, _put_day(text, out, whole // 86_400) if value else _put_date(text, out, 0, 0, 0), ord(" "))
        hours, minutes, seconds = whole // 3600 % 24, whole // 60 % 60, whole % 60
    out = _put(text, _put_number(text, out, hours, 2), ord(":"))
    out = _put_number(text, _put(text, _put_number(text, out, minutes, 2), ord(":")), seconds, 2)
    return (
        _put_number(text, _put(text, out, ord(".")), fraction // (10 if digits % 2 else 1), digits) if digits else out
    )


@subroutine
def _put_day(text: Out[Bytes], out: int, days: int) -> int:
    """Days since 1970. Years are counted from March, in eras of 400, so that a leap day comes last."""
    era, day = (days + 719_468) // 146_097, (days + 719_468) % 146_097
    year = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    day -= 365 * year + year // 4 - year // 100
    month = (5 * day + 2) // 153
    return _put_date(text, out, era * 400 + year + month // 10, (month + 2) % 12 + 1, day - (153 * month + 2) // 5 + 1)


@subroutine
def _put_date(text: Out[Bytes], out: int, year: int, month: int, day: int) -> int:
    out = _put(text, _put_number(text, out, year, 4), ord("-"))
    return _put_number(text, _put(text, _put_number(text, out, month, 2), ord("-")), day, 2)


@subroutine
def _put_number(text: Out[Bytes], out: int, value: int, least_digits: int) -> int:
    """The value is taken as unsigned."""
    digits, rest = 0, value
    while rest or digits < least_digits:
        digits, rest = digits + 1, shift_right(rest, 1) // 5
    for place in range(out + digits - 1, out - 1, -1):
        rest = shift_right(value, 1) // 5
        put_byte(text, place, _ZERO + value - 10 * rest)
        value = rest
    return out + digits


@subroutine
def _put(text: Out[Bytes], out: int, byte: int) -> int:
    put_byte(text, out, byte)
    return out + 1


@subroutine
def _little_endian(data: Bytes, at: int, size: int) -> int:
    value = 0
    for place in range(size):
        value |= byte_at(data, at + place) << 8 * place
    return value
