"""The type of a column of text. A type fits only if its format would read every value, and lose nothing."""

from collections.abc import Mapping, Sequence

import polars as pl

from rsqldb.common import types
from rsqldb.common.types import SqlType
from rsqldb_engine.formats.csv.dialect import Dialect
from rsqldb_engine.formats.csv.numbers import plain_number
from rsqldb_engine.formats.text.from_text import read_text
from rsqldb_engine.formats.text.value_format import ValueFormat, computed

DECIMAL_SEPARATOR, DATE_ORDER = "csv.decimal-separator", "date.order"
NULL_LITERAL = "csv.null-literal"
MISSING_VALUE_MARKS = ("NA", "N/A", "n/a", "#N/A", "None")

_NO_VALUE = ["", "NULL", "null", "\\N"]
_TRIED_FIRST = 64
_CLOCK = r"[0-9]:[0-9]"
_OFFSET = r"(?i):[0-9]{2}(?:[.,][0-9]+)?\s*(?:[ap]m\s*)?(?:z|utc|gmt|[+-][0-9])"
_CODE = r"^(?:0[0-9]|\+[0-9]{7})"
"""A postal code or a phone number, which would lose its first character as a number."""
_MAX_STRAY_WORDS = 3
_DOUBLE_DIGITS = 17
_SETTLING_OPTIONS = {DECIMAL_SEPARATOR: (".", ","), DATE_ORDER: ("dmy", "mdy")}


def settling_options(
    texts: Sequence[pl.Series], options: Mapping[str, str], names: Sequence[str], others: Sequence[pl.Series] = ()
) -> dict[str, str]:
    """Values for those of the named options that these columns, which seem to be text, decide.

    `01/02/2025` is ambiguous, but not in a column that also has `13/02/2025`, or if one of the `others` does.
    """
    added = {}
    for option in (name for name in names if name not in options):
        readings = {tuple(_readings(text, options, option)) for text in texts}
        if _SETTLING_OPTIONS[option] in readings and all(len(choices) != 1 for choices in readings):
            readings |= {tuple(_readings(cells, options, option)) for cells in others}
        if len(decided := [choices[0] for choices in readings if len(choices) == 1]) == 1:
            added[option] = decided[0]
    return added


def why_text(name: str, cells: pl.Series, options: Mapping[str, str]) -> str | None:
    """A remark on a text column whose values look like numbers or dates."""
    for option, choices in _SETTLING_OPTIONS.items():
        if option not in options and _readings(cells, options, option):
            return f"{name} is text, as its values are ambiguous; set '{option}' to '{choices[0]}' or '{choices[1]}'"
    text = _filled(cells)
    words = text.filter(text.cast(pl.Float64, strict=False).is_null())
    if 0 < len(words) <= min(len(text) // 4, _MAX_STRAY_WORDS):
        return f"{name} is text, as it has {words[0][:40]!a} among its numbers"
    return None


def _readings(cells: pl.Series, options: Mapping[str, str], option: str) -> list[str]:
    """The values of an option under which a column is not text."""
    choices: Sequence[str] = _SETTLING_OPTIONS[option]
    if option == DECIMAL_SEPARATOR and cells.str.contains(r"^-?[0-9]+\.[0-9]{1,2}$").any():
        choices = ["."]  # Such a number is read under either option, but shows the writer's habit.
    return [each for each in choices if cell_type(cells, {**options, option: each}) != types.STRING]


def cell_type(cells: pl.Series, options: Mapping[str, str]) -> SqlType:
    if len(cells) > _TRIED_FIRST and len(first := _filled(cells.drop_nulls().head(_TRIED_FIRST))):
        # A few values are enough to see that a column is text. Otherwise only those unlike them need a close look.
        if (first_type := cell_type(first, options)) == types.STRING:
            return types.STRING
        cells = pl.concat([first, cells.filter(~_is_plainly(first_type, cells))])
    if not len(text := _filled(cells)):
        return types.STRING
    if text.str.contains("^(?i:true|false)$").all():
        return types.BOOLEAN
    return _number_type(text, options) or time_type(text, options) or types.STRING


def time_type(text: pl.Series, options: Mapping[str, str]) -> SqlType | None:
    """DATE, TIME, TIMESTAMP or TIMESTAMP_LTZ, if every value is written as one."""
    if len(text) > _TRIED_FIRST and time_type(text.head(_TRIED_FIRST), options) is None:
        return None
    if not text.str.contains(r"[0-9]{4}|[0-9]:[0-9]{2}").all() or text.cast(pl.Float64, strict=False).count():
        return None
    if not text.str.contains(_CLOCK).any():
        # Digits with one dash, such as 20250101-12, would be read as a date with an offset.
        has_parts = not text.str.contains(r"^\s*[0-9]{8}").any()
        candidates = [types.DATE] * has_parts
    elif text.str.contains(_OFFSET).any():
        candidates = [types.TIMESTAMP_LTZ]
    else:
        candidates = [types.TIMESTAMP, types.TIME]
    value_format = ValueFormat.of(options, "UTC")
    return next((type_ for type_ in candidates if not read_text(text, type_.dtype, value_format).has_nulls()), None)


def integer_type(digits: pl.Series) -> SqlType:
    """For whole numbers, written in plain digits."""
    fitting = (types.BIGINT, types.decimal(types.MAX_DECIMAL_DIGITS, 0))
    return next((each for each in fitting if not digits.cast(each.dtype, strict=False).has_nulls()), types.STRING)


def exact_type(numbers: pl.Series) -> SqlType | None:
    """A DECIMAL for plain numbers of which one has more digits than a DOUBLE keeps."""
    long = numbers.filter(numbers.str.len_bytes() > _DOUBLE_DIGITS)
    if not (long.str.replace_all("[-+.]", "").str.strip_chars("0 ").str.len_bytes() > _DOUBLE_DIGITS).any():
        return None
    parts = _filled(numbers).str.extract_groups(r"^[+-]?([0-9]+)(?:\.([0-9]+))?$").struct.unnest()
    whole, scale = parts.select(pl.all().str.len_bytes().max().fill_null(0)).row(0)
    fits = not parts.to_series().has_nulls() and whole + scale <= types.MAX_DECIMAL_DIGITS
    return types.decimal(types.MAX_DECIMAL_DIGITS, scale) if fits else None


def _is_plainly(type_: SqlType, cells: pl.Series) -> pl.Series:
    """Where a cell is in the usual spelling of this type, which takes one quick pass to see."""
    if type_ == types.TIMESTAMP:
        return cells.str.to_datetime("%Y-%m-%d %H:%M:%S", strict=False, cache=False).dt.year().fill_null(0) >= 1000
    fraction = r"(?:\.[0-9]{1,2}|\.[0-9]{4,})?" * (type_ == types.DOUBLE)  # Three digits may be thousands.
    return cells.str.contains(f"^-?(?:0|[1-9][0-9]{{0,17}}){fraction}$") & type_.is_numeric


def _number_type(text: pl.Series, options: Mapping[str, str]) -> SqlType | None:
    if text.str.contains(_CODE).any():
        return None
    if not text.str.contains("^-?[0-9]+$").all():
        text = computed(text, plain_number(pl.first(), Dialect.of(options, ())))
    if text.str.contains("^[+-]?[0-9]+$").all():
        return integer_type(text)
    is_read = not read_text(text, pl.Float64(), ValueFormat()).has_nulls()
    return types.DOUBLE if is_read and text.str.contains("[0-9]").any() else None


def _filled(cells: pl.Series) -> pl.Series:
    text = cells.drop_nulls().unique(maintain_order=True).str.strip_chars()
    return text.filter(~text.is_in(_NO_VALUE))
