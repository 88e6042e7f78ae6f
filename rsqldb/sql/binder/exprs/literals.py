"""Parses the literals that are more than a number or a string, such as intervals."""

import re
from decimal import Decimal

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.sql.functions.algorithms.times import MICROSECONDS, MONTHS
from rsqldb.sql.functions.literals import integer_range
from rsqldb.sql.ir.expressions import Literal

_AMOUNT = r"[0-9]{1,19}(?:\.[0-9]{1,19})?"
_FIELDS = ("YEAR", "MONTH", "DAY", "HOUR", "MINUTE", "SECOND")
_SEPARATORS = {"MONTH": "-", "HOUR": " +", "MINUTE": ":", "SECOND": ":"}
"""What stands before a field that follows another, as in '1-6' and '2 03:04:05'."""
_LIMITS = {"MONTH": 12, "HOUR": 24, "MINUTE": 60, "SECOND": 60}


def interval_literal(text: str, unit: str | None) -> Literal:
    """INTERVAL '5' SECOND, INTERVAL '1 02:03' DAY TO MINUTE or, with no unit, INTERVAL '1 hour 30 minutes'."""
    body = text.strip().removeprefix("-" if text.strip().startswith("-") else "+")
    amounts = _by_unit(body, unit) if unit else _by_words(body)
    sizes, type_ = (MONTHS, types.MONTHS) if amounts and amounts[0][0] in MONTHS else (MICROSECONDS, types.INTERVAL)
    if not amounts or any(name not in sizes for name, _ in amounts):
        raise SqlError(f"INTERVAL '{text}'{f' {unit}' if unit else ''} is not valid; write it like INTERVAL '5' MINUTE")
    total = sum(amount * sizes[name] for name, amount in amounts) * (-1 if text.strip().startswith("-") else 1)
    if type_ == types.MONTHS and total != int(total):
        raise SqlError(f"INTERVAL '{text}' is not a whole number of months")
    if int(total) not in integer_range(types.INT if type_ == types.MONTHS else types.BIGINT):
        raise SqlError(f"INTERVAL '{text}' is too long")
    return Literal(int(total), type_)


def unit_interval(unit: str) -> Literal:
    if " TO " in unit:
        raise SqlError(f"an interval of {unit} must be quoted text")
    return interval_literal("1", unit)


def _by_unit(body: str, unit: str) -> list[tuple[str, Decimal]]:
    first, _, last = unit.partition(" TO ")
    following = _FIELDS[_FIELDS.index(first) + 1 : _FIELDS.index(last) + 1] if {first, last} <= {*_FIELDS} else ()
    if last and (not following or "DAY" in following):
        return []
    found = re.fullmatch(f"({_AMOUNT})" + "".join(f"{_SEPARATORS[name]}({_AMOUNT})" for name in following), body)
    amounts = list(zip((first, *following), map(Decimal, found.groups()), strict=True)) if found else []
    return [] if any(amount >= _LIMITS[name] for name, amount in amounts[1:]) else amounts


def _by_words(body: str) -> list[tuple[str, Decimal]]:
    part = re.compile(rf"({_AMOUNT})\s*([A-Z]+?)S?\b\s*")
    return (
        [] if part.sub("", body.upper()) else [(name, Decimal(amount)) for amount, name in part.findall(body.upper())]
    )


def bytes_literal(digits: str) -> Literal:
    try:
        return Literal(bytes.fromhex(digits), types.BYTES)
    except ValueError:
        raise SqlError("bytes are written as pairs of hexadecimal digits, as in X'0AFF'") from None
