"""Binds subqueries in expressions: scalar ones, EXISTS, IN, ANY and ALL."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sqlglot import exp

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.sql.binder.clauses.decorrelate import has_one_row, join_one_row, join_subquery
from rsqldb.sql.binder.exprs.aggregates import BoundCall
from rsqldb.sql.binder.exprs.expressions import ExpressionBinder
from rsqldb.sql.binder.exprs.scalars import COMPARISONS
from rsqldb.sql.binder.scope import Relation
from rsqldb.sql.functions import call
from rsqldb.sql.ir.expressions import FALSE, TRUE, Column, Expression, Literal, all_of, columns_of, conjuncts
from rsqldb.sql.plan.graph import compute, extend, new_column, where
from rsqldb.sql.plan.nodes import Aggregate, Node
from rsqldb.sql.plan.properties.lineage import free_columns

OPPOSITES = {"=": "<>", "<>": "=", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
UNKNOWN = Literal(None, types.BOOLEAN)


class Subqueries:
    """Collects the subqueries of a clause's expressions, and plans a join for each."""

    def __init__(self) -> None:
        self._joins: list[tuple[set[Column], Callable[[Node], Node]]] = []
        """What each reads of the query that it stands in, and how it is joined to that."""
        self.results: set[Column] = set()

    def planned(self, node: Node) -> Node:
        """Join the subqueries that were collected since the last call."""
        for _, join in self._joins:
            node = join(node)
        self._joins.clear()
        return node

    def planned_on_sides(self, left: Node, right: Node) -> tuple[Node, Node]:
        """For the ON of an outer join, which cannot be tested after the join: each goes to the side that it reads."""
        for read, join in self._joins:
            if read.isdisjoint(right.columns):
                left = join(left)
            elif read.isdisjoint(left.columns):
                right = join(right)
            else:
                raise SqlError("a subquery in the ON of an outer, semi or anti join may read only one of its sides")
        self._joins.clear()
        return left, right

    def collect(self, node: exp.Expr, binder: ExpressionBinder) -> Expression | None:
        value = self._value(node, binder)
        self.results |= columns_of(value)
        return value

    def _value(self, node: exp.Expr, binder: ExpressionBinder) -> Expression | None:
        match node:
            case exp.Subquery():
                return self._scalar(node, binder)
            case exp.Exists():
                return self._exists(node, binder.context.query(node.this, binder.scope).node, binder)
            case exp.In() if query := node.args.get("query"):
                return self._any(node, "=", query, binder, only_truth=_only_truth_matters(node))
        if type(node) in COMPARISONS and isinstance(node.expression, exp.Any | exp.All):
            test, query = COMPARISONS[type(node)], node.expression.this
            if isinstance(node.expression, exp.Any):
                return self._any(node, test, query, binder, only_truth=_only_truth_matters(node))
            return call("not", self._any(node, OPPOSITES[test], query, binder, only_truth=False))
        return None

    def _later(
        self,
        node: exp.Expr,
        inner: Node,
        binder: ExpressionBinder,
        join: Callable[[Node], Node],
        condition: Expression = TRUE,
    ) -> None:
        def checked(outer: Node) -> Node:
            visible = {field.column for field in binder.scope.fields}
            with binder.context.at(node):
                if missing := free_columns(inner) & (visible - set(outer.columns)):
                    raise SqlError(f"this subquery reads {min(c.label for c in missing)}, which is not in the GROUP BY")
                return join(outer)

        self._joins.append((free_columns(inner) | columns_of(condition), checked))

    def _scalar(self, node: exp.Subquery, binder: ExpressionBinder) -> Column:
        relation = binder.context.query(node, binder.scope)
        if len(relation.fields) != 1:
            raise SqlError(f"a scalar subquery must give one column, and gives {len(relation.fields)}")
        inner, (value,) = relation.node, relation.columns
        result = new_column(value.type, value.label)
        checked: Expression = value
        if not has_one_row(inner):
            count, only = new_column(types.BIGINT, "rows"), new_column(value.type, value.label)
            picked = BoundCall("first_value" if value.type.members else "max", value.type, value)
            counted = BoundCall("count", types.BIGINT)
            calls = (counted.planned(inner, count, {})[1], picked.planned(inner, only, {})[1])
            inner, checked = Aggregate(inner, (), calls), call("single_row", count, only)
        self._later(node, inner, binder, lambda outer: extend(join_one_row(outer, inner), [(result, checked)]))
        return result

    def _exists(self, node: exp.Expr, inner: Node, binder: ExpressionBinder, condition: Expression = TRUE) -> Column:
        mark = new_column(types.BOOLEAN, "found")
        if condition == TRUE and not free_columns(inner):
            inner = Aggregate(*compute(inner, [TRUE], "row"), ())  # One row answers as well as all.
        self._later(
            node,
            inner,
            binder,
            lambda outer: replace(join_subquery(outer, inner, "mark", condition), mark=mark),
            condition,
        )
        return mark

    def _any(
        self, node: exp.Expr, test: str, query: exp.Expr, binder: ExpressionBinder, *, only_truth: bool
    ) -> Expression:
        relation = binder.context.query(query, binder.scope)
        values = _compared_values(node.this, relation, binder)
        if len(values) > 1 and test != "=":
            raise SqlError("several columns can be compared with a subquery by IN only")
        pairs = zip(values, relation.columns, strict=True)
        matches = all_of(call(test, value, column, zone=binder.zone) for value, column in pairs)
        found = self._exists(node, relation.node, binder, matches)
        if only_truth:
            return found
        if len(values) > 1:
            unknown: Expression = self._exists(node, relation.node, binder, call("is_null", matches))
        else:
            has_null = self._exists(node, where(relation.node, [call("is_null", relation.columns[0])]), binder)
            has_rows = self._exists(node, relation.node, binder)
            unknown = call("or", has_null, call("and", call("is_null", values[0]), has_rows))
        return call("case", found, TRUE, unknown, UNKNOWN, FALSE)


def _compared_values(node: exp.Expr, relation: Relation, binder: ExpressionBinder) -> Sequence[Expression]:
    parts = node.expressions if isinstance(node, exp.Tuple) else [node]
    if len(parts) != len(relation.fields):
        raise SqlError(f"the subquery gives {len(relation.fields)} columns, to be compared with {len(parts)}")
    return [binder.value(part) for part in parts]


def _only_truth_matters(node: exp.Expr) -> bool:
    """Whether the node stands where false and NULL come to the same."""
    parent = node.parent
    while isinstance(parent, exp.And | exp.Or | exp.Paren):
        parent = parent.parent
    return isinstance(parent, exp.Where | exp.Having | exp.Qualify | exp.Join)


def filtered(node: Node, condition: Expression, subqueries: Subqueries) -> Node:
    """The predicates that need no subquery come first, so that fewer rows ask."""
    parts = conjuncts(condition)
    plain = [part for part in parts if (columns_of(part) & subqueries.results) <= set(node.columns)]
    return where(subqueries.planned(where(node, plain)), (part for part in parts if part not in plain))
