"""Writes single values in PostgreSQL's text and binary formats."""

import base64
import json
import math
import re
import struct
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

import numpy as np

from rsqldb.catalog.postgres.types import pg_type_of
from rsqldb.common.types import SqlType, TypeKind
from rsqldb_server.protocols.postgres.codec.messages import INT32, NULL_VALUE

Writer = Callable[[Any], bytes]

EPOCH = datetime(2000, 1, 1)
MICROSECOND = timedelta(microseconds=1)
INT64, INTERVAL = struct.Struct(">q"), struct.Struct(">qii")
NUMBERS = {"int2": ">h", "int4": ">i", "int8": ">q", "oid": ">I", "float4": ">f", "float8": ">d", "bool": "?"}
"""The `struct` format of each type whose binary form is one number."""

_NEEDS_QUOTES = re.compile(rb'(?i)[{},"\\\s]|\A(null)?\Z')


@lru_cache(1024)
def writer(type_: SqlType, is_binary: bool) -> Writer:
    """For values that are not NULL, as Polars gives them to Python."""
    pg = pg_type_of(type_)
    if pg.element:
        element = writer(type_.members[0], is_binary)
        return partial(_binary_array, element, pg.element.oid) if is_binary else partial(_text_array, element)
    if type_.kind == TypeKind.MONTHS:
        return (lambda months: INTERVAL.pack(0, 0, months)) if is_binary else (lambda months: b"%d mons" % months)
    if is_binary and pg.name in NUMBERS:
        return struct.Struct(NUMBERS[pg.name]).pack
    return (_BINARY if is_binary and pg.name in _BINARY else _TEXT)[pg.name]


def with_length(write: Writer, value: Any) -> bytes:
    if value is None:
        return NULL_VALUE
    data = write(value)
    return INT32.pack(len(data)) + data


def _float(value: float) -> bytes:
    if math.isfinite(value):
        return str(value).removesuffix(".0").encode()
    return b"NaN" if math.isnan(value) else b"Infinity" if value > 0 else b"-Infinity"


def _clock(value: time | datetime) -> str:
    return f"{value:%H:%M:%S.%f}".rstrip("0").removesuffix(".")


def _timestamp(value: datetime) -> bytes:
    return f"{value.date()} {_clock(value)}".encode()


def _interval(value: timedelta) -> bytes:
    sign, length = "-" * (value < timedelta(0)), abs(value)
    clock = sign + _clock(EPOCH + length % timedelta(days=1))
    return (f"{sign}{length.days} days {clock}" if length.days else clock).encode()


def _binary_interval(value: timedelta) -> bytes:
    days = abs(value).days * (-1 if value < timedelta(0) else 1)
    return INTERVAL.pack((value - timedelta(days=days)) // MICROSECOND, days, 0)


def _binary_numeric(value: Decimal) -> bytes:
    """Digits in base 10,000, with the weight of the first."""
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    padded = "0" * (-len(whole) % 4) + whole + fraction + "0" * (-len(fraction) % 4)
    digits = [int(padded[at : at + 4]) for at in range(0, len(padded), 4)]
    used = [at for at, digit in enumerate(digits) if digit]
    weight = (len(whole) + 3) // 4 - 1 - used[0] if used else 0
    digits = digits[used[0] : used[-1] + 1] if used else []
    return struct.pack(f">hhHh{len(digits)}h", len(digits), weight, 0x4000 * (value < 0), len(fraction), *digits)


def _text_array(write: Writer, values: list[Any]) -> bytes:
    def quoted(text: bytes) -> bytes:
        return b'"%b"' % text.replace(b"\\", b"\\\\").replace(b'"', b'\\"') if _NEEDS_QUOTES.search(text) else text

    return b"{%b}" % b",".join(b"NULL" if value is None else quoted(write(value)) for value in values)


def _binary_array(write: Writer, oid: int, values: list[Any]) -> bytes:
    head = struct.pack(">iiIii", 1, None in values, oid, len(values), 1) if values else struct.pack(">iiI", 0, 0, oid)
    return head + b"".join(with_length(write, value) for value in values)


def _json(value: Any) -> str:
    match value:
        case dict():
            keys = (text if (text := _json(key)).startswith('"') else json.dumps(text) for key in value)
            return (
                "{" + ", ".join(f"{key}: {_json(item)}" for key, item in zip(keys, value.values(), strict=True)) + "}"
            )
        case list():
            return "[" + ", ".join(map(_json, value)) + "]"
        case Decimal():
            return f"{value:f}"
        case float() if not math.isfinite(value):
            value = _float(value).decode()
        case timedelta():
            value = _interval(value).decode()
        case bytes():
            value = base64.b64encode(value).decode()
        case date() | time():
            value = value.isoformat()
    return json.dumps(value, ensure_ascii=False)


_TEXT: dict[str, Writer] = {
    **dict.fromkeys(("int2", "int4", "int8"), b"%d".__mod__),
    "bool": lambda value: b"t" if value else b"f",
    "float4": lambda value: _float(float(str(np.float32(value)))),
    "float8": _float,
    "numeric": lambda value: f"{value:f}".encode(),
    "text": str.encode,
    "bytea": lambda value: b"\\x" + value.hex().encode(),
    "date": lambda value: value.isoformat().encode(),
    "time": lambda value: _clock(value).encode(),
    "timestamp": _timestamp,
    "timestamptz": lambda value: _timestamp(value.astimezone(UTC)) + b"+00",
    "interval": _interval,
    "json": lambda value: _json(value).encode(),
}
_BINARY: dict[str, Writer] = {
    "numeric": _binary_numeric,
    "bytea": bytes,
    "date": lambda value: INT32.pack((value - EPOCH.date()).days),
    "time": lambda value: INT64.pack((datetime.combine(EPOCH, value) - EPOCH) // MICROSECOND),
    "timestamp": lambda value: INT64.pack((value - EPOCH) // MICROSECOND),
    "timestamptz": lambda value: INT64.pack((value - EPOCH.replace(tzinfo=UTC)) // MICROSECOND),
    "interval": _binary_interval,
}
