"""Formats whole columns of values as text."""

from functools import partial

import polars as pl

from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.zones import DAY_US
from rsqldb_engine.formats.text.times import as_local


def to_text(value: pl.Expr, dtype: pl.DataType, zone: str | None = "UTC") -> pl.Expr:
    """For any type that is not nested. Instants are local times of the zone or, with none, UTC with a `Z`.

    Times have three digits after the second, or six where there are microseconds. Bytes become base64.
    """
    match dtype:
        case pl.Datetime() | pl.Duration() if dtype.time_unit != "us":
            in_us = pl.Datetime("us", dtype.time_zone) if isinstance(dtype, pl.Datetime) else pl.Duration("us")
            return to_text(value.cast(in_us, strict=False), in_us, zone)
        case pl.Datetime() if dtype.time_zone is not None and zone is None:
            return _timestamp(value.to_physical()) + "Z"
        case pl.Datetime() if dtype.time_zone is not None and zone is not None:
            return _timestamp(as_local(value.to_physical(), zone))
        case pl.Datetime():
            return _timestamp(value.to_physical())
        case pl.Time():
            return _clock(value.to_physical() // 1000).str.strip_suffix(".000")
        case pl.Duration():
            length_us = value.to_physical().abs()
            sign = pl.when(value.to_physical() < 0).then(pl.lit("-")).otherwise(pl.lit("+"))
            return pl.format("{}{} {}", sign, length_us // DAY_US, _clock(length_us % DAY_US))
        case pl.Float32() | pl.Float64():
            return value.cast(pl.String).str.replace("inf", "Infinity", literal=True)
        case pl.Binary():
            return value.bin.encode("base64")
    return value.cast(pl.String)


def _clock(time_us: pl.Expr) -> pl.Expr:
    return _timestamp(time_us).str.slice(len("1970-01-01 "))


def _timestamp(time_us: pl.Expr) -> pl.Expr:
    spell = partial(pl.Expr.map_batches, function=_six_digits, return_dtype=pl.String, is_elementwise=True)
    return spell(time_us.cast(TIMESTAMP)).str.strip_suffix("000")


def _six_digits(timestamps: pl.Series) -> pl.Series:
    """Arrow formats times several times as fast as Polars does."""
    return pl.Series(timestamps.to_arrow().cast("large_string"))
