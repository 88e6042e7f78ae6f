"""PostgreSQL's functions

Patterns here are PostgreSQL's: `YYYY`, `YY`, `Q`, `MM`, `Mon`, `FMMonth`, `IW`, `DD`, `DDD`, `Dy`, `FMDay`, `HH24`,
`HH12`, `MI`, `SS`, `MS`, `US`, `AM` and `TZH:TZM`, with `FM` before a number to leave out its zeros, and other text in
double quotes.
"""

import re

import polars as pl

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.sql.functions import literals
from rsqldb.sql.functions.calls import TypeContext
from rsqldb.sql.functions.folding import fold
from rsqldb.sql.functions.kernel_context import KernelContext
from rsqldb.sql.functions.registry import function, shorthand
from rsqldb.sql.ir.expressions import Expression, Literal

MAX_SERIES_LENGTH = 10_000_000

_NUMBERS = {"YYYY": "yyyy", "YY": "yy", "MM": "MM", "DDD": "DDD", "DD": "dd", "IW": "ww", "Q": "Q", "HH24": "HH"}
_NUMBERS |= {"HH12": "hh", "HH": "hh", "MI": "mm", "SS": "ss", "MS": "SSS", "US": "SSSSSS", "TZH:TZM": "xxx"}
_WORDS = {"FMMonth": "MMMM", "Mon": "MMM", "FMDay": "EEEE", "Dy": "EEE", "AM": "a", "PM": "a"}
_PIECE = re.compile(
    rf'"(?P<text>[^"]*)"|(?P<word>{"|".join(_WORDS)})(?!th)'
    rf"|(?i:(?P<bare>FM)?(?P<number>{'|'.join(_NUMBERS)}))|(?P<other>[^A-Za-z]|T)|(?P<unknown>[A-Za-z]+)"
)


def java_pattern(pattern: str) -> str:
    """A pattern of PostgreSQL's for times, as DATE_FORMAT takes it."""
    parts: list[str] = []
    text = ""
    for piece in _PIECE.finditer(pattern):
        if piece["unknown"]:
            raise SqlError(f"{piece[0]} is not supported in a pattern for times; put plain text in double quotes")
        if not (piece["word"] or piece["number"]):
            text += piece["other"] or piece["text"]
            continue
        field = _WORDS.get(piece["word"]) or _NUMBERS[piece["number"].upper()]
        parts += [_quoted(text), field[0] if piece["bare"] and field[0] in "MDdwHhms" else field]
        text = ""
    return "".join([*parts, _quoted(text)])


def _quoted(text: str) -> str:
    escaped = text.replace("'", "''")
    return escaped if re.fullmatch(r"[-:/., ']*", text) else f"'{escaped}'"


@shorthand("TO_CHAR(time TIMEPOINT, pattern STRING) STRING", "The time as text.", constant=("pattern",))
def _to_char(request: TypeContext, time: Expression, pattern: Expression) -> Expression:
    given = fold(pattern)
    if not isinstance(given, Literal):
        raise SqlError("the pattern of TO_CHAR must be a constant")
    if given.value is None:
        return Literal(None, types.STRING)
    return request.call("date_format", time, literals.string(java_pattern(str(given.value))))


def _series_bytes(_: KernelContext, first: pl.Expr, last: pl.Expr) -> pl.Expr:
    return (last.cast(pl.Float64) - first.cast(pl.Float64) + 1).clip(0, MAX_SERIES_LENGTH) * 8


@function(
    "GENERATE_SERIES(first INTEGER, last INTEGER) ARRAY<BIGINT>",
    f"The whole numbers from the first to the last, at most {MAX_SERIES_LENGTH:,}. `UNNEST` makes rows of them.",
    growth=_series_bytes,
)
def _generate_series(context: KernelContext, first: pl.Expr, last: pl.Expr) -> pl.Expr:
    length = context.keep((last.cast(pl.Int128) - first.cast(pl.Int128) + 1).clip(0))
    context.fail(length > MAX_SERIES_LENGTH, pl.lit(f"a series has at most {MAX_SERIES_LENGTH:,} numbers"))
    return pl.int_ranges(0, pl.when(length <= MAX_SERIES_LENGTH).then(length).cast(pl.Int64)) + first.cast(pl.Int64)
