"""Times as microseconds since 1970: their units, range and zones."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial

import polars as pl

from rsqldb.common.errors import SqlError
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.sql.functions.kernel_context import KernelContext
from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.zones import DAY_US, SECOND_US, zone_info, zone_names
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


def to_instant(local_us: pl.Expr, zone: str, *, later: bool = False) -> pl.Expr:
    found = _find_zone(zone)
    return as_instant(local_us, found, later=later) if isinstance(found, str) else local_us - found


def short_zone_name(instant_us: pl.Expr, zone: str) -> pl.Expr:
    """Such as EST or EDT, as the time zone database has it. A fixed offset is its own name."""
    found = _find_zone(zone)
    if not isinstance(found, str):
        return pl.lit(zone)
    return instant_us.map_batches(partial(_short_names, found), pl.String, is_elementwise=True)


def _short_names(zone: str, instants_us: pl.Series) -> pl.Series:
    """A name is looked up once a day: an instant has that of its day's start if it has its offset, else of its end."""
    days = instants_us // DAY_US
    distinct = days.drop_nulls().unique()
    names, offsets_us = (
        [pl.Series([name_and_offset(zone, day + after)[part] for day in distinct], dtype=dtype) for after in (0, 1)]
        for part, dtype in enumerate((pl.String, pl.Int64))
    )
    at_start, at_end, offset_us = (
        pl.lit(days).replace_strict(distinct, values, default=None) for values in (*names, offsets_us[0])
    )
    is_unchanged = to_local(pl.lit(instants_us), zone) - pl.lit(instants_us) == offset_us
    return pl.select(pl.when(is_unchanged).then(at_start).otherwise(at_end).cast(pl.String)).to_series()


@lru_cache(maxsize=1 << 16)
def name_and_offset(zone: str, day: int) -> tuple[str, int]:
    """The zone's short name, and its offset in microseconds, when a day since 1970 starts in UTC."""
    found = _find_zone(zone)
    if not isinstance(found, str):
        return zone, found
    since_1970 = timedelta(days=min(max(day, FIRST_US // DAY_US + 1), LAST_US // DAY_US - 1))
    local = (datetime.fromtimestamp(0, UTC) + since_1970).astimezone(zone_info(found))
    return local.tzname() or zone, (local.utcoffset() or timedelta()) // timedelta(microseconds=1)


@lru_cache(maxsize=1024)
def _find_zone(name: str) -> str | int:
    """A name in the time zone database, or a fixed offset in microseconds."""
    if offset := _OFFSET.fullmatch(name):
        return int(f"{offset[1]}1") * (int(offset[2]) * 60 + int(offset[3] or 0)) * MICROSECONDS["MINUTE"]
    known = _JAVA_ZONES.get(name, name)
    if known not in zone_names():
        raise SqlError(f"unknown time zone '{name}'; write it like 'Europe/Paris' or '+08:00'")
    return known
