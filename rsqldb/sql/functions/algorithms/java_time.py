"""Java's patterns for dates and times, such as `yyyy-MM-dd HH:mm:ss`, both ways."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import polars as pl

from rsqldb.common.errors import SqlError
from rsqldb.sql.functions.algorithms.java_regex import literally
from rsqldb.sql.functions.algorithms.times import MICROSECONDS
from rsqldb.sql.functions.kernel_context import KernelContext
from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.zones import DAY_US, SECOND_US

ZONE_LETTERS = "XxZ"

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:size]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 9)}
_PIECE = re.compile(r"'(?P<quoted>(?:[^']|'')*)'|(?P<letter>[A-Za-z])(?P=letter)*|.", re.DOTALL)
_GRAINS_US = {
    **dict.fromkeys("yuYMLdDEQqw", DAY_US),
    **dict.fromkeys("HkKha", MICROSECONDS["HOUR"]),
    **dict.fromkeys("m", MICROSECONDS["MINUTE"]),
    **dict.fromkeys("s", SECOND_US),
    **dict.fromkeys("S" + ZONE_LETTERS, 1),
}


def _saturday(time: pl.Expr) -> pl.Expr:
    """Java's American weeks run from Sunday, and belong to the year in which they end."""
    return (time.dt.date().to_physical() + 6 - time.dt.weekday() % 7).cast(pl.Date)


_NUMBERS: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    **dict.fromkeys("yu", lambda time: time.dt.year()),
    **dict.fromkeys("ML", lambda time: time.dt.month()),
    **dict.fromkeys("Qq", lambda time: time.dt.quarter()),
    "Y": lambda time: _saturday(time).dt.year(),
    "w": lambda time: (_saturday(time).dt.ordinal_day() + 6) // 7,
    "d": lambda time: time.dt.day(),
    "D": lambda time: time.dt.ordinal_day(),
    "H": lambda time: time.dt.hour(),
    "k": lambda time: (time.dt.hour() + 23) % 24 + 1,
    "K": lambda time: time.dt.hour() % 12,
    "h": lambda time: (time.dt.hour() + 11) % 12 + 1,
    "m": lambda time: time.dt.minute(),
    "s": lambda time: time.dt.second(),
}


@dataclass(frozen=True)
class PatternField:
    letter: str
    width: int

    @property
    def is_name(self) -> bool:
        return self.letter in "Ea" or (self.letter in "ML" and self.width > 2)


@lru_cache(maxsize=1024)
def pieces_of(pattern: str) -> tuple[PatternField | str, ...]:
    pieces: list[PatternField | str] = []
    for found in _PIECE.finditer(pattern):
        letter = found["letter"]
        if found[0] in ("'", "[", "]") or (letter and letter not in _GRAINS_US):
            cause = "a quote is never closed" if found[0] == "'" else f"{found[0]} is not supported; put text in quotes"
            raise SqlError(f"in the time pattern '{pattern}', {cause}")
        if re.match("%[A-Za-z]", pattern[found.start() : found.start() + 2]):
            raise SqlError(f"'{pattern}' is not a Java time pattern; write it like 'yyyy-MM-dd HH:mm:ss'")
        text = found[0] if found["quoted"] is None else found["quoted"].replace("''", "'") or "'"
        pieces.append(PatternField(letter, len(text)) if letter else text)
    return tuple(pieces)


def letters_of(pattern: str) -> set[str]:
    return {piece.letter for piece in pieces_of(pattern) if isinstance(piece, PatternField)}


def grain_us(pattern: str) -> int:
    """Times within one such span are written alike."""
    return min((_GRAINS_US[letter] for letter in letters_of(pattern)), default=DAY_US)


def written(local_us: pl.Expr, offset_us: pl.Expr, pattern: str) -> pl.Expr:
    time = local_us.cast(TIMESTAMP)
    parts = [pl.lit(p) if isinstance(p, str) else _field_text(time, offset_us, p) for p in pieces_of(pattern)]
    return pl.when(local_us.is_not_null()).then(pl.concat_str(parts or [pl.lit("")]))


def _padded(number: pl.Expr, width: int) -> pl.Expr:
    return number.cast(pl.String).str.zfill(width)


def _field_text(time: pl.Expr, offset_us: pl.Expr, field: PatternField) -> pl.Expr:
    letter, width = field.letter, field.width
    if field.is_name:
        short, full = {"a": ("%p", "%p"), "E": ("%a", "%A")}.get(letter, ("%b", "%B"))
        return time.dt.strftime(full if width > 3 else short)
    if letter == "S":
        return _padded(time.dt.microsecond(), 6).str.pad_end(width, "0").str.head(width)
    if letter in ZONE_LETTERS:
        minutes = offset_us.abs() // MICROSECONDS["MINUTE"]
        sign = pl.when(offset_us < 0).then(pl.lit("-")).otherwise(pl.lit("+"))
        colon = ":" if width == 5 or (width == 3 and letter != "Z") else ""
        text = sign + _padded(minutes // 60, 2) + colon + _padded(minutes % 60, 2)
        text = text.str.strip_suffix("00") if width == 1 and letter != "Z" else text
        return pl.when(offset_us == 0).then(pl.lit("Z")).otherwise(text) if letter == "X" else text
    number = _NUMBERS[letter](time)
    if letter in "Qq" and width > 2:
        return "Q" + _padded(number, 1)
    return _padded(number % 100 if letter in "yuY" and width == 2 else number, width)


def _regex(pattern: str, whole: bool) -> tuple[str, dict[str, PatternField]]:
    pieces = pieces_of(pattern)
    parts: list[str] = []
    fields: dict[str, PatternField] = {}
    for piece, following in zip(pieces, (*pieces[1:], ""), strict=False):
        if isinstance(piece, str):
            parts.append(literally(piece))
            continue
        if piece.letter in "Qqw":
            raise SqlError(f"in the time pattern '{pattern}', {piece.letter} can be written but not read")
        # Numbers that touch can only be told apart by their widths.
        is_packed = (
            isinstance(following, PatternField) and not following.is_name and following.letter not in ZONE_LETTERS
        )
        longest = {"y": 4, "u": 4, "Y": 4, "D": 3, "S": 9}.get(piece.letter, 2)
        shape = f"[0-9]{{{piece.width}}}" if is_packed else f"[0-9]{{1,{longest}}}"
        shape = (
            "[A-Za-z]+" if piece.is_name else "Z|[+-][0-9]{2}(?::?[0-9]{2})?" if piece.letter in ZONE_LETTERS else shape
        )
        name = {"u": "y", "Y": "y", "L": "M", "x": "X", "Z": "X"}.get(piece.letter, piece.letter)
        parts.append(f"(?:{shape})" if name in fields else f"(?<{name}>{shape})")
        fields.setdefault(name, piece)
    return rf"^\s*(?<whole>){''.join(parts)}" + (r"\s*$" if whole else "(?:$|[^0-9])"), fields


def read(context: KernelContext, text: pl.Expr, pattern: str, *, whole: bool) -> tuple[pl.Expr, pl.Expr | None]:
    """The local time that the text gives, or null; and its offset, where the pattern has one. Both in microseconds."""
    regex, fields = _regex(pattern, whole)
    group = context.keep(text.str.extract_groups(regex)).struct.field

    def number(letter: str, default: int = 0) -> pl.Expr:
        return group(letter).cast(pl.Int64, strict=False) if letter in fields else pl.lit(default, pl.Int64)

    year = number("y", 1970)
    if "y" in fields and fields["y"].width == 2:
        year = pl.when(group("y").str.len_bytes() == 2).then(year + 2000).otherwise(year)
    month = number("M", 1)
    if "M" in fields and fields["M"].is_name:
        month = group("M").str.to_lowercase().replace_strict(_MONTH_NUMBERS, default=None, return_dtype=pl.Int64)
    day_parts, day_format = ([number("D")], "%Y-%j") if "D" in fields else ([month, number("d", 1)], "%Y-%m-%d")
    day_text = pl.concat_str(group("whole") + _padded(year, 4), *day_parts, separator="-")
    days = day_text.str.to_date(day_format, strict=False).cast(pl.Int64)

    half = group("a").str.to_uppercase() if "a" in fields else pl.lit("AM")
    half_hours = half.replace_strict({"AM": 0, "PM": 12}, default=None, return_dtype=pl.Int64)
    hour = (
        number("H") + number("k") % 24 if fields.keys() & {"H", "k"} else (number("h") + number("K")) % 12 + half_hours
    )
    limits = {"H": 23, "k": 24, "h": 12, "K": 11, "m": 59, "s": 59}
    is_valid = pl.all_horizontal(year > 0, *(number(letter) <= most for letter, most in limits.items()))
    time_us = days * DAY_US + ((hour * 60 + number("m")) * 60 + number("s")) * SECOND_US
    if "S" in fields:
        time_us += group("S").str.head(6).str.pad_end(6, "0").cast(pl.Int64, strict=False)
    return pl.when(is_valid).then(time_us), _offset_us(group("X")) if "X" in fields else None


def _offset_us(text: pl.Expr) -> pl.Expr:
    number = (
        text.str.replace("Z", "+", literal=True).str.replace(":", "").str.pad_end(5, "0").cast(pl.Int64, strict=False)
    )
    return number.sign() * (number.abs() // 100 * 60 + number.abs() % 100) * MICROSECONDS["MINUTE"]
