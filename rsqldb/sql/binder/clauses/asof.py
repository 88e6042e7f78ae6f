"""Plans ASOF JOIN as a window function over both sides' rows.

The sides are united and sorted by time within each key. Each left row then takes the last right row before it. So the
join only appends, and keeps one right row for each key, wherever OVER on event time does.
"""

from dataclasses import dataclass, field

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.sql.binder.scope import Relation
from rsqldb.sql.functions import call, is_volatile
from rsqldb.sql.ir.expressions import FALSE, MIRRORED, TRUE, Call, Column, Expression, Literal, columns_of, conjuncts
from rsqldb.sql.plan.graph import compute, copy_of, new_column, select, where
from rsqldb.sql.plan.nodes import Over, OverCall, Project, Sort, Union

_EQUALITIES = ("=", "is_not_distinct_from")
_FORM = "an ASOF JOIN needs exactly one comparison of its sides with >=, >, <= or <, and beside it only equalities"


@dataclass
class _Condition:
    """Pairs are a left value and a right one."""

    keys: list[tuple[Expression, Expression]] = field(default_factory=list)
    times: list[tuple[str, Expression, Expression]] = field(default_factory=list)
    of_right: list[Expression] = field(default_factory=list)


def asof_join(left: Relation, right: Relation, condition: Expression, *, outer: bool) -> Relation:
    """Gives the right side's fields, on a node that has the left side's columns too."""
    parts = _divided(condition, set(left.node.columns), set(right.node.columns))
    ((test, left_time, right_time),) = parts.times
    pairs = [*parts.keys, (left_time, right_time)]
    probes, shared = compute(left.node, (value for value, _ in pairs), "key")
    # A left column that is compared twice stands for one right value only.
    columns = [copy_of(column) if column in shared[place + 1 :] else column for place, column in enumerate(shared)]
    *keys, time = columns
    own = {column: column for column in left.columns} | dict(zip(columns, shared, strict=True))
    carried = {column: copy_of(column) for column in right.columns}
    is_right = new_column(types.BOOLEAN, "is_right")
    outputs = (*own, *carried.values(), is_right)
    nulls: dict[Column, Expression] = {column: Literal(None, column.type) for column in outputs}
    of_right = {column: value for column, (_, value) in zip(columns, pairs, strict=True)}
    of_right |= {copy: column for column, copy in carried.items()}
    branches = (
        Project(probes, tuple({**nulls, **own, is_right: FALSE}.items())),
        Project(where(right.node, parts.of_right), tuple({**nulls, **of_right, is_right: TRUE}.items())),
    )
    # A left row with no time sorts first, so it has no match.
    order = Sort(time, descending=test in ("<", "<=")), Sort(is_right, descending=test in ("<=", ">="))
    found = {column: copy_of(column) for column in carried}
    matched = new_column(types.BOOLEAN, "matched")
    latest = [*((found[column], copy) for column, copy in carried.items()), (matched, is_right)]
    calls = (
        OverCall("last_value", out, value, filter=is_right, skip_nulls=False, unit="rows") for out, value in latest
    )
    joined = Over(Union(branches, outputs), tuple(keys), order, tuple(calls))
    wanted = where(joined, [call("not", is_right), *[matched] * (not outer)])
    return Relation(right.node, right.fields).with_columns(select(wanted, [*own, *found.values()]), found)


def _divided(condition: Expression, left: set[Column], right: set[Column]) -> _Condition:
    parts = _Condition()
    for predicate in conjuncts(condition):
        if is_volatile(predicate):
            raise SqlError("the ON of an ASOF JOIN cannot use the clock or random numbers")
        if columns_of(predicate) <= right:
            parts.of_right.append(predicate)
            continue
        if columns_of(predicate) <= left:
            parts.keys.append((predicate, TRUE))
            continue
        if not (isinstance(predicate, Call) and predicate.function in (*MIRRORED, *_EQUALITIES)):
            raise SqlError(_FORM)
        test, (one, other) = predicate.function, predicate.arguments
        if columns_of(one) <= right:
            test, one, other = MIRRORED.get(test, test), other, one
        if not (columns_of(one) <= left and columns_of(other) <= right):
            raise SqlError(_FORM)
        if test != "is_not_distinct_from":
            parts.of_right.append(call("is_not_null", other))
        if test in _EQUALITIES:
            parts.keys.append((one, other))
        else:
            parts.times.append((test, one, other))
    if len(parts.times) != 1 or parts.times[0][1].type.members:
        raise SqlError(_FORM)
    return parts
