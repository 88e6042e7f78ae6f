"""Binds time windows, as table functions and as calls in GROUP BY."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlglot import exp

from rsqldb.common import types
from rsqldb.common.errors import SqlError, near_miss
from rsqldb.common.types import TypeKind
from rsqldb.sql.binder.context import QueryContext
from rsqldb.sql.binder.exprs.expressions import ExpressionBinder, Forbidden
from rsqldb.sql.binder.scope import Relation, Scope, ScopeColumn
from rsqldb.sql.functions import call, cast
from rsqldb.sql.ir.expressions import Column, Expression, Literal
from rsqldb.sql.parser.unsupported import unsupported_function
from rsqldb.sql.plan.graph import compute, new_column
from rsqldb.sql.plan.nodes import Node, SessionWindows, Window, Windowing
from rsqldb_engine.core.windows import LONGEST_MONTH_US, Windows
from rsqldb_engine.core.zones import DAY_US

MAX_WINDOWS_PER_ROW = 100_000
LONGEST_WINDOW_US = 1200 * LONGEST_MONTH_US
FIRST_MONDAY_US = 4 * DAY_US

LENGTHS = {"tumble": ("size",), "hop": ("slide", "size"), "cumulate": ("step", "size"), "session": ("gap",)}
BOUND_NAMES = ("window_start", "window_end", "window_time")
BOUND_FUNCTIONS = {f"{kind}_{bound}": kind for kind in LENGTHS for bound in ("start", "end", "rowtime", "proctime")}
NO_WINDOWS = Forbidden(frozenset((*LENGTHS, *BOUND_FUNCTIONS)), "needs the same window in the query's GROUP BY")


def as_time(value: Expression, zone: str) -> Expression:
    """A whole number is epoch milliseconds, which are an instant."""
    if value.type.is_timestamp:
        return value
    if value.type.kind == TypeKind.DATE:
        return cast(value, types.TIMESTAMP, zone)
    if not value.type.is_integer:
        raise SqlError(f"a time must be a TIMESTAMP, or a BIGINT of epoch milliseconds, and this is {value.type}")
    in_utc = call("from_epoch_millis", cast(value, types.BIGINT, zone))
    return in_utc if zone == "UTC" else cast(in_utc, types.TIMESTAMP_LTZ, "UTC")


@dataclass(frozen=True)
class WindowCall:
    kind: str
    time: Expression
    lengths_us: tuple[int, ...]
    offset_us: int = 0
    months: tuple[int, ...] = (0,)
    """Each length in months, or 0 if it is not given so."""

    def bounds(self) -> tuple[Column, Column, Column]:
        start, end, stamp = map(new_column, (types.TIMESTAMP, types.TIMESTAMP, self.time.type), BOUND_NAMES)
        return start, end, stamp

    def planned(self, node: Node, keys: Sequence[Column], bounds: Sequence[Column], context: QueryContext) -> Window:
        node, (time,) = compute(node, [self.time], "time")
        zone = context.job.zone if time.type.kind == TypeKind.TIMESTAMP_LTZ and context.job.zone != "UTC" else None
        shape: SessionWindows | Windows
        if self.kind == "session":
            shape = SessionWindows(tuple(dict.fromkeys(keys)), self.lengths_us[0], zone)
        else:
            step_us, size_us = self.lengths_us[0], self.lengths_us[-1]
            cumulative = self.kind == "cumulate" and step_us != size_us
            shape = Windows(size_us, step_us, self.offset_us, cumulative, zone, self.months[-1], self.months[0])
        start, end, stamp = bounds
        return Window(node, Windowing(time, shape, start, end, stamp, early=context.emit_changes))


def window_call(kind: str, arguments: Sequence[exp.Expr], binder: ExpressionBinder) -> WindowCall:
    """`arguments` are the time, the lengths and perhaps an offset."""
    names = LENGTHS[kind]
    if len(arguments) - 1 not in (len(names), len(names) + (kind != "session")):
        raise SqlError(f"{kind.upper()} takes a time column and then its {' and '.join(names)}, as intervals")
    with binder.context.at(arguments[0]):
        time = as_time(binder.value(arguments[0]), binder.zone)
    given = [_length(node, name, binder) for node, name in zip(arguments[1:], (*names, "offset"), strict=False)]
    lengths, months = zip(*given[: len(names)], strict=True)
    if any(months) and not all(months) and not (kind == "cumulate" and months[1] and DAY_US % lengths[0] == 0):
        steps = ", or be a step that divides a day" * (kind == "cumulate")
        raise SqlError(f"beside a length in months or years, the {names[0]} and the size must both be in those{steps}")
    if kind == "cumulate" and lengths[1] % lengths[0]:
        raise SqlError("the size of a cumulating window must be a multiple of its step")
    if lengths[-1] > lengths[0] * MAX_WINDOWS_PER_ROW:
        raise SqlError(f"a row may lie in at most {MAX_WINDOWS_PER_ROW:,} windows; make the {names[0]} longer")
    offset_us = FIRST_MONDAY_US if kind != "session" and any(map(_is_in_weeks, arguments[1:])) else 0
    return WindowCall(kind, time, lengths, given[-1][0] if given[len(names) :] else offset_us, months)


def _is_in_weeks(node: exp.Expr) -> bool:
    return isinstance(node, exp.Interval) and "WEEK" in f"{node.this.name} {node.text('unit')}".upper()


def _length(node: exp.Expr, name: str, binder: ExpressionBinder) -> tuple[int, int]:
    """In microseconds, and in months if it is given so."""
    length: Literal = binder.constant(node, f"a window's {name}")
    may_be_months = name not in ("offset", "gap")
    is_months = may_be_months and length.type.kind == TypeKind.MONTHS
    fits = (
        is_months or length.type.kind == TypeKind.INTERVAL or (name == "offset" and length.type.kind == TypeKind.TIME)
    )
    if not (fits and isinstance(length.value, int)):
        units = "" if may_be_months else " of weeks or shorter units"
        raise binder.context.error(f"a window's {name} must be an interval{units}, such as INTERVAL '5' MINUTE", node)
    length_us = length.value * LONGEST_MONTH_US if is_months else length.value
    if abs(length_us) > LONGEST_WINDOW_US or (name != "offset" and length_us <= 0):
        raise binder.context.error(f"a window's {name} must be above zero and at most 100 years", node)
    return length_us, length.value if is_months else 0


def table_function_arguments(node: exp.Anonymous) -> list[exp.Expr]:
    """In the order of the function's parameters, whether or not they are given by name."""
    kind = node.name.lower()
    if kind not in LENGTHS:
        advice = near_miss(node.name, map(str.upper, LENGTHS))
        raise unsupported_function(node.name) or SqlError(f"unknown table function {node.name}{advice}")
    parameters = ["data", "timecol", *LENGTHS[kind], "offset"]
    arguments = [argument for argument in node.expressions if not isinstance(argument, exp.Kwarg)]
    named = {argument.name.lower(): argument.expression for argument in node.expressions[len(arguments) :]}
    for parameter in parameters[len(arguments) :]:
        if parameter not in named:
            break
        arguments.append(named.pop(parameter))
    descriptor = arguments[1] if len(arguments) > 2 else None
    is_descriptor = isinstance(descriptor, exp.Anonymous) and descriptor.name.upper() == "DESCRIPTOR"
    if named or not (descriptor and is_descriptor and len(descriptor.expressions) == 1):
        lengths = ", ".join(f"{name} interval" for name in LENGTHS[kind])
        raise SqlError(f"write it as {kind.upper()}(TABLE name, DESCRIPTOR(time column), {lengths})")
    return [arguments[0], descriptor.expressions[0], *arguments[2:]]


def windowed(
    kind: str, table: Relation, partition: Sequence[exp.Expr], arguments: Sequence[exp.Expr], context: QueryContext
) -> Relation:
    binder = ExpressionBinder(context, Scope(table.fields))
    if partition and kind != "session":
        raise context.error(f"{kind.upper()} takes no PARTITION BY; only SESSION does", partition[0])
    window = window_call(kind, arguments, binder)
    node, keys = compute(table.node, map(binder.value, partition))
    bounds = window.bounds()
    # The bounds of an earlier window give way, as in Flink's cascades.
    kept = tuple(field for field in table.fields if field.name.casefold() not in BOUND_NAMES)
    return Relation(window.planned(node, keys, bounds, context), (*kept, *map(ScopeColumn, BOUND_NAMES, bounds)))
