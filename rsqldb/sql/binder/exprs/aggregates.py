"""Binds calls of aggregate functions: their syntax and their types."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from sqlglot import exp

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.sql.binder.context import BinderState
from rsqldb.sql.binder.exprs.expressions import IS_AN_AGGREGATE, ExpressionBinder, Forbidden
from rsqldb.sql.binder.exprs.python import python_call
from rsqldb.sql.functions import call, can_fail, cast, is_volatile
from rsqldb.sql.ir.expressions import Column, Expression, Literal, PythonFunction, all_of
from rsqldb.sql.plan.graph import compute
from rsqldb.sql.plan.nodes import FOLLOW_ORDER, AggregateCall, Node, Sort

LEAST_MEAN_SCALE = 6


def _number(given: SqlType) -> SqlType | None:
    """The Java RSQLDB sums text as the number that it spells."""
    return given if given.is_numeric else types.DOUBLE if given.kind in (TypeKind.STRING, TypeKind.NULL) else None


def _double(given: SqlType) -> SqlType | None:
    return _number(given) and types.DOUBLE


def _comparable(given: SqlType) -> SqlType | None:
    return None if given.members else _any(given)


def _any(given: SqlType) -> SqlType:
    return types.INT if given.kind == TypeKind.NULL else given


def _boolean(given: SqlType) -> SqlType | None:
    return types.BOOLEAN if given.kind in (TypeKind.BOOLEAN, TypeKind.NULL) else None


def _sum(given: SqlType) -> SqlType:
    exact = types.decimal(types.MAX_DECIMAL_DIGITS, given.scale)
    return types.BIGINT if given.is_integer else exact if given.kind == TypeKind.DECIMAL else given


def _mean(given: SqlType) -> SqlType:
    exact = types.decimal(types.MAX_DECIMAL_DIGITS, max(given.scale, LEAST_MEAN_SCALE))
    return exact if given.kind == TypeKind.DECIMAL else types.DOUBLE


@dataclass(frozen=True)
class AggregateFunction:
    kernel: str
    takes: Callable[[SqlType], SqlType | None]
    """The type that an argument is cast to, or None if it does not fit."""
    gives: Callable[[SqlType], SqlType] = lambda given: given


AGGREGATES = {
    "count": AggregateFunction("count", _any, lambda _: types.BIGINT),
    "sum": AggregateFunction("sum", _number, _sum),
    "avg": AggregateFunction("avg", _number, _mean),
    "min": AggregateFunction("min", _comparable),
    "max": AggregateFunction("max", _comparable),
    "bool_and": AggregateFunction("min", _boolean),
    "every": AggregateFunction("min", _boolean),
    "bool_or": AggregateFunction("max", _boolean),
    "var_pop": AggregateFunction("var_pop", _double),
    "var_samp": AggregateFunction("var_samp", _double),
    "variance": AggregateFunction("var_samp", _double),
    "stddev_pop": AggregateFunction("stddev_pop", _double),
    "stddev_samp": AggregateFunction("stddev_samp", _double),
    "stddev": AggregateFunction("stddev_samp", _double),
    "first_value": AggregateFunction("first_value", _any),
    "any_value": AggregateFunction("first_value", _any),
    "last_value": AggregateFunction("last_value", _any),
    "listagg": AggregateFunction("listagg", lambda _: types.STRING),
    "string_agg": AggregateFunction("listagg", lambda _: types.STRING),
    "array_agg": AggregateFunction("array_agg", _any, types.array_of),
}
DERIVED_AGGREGATES = (
    *("count_if", "arg_min", "min_by", "arg_max", "max_by", "corr", "covar_pop", "covar_samp", "median", "mode"),
    *("percentile", "percentile_cont", "percentile_disc", "quantile_cont", "quantile_disc", "approx_percentile"),
    *("approx_quantile", "approx_count_distinct", "collect", "json_arrayagg", "json_objectagg"),
)
"""Those that `derived_aggregates.py` binds."""
NO_AGGREGATES = Forbidden(frozenset((*AGGREGATES, *DERIVED_AGGREGATES)), IS_AN_AGGREGATE)


@dataclass
class WrittenCall:
    """A call with all that may stand in and around its parentheses."""

    name: str
    arguments: list[exp.Expr]
    distinct: bool = False
    filter: exp.Expr | None = None
    order: list[exp.Ordered] = field(default_factory=list)
    ignore_nulls: bool | None = None


_NULL_TREATMENTS = (exp.IgnoreNulls, exp.RespectNulls)


def written_call(node: exp.Expr) -> WrittenCall | None:
    if isinstance(node, exp.Anonymous):
        written = WrittenCall(node.name.lower(), list(node.expressions))
        while written.arguments and isinstance(written.arguments[-1], (exp.Distinct, exp.Order, *_NULL_TREATMENTS)):
            last = written.arguments.pop()
            _note_modifier(written, last)
            written.arguments += last.expressions if isinstance(last, exp.Distinct) else [last.this]
        return written
    if isinstance(node, (exp.Filter, exp.WithinGroup, *_NULL_TREATMENTS)) and (inner := written_call(node.this)):
        _note_modifier(inner, node.expression if isinstance(node, exp.WithinGroup) else node)
        return inner
    return None


def _note_modifier(written: WrittenCall, node: exp.Expr) -> None:
    if isinstance(node, exp.Distinct):
        written.distinct = True
    elif isinstance(node, exp.Order):
        written.order += node.expressions
    elif isinstance(node, exp.Filter):
        written.filter = node.expression.this
    else:
        written.ignore_nulls = isinstance(node, exp.IgnoreNulls)


def names_aggregate(name: str, job: BinderState) -> bool:
    """A user's function hides a derived aggregate of its name."""
    is_derived = name in DERIVED_AGGREGATES and job.function(name) is None
    return name in AGGREGATES or is_derived or job.aggregate(name) is not None


def is_aggregate(node: exp.Expr, job: BinderState) -> bool:
    written = written_call(node)
    return written is not None and names_aggregate(written.name, job)


@dataclass(frozen=True)
class SortValue:
    value: Expression
    descending: bool
    nulls_last: bool


def sort_value(node: exp.Ordered, value: Expression) -> SortValue:
    if value.type.members:
        raise SqlError(f"rows cannot be ordered by a value of type {value.type}")
    return SortValue(value, bool(node.args.get("desc")), not node.args.get("nulls_first"))


def with_sorts(node: Node, order: tuple[SortValue, ...]) -> tuple[Node, tuple[Sort, ...]]:
    node, columns = compute(node, (sort.value for sort in order), "order")
    firsts = dict(zip(columns[::-1], order[::-1], strict=True))
    return node, tuple(Sort(c, firsts[c].descending, firsts[c].nulls_last) for c in dict.fromkeys(columns))


@dataclass(frozen=True)
class BoundCall:
    """An aggregate call whose arguments are still expressions."""

    function: str
    type: SqlType
    argument: Expression | None = None
    distinct: bool = False
    filter: Expression | None = None
    order: tuple[SortValue, ...] = ()
    separator: str = ","
    skip_nulls: bool = True
    python: PythonFunction | None = None
    fraction: float = 0.0

    def planned(self, node: Node, output: Column, known: dict[Expression, Column]) -> tuple[Node, AggregateCall]:
        """`known` collects what one operator's calls compute. Calls that read one column share their state."""
        node, argument = _computed(node, self.argument, known)
        node, filter = _computed(node, self.filter, known)
        node, order = with_sorts(node, self.order)
        settings = self.separator, self.skip_nulls, self.python, self.fraction
        return node, AggregateCall(self.function, output, argument, self.distinct, filter, order, *settings)


def compute_arguments(node: Node, calls: Iterable[BoundCall]) -> tuple[Node, dict[Expression, Column]]:
    """The node with the calls' arguments, in one projection however many there are, and `known` for `planned`."""
    values = [value for call in calls for value in (call.argument, call.filter) if value and not is_volatile(value)]
    node, columns = compute(node, values)
    return node, dict(zip(values, columns, strict=True))


def _computed(node: Node, value: Expression | None, known: dict[Expression, Column]) -> tuple[Node, Column | None]:
    if value is None:
        return node, None
    if value in known:
        return node, known[value]
    node, (column,) = compute(node, [value])
    if not is_volatile(value):
        known[value] = column
    return node, column


def _bind_python(function: PythonFunction, written: WrittenCall, binder: ExpressionBinder) -> BoundCall:
    if written.distinct or written.order or written.ignore_nulls is not None:
        raise SqlError("a Python aggregate takes no DISTINCT, ORDER BY, IGNORE NULLS or RESPECT NULLS")
    added: Expression = python_call(function, list(map(binder.value, written.arguments)), binder.zone)
    if written.filter:
        added = call("case", binder.condition(written.filter), added, Literal(None, types.BYTES))
    return BoundCall("merge", types.BYTES, added, python=function)


def guarded(value: Expression, filter: Expression | None) -> Expression:
    """A row that the FILTER leaves out cannot fail."""
    return call("case", filter, value, Literal(None, value.type)) if filter and can_fail(value) else value


def bind_aggregate(written: WrittenCall, binder: ExpressionBinder) -> BoundCall:
    if python := binder.context.job.aggregate(written.name):
        return _bind_python(python, written, binder)
    function, arguments, separator = AGGREGATES[written.name], written.arguments, ","
    kernel = function.kernel
    filters = [binder.condition(written.filter)] if written.filter else []
    if written.ignore_nulls is not None and kernel not in ("first_value", "last_value", "array_agg"):
        raise SqlError(f"{written.name.upper()} always skips NULLs; it takes no IGNORE NULLS or RESPECT NULLS")
    if written.order and kernel not in FOLLOW_ORDER:
        raise SqlError(f"{written.name.upper()} does not depend on order; it takes no ORDER BY")
    if kernel == "listagg" and len(arguments) == 2:
        arguments, separator = arguments[:1], str(binder.constant(arguments[1], "the separator").value)
    if kernel == "count" and not written.distinct and all(isinstance(part, exp.Star) for part in arguments):
        return BoundCall("count", types.BIGINT, filter=all_of(filters) if filters else None)
    values = [binder.value(argument) for argument in arguments]
    if kernel == "count" and len(values) > 1:
        filters += [call("is_not_null", value) for value in values]
        values = [call("row", *values)]
    if len(values) != 1:
        raise SqlError(f"{written.name.upper()} takes one argument, and got {len(values)}")
    if (taken := function.takes(values[0].type)) is None:
        raise SqlError(f"{written.name.upper()} cannot take a value of type {values[0].type}")
    filter = all_of(filters) if filters else None
    argument: Expression | None = guarded(cast(values[0], taken, binder.zone), filter)
    distinct = written.distinct and kernel not in ("min", "max")
    if kernel == "count" and not distinct and isinstance(argument, Literal) and argument.value is not None:
        argument = None
    order = tuple(sort_value(sort, guarded(binder.value(sort.this), filter)) for sort in written.order)
    skip_nulls = kernel != "array_agg" if written.ignore_nulls is None else written.ignore_nulls
    return BoundCall(kernel, function.gives(taken), argument, distinct, filter, order, separator, skip_nulls)
