"""Binds GROUP BY: its keys, grouping sets and window, and the aggregates that the query asks for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, islice, product

from sqlglot import exp

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.common.names import match_name
from rsqldb.sql.binder.exprs.aggregates import (
    BoundCall,
    compute_arguments,
    names_aggregate,
    written_call,
)
from rsqldb.sql.binder.exprs.derived_aggregates import aggregate_value
from rsqldb.sql.binder.exprs.expressions import Collector, ExpressionBinder
from rsqldb.sql.binder.exprs.windows import BOUND_FUNCTIONS, LENGTHS, WindowCall, window_call
from rsqldb.sql.ir.expressions import Call, Column, Expression, Literal, columns_of
from rsqldb.sql.plan.graph import extend, new_column, select
from rsqldb.sql.plan.nodes import Aggregate, Node, Union

MAX_GROUPING_SETS = 256
KeySet = tuple[Column, ...]


class Grouping:
    """Collects one SELECT's group keys and aggregate calls, and plans its aggregate."""

    def __init__(self, rows: ExpressionBinder) -> None:
        """`rows` binds what is computed for each row, before it is grouped."""
        self._rows = rows
        self._inputs = {field.column for field in rows.scope.fields}
        self._keys: dict[Expression, Column] = {}
        self._sets: list[KeySet] = [()]
        self._calls: dict[BoundCall, Column] = {}
        self._masks: dict[KeySet, Column] = {}
        self._window: WindowCall | None = None
        self._bounds: KeySet = ()
        self._reads_window_time = False

    def group_by(self, clause: exp.Group, items: Sequence[exp.Expr]) -> None:
        """`items` are those of the select list, which a number stands for."""
        self._rows.context.allow_only(clause, "expressions", "cube", "rollup", "grouping_sets")
        elements = list(clause.expressions)
        for suffix in (*clause.args.get("cube", ()), *clause.args.get("rollup", ())):
            elements = [*elements, suffix] if suffix.expressions else [type(suffix)(expressions=elements)]
        elements = clause.args.get("grouping_sets") or elements
        with self._rows.context.at(clause):
            self._sets = _limited(_joined(sets) for sets in product(*(self._sets_of(e, items) for e in elements)))

    def _sets_of(self, node: exp.Expr, items: Sequence[exp.Expr]) -> list[KeySet]:
        if isinstance(node, exp.Paren):
            return self._sets_of(node.this, items)
        if isinstance(node, exp.GroupingSets):
            return _limited(keys for part in node.expressions for keys in self._sets_of(part, items))
        if isinstance(node, exp.Tuple | exp.Rollup | exp.Cube):
            parts = [_joined(self._sets_of(part, items)) for part in node.expressions]
            sizes = range(len(parts), -1, -1)
            if isinstance(node, exp.Cube):
                return _limited(_joined(chosen) for size in sizes for chosen in combinations(parts, size))
            return [_joined(parts[:size]) for size in (sizes if isinstance(node, exp.Rollup) else sizes[:1])]
        if isinstance(node, exp.Anonymous) and node.name.lower() in LENGTHS:
            self._group_by_window(node)
            return [()]
        if isinstance(node, exp.Literal) and node.is_int:
            if not 1 <= int(node.name) <= len(items):
                raise self._rows.context.error(f"the select list has no item {node.name}", node)
            node = items[int(node.name) - 1]
        value = self._rows.value(node)
        key = value if isinstance(value, Column) and value in self._inputs else new_column(value.type, "key")
        return [(self._keys.setdefault(value, key),)]

    def _group_by_window(self, node: exp.Anonymous) -> None:
        with self._rows.context.at(node):
            if self._window:
                raise SqlError("a query may group by one window only")
            self._window = window_call(node.name.lower(), node.expressions, self._rows)
            self._bounds = self._window.bounds()

    def collect(self, node: exp.Expr, binder: ExpressionBinder) -> Expression | None:
        written = written_call(node)
        if written is None:
            return None
        if names_aggregate(written.name, binder.context.job):
            return aggregate_value(written, self._rows, partial(self._output, written.name))
        if isinstance(node, exp.Anonymous) and written.name in ("grouping", "grouping_id"):
            values = [self._rows.value(argument) for argument in node.expressions]
            if not values or any(value not in self._keys for value in values):
                raise SqlError("GROUPING takes keys of the GROUP BY")
            return self._masks.setdefault(tuple(self._keys[v] for v in values), new_column(types.BIGINT, "grouping"))
        if isinstance(node, exp.Anonymous) and written.name in BOUND_FUNCTIONS:
            return self._bound(written.name, node.expressions)
        return None

    def _output(self, name: str, bound: BoundCall) -> Column:
        of = f"({bound.argument.label})" if isinstance(bound.argument, Column) else ""
        return self._calls.setdefault(bound, new_column(bound.type, name + of))

    def _bound(self, name: str, arguments: Sequence[exp.Expr]) -> Column | None:
        if window_call(BOUND_FUNCTIONS[name], arguments, self._rows) != self._window:
            return None
        self._reads_window_time |= name.endswith("time")
        return self._bounds[0 if name.endswith("start") else 1 if name.endswith("end") else 2]

    def is_in_a_key(self, column: Column) -> bool:
        return column in columns_of(*self._keys)

    def grouped(self, value: Expression, node: exp.Expr) -> Expression:
        """The value in terms of the groups."""
        if value in self._keys and not isinstance(value, Literal):
            return self._keys[value]
        if isinstance(value, Call):
            return replace(value, arguments=tuple(self.grouped(argument, node) for argument in value.arguments))
        if not (isinstance(value, Column) and value in self._inputs):
            return value
        advice = f"{value.label} is neither grouped nor aggregated, so it is each group's latest value"
        self._rows.context.warn(f"{advice}; add it to GROUP BY, or write LAST_VALUE({value.label})", node)
        latest = BoundCall("last_value", value.type, value, skip_nulls=False)
        return self._calls.setdefault(latest, new_column(value.type, value.label))

    def planned(self, node: Node, ttl_us: int | None = None) -> Node:
        keys = tuple(self._keys.values())
        node = extend(node, ((column, value) for value, column in self._keys.items()))
        calls = []
        node, known = compute_arguments(node, self._calls)
        for bound, output in self._calls.items():
            node, planned = bound.planned(node, output, known)
            calls.append(planned)
        bounds = self._bounds if self._reads_window_time else self._bounds[:2]
        outputs = (*keys, *bounds, *self._calls.values(), *self._masks.values())
        branches = []
        windowed = self._window and self._window.planned(node, keys, self._bounds, self._rows.context)
        for chosen in self._sets:
            if self._window and self._window.kind == "session":
                windowed = self._window.planned(node, chosen, self._bounds, self._rows.context)
            nulls = [(key, Literal(None, key.type)) for key in keys if key not in chosen]
            masks = [(column, Literal(_mask(of, chosen), types.BIGINT)) for of, column in self._masks.items()]
            groups = Aggregate(windowed or node, chosen + bounds, tuple(calls), ttl_us=ttl_us)
            branches.append(extend(groups, [*nulls, *masks]))
        return branches[0] if len(branches) == 1 else Union(tuple(select(b, outputs) for b in branches), outputs)


class GroupBinder(ExpressionBinder):
    """Binds what is computed for each group."""

    def __init__(
        self, grouping: Grouping, rows: ExpressionBinder, others: Sequence[Collector], aliases: Mapping[str, exp.Expr]
    ) -> None:
        super().__init__(rows.context, rows.scope, [grouping, *others], aliases)
        self._grouping = grouping
        self.after_select_list = False

    def column(self, node: exp.Column) -> Expression:
        """In `SUM(v) AS v ... HAVING v > 1`, v is the sum, as the column v has no one value in a group."""
        if self.after_select_list and not node.table and (name := match_name(node.name, self._aliases)):
            found = self.scope.find([node.name])
            if found and not self._grouping.is_in_a_key(found[0]):
                self.after_select_list = False
                value = self._aliased(name)
                self.after_select_list = True
                return value
        return super().column(node)

    def finished(self, value: Expression, node: exp.Expr) -> Expression:
        return self._grouping.grouped(value, node)


def _joined(sets: Iterable[KeySet]) -> KeySet:
    return tuple(dict.fromkeys(key for keys in sets for key in keys))


def _limited(sets: Iterable[KeySet]) -> list[KeySet]:
    listed = list(islice(sets, MAX_GROUPING_SETS + 1))
    if len(listed) > MAX_GROUPING_SETS:
        raise SqlError(f"a query may have at most {MAX_GROUPING_SETS} grouping sets")
    return listed


def _mask(keys: KeySet, chosen: KeySet) -> int:
    return sum((key not in chosen) << bit for bit, key in enumerate(reversed(keys)))
