"""The binder's state: what all queries of one job share, and the context of one query."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from sqlglot import exp

from rsqldb.common.errors import SourceLocation, SqlError, SqlText
from rsqldb.sql.binder.scope import Relation, Scope
from rsqldb.sql.ir.expressions import PythonFunction
from rsqldb.sql.ir.relations import Functions, Relations, StoredTime, Table, View
from rsqldb.sql.parser.scalar_parser import place_of
from rsqldb.sql.plan.graph import rename
from rsqldb.sql.plan.properties.changes import arrival, unique_keys

_CLAUSE_NAMES = {"from_": "FROM", "with_": "WITH", "locks": "FOR UPDATE", "laterals": "LATERAL VIEW", "sort": "SORT BY"}
_CLAUSE_NAMES |= {
    "cluster": "CLUSTER BY",
    "distribute": "DISTRIBUTE BY",
    "connect": "CONNECT BY",
    "sample": "TABLESAMPLE",
}
_CLAUSE_NAMES |= {"pivots": "PIVOT", "on": "ON", "by_name": "BY NAME", "limit_options": "PERCENT or WITH TIES"}


@dataclass
class BinderState:
    """What the binding of all of one job's queries shares."""

    relations: Relations
    zone: str
    bind_query: Callable[[exp.Expr, "QueryContext"], Relation]
    functions: Functions | None = None
    upserts_in: Callable[[Table], tuple[StoredTime, ...] | None] = field(default=lambda table: None)
    used_functions: dict[str, PythonFunction] = field(default_factory=dict)
    warnings: dict[str, None] = field(default_factory=dict)
    used: dict[str, Table | View] = field(default_factory=dict)
    _bound: dict[Hashable, Relation] = field(default_factory=dict)

    def warn(self, text: str, place: SourceLocation) -> None:
        self.warnings[f"{place}: {text}"] = None

    def function(self, name: str) -> PythonFunction | None:
        if found := self.functions.find(name) if self.functions else None:
            self.used_functions[name.casefold()] = found
        return found

    def aggregate(self, name: str) -> PythonFunction | None:
        found = self.function(name)
        return found if found and found.kind == "aggregate" else None

    def once(self, key: Hashable, bind: Callable[[], Relation]) -> Relation:
        """A table or view is computed once however often it is used. Each further use gets columns of its own."""
        if key not in self._bound:
            self._bound[key] = bind()
            return self._bound[key]
        first = self._bound[key]
        keys = {column for unique in unique_keys(first.node)[:1] for column in unique}
        kept = {*first.columns, *(sort.column for sort in first.order), *arrival(first.node), *keys}
        return first.with_columns(*rename(first.node, (column for column in first.node.columns if column in kept)))


@dataclass(frozen=True, eq=False)
class NamedQuery:
    """A query of a WITH clause."""

    node: exp.CTE
    context: "QueryContext"


@dataclass(frozen=True)
class QueryContext:
    """The context in which one query is bound."""

    job: BinderState
    text: SqlText
    emit_changes: bool = False
    named_queries: Mapping[str, NamedQuery] = field(default_factory=dict)
    outer: Scope | None = None
    looked_up: bool = False
    """Within the table of a processing-time temporal join, whose sources are read first."""
    views: tuple[str, ...] = ()
    """Those being expanded."""

    def query(self, node: exp.Expr, outer: Scope | None = None) -> Relation:
        return self.job.bind_query(node, replace(self, outer=outer or self.outer))

    def error(self, reason: str, node: exp.Expr) -> SqlError:
        return SqlError(reason, place_of(node, self.text))

    def warn(self, text: str, node: exp.Expr) -> None:
        self.job.warn(text, place_of(node, self.text))

    @contextmanager
    def at(self, node: exp.Expr) -> Iterator[None]:
        """Gives this location to errors that have none."""
        try:
            yield
        except SqlError as error:
            error.place = error.place or place_of(node, self.text)
            raise

    def allow_only(self, node: exp.Expr, *clauses: str) -> None:
        """sqlglot reads many dialects' clauses. None may be ignored."""
        for key, value in node.args.items():
            if value and key not in clauses:
                first = value[0] if isinstance(value, list) else value
                name = _CLAUSE_NAMES.get(key, key.strip("_").replace("_", " ").upper())
                raise self.error(f"{name} is not supported here", first if isinstance(first, exp.Expr) else node)
