"""Binds the clause `MATCH_RECOGNIZE`.

Each value that a condition or a measure takes from a match's rows becomes a term, which is a column of the plan node.
The measures are a projection of those. `PREV` and `NEXT` are window functions beneath the node.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sqlglot import exp

from rsqldb.common import types
from rsqldb.common.errors import SqlError, near_miss
from rsqldb.common.names import match_name
from rsqldb.common.types import TypeKind
from rsqldb.sql.binder.context import QueryContext
from rsqldb.sql.binder.exprs.aggregates import (
    BoundCall,
    is_aggregate,
    sort_value,
    with_sorts,
    written_call,
)
from rsqldb.sql.binder.exprs.derived_aggregates import aggregate_value
from rsqldb.sql.binder.exprs.expressions import ExpressionBinder
from rsqldb.sql.binder.exprs.plain import ROW_BY_ROW
from rsqldb.sql.binder.exprs.windows import LONGEST_WINDOW_US, as_time
from rsqldb.sql.binder.scope import Relation, Scope, ScopeColumn
from rsqldb.sql.functions import call, can_fail, is_volatile
from rsqldb.sql.ir.expressions import TRUE, Column, Expression, Literal, all_of, columns_of, substitute
from rsqldb.sql.plan.graph import compute, new_column
from rsqldb.sql.plan.nodes import (
    Columns,
    MatchRecognize,
    MatchTerm,
    MaterializeNonDeterministic,
    Node,
    Over,
    OverCall,
    PatternVariable,
    Project,
    Sort,
)
from rsqldb.sql.plan.properties.changes import arrival
from rsqldb.sql.plan.properties.lineage import is_event_time, is_processing_time
from rsqldb_engine.operators.patterns.pattern import Pattern

_NEIGHBOURS = {"prev": "lag", "next": "lead"}
_ENDS = ("first", "last")
_OF_THE_MATCH = (*_ENDS, "classifier", "match_number", "match_rowtime", "match_proctime")


def bind_match_recognize(clause: exp.Expr, table: Relation, context: QueryContext) -> Relation:
    plain = ExpressionBinder(context, Scope(table.fields), ROW_BY_ROW)
    keys = clause.args["partition_by"]
    sorts = clause.args["order"].expressions
    node = table.node
    if not arrival(node) and any(each.name.lower() in _NEIGHBOURS for each in clause.find_all(exp.Anonymous)):
        # The window functions and the pattern must agree on the order of ties.
        node = MaterializeNonDeterministic(node, new_column(types.BIGINT, "arrival"))
    node, partition = compute(node, map(plain.value, keys), "partition")
    order = [sort_value(sort, plain.value(sort.this)) for sort in sorts]
    within_us = _within_us(clause.args["pattern"], plain) if clause.args.get("pattern") else None
    with context.at(sorts[0]):
        first = order[0].value
        if within_us and order[0].descending:
            raise SqlError("with WITHIN, the rows must be ordered by ascending time")
        if within_us or (isinstance(first, Column) and is_event_time(node, first)):
            order[0] = replace(order[0], value=as_time(first, plain.zone))
    node, planned_order = with_sorts(node, tuple(order))
    terms = _Terms(node, tuple(dict.fromkeys(partition)), planned_order, clause, plain)
    variables = _variables(clause, terms)
    outputs = _outputs(clause, table, partition, terms)
    matched = MatchRecognize(
        terms.planned(),
        terms.partition,
        planned_order,
        clause.meta["pattern"],
        variables,
        tuple(terms.known.values()),
        tuple(term.output for term in terms.known.values()),
        clause.meta["skip"],
        _skip_variable(clause, terms),
        within_us,
        clause.meta["all_rows"],
    )
    fields = tuple(ScopeColumn(name, new_column(value.type, name)) for name, value in outputs)
    values = tuple((field.column, value) for field, (_, value) in zip(fields, outputs, strict=True))
    return Relation(Project(matched, values), fields)


def _within_us(node: exp.Expr, binder: ExpressionBinder) -> int:
    length = binder.constant(node, "the interval of WITHIN")
    if not (length.type.kind == TypeKind.INTERVAL and 0 < int(length.value or 0) <= LONGEST_WINDOW_US):
        reason = "WITHIN takes an interval of days or shorter units, above zero and at most 100 years"
        raise binder.context.error(reason, node)
    return int(length.value or 0)


def _variables(clause: exp.Expr, terms: "_Terms") -> tuple[PatternVariable, ...]:
    conditions: dict[int, Expression] = {}
    for definition in clause.args["define"]:
        with terms.plain.context.at(definition):
            if (variable := terms.variable(definition.alias)) in conditions:
                raise SqlError(f"{definition.alias} is defined twice")
            conditions[variable] = _MatchBinder(terms, variable).condition(definition.this)
            if is_volatile(conditions[variable]):
                raise SqlError("DEFINE cannot use the clock or random values; compute them as columns of its table")
    return tuple(PatternVariable(name, conditions.get(place, TRUE)) for place, name in enumerate(terms.variables))


def _outputs(clause: exp.Expr, table: Relation, partition: Columns, terms: "_Terms") -> list[tuple[str, Expression]]:
    """The keys and the measures; for all rows, the order's columns before the measures, and all others after."""
    names = {field.column: field.name for field in reversed(table.fields)}
    before = list(partition)
    if clause.meta["all_rows"]:
        written = (terms.plain.value(sort.this) for sort in clause.args["order"].expressions)
        before += [column for column in written if isinstance(column, Column)]
    after = [column for column in table.columns if column not in before] if clause.meta["all_rows"] else []
    measures = [(measure.alias, _MatchBinder(terms, None).value(measure.this)) for measure in clause.args["measures"]]
    leading, trailing = (
        [
            (names.get(column, f"EXPR${place}"), terms.navigation("last", None, column))
            for place, column in enumerate(part)
        ]
        for part in (dict.fromkeys(before), after)
    )
    for place, measure in enumerate(clause.args["measures"]):
        if match_name(measure.alias, [name for name, _ in (*leading, *measures[:place], *trailing)]):
            raise terms.plain.context.error(f"the result has a column {measure.alias} already", measure.args["alias"])
    if not (leading or measures or trailing):
        raise SqlError("MATCH_RECOGNIZE gives no columns; add MEASURES")
    return [*leading, *measures, *trailing]


def _skip_variable(clause: exp.Expr, terms: "_Terms") -> int:
    if not (target := clause.args.get("after")):
        return 0
    with terms.plain.context.at(target):
        variable = terms.variable(target.name)
        head: Pattern = clause.meta["pattern"]
        while head.kind == "sequence" or (head.kind == "repetition" and head.least):
            head = head.parts[0]
        if clause.meta["skip"] == "to first" and head == Pattern("variable", variable=variable):
            raise SqlError(f"{target.name} is a match's first row, so a skip to it would find the same match for ever")
    return variable


class _Terms:
    """Collects the terms of one clause, and plans the input that they need."""

    def __init__(
        self, node: Node, partition: Columns, order: tuple[Sort, ...], clause: exp.Expr, plain: ExpressionBinder
    ) -> None:
        self.partition = partition
        self.order = order
        self.variables: Sequence[str] = clause.meta["variables"]
        self.definitions: Sequence[exp.Expr] = clause.args["define"]
        self.plain = plain
        self.known: dict[object, MatchTerm] = {}
        self._node = node
        self._over: Over | None = None
        self._arguments: dict[Expression, Column] = {}
        self._neighbours: dict[tuple[str, Expression, int], Column] = {}

    def planned(self) -> Node:
        return self._node

    def variable(self, name: str) -> int:
        if (found := match_name(name, self.variables)) is None:
            raise SqlError(f"the pattern has no variable {name}{near_miss(name, self.variables)}")
        return self.variables.index(found)

    def navigation(
        self, kind: str, variable: int | None, value: Expression, offset: int = 0, *, final: bool = False
    ) -> Column:
        key = kind, variable, value, offset, final
        if key not in self.known:
            argument = self._column(value)
            label = argument.label if variable is None else f"{self.variables[variable]}.{argument.label}"
            if kind == "first" or offset:
                label = f"{kind.upper()}({label}{f', {offset}' * bool(offset)})"
            output = new_column(value.type, label)
            self.known[key] = MatchTerm(
                "first" if kind == "first" else "last", output, variable, argument, offset, final
            )
        return self.known[key].output

    def aggregate(self, variable: int | None, bound: BoundCall, *, final: bool) -> Column:
        if (key := (variable, bound, final)) not in self.known:
            output = new_column(bound.type, bound.function)
            bound = replace(
                bound,
                argument=bound.argument and self._guarded(variable, bound.argument),
                filter=bound.filter and self._guarded(variable, bound.filter),
                order=tuple(replace(sort, value=self._guarded(variable, sort.value)) for sort in bound.order),
            )
            self._node, planned = bound.planned(self._node, output, self._arguments)
            self.known[key] = MatchTerm("aggregate", output, variable, final=final, aggregate=planned)
        return self.known[key].output

    def classifier(self) -> Column:
        return self.known.setdefault(
            "classifier", MatchTerm("classifier", new_column(types.STRING, "classifier"))
        ).output

    def time(self) -> Column:
        column = self.order[0].column
        return self.navigation("last", None, column if column.type.is_timestamp else as_time(column, self.plain.zone))

    def is_on_processing_time(self) -> bool:
        return is_processing_time(self._node, self.order[0].column)

    def neighbour(self, function: str, value: Expression, offset: int) -> Expression:
        return _of_another_row(value, lambda part: self._neighbour(function, part, offset)) if offset else value

    def _guarded(self, variable: int | None, value: Expression) -> Expression:
        """An aggregate's argument is computed before the search. It must not fail for rows of other variables."""
        if variable is None or not can_fail(value):
            return value
        conditions = (each.this.unnest() for each in self.definitions if self.variable(each.alias) == variable)
        parts = [part for each in conditions for part in (each.flatten() if isinstance(each, exp.And) else [each])]
        guards = [guard for part in parts if (guard := _RowBinder(self).own_condition(part, variable))]
        return call("case", call("try", all_of(guards)), value, Literal(None, value.type)) if guards else value

    def _neighbour(self, function: str, value: Expression, offset: int) -> Column:
        if (key := (function, value, offset)) not in self._neighbours:
            argument = self._column(value)
            self._neighbours[key] = new_column(value.type, f"{function}({argument.label})")
            added = OverCall(function, self._neighbours[key], argument, skip_nulls=False, offset=offset)
            top = self._node
            if isinstance(top, Over) and top is self._over and argument in top.input.columns:
                self._node = self._over = replace(top, calls=(*top.calls, added))
            else:
                self._node = self._over = Over(top, self.partition, self.order, (added,))
        return self._neighbours[key]

    def _column(self, value: Expression) -> Column:
        if value not in self._arguments:
            self._node, (self._arguments[value],) = compute(self._node, [value])
        return self._arguments[value]


class _RowBinder(ExpressionBinder):
    """Binds the argument of a navigation or an aggregate, which is a value of one row. It notes that row's variable."""

    def __init__(self, terms: _Terms) -> None:
        super().__init__(terms.plain.context, terms.plain.scope, ROW_BY_ROW)
        self._terms = terms
        self._named: set[int | None] = set()

    @property
    def variable(self) -> int | None:
        if len(self._named) > 1:
            raise SqlError("the columns within FIRST, LAST, PREV, NEXT or an aggregate must be of one pattern variable")
        return next(iter(self._named), None)

    def column(self, node: exp.Column) -> Expression:
        first, *rest = parts = [part.name for part in node.parts]
        if not rest or (name := match_name(first, self._terms.variables)) is None:
            if rest and not self.scope.find(parts) and not self.scope.of_table(first):
                self._terms.variable(first)
            self._named.add(None)
            return super().column(node)
        self._named.add(self._terms.variable(name))
        if (found := self.scope.find(rest)) is None:
            raise self.scope.unknown(rest)
        value: Expression = found[0]
        for field in found[1]:
            value = self.field(value, field, node)
        return value

    def own_condition(self, node: exp.Expr, variable: int) -> Expression | None:
        """A part of the variable's definition, if it depends on the tested row alone."""
        for part in node.walk():
            is_of_match = isinstance(part, exp.Anonymous) and part.name.lower() in _OF_THE_MATCH
            if is_of_match or is_aggregate(part, self.context.job):
                return None
        condition = self.condition(node)
        return condition if self._named <= {None, variable} else None

    def note_variable(self, name: str) -> None:
        self._named.add(self._terms.variable(name))

    def relational(self, node: exp.Expr) -> Expression | None:
        name = node.name.lower() if isinstance(node, exp.Anonymous) else None
        if name in _ENDS:
            raise SqlError(f"{name.upper()} cannot be used within FIRST, LAST or an aggregate")
        if name not in _NEIGHBOURS:
            return super().relational(node)
        offset = _offset(node, 1, self)
        return self._terms.neighbour(_NEIGHBOURS[name], self.value(node.expressions[0]), offset)


class _MatchBinder(ExpressionBinder):
    """Binds a measure, or the condition of the variable `defined`."""

    def __init__(self, terms: _Terms, defined: int | None) -> None:
        super().__init__(terms.plain.context, terms.plain.scope, ROW_BY_ROW)
        self._terms = terms
        self._defined = defined

    def column(self, node: exp.Column) -> Expression:
        row = _RowBinder(self._terms)
        return self._navigation("last", row.column(node), row, 0, final=False)

    def relational(self, node: exp.Expr) -> Expression | None:
        final = bool(node.meta.get("final"))
        if final and self._defined is not None:
            raise SqlError("DEFINE sees only the rows so far, so it takes no FINAL")
        if is_aggregate(node, self.context.job):
            return self._aggregate(node, final)
        name = node.name.lower() if isinstance(node, exp.Anonymous) else ""
        if name in _ENDS or name in _NEIGHBOURS:
            return self._navigated(node, final)
        if name == "match_number":
            raise SqlError("MATCH_NUMBER is not supported; the time of a match's first row tells matches apart")
        if name not in ("classifier", "match_rowtime", "match_proctime"):
            return super().relational(node)
        if len(node.expressions) > (name == "match_rowtime"):
            raise SqlError(f"{name.upper()} takes no argument")
        if name == "match_proctime" and not self._terms.is_on_processing_time():
            return self.bind(exp.Anonymous(this="PROCTIME", expressions=[]))
        return self._terms.classifier() if name == "classifier" else self._terms.time()

    def _navigated(self, node: exp.Expr, final: bool) -> Expression:
        row = _RowBinder(self._terms)
        if node.name.lower() in _ENDS:
            offset = _offset(node, 0, self)
            return self._navigation(node.name.lower(), row.value(node.expressions[0]), row, offset, final=final)
        distance, inner = _offset(node, 1, self), node.expressions[0]
        if not (isinstance(inner, exp.Anonymous) and inner.name.lower() in _ENDS):
            return self._navigation("last", row.value(node), row, 0, final=final)
        offset = _offset(inner, 0, self)
        value = self._terms.neighbour(_NEIGHBOURS[node.name.lower()], row.value(inner.expressions[0]), distance)
        return self._navigation(inner.name.lower(), value, row, offset, final=bool(inner.meta.get("final")))

    def _navigation(self, kind: str, value: Expression, row: _RowBinder, offset: int, *, final: bool) -> Expression:
        is_current = row.variable == self._defined and (kind, offset) == ("last", 0)
        variable = None if is_current else row.variable
        return _of_another_row(value, lambda part: self._terms.navigation(kind, variable, part, offset, final=final))

    def _aggregate(self, node: exp.Expr, final: bool) -> Expression:
        row, written = _RowBinder(self._terms), written_call(node)
        assert written is not None
        if written.order:
            raise SqlError("an aggregate takes a match's rows in their order, so it takes no ORDER BY")
        match written.arguments:
            case [exp.Column(this=exp.Star()) as star]:
                row.note_variable(star.table)
                written.arguments = [star.this]
        return aggregate_value(written, row, lambda bound: self._terms.aggregate(row.variable, bound, final=final))


def _of_another_row(value: Expression, fetch: Callable[[Expression], Column]) -> Expression:
    """The value in the row that `fetch` reads, or NULL. If it can fail, it is computed for that row alone."""
    if not can_fail(value) or is_volatile(value):
        return fetch(value)
    has_row = fetch(TRUE)
    fetched = {column: fetch(column) for column in sorted(columns_of(value), key=lambda column: column.id)}
    return call("case", has_row, substitute(value, fetched), Literal(None, value.type))


def _offset(node: exp.Expr, default: int, binder: ExpressionBinder) -> int:
    if len(node.expressions) not in (1, 2):
        raise SqlError(f"{node.name.upper()} takes a value, and perhaps an offset")
    return binder.whole_number(node.expressions[1], "the offset") if node.expressions[1:] else default
