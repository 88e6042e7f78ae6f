"""Dates and times

Times lie in the years 1 to 9999, and are exact to the microsecond. A TIMESTAMP_LTZ is taken apart in the session's
time zone. The clock is read once for each batch of rows. Literals are written `DATE '2025-01-31'`, `TIME '12:00:00'`,
`TIMESTAMP '2025-01-31 12:00:00'`, `INTERVAL '5' MINUTE` and `INTERVAL '1 12:00' DAY TO MINUTE`.
"""

from collections.abc import Callable
from functools import partial

import polars as pl

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.common.types import SqlType
from rsqldb.sql.functions import literals
from rsqldb.sql.functions.algorithms import times
from rsqldb.sql.functions.algorithms.times import MICROSECONDS, MONTHS
from rsqldb.sql.functions.calls import TypeContext
from rsqldb.sql.functions.kernel_context import KernelContext
from rsqldb.sql.functions.registry import function, register, shorthand
from rsqldb.sql.ir.expressions import Call, Expression, Literal, columns_of
from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.expressions import NOW
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.core.zones import DAY_US, SECOND_US

_CALENDAR_FIELDS: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "MILLENNIUM": lambda time: time.dt.millennium(),
    "CENTURY": lambda time: time.dt.century(),
    "DECADE": lambda time: time.dt.year() // 10,
    "YEAR": lambda time: time.dt.year(),
    "ISOYEAR": lambda time: time.dt.iso_year(),
    "QUARTER": lambda time: time.dt.quarter(),
    "MONTH": lambda time: time.dt.month(),
    "WEEK": lambda time: time.dt.week(),
    "DAY": lambda time: time.dt.day(),
    "DOY": lambda time: time.dt.ordinal_day(),
    "DOW": lambda time: time.dt.weekday() % 7 + 1,
    "ISODOW": lambda time: time.dt.weekday(),
}
_CLOCK_FIELDS = {"HOUR": 24, "MINUTE": 60, "SECOND": 60, "MILLISECOND": 1000, "MICROSECOND": SECOND_US}
"""How many of each make up the next larger field; fractions are those of a second."""

_UNITS = (*MICROSECONDS, *MONTHS)
_SUNDAY_US, _MONDAY_US = 3 * DAY_US, 4 * DAY_US


@function("PROCTIME() TIMESTAMP_LTZ", "The processing time, for windows and temporal joins.", volatile=True)
@function(
    "CURRENT_TIMESTAMP() TIMESTAMP_LTZ",
    "The present instant. This and the next four need no parentheses.",
    volatile=True,
    aliases=("NOW", "CURRENT_ROW_TIMESTAMP"),
)
def _now(context: KernelContext) -> pl.Expr:
    context.stages.reads_clock = True
    return pl.col(NOW)


def _present(to: SqlType, request: TypeContext) -> Expression:
    return request.cast(request.call("current_timestamp"), to)


for _name, _type, _doc in (
    ("LOCALTIMESTAMP", types.TIMESTAMP, "The present date and time in the session's zone."),
    ("CURRENT_DATE", types.DATE, "Today."),
    ("CURRENT_TIME", types.TIME, "The present time of day."),
    ("LOCALTIME", types.TIME, "The same."),
):
    register(f"{_name}() {_type}", _doc, __name__, rule=partial(_present, _type))


def _extraction(request: TypeContext, written: Literal, time: Expression) -> Expression:
    fields = {
        types.TIME: [*_CLOCK_FIELDS, "EPOCH"],
        types.INTERVAL: ["DAY", *_CLOCK_FIELDS, "EPOCH"],
        types.MONTHS: ["YEAR", "MONTH"],
    }.get(time.type)
    unit = times.unit_of(str(written.value), *(fields or [*_CALENDAR_FIELDS, *_CLOCK_FIELDS, "EPOCH"]))
    if fields is None and not (unit == "EPOCH" and time.type.is_timestamp):
        if not (time.type.is_timestamp or time.type in (types.DATE, types.STRING, types.NULL)):
            raise SqlError(f"cannot take the {unit} of {time.type}")
        time = request.cast(time, types.TIMESTAMP)
    return request.typed(types.BIGINT, literals.string(unit), time)


@function(
    "EXTRACT(unit STRING, time ANY) BIGINT",
    f"A field of a time or an interval: {', '.join([*_CALENDAR_FIELDS, *_CLOCK_FIELDS])} or EPOCH (in seconds).",
    rule=_extraction,
    constant=("unit",),
    syntax="EXTRACT(unit FROM time)",
    aliases=("DATE_PART",),
)
def _extract(context: KernelContext, _: pl.Expr, time: pl.Expr) -> pl.Expr:
    unit, given = context.constant(0), context.types[1]
    amount = times.micros(time, given).cast(pl.Int64)
    if given == types.MONTHS:
        return amount.truncdiv(12) if unit == "YEAR" else amount.abs() % 12 * amount.sign()
    if given == types.INTERVAL:
        count = amount.truncdiv(MICROSECONDS.get(unit, SECOND_US))
        return count - count.truncdiv(_CLOCK_FIELDS[unit]) * _CLOCK_FIELDS[unit] if unit in _CLOCK_FIELDS else count
    if unit in _CLOCK_FIELDS:
        return amount // MICROSECONDS[unit] % _CLOCK_FIELDS[unit]
    return amount // SECOND_US if unit == "EPOCH" else _CALENDAR_FIELDS[unit](time).cast(pl.Int64)


def _field(unit: str, request: TypeContext, time: Expression) -> Expression:
    return request.call("extract", literals.string(unit), time)


for _name, _unit, _doc, _aliases in (
    ("YEAR", "YEAR", "The year.", ()),
    ("QUARTER", "QUARTER", "The quarter, from 1 to 4.", ()),
    ("MONTH", "MONTH", "The month, from 1 to 12.", ()),
    ("WEEK", "WEEK", "The ISO week, from 1 to 53.", ()),
    ("DAYOFYEAR", "DOY", "The day of the year, from 1 to 366.", ()),
    ("DAYOFMONTH", "DAY", "The day of the month, from 1 to 31.", ("DAY",)),
    ("DAYOFWEEK", "DOW", "The day of the week, from 1 for Sunday to 7.", ()),
    ("HOUR", "HOUR", "The hour, from 0 to 23.", ()),
    ("MINUTE", "MINUTE", "The minute, from 0 to 59.", ()),
    ("SECOND", "SECOND", "The second, from 0 to 59.", ()),
):
    register(f"{_name}(time ANY) BIGINT", _doc, __name__, rule=partial(_field, _unit), aliases=_aliases)


def _in_local_time(request: TypeContext, time: Expression, unit: Expression) -> Expression:
    if time.type != types.TIMESTAMP_LTZ or request.zone == "UTC":
        return request.typed(time.type, time, unit)
    return request.typed(time.type, time, unit, literals.string(request.zone))


def _rounded(context: KernelContext, time: pl.Expr, *, up: bool, week_start_us: int = _SUNDAY_US) -> pl.Expr:
    units = [unit for unit in _UNITS if context.type != types.TIME or unit in _CLOCK_FIELDS]
    unit, zone = times.unit_of(context.constant(1), *units), context.constant(2)
    time_us = times.micros(time, context.type)
    local_us = context.keep(times.to_local(time_us, zone)) if zone else time_us
    from_us = local_us - 1 if up else local_us
    if unit in MONTHS:
        bound_us = from_us.cast(TIMESTAMP).dt.truncate(f"{MONTHS[unit]}mo").to_physical()
        bound_us = times.add_months(bound_us, MONTHS[unit]) if up else bound_us
    else:
        size_us = MICROSECONDS[unit]
        bound_us = from_us - (from_us - week_start_us) % size_us + up * size_us
    if zone:  # An hour that the clocks repeat is two hours.
        bound_us = (
            time_us + (bound_us - local_us) if unit in _CLOCK_FIELDS else times.to_instant(context.keep(bound_us), zone)
        )
    checked_us = times.in_range(context, bound_us) if up else bound_us.clip(times.FIRST_US)
    return times.from_micros(checked_us, context.type)


@function(
    "floor_to(time TIMEPOINT, unit STRING) time",
    f"The start of its {', '.join(_UNITS[:-1])} or YEAR. Weeks start on Sunday.",
    rule=_in_local_time,
    constant=("unit",),
    syntax="FLOOR(time TO unit)",
)
def _floor_to(context: KernelContext, time: pl.Expr, *_: pl.Expr) -> pl.Expr:
    return _rounded(context, time, up=False)


@function(
    "ceil_to(time TIMEPOINT, unit STRING) time",
    "The first such start that is not before the time.",
    rule=_in_local_time,
    constant=("unit",),
    syntax="CEIL(time TO unit)",
)
def _ceil_to(context: KernelContext, time: pl.Expr, *_: pl.Expr) -> pl.Expr:
    return _rounded(context, time, up=True)


@function(
    "DATE_TRUNC(unit STRING, time TIMEPOINT) time",
    "As FLOOR, but weeks start on Monday.",
    rule=lambda request, unit, time: _in_local_time(request, time, unit),
    constant=("unit",),
)
def _date_trunc(context: KernelContext, time: pl.Expr, *_: pl.Expr) -> pl.Expr:
    return _rounded(context, time, up=False, week_start_us=_MONDAY_US)


@function("LAST_DAY(time TIMESTAMP) DATE", "The last day of its month.")
def _last_day(_: KernelContext, time: pl.Expr) -> pl.Expr:
    return time.dt.date().dt.month_end()


@shorthand(
    "TIMESTAMPADD(unit STRING, count INTEGER, time TIMEPOINT) time",
    "The time that many units later.",
    constant=("unit",),
    syntax="TIMESTAMPADD(unit, count, time)",
)
def _timestamp_add(request: TypeContext, written: Literal, count: Expression, time: Expression) -> Expression:
    unit = times.unit_of(str(written.value), *_UNITS)
    one = Literal(MONTHS[unit], types.MONTHS) if unit in MONTHS else Literal(MICROSECONDS[unit], types.INTERVAL)
    if time.type == types.DATE and unit in _CLOCK_FIELDS:
        time = request.cast(time, types.TIMESTAMP)
    return request.call("+", time, request.call("*", one, count))


def _two_times(request: TypeContext, written: Literal, *given: Expression) -> Expression:
    unit = times.unit_of(str(written.value), *_UNITS)
    alike = [request.cast(time, types.TIMESTAMP) for time in given] if unit in MONTHS else request.unify(*given)
    return request.typed(types.BIGINT, literals.string(unit), *alike)


@function(
    "TIMESTAMPDIFF(unit STRING, start TIMEPOINT, end TIMEPOINT) BIGINT",
    "How many whole units pass from the start to the end.",
    rule=_two_times,
    constant=("unit",),
    syntax="TIMESTAMPDIFF(unit, start, end)",
)
def _timestamp_diff(context: KernelContext, _: pl.Expr, start: pl.Expr, end: pl.Expr) -> pl.Expr:
    unit = context.constant(0)
    length_us = times.micros(end, context.types[2]) - times.micros(start, context.types[1])
    if unit in MICROSECONDS:
        return length_us.truncdiv(MICROSECONDS[unit])
    first, last = context.keep(pl.min_horizontal(start, end)), context.keep(pl.max_horizontal(start, end))
    crossed = context.keep(pl.date_diff(first, last, "month"))
    overshoots = times.add_months(first.to_physical(), crossed) > last.to_physical()
    return (crossed - overshoots.cast(pl.Int64)) // MONTHS[unit] * length_us.sign()


@shorthand("DATEDIFF(end TIMESTAMP, start TIMESTAMP) BIGINT", "The number of days from the start's date to the end's.")
def _date_diff(request: TypeContext, end: Expression, start: Expression) -> Expression:
    return request.call("-", request.cast(end, types.DATE), request.cast(start, types.DATE))


@shorthand(
    "overlaps(a ANY, b ANY) BOOLEAN",
    "Whether two periods share a moment. An end may be given as an interval.",
    syntax="(start, end) OVERLAPS (start, end)",
)
def _overlaps(request: TypeContext, *periods: Expression) -> Expression:
    bounds = []
    for period in periods:
        if not isinstance(period, Call) or period.function != "row" or len(period.arguments) != 2:
            raise SqlError("each side of OVERLAPS is a pair, as in (start, end)")
        start, end = period.arguments
        end = request.call("+", start, end) if end.type.is_interval else end
        bounds.append((request.call("least", start, end), request.call("greatest", start, end)))
    (a_start, a_end), (b_start, b_end) = bounds
    return request.call("and", request.call("<=", a_start, b_end), request.call("<=", b_start, a_end))


def _of_event_time(request: TypeContext, time: Expression) -> Expression:
    if not (time.type.is_timestamp and columns_of(time)):
        raise SqlError("CURRENT_WATERMARK takes a table's event time, which is the TIMESTAMP that its WATERMARK names")
    return request.typed(time.type, time)


@function(
    "CURRENT_WATERMARK(time TIMEPOINT) time",
    "The watermark of the row's shard just before the row, by which it may be late; NULL while there is none.",
    rule=_of_event_time,
    strict=False,
)
def _current_watermark(context: KernelContext, watermark_us: pl.Expr) -> pl.Expr:
    """Lowering puts the watermark in the place of the time."""
    return times.from_micros(pl.when(watermark_us > NO_WATERMARK).then(watermark_us), context.call.type)
