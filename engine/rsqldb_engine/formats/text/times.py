"""Parses dates and times from text, in the many formats that producers and people use."""

from collections.abc import Callable
from functools import lru_cache, partial

import polars as pl

from rsqldb_engine.core.batch import INSTANT, TIMESTAMP
from rsqldb_engine.core.zones import DAY_US, Times, first_instants, later_instants, local_times
from rsqldb_engine.formats.text.value_format import UNITS_NS, Attempt, ValueFormat, computed, first_reading

_YEAR_1_US, _YEAR_1000_US, _YEAR_10000_US = -719_162 * DAY_US, -354_285 * DAY_US, 2_932_897 * DAY_US
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = (
    {name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, 9)}
    | {"sept": 9}
    | {f"{number:{width}}": number for number in range(1, 13) for width in ("d", "02d")}
)

_CLOCK = r"(?<h>[0-9]{1,2}):(?<mi>[0-9]{1,2})(?::(?<s>[0-9]{1,2})(?:[.,](?<f>[0-9]+))?)?\s*(?<half>am|pm)?"
_COMPACT_CLOCK = r"(?<h>[0-9]{2})(?<mi>[0-9]{2})(?<s>[0-9]{2})?(?:[.,](?<f>[0-9]+))?(?<half>am|pm)?"
_OFFSET = r"\s*(?<zone>z|utc|gmt|(?:utc|gmt)?(?<sign>[+-])(?<oh>[0-9]{1,2}):?(?<om>[0-5][0-9])?)?(?:\[[a-z0-9_/+-]+\])?"
_THEN_CLOCK = rf"(?:(?:t|,?\s+){_CLOCK})?{_OFFSET}"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?"
_DAY, _YEAR = r"(?<d>[0-9]{1,2})", r"(?<y>[0-9]{4})"
_YEAR_FIRST = rf"{_YEAR}\s*[-/.年년]\s*(?<m>[0-9]{{1,2}})\s*[-/.月월]\s*{_DAY}[日일]?{_THEN_CLOCK}"
_COMPACT = rf"{_YEAR}(?<m>[0-9]{{2}})(?<d>[0-9]{{2}})(?:t{_COMPACT_CLOCK})?{_OFFSET}"
_DAY_THEN_NAME = rf"{_WEEKDAY}{_DAY}(?:st|nd|rd|th|\.)?[-/ ]?(?<m>[a-z]{{3,9}})[-/ .,]*{_YEAR}{_THEN_CLOCK}"
_NAME_THEN_DAY = rf"{_WEEKDAY}(?<m>[a-z]{{3,9}})\.?[-/ ]+{_DAY}(?:st|nd|rd|th)?[-/ ,]+{_YEAR}{_THEN_CLOCK}"
_YEAR_LAST = rf"{_DAY}(?<mark>[-/.])(?<m>[0-9]{{1,2}})[-/.]{_YEAR}{_THEN_CLOCK}"

_TEXT = pl.first()
_TRIED_FIRST = 32


def read_timestamps(text: pl.Series, value_format: ValueFormat, *, instants: bool) -> pl.Series:
    """As instants, or as local times. The session's zone converts whichever are of the other kind."""
    return first_reading(text, _timestamp_attempts(value_format, instants)).cast(INSTANT if instants else TIMESTAMP)


def read_dates(text: pl.Series, value_format: ValueFormat) -> pl.Series:
    return first_reading(text, _date_attempts(value_format)).cast(pl.Date)


def read_times(text: pl.Series, value_format: ValueFormat) -> pl.Series:
    parts = computed(text, _groups(_CLOCK + "z?")).struct.unnest()
    time_ns = parts.select(pl.when(pl.col("h").is_not_null()).then(_clock_us() * 1000)).to_series()
    if value_format.in_message:
        number = _TEXT.cast(pl.Int64, strict=False)
        unit_ns = UNITS_NS[value_format.unit]
        within_day = number.is_between(0, DAY_US * 1000 // unit_ns, closed="left")
        time_ns = time_ns.fill_null(computed(text, pl.when(within_day).then(number * unit_ns)))
    return time_ns.cast(pl.Time)


def read_durations(text: pl.Series, value_format: ValueFormat) -> pl.Series:
    """As they are written, `+1 02:03:04.000`; in a message, also as a number."""
    pattern = r"(?<sign>[+-])?(?:(?<d>[0-9]{1,8}) )?" + _CLOCK
    sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    length_us = pl.when(pl.col("h").is_not_null()).then(sign * (_part("d") * DAY_US + _clock_us()))
    lengths_us = computed(text, _groups(pattern)).struct.unnest().select(length_us).to_series()
    if value_format.in_message:
        lengths_us = lengths_us.fill_null(computed(text, _number_us(value_format.unit, whole=False)))
    return lengths_us.cast(pl.Duration("us"))


def time_hint(text: pl.Expr, value_format: ValueFormat) -> pl.Expr:
    """What to do about a date that could not be read; null where there is no advice."""
    unordered = text.str.contains(r"^\s*(0?[1-9]|1[0-2])[-/](0?[1-9]|1[0-2])[-/][0-9]{4}\b")
    return (
        pl.when(unordered & pl.lit(value_format.date_order is None))
        .then(pl.lit("it is ambiguous whether the day or the month comes first; set 'date.order' to 'dmy' or 'mdy'"))
        .when(text.str.contains(r"^\s*[0-9]{1,2}[-/. ]\w{1,9}[-/. ][0-9]{2}\b"))
        .then(pl.lit("a year of two digits is ambiguous; write all four"))
        .when(text.str.contains(r"^\s*-?[0-9]{12,}(\.[0-9]*)?\s*$"))
        .then(
            pl.lit(f"as '{value_format.unit}' since 1970 it is out of range; set 'timestamp.unit' to s, ms, us or ns")
        )
    )


def as_instant(local_us: pl.Expr, zone: str, *, later: bool = False) -> pl.Expr:
    """A time that the clocks repeat is by default the earlier. One that they skip keeps the offset before the gap."""
    return _in_zone(later_instants if later else first_instants, local_us, zone)


def as_local(instant_us: pl.Expr, zone: str) -> pl.Expr:
    return _in_zone(local_times, instant_us, zone)


def _in_zone(convert: Callable[[Times, str], Times], time_us: pl.Expr, zone: str) -> pl.Expr:
    if zone == "UTC":
        return time_us
    return time_us.cast(pl.Int64).map_batches(partial(_converted, convert, zone), pl.Int64, is_elementwise=True)


def _converted(convert: Callable[[Times, str], Times], zone: str, times_us: pl.Series) -> pl.Series:
    if not times_us.has_nulls():
        return pl.Series(times_us.name, convert(times_us.to_numpy(), zone))
    filled = times_us.fill_null(times_us.max() or 0).to_numpy()
    return times_us + pl.Series(convert(filled, zone) - filled)


@lru_cache(maxsize=64)
def _timestamp_attempts(value_format: ValueFormat, instants: bool) -> list[Attempt]:
    from_local = as_instant(_TEXT, value_format.zone) if instants else _TEXT
    from_instant = _TEXT if instants else as_local(_TEXT, value_format.zone)

    def attempt(parse: pl.Expr | Attempt, convert: pl.Expr, least_us: int) -> Attempt:
        def read(text: pl.Series) -> pl.Series:
            times_us = computed(text, parse) if isinstance(parse, pl.Expr) else parse(text)
            times_us = _within(times_us, least_us, _YEAR_10000_US - 1)
            return times_us if value_format.zone == "UTC" else computed(times_us, convert)

        return read

    # Polars takes "01-02-03" for a day of the year 1, so early years are left to the patterns.
    def iso(pattern: str, convert: pl.Expr) -> Attempt:
        parse = _TEXT.str.to_datetime(pattern, time_unit="us", strict=False).to_physical()
        return attempt(parse, convert, _YEAR_1000_US)

    def epoch(*, whole: bool) -> list[Attempt]:
        return [attempt(_number_us(value_format.unit, whole=whole), from_instant, _YEAR_1_US)] * value_format.in_message

    def written(pattern: str, text: pl.Series) -> pl.Series:
        parts = _written(pattern, value_format, text)
        local_us, offset_us = pl.col("local_us"), pl.col("offset_us")
        if instants:
            return parts.select(pl.coalesce(local_us - offset_us, as_instant(local_us, value_format.zone))).to_series()
        return parts.select(pl.coalesce(as_local(local_us - offset_us, value_format.zone), local_us)).to_series()

    return [
        attempt(partial(_uniform, None), from_local, _YEAR_1000_US),
        attempt(partial(_uniform, "UTC"), from_instant, _YEAR_1000_US),
        iso("%Y-%m-%d %H:%M:%S%.f", from_local),
        *epoch(whole=True),
        iso("%Y-%m-%dT%H:%M:%S%.f%#z", from_instant),
        iso("%Y-%m-%dT%H:%M:%S%.f", from_local),
        iso("%Y-%m-%d %H:%M:%S%.f%#z", from_instant),
        *epoch(whole=False),
        *(partial(written, pattern) for pattern in _patterns(value_format)),
    ]


@lru_cache(maxsize=64)
def _date_attempts(value_format: ValueFormat) -> list[Attempt]:
    def iso(text: pl.Series) -> pl.Series:
        days = text.str.to_date("%Y-%m-%d", strict=False).to_physical().cast(pl.Int64)
        return _within(days, _YEAR_1000_US // DAY_US, _YEAR_10000_US // DAY_US - 1)

    def written(pattern: str, text: pl.Series) -> pl.Series:
        return _written(pattern, value_format, text)["local_us"] // DAY_US

    def epoch_days(text: pl.Series) -> pl.Series:
        return _within(text.cast(pl.Int64, strict=False), _YEAR_1_US // DAY_US, _YEAR_10000_US // DAY_US - 1)

    def epoch_time(text: pl.Series) -> pl.Series:
        # A short number is more likely a count of days, from one of several origins, than a time early in 1970.
        long_numbers = computed(text, pl.when(_TEXT.str.contains("^-?[0-9]{9,}$")).then(_TEXT))
        return read_timestamps(long_numbers, value_format, instants=False).to_physical() // DAY_US

    numbers = [epoch_days] * value_format.epoch_days + [epoch_time] * value_format.in_message
    return [iso, *numbers, *(partial(written, pattern) for pattern in _patterns(value_format))]


def _uniform(zone: str | None, text: pl.Series) -> pl.Series:
    """ISO 8601 throughout, with offsets if there is a zone, or else nothing at all.

    Arrow's parser is several times as quick as the others, and agrees with them on a time that has its seconds. But it
    fails for a whole column, and slowly, so a few values are tried first.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    strings, wanted = text.to_arrow(), pa.timestamp("us", zone)
    try:
        if len(strings) > _TRIED_FIRST:
            strings[:_TRIED_FIRST].cast(wanted)
        times = pl.Series(strings.cast(wanted).view(pa.int64()))
        if (pc.min(pc.binary_length(strings)).as_py() or 0) >= len("2025-01-01 00:00:00") + bool(zone):
            return times
    except pa.ArrowInvalid:
        pass
    return pl.Series(dtype=pl.Int64).clear(len(text))


def _patterns(value_format: ValueFormat) -> list[str]:
    return (
        [_YEAR_FIRST, _COMPACT, _YEAR_LAST, _DAY_THEN_NAME, _NAME_THEN_DAY]
        if value_format.in_message
        else [_YEAR_FIRST]
    )


def _within(values: pl.Series, least: int, most: int) -> pl.Series:
    low, high = values.min(), values.max()
    if not isinstance(low, int) or not isinstance(high, int) or (least <= low and high <= most):
        return values
    return computed(values, pl.when(_TEXT.is_between(least, most)).then(_TEXT))


def _number_us(unit: str, *, whole: bool) -> pl.Expr:
    unit_ns = UNITS_NS[unit]
    if not whole:
        exact = _TEXT.str.strip_chars().cast(pl.Decimal(29, 9), strict=False).to_physical()
        return (exact * pl.lit(unit_ns, pl.Int128) // pl.lit(10**12, pl.Int128)).cast(pl.Int64, strict=False)
    number = _TEXT.cast(pl.Int64, strict=False)
    if unit == "ns":
        return number // 1000
    most = 2**62 // (unit_ns // 1000)
    return number.clip(-most, most) * (unit_ns // 1000)


def _groups(pattern: str) -> pl.Expr:
    return _TEXT.str.to_lowercase().str.extract_groups(rf"^\s*{pattern}\s*$")


def _part(name: str) -> pl.Expr:
    return pl.col(name).cast(pl.Int64, strict=False).fill_null(0)


def _clock_us() -> pl.Expr:
    hour, minute, second, half = _part("h"), _part("mi"), _part("s"), pl.col("half")
    valid = pl.when(half.is_null()).then(hour < 24).otherwise(hour.is_between(1, 12)) & (minute < 60) & (second < 60)
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm"))
    fraction_us = pl.col("f").str.head(6).str.pad_end(6, "0").cast(pl.Int64, strict=False).fill_null(0)
    return pl.when(valid).then(((hour * 60 + minute) * 60 + second) * 1_000_000 + fraction_us)


def _written(pattern: str, value_format: ValueFormat, text: pl.Series) -> pl.DataFrame:
    """`local_us`, the time as it is written, and `offset_us` where the text gives one."""
    parts = computed(text, _groups(pattern)).struct.unnest()
    if parts["y"].null_count() == len(text):
        nothing = pl.Series(dtype=pl.Int64).clear(len(text))
        return pl.DataFrame({"local_us": nothing, "offset_us": nothing})
    if pattern == _YEAR_LAST:
        parts = parts.with_columns(_ordered(value_format.date_order))
    month = pl.col("m").replace_strict(_MONTH_NUMBERS, default=None, return_dtype=pl.Int8)
    day = pl.format("{}-{}-{}", "y", month, "d").str.to_date("%Y-%m-%d", strict=False).cast(pl.Int64)
    offset_us = (_part("oh") * 60 + _part("om")) * 60_000_000 * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    return parts.select(
        local_us=pl.when((_part("oh") < 24) & (_part("y") > 0)).then(day * DAY_US + _clock_us()),
        offset_us=pl.when(pl.col("zone").is_not_null()).then(offset_us),
    )


def _ordered(order: str | None) -> list[pl.Expr]:
    """The day and month of a date whose year comes last. Both are null where only a guess could tell them apart."""
    first, second = _part("d"), _part("m")
    if order is None:
        day_first = (pl.col("mark") == ".") | (first > 12) | (first == second)
        month_first = second > 12
    else:
        day_first, month_first = pl.lit(order == "dmy"), pl.lit(order == "mdy")
    return [
        pl.when(day_first).then(one).when(month_first).then(other).alias(one) for one, other in (("d", "m"), ("m", "d"))
    ]
