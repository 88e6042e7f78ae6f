"""Times as microseconds since 1970: their units, range and zones."""

import re
from functools import lru_cache

import polars as pl

from rsqldb.common.errors import SqlError
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.sql.functions.kernel_context import KernelContext
from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.zones import DAY_US, SECOND_US, zone_names
from rsqldb_engine.formats.text.times import as_instant, as_local

FIRST_US, LAST_US = -719_162 * DAY_US, 2_932_897 * DAY_US - 1
"""The years 1 to 9999."""

MICROSECONDS = {
    "MICROSECOND": 1,
    "MILLISECOND": 1000,
    "SECOND": SECOND_US,
    "MINUTE": 60 * SECOND_US,
    "HOUR": 3600 * SECOND_US,
    "DAY": DAY_US,
    "WEEK": 7 * DAY_US,
}
MONTHS = {"MONTH": 1, "QUARTER": 3, "YEAR": 12}

_OFFSET = re.compile(r"(?:GMT|UTC)?([+-])(0?[0-9]|1[0-8])(?::?([0-5][0-9]))?")
_JAVA_ZONES = {
    "Z": "UTC",
    "PST": "America/Los_Angeles",
    "CST": "America/Chicago",
    "IST": "Asia/Kolkata",
    "CTT": "Asia/Shanghai",
    "JST": "Asia/Tokyo",
}


def unit_of(written: str, *known: str) -> str:
    unit = written.upper().removeprefix("SQL_TSI_").removesuffix("S")
    if unit not in known:
        raise SqlError(f"{written} is not a unit that can be used here; use one of {', '.join(known)}")
    return unit


def micros(value: pl.Expr, type_: SqlType) -> pl.Expr:
    physical = value.to_physical()
    if type_.kind == TypeKind.DATE:
        return physical.cast(pl.Int64) * DAY_US
    return physical // 1000 if type_.kind == TypeKind.TIME else physical


def from_micros(time_us: pl.Expr, type_: SqlType) -> pl.Expr:
    if type_.kind == TypeKind.DATE:
        return (time_us // DAY_US).cast(pl.Date)
    return (time_us % DAY_US * 1000 if type_.kind == TypeKind.TIME else time_us).cast(type_.dtype)


def in_range(context: KernelContext, ticks: pl.Expr, tick_us: int = 1) -> pl.Expr:
    """Microseconds from ticks since 1970. Rows outside the calendar fail."""
    ticks, first, last = context.keep(ticks), FIRST_US // tick_us, LAST_US // tick_us
    context.fail(~ticks.is_between(first, last), "the time is outside the years 1 to 9999")
    return ticks.clip(first, last) if tick_us == 1 else ticks.clip(first, last) * tick_us


def add_months(time_us: pl.Expr, months: pl.Expr | int) -> pl.Expr:
    """A day that the new month lacks becomes its last."""
    most = 12 * 10_000
    by = (
        f"{max(-most, min(months, most))}mo" if isinstance(months, int) else pl.format("{}mo", months.clip(-most, most))
    )
    return time_us.cast(TIMESTAMP).dt.offset_by(by).to_physical()


def to_local(instant_us: pl.Expr, zone: str) -> pl.Expr:
    found = _find_zone(zone)
    return as_local(instant_us, found) if isinstance(found, str) else instant_us + found


def to_instant(local_us: pl.Expr, zone: str) -> pl.Expr:
    found = _find_zone(zone)
    return as_instant(local_us, found) if isinstance(found, str) else local_us - found


@lru_cache(maxsize=1024)
def _find_zone(name: str) -> str | int:
    """A name in the time zone database, or a fixed offset in microseconds."""
    if offset := _OFFSET.fullmatch(name):
        return int(f"{offset[1]}1") * (int(offset[2]) * 60 + int(offset[3] or 0)) * MICROSECONDS["MINUTE"]
    known = _JAVA_ZONES.get(name, name)
    if known not in zone_names():
        raise SqlError(f"unknown time zone '{name}'; write it like 'Europe/Paris' or '+08:00'")
    return known
