"""The options that say how a table's producers write times and numbers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from rsqldb_engine.formats.options import choice

UNITS_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_UNIT_NAMES = {"seconds": "s", "milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
TIME_OPTIONS = frozenset({"timestamp.unit", "date.order"})


@dataclass(frozen=True)
class ValueFormat:
    """The options for parsing times and numbers from text."""

    zone: str = "UTC"
    in_message: bool = False
    """A message may give a time as a number or as people write it, and a BIGINT as a time. A cast may not."""
    unit: str = "ms"
    date_order: str | None = None
    """`dmy` or `mdy`, for dates such as 01/02/2025."""
    epoch_days: bool = False
    """A number in a DATE counts days, as Debezium's do."""

    @staticmethod
    def of(options: Mapping[str, str], zone: str, *, epoch_days: bool = False) -> "ValueFormat":
        unit = choice(options, "timestamp.unit", [*UNITS_NS, *_UNIT_NAMES]) or "ms"
        order = choice(options, "date.order", ("dmy", "mdy"))
        return ValueFormat(zone, True, _UNIT_NAMES.get(unit, unit), order, epoch_days)


def unit_of_precision(digits: int) -> str:
    """The coarsest unit that holds a time with so many digits after the second."""
    return "ms" if digits <= 3 else "us" if digits <= 6 else "ns"


Attempt = Callable[[pl.Series], pl.Series]


def first_reading(text: pl.Series, attempts: Sequence[Attempt]) -> pl.Series:
    """Each attempt gets only the texts that those before it left null, so rare spellings cost little."""
    values = attempts[0](text)
    if len(attempts) == 1 or values.null_count() == text.null_count():
        return values
    if values.null_count() == len(text):
        return first_reading(text, attempts[1:])
    unread = values.is_null() & text.is_not_null()
    return overlay(values, unread, first_reading(text.filter(unread), attempts[1:]))


def overlay(values: pl.Series, where: pl.Series, replacements: pl.Series) -> pl.Series:
    """`values`, with one of the replacements at each place that `where` marks."""
    if len(replacements) == len(values):
        return replacements
    places = where.arg_true()
    order = pl.int_range(len(values), dtype=pl.UInt32, eager=True)
    order.scatter(places, pl.int_range(len(values), len(values) + len(places), dtype=pl.UInt32, eager=True))
    return pl.concat([values, replacements.alias(values.name)]).gather(order)


def computed(text: pl.Series, expression: pl.Expr) -> pl.Series:
    """An expression of `pl.first()`, on one series."""
    return text.to_frame().select(expression).to_series()
