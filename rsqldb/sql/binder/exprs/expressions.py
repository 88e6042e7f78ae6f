"""Binds scalar expressions within a query: its columns, aliases, aggregates, window functions and subqueries."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from sqlglot import exp

from rsqldb.common.errors import SqlError
from rsqldb.common.names import match_name
from rsqldb.common.types import BOOLEAN, TypeKind
from rsqldb.sql.binder.context import QueryContext
from rsqldb.sql.binder.exprs.python import python_call
from rsqldb.sql.binder.exprs.scalars import ScalarBinder
from rsqldb.sql.binder.scope import Scope
from rsqldb.sql.functions import cast, fold
from rsqldb.sql.ir.expressions import Expression, Literal

IS_AN_AGGREGATE = "is an aggregate: it belongs in SELECT or HAVING, and not in another"


class Collector(Protocol):
    """Collects the parts of expressions that need an operator of their own, and replaces each with a column."""

    def collect(self, node: exp.Expr, binder: "ExpressionBinder") -> Expression | None: ...


class ExpressionBinder(ScalarBinder):
    def __init__(
        self,
        context: QueryContext,
        scope: Scope,
        collectors: Sequence[Collector] = (),
        aliases: Mapping[str, exp.Expr] | None = None,
    ) -> None:
        super().__init__(context.text, context.job.zone, context.job.warn)
        self.context = context
        self.scope = scope
        self._collectors = collectors
        self._aliases = dict(aliases or {})

    def value(self, node: exp.Expr) -> Expression:
        """A whole expression, as the operator that computes it will see it."""
        return self.finished(self.bind(node), node)

    def finished(self, value: Expression, node: exp.Expr) -> Expression:
        return value

    def condition(self, node: exp.Expr) -> Expression:
        value = self.value(node)
        if value.type.kind not in (TypeKind.BOOLEAN, TypeKind.NULL):
            raise self.context.error(f"a condition must be true or false, and this one is {value.type}", node)
        return cast(value, BOOLEAN, self.zone)

    def constant(self, node: exp.Expr, what: str) -> Literal:
        value = fold(self.bind(node))
        if not isinstance(value, Literal) or value.value is None:
            raise self.context.error(f"{what} must be a constant", node)
        return value

    def whole_number(self, node: exp.Expr, what: str, least: int = 0) -> int:
        number = self.constant(node, what)
        if not (number.type.is_integer and isinstance(number.value, int) and number.value >= least):
            raise self.context.error(f"{what} must be a whole number, {least} or more", node)
        return number.value

    def value_or_text(self, node: exp.Expr) -> Expression:
        return self._compared(node)

    def relational(self, node: exp.Expr) -> Expression | None:
        for collector in self._collectors:
            if (value := collector.collect(node, self)) is not None:
                return value
        return None

    def function(self, node: exp.Anonymous, others: Iterable[str] = ()) -> Expression:
        job = self.context.job
        if (python := job.function(node.name)) is None:
            elsewhere = [name.upper() for one in self._collectors if isinstance(one, Forbidden) for name in one.names]
            return super().function(
                node, [*others, *sorted(elsewhere), *(job.functions.names() if job.functions else ())]
            )
        if python.kind == "aggregate":
            raise SqlError(f"{node.name.upper()} {IS_AN_AGGREGATE}")
        if python.kind == "table":
            raise SqlError(f"{node.name.upper()} gives rows, so it belongs in FROM: t, LATERAL TABLE({node.name}(...))")
        return python_call(python, list(map(self.bind, node.expressions)), self.zone)

    def names_column(self, node: exp.Column) -> bool:
        return bool(self.scope.find_outwards([node.name]) or match_name(node.name, self._aliases))

    def column(self, node: exp.Column) -> Expression:
        parts = [part.name for part in node.parts]
        found = self.scope.find(parts)
        if found is None and len(parts) == 1 and (alias := match_name(parts[0], self._aliases)):
            return self._aliased(alias)
        found = found or self.scope.find_outwards(parts)
        if found is None:
            raise self.scope.unknown(parts, self._aliases)
        value: Expression = found[0]
        for name in found[1]:
            value = self.field(value, name, node)
        return value

    def _aliased(self, alias: str) -> Expression:
        # An alias means nothing within its own definition.
        node = self._aliases.pop(alias)
        try:
            return self.bind(node)
        finally:
            self._aliases[alias] = node


class Forbidden:
    """Says why a kind of function cannot stand in a clause, where the plain binder would call it unknown."""

    def __init__(self, names: frozenset[str], reason: str) -> None:
        self.names = names
        self._reason = reason

    def collect(self, node: exp.Expr, binder: ExpressionBinder) -> None:
        is_named = isinstance(node, exp.Anonymous) and node.name.lower() in self.names
        if is_named and binder.context.job.function(node.name) is None:
            raise SqlError(f"{node.name.upper()} {self._reason}")
