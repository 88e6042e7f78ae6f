"""Parses whole columns of text into typed values. Invalid text gives null; nothing raises."""

from functools import lru_cache, partial

import polars as pl

from rsqldb_engine.formats.text import times
from rsqldb_engine.formats.text.value_format import Attempt, ValueFormat, computed, first_reading

_TEXT = pl.first()
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


def from_text(text: pl.Expr, dtype: pl.DataType, zone: str = "UTC") -> pl.Expr:
    """For casts to any type that is not nested. An integer's text must be a whole number, and bytes are base64."""
    read = partial(read_text, dtype=dtype, value_format=ValueFormat(zone))
    return text.cast(pl.String).map_batches(read, return_dtype=dtype, is_elementwise=True)


def read_text(text: pl.Series, dtype: pl.DataType, value_format: ValueFormat) -> pl.Series:
    match dtype:
        case pl.String():
            return text
        case _ if text.null_count() == len(text):
            return pl.Series(text.name, dtype=dtype).clear(len(text))
        case pl.Datetime():
            return times.read_timestamps(text, value_format, instants=dtype.time_zone is not None)
        case pl.Date():
            return times.read_dates(text, value_format)
        case pl.Time():
            return times.read_times(text, value_format)
        case pl.Duration():
            return times.read_durations(text, value_format)
    return first_reading(text, _attempts(dtype, value_format))


@lru_cache(maxsize=256)
def _attempts(dtype: pl.DataType, value_format: ValueFormat) -> list[Attempt]:
    trimmed = _TEXT.str.strip_chars()
    attempts: list[Attempt | pl.Expr]
    match dtype:
        case pl.Boolean():
            word = trimmed.str.to_lowercase().replace_strict(_TRUTHS, default=None, return_dtype=pl.Boolean)
            attempts = [pl.when(_TEXT == "true").then(True).when(_TEXT == "false").then(False), word]
        case pl.Binary():
            attempts = [_TEXT.str.decode("base64", strict=False)]
        case pl.Decimal():
            attempts = [_decimal(trimmed, dtype)]
        case pl.Float32() | pl.Float64():
            number = trimmed.cast(dtype, strict=False)
            overflowed = number.is_infinite() & _TEXT.str.contains("[0-9]")
            attempts = [partial(_finite, dtype), pl.when(~overflowed).then(number)]
        case _ if dtype.is_integer():
            attempts = [lambda text: text.cast(dtype, strict=False), _whole(trimmed).cast(dtype, strict=False)]
            if dtype == pl.Int64 and value_format.in_message:
                attempts.append(partial(_epoch_ms, value_format))
        case _:
            attempts = [lambda text: pl.Series(dtype=dtype).clear(len(text))]
    return [partial(computed, expression=each) if isinstance(each, pl.Expr) else each for each in attempts]


def _finite(dtype: pl.DataType, text: pl.Series) -> pl.Series:
    numbers = text.cast(dtype, strict=False)
    infinite = numbers.is_infinite()
    return numbers.set(infinite, None) if infinite.any() else numbers


def _whole(text: pl.Expr) -> pl.Expr:
    """Such as `3.0` and `1e3`."""
    scaled, one = text.cast(pl.Decimal(38, 19), strict=False).to_physical(), pl.lit(10**19, pl.Int128)
    vanished = (scaled == 0) & (text.cast(pl.Float64, strict=False) != 0)
    return pl.when((scaled % one == 0) & ~vanished).then(scaled // one)


def _decimal(text: pl.Expr, dtype: pl.Decimal) -> pl.Expr:
    """Polars rounds a half to even. A further digit, far to the right, makes it round away from zero."""
    nudged = text.str.replace(rf"(\.[0-9]{{{dtype.scale}}}5)0*$", "${1}1").str.replace(
        r"^([+-]?[0-9]+)\.?([0-9]*)([eE][+-]?[0-9]+)$", "${1}.${2}" + "0" * 80 + "1${3}"
    )
    return nudged.cast(dtype, strict=False)


def _epoch_ms(value_format: ValueFormat, text: pl.Series) -> pl.Series:
    written = computed(text, pl.when(_TEXT.cast(pl.Float64, strict=False).is_null()).then(_TEXT.str.strip_chars()))
    written = computed(written, pl.when(_TEXT.str.contains(r"^.+[-/: ]")).then(_TEXT))
    return read_text(written, pl.Datetime("us", "UTC"), value_format).to_physical() // 1000
