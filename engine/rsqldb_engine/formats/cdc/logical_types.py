"""The logical types of Debezium and Kafka Connect, from the text of their JSON values. Null marks a bad value."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from rsqldb_engine.core.batch import INSTANT, TIMESTAMP
from rsqldb_engine.core.zones import DAY_US
from rsqldb_engine.formats import parquet
from rsqldb_engine.formats.parsed import RowErrors
from rsqldb_engine.formats.protocols import Field
from rsqldb_engine.formats.text.value_format import UNITS_NS, ValueFormat, computed, overlay
from rsqldb_storage.common.values import Mask

UNITS_OPTION = "debezium-json.timestamp.units"
DECIMALS_OPTION = "debezium-json.decimal.handling.mode"

_CONNECT, _TIME, _DATA = "org.apache.kafka.connect.data.", "io.debezium.time.", "io.debezium.data."
DECIMAL, VARIABLE_DECIMAL = _CONNECT + "Decimal", _DATA + "VariableScaleDecimal"
_BITS, _INTERVAL = _DATA + "Bits", _TIME + "Interval"
_ISO = (_TIME + "IsoDate", _TIME + "IsoTime", _TIME + "IsoTimestamp")
"""Local times, though they end in `Z`."""
_COUNTS: dict[str, tuple[pl.DataType, int]] = {
    _CONNECT + "Date": (pl.Date(), DAY_US * 1000),
    _CONNECT + "Time": (pl.Time(), 10**6),
    _CONNECT + "Timestamp": (TIMESTAMP, 10**6),
    _TIME + "Date": (pl.Date(), DAY_US * 1000),
    **{
        _TIME + prefix + name: (dtype, unit_ns)
        for prefix, unit_ns in (("", 10**6), ("Micro", 10**3), ("Nano", 1))
        for name, dtype in (("Time", pl.Time()), ("Timestamp", TIMESTAMP), ("Duration", pl.Duration("us")))
    },
}
"""The types whose values are numbers: what each is, and its unit in nanoseconds."""
NAMES = frozenset({DECIMAL, VARIABLE_DECIMAL, _BITS, _INTERVAL, *_ISO, *_COUNTS})

_TEXT = pl.first()
_FIRST_US, _LAST_US = -719_162 * DAY_US, 2_932_897 * DAY_US - 1  # The years 1 to 9999.
_USUAL_MS = 100_000 * DAY_US // 1000
"""Within this of 1970 lie the years 1697 to 2243 in milliseconds, but only 100 days in microseconds."""
_MONTH_US = DAY_US * 36525 // 1200  # As Debezium averages it.
_INT128_DIGITS, _MAX_DIGITS, _MAX_PRECISION = 32, 4000, 38
_BINARY_DIGITS = {f"{digit:x}": f"{digit:04b}" for digit in range(16)}


def natural_type(name: str, parameters: Mapping[str, Any]) -> pl.DataType:
    """The type that holds every value of a logical type."""
    if name in _COUNTS:
        return _COUNTS[name][0]
    scale = str(parameters.get("scale"))
    precision = str(parameters.get("connect.decimal.precision", _MAX_PRECISION))
    if (
        name == DECIMAL
        and scale.isdecimal()
        and precision.isdecimal()
        and int(scale) <= int(precision) <= _MAX_PRECISION
    ):
        return pl.Decimal(max(int(precision), 1), int(scale))
    others = dict(zip((*_ISO, _INTERVAL), (pl.Date(), pl.Time(), TIMESTAMP, pl.Duration("us")), strict=True))
    return others.get(name, pl.String())


def form_of(name: str, dtype: pl.DataType) -> str | None:
    """The kind of JSON value that `read` takes. None where the column asks for the value just as it was sent."""
    if name in _COUNTS:
        return None if dtype.is_numeric() else "number"
    return None if dtype == pl.Binary or (name == _INTERVAL and dtype != pl.Duration) else "string"


def refusal(name: str) -> str:
    return f"is {'out of range for' if name in _COUNTS else 'not'} a value of {name}"


def read(name: str, parameters: Mapping[str, Any], text: pl.Series, dtype: pl.DataType) -> pl.Series:
    """The values in a type of their own, or as text, for `convert`."""
    if name in _COUNTS:
        own, unit_ns = _COUNTS[name]
        # MySQL's TIME may be negative or longer than a day, and then needs an INTERVAL.
        return computed(text, _count(dtype if own == pl.Time and dtype == pl.Duration else own, pl.lit(unit_ns)))
    if name == DECIMAL:
        scale = pl.Series([str(parameters.get("scale"))]).cast(pl.Int64, strict=False)
        return decimal_text(text, scale.new_from_index(0, len(text)))
    if name == _BITS:
        return _bits(text, str(parameters.get("length")), dtype)
    return _interval(text) if name == _INTERVAL else text.str.strip_suffix("Z")


def convert(
    values: pl.Series, dtype: pl.DataType, value_format: ValueFormat, place: str
) -> tuple[pl.Series, RowErrors]:
    parsed = parquet.convert({place: values}, len(values), [Field(place, place, dtype)], value_format)
    return parsed.frame.to_series(), parsed.errors


def read_count(text: pl.Series, unit: str | None, dtype: pl.DataType, is_local: bool) -> tuple[pl.Series, str]:
    """Times whose unit no schema gives, and why some are null. With no `unit`, a number's size must leave no doubt."""
    advice = f"declare the source column's precision, or give its unit in '{UNITS_OPTION}'"
    own = INSTANT if dtype == pl.Datetime and not (is_local and dtype == TIMESTAMP) else dtype
    if unit is not None:
        return computed(text, _count(own, pl.lit(UNITS_NS[unit]))), f"is out of range as '{unit}'; {advice}"
    size = _TEXT.cast(pl.Float64, strict=False).abs()
    unit_ns: pl.Expr
    if dtype == pl.Datetime:
        unit_ns = pl.when(size < _USUAL_MS).then(10**6).when(size > _LAST_US // 1000).then(10**3)
    elif dtype == pl.Time:
        unit_ns = pl.when((size == 0) | (size >= DAY_US // 1000)).then(10**3)
    else:
        unit_ns = pl.lit(10**3)  # Debezium's intervals have no other unit.
    return computed(text, _count(own, unit_ns)), f"has no schema, and its size does not show its unit; {advice}"


def may_be_base64(text: pl.Series) -> Mask:
    """Some numbers, such as `1284`, are valid base64 too."""
    is_base64 = _TEXT.str.contains("^[A-Za-z0-9+/]+={0,2}$") & (_TEXT.str.len_bytes() % 4 == 0) & (_TEXT != "Infinity")
    return computed(text, is_base64.fill_null(False)).to_numpy()


def read_base64_number(text: pl.Series, mode: str | None, dtype: pl.DataType) -> tuple[pl.Series, str]:
    """Numbers that have no schema and may be base64, and why they are null unless `mode` settles it."""
    if mode == "precise" and (isinstance(dtype, pl.Decimal) or dtype.is_integer()):
        scale = pl.repeat(dtype.scale if isinstance(dtype, pl.Decimal) else 0, len(text), eager=True)
        return decimal_text(text, scale), "is not a decimal in base64"
    reason = (
        f"has no schema, and may be a decimal in base64; set '{DECIMALS_OPTION}' to 'string' if it is not, "
        "or to 'precise' if it is and the column is a DECIMAL with the source's scale"
    )
    return text.clear(len(text)), reason


def decimal_text(encoded: pl.Series, scale: pl.Series) -> pl.Series:
    """The plain digits of decimals, from base64 of their unscaled values in big-endian two's complement."""
    hexadecimal = encoded.str.decode("base64", strict=False).bin.encode("hex")
    negative = _TEXT.str.contains("^[89a-f]")
    padded = pl.when(negative).then(_TEXT.str.pad_start(_INT128_DIGITS, "f")).when(_TEXT != "")
    padded_text = padded.then(_TEXT.str.pad_start(_INT128_DIGITS, "0"))
    number = padded_text.str.decode("hex").bin.reinterpret(dtype=pl.Int128, endianness="big")
    unscaled = computed(hexadecimal, number.cast(pl.String))
    if (is_long := hexadecimal.str.len_bytes().is_between(_INT128_DIGITS + 1, _MAX_DIGITS // 2).fill_null(False)).any():
        # Above 38 digits, which no array type holds. Only PostgreSQL's unbounded numeric sends them.
        long = [str(int.from_bytes(bytes.fromhex(each), signed=True)) for each in hexadecimal.filter(is_long)]
        unscaled = overlay(unscaled, is_long, pl.Series(long))
    whole, places = pl.col("unscaled"), pl.col("scale").cast(pl.Int64).clip(-_MAX_DIGITS, _MAX_DIGITS)
    digits = whole.str.strip_prefix("-")
    digits = digits.str.pad_start(places.clip(0) + 1, "0").str.pad_end((digits.str.len_bytes() - places).clip(0), "0")
    point = digits.str.len_bytes() - places.clip(0)
    plain = (digits.str.head(point) + "." + digits.str.slice(point)).str.strip_suffix(".")
    signed = pl.when(whole.str.starts_with("-")).then("-" + plain).otherwise(plain)
    frame = pl.DataFrame({"unscaled": unscaled, "scale": scale})
    return frame.select(pl.when(pl.col("scale").abs() <= _MAX_DIGITS).then(signed)).to_series()


def _count(dtype: pl.DataType, unit_ns: pl.Expr) -> pl.Expr:
    """Numbers of a unit as times. A fraction, which an older Debezium gives an interval, is exact too."""
    billionths = _TEXT.cast(pl.Decimal(28, 9), strict=False).to_physical()
    unit, billion = unit_ns.cast(pl.Int128), pl.lit(10**9, pl.Int128)
    time_us = (billionths // billion * unit + billionths % billion * unit // billion) // pl.lit(1000, pl.Int128)
    time_us = time_us.cast(pl.Int64, strict=False)
    if dtype == pl.Duration:
        return time_us.cast(dtype)
    if dtype == pl.Time:
        return (pl.when(time_us.is_between(0, DAY_US - 1)).then(time_us) * 1000).cast(dtype)
    time_us = pl.when(time_us.is_between(_FIRST_US, _LAST_US)).then(time_us)
    return (time_us // DAY_US if dtype == pl.Date else time_us).cast(dtype)


def _bits(text: pl.Series, length: str, dtype: pl.DataType) -> pl.Series:
    """From little-endian bytes: a number for a numeric column, and otherwise the bits as PostgreSQL shows them."""
    pairs = _TEXT.str.decode("base64", strict=False).bin.encode("hex").str.extract_all("..")
    bits = pairs.list.reverse().list.join("").str.replace_many(_BINARY_DIGITS).str.strip_chars_start("0")
    if dtype.is_numeric():
        return computed(text, ("0" + bits).str.to_integer(base=2, strict=False))
    return computed(text, bits.str.pad_start(int(length) if length.isdecimal() and len(length) < 5 else 1, "0"))


def _interval(text: pl.Series) -> pl.Series:
    """Such as `P1Y2M3DT4H5M6.78S`."""
    number = r"(-?[0-9]{1,10}(?:\.[0-9]+)?)"
    parts = _TEXT.str.extract_groups(f"^P{number}Y{number}M{number}DT{number}H{number}M{number}S$")
    units_us = (12 * _MONTH_US, _MONTH_US, DAY_US, 3_600_000_000, 60_000_000, 1_000_000)
    millionths = (
        parts.struct[place].cast(pl.Decimal(20, 6)).to_physical() * pl.lit(unit_us, pl.Int128)
        for place, unit_us in enumerate(units_us)
    )
    length_us = pl.sum_horizontal(millionths, ignore_nulls=False) // pl.lit(10**6, pl.Int128)
    return computed(text, length_us.cast(pl.Int64, strict=False).cast(pl.Duration("us")))
