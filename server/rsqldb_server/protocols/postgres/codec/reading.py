"""Reads single values, such as parameters, from PostgreSQL's text and binary formats."""

import re
import struct
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from rsqldb.catalog.postgres.types import PgType
from rsqldb.sql.parser.values import SqlLiteral
from rsqldb_server.protocols.common.connection import MalformedError
from rsqldb_server.protocols.postgres.codec.messages import INT32, Reader, decoded
from rsqldb_server.protocols.postgres.codec.writing import EPOCH, INT64, INTERVAL, MICROSECOND, NUMBERS
from rsqldb_server.protocols.postgres.errors import INVALID_TEXT, PostgresError, unsupported

_TRUTHS = dict.fromkeys(("t", "true", "y", "yes", "on", "1"), True)
_TRUTHS |= dict.fromkeys(("f", "false", "n", "no", "off", "0"), False)
_ELEMENT = re.compile(r'\s*+(?:"((?:[^"\\]|\\.)*+)"\s*+|([^,"{}\\]++))(?:,(?!\Z)|\Z)', re.DOTALL)
_INTERVAL_PART = re.compile(r"([+-]?)(?:(\d+):(\d+)(?::(\d+(?:\.\d+)?))?|(\d+(?:\.\d+)?) *([a-z]*)),? *")
_UNITS_US = {"us": 1, "ms": 10**3, "s": 10**6, "m": 60 * 10**6, "h": 3600 * 10**6, "d": 86400 * 10**6}
_UNITS_US |= {"w": 7 * _UNITS_US["d"], "": _UNITS_US["s"]}
_UNIT_NAMES = {"microsecond": "us", "millisecond": "ms", "second": "s", "sec": "s", "minute": "m", "min": "m"}
_UNIT_NAMES |= {"hour": "h", "hr": "h", "day": "d", "week": "w"}
_UNITS_MONTHS = {"mon": 1, "month": 1, "year": 12, "y": 12}
_BAD_VALUE = (ValueError, LookupError, ArithmeticError, struct.error, MalformedError)


def read_value(data: bytes, pg: PgType, is_binary: bool) -> Any:
    """As a Python value, which `literal_of` takes."""
    if not is_binary:
        return read_text(decoded(data), pg)
    try:
        return _from_binary(data, pg)
    except _BAD_VALUE:
        raise PostgresError("22P03", f"these {len(data)} bytes are not a binary {pg.sql_name}") from None


def read_text(text: str, pg: PgType) -> Any:
    try:
        if pg.element:
            return [None if item is None else read_text(item, pg.element) for item in _elements(text)]
        return _FROM_TEXT.get(pg.name, str)(text)
    except _BAD_VALUE:
        raise PostgresError(INVALID_TEXT, f"'{text[:100]}' is not a valid {pg.sql_name}") from None


def _elements(text: str) -> list[str | None]:
    text = text.strip()
    if text[0] + text[-1] != "{}":
        raise ValueError
    inner, at = text[1:-1].strip(), 0
    items: list[str | None] = []
    while at < len(inner):
        if not (item := _ELEMENT.match(inner, at)):
            raise unsupported("an array of several dimensions") if inner[at] == "{" else ValueError()
        bare = item[2] and item[2].strip()
        items.append(re.sub(r"(?s)\\(.)", r"\1", item[1]) if bare is None else None if bare.upper() == "NULL" else bare)
        at = item.end()
    return items


def _bytes(text: str) -> bytes:
    if text.startswith("\\x"):
        return bytes.fromhex(text[2:])
    escape = rb"\\(\\|[0-3][0-7]{2})"
    return re.sub(escape, lambda found: b"\\" if found[1] == b"\\" else bytes([int(found[1], 8)]), text.encode())


def _timestamp(text: str) -> datetime:
    """The JDBC driver adds a zone to dates too, as in `2026-01-02 +01`."""
    return datetime.fromisoformat(re.sub(r"^(\d{4}-\d\d-\d\d) ?(?=[+-])", r"\1 00:00", text.strip()))


def _interval(text: str) -> timedelta | SqlLiteral:
    text, months, length_us, at = text.strip().lower(), Decimal(0), Decimal(0), 0
    while at < len(text) or not at:
        if not (part := _INTERVAL_PART.match(text, at)):
            raise ValueError
        sign, at = -1 if part[1] == "-" else 1, part.end()
        if part[2]:
            length_us += sign * ((int(part[2]) * 60 + int(part[3])) * 60 + Decimal(part[4] or 0)) * 10**6
        elif (unit := part[6] if part[6] in _UNITS_US else part[6].removesuffix("s")) in _UNITS_MONTHS:
            months += sign * Decimal(part[5]) * _UNITS_MONTHS[unit]
        else:
            length_us += sign * Decimal(part[5]) * _UNITS_US[_UNIT_NAMES.get(unit, unit)]
    if months != int(months):
        raise unsupported("an interval with a part of a month")
    return _interval_of(int(length_us), 0, int(months))


def _interval_of(length_us: int, days: int, months: int) -> timedelta | SqlLiteral:
    if months and (days or length_us):
        raise unsupported("an interval of both months and days")
    return SqlLiteral(f"INTERVAL '{months}' MONTH") if months else timedelta(days, microseconds=length_us)


def _numeric(data: bytes) -> Decimal:
    count, weight, sign, scale = struct.unpack_from(">HhHH", data)
    if sign not in (0, 0x4000):
        return Decimal({0xC000: "NaN", 0xD000: "Infinity", 0xF000: "-Infinity"}[sign])
    digits = "".join(f"{digit:04}" for digit in struct.unpack(f">{count}H", data[8:]))
    value = Decimal(f"{'-' * bool(sign)}0{digits}E{4 * (weight + 1 - count)}")
    return Decimal(f"{value:.{scale}f}")


def _from_binary(data: bytes, pg: PgType) -> Any:
    if pg.name in NUMBERS:
        return struct.unpack(NUMBERS[pg.name], data)[0]
    if not pg.element:
        return _FROM_BINARY.get(pg.name, decoded)(data)
    reader = Reader(data, 0)
    dimensions, _, _ = reader.int32(), reader.int32(), reader.int32()
    if dimensions > 1:
        raise unsupported("an array of several dimensions")
    count, _ = (reader.int32(), reader.int32()) if dimensions else (0, 0)
    items = [None if (item := reader.value()) is None else _from_binary(item, pg.element) for _ in range(count)]
    reader.end()
    return items


def _moment(data: bytes) -> datetime:
    return EPOCH + int(INT64.unpack(data)[0]) * MICROSECOND


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("int2", "int4", "int8", "oid"), int),
    **dict.fromkeys(("float4", "float8"), float),
    "bool": lambda text: _TRUTHS[text.strip().lower()],
    "numeric": Decimal,
    "bytea": _bytes,
    "date": lambda text: _timestamp(text).date(),
    "time": lambda text: time.fromisoformat(text.strip()).replace(tzinfo=None),
    "timestamp": lambda text: _timestamp(text).replace(tzinfo=None),
    "timestamptz": _timestamp,
    "interval": _interval,
}
_FROM_BINARY: dict[str, Callable[[bytes], Any]] = {
    "numeric": _numeric,
    "bytea": bytes,
    "date": lambda data: date(2000, 1, 1) + timedelta(INT32.unpack(data)[0]),
    "time": lambda data: _moment(data).time(),
    "timestamp": _moment,
    "timestamptz": lambda data: _moment(data).replace(tzinfo=UTC),
    "interval": lambda data: _interval_of(*INTERVAL.unpack(data)),
    "uuid": lambda data: str(UUID(bytes=data)),
    "jsonb": lambda data: decoded(data[1:]),
}
