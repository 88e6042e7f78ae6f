"""The tables and views that a session sees."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from rsqldb.catalog import postgres_tables, system
from rsqldb.common.errors import SourceLocation, SqlError, SqlText, near_miss
from rsqldb.common.serde import stored
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.relations import StoredTime, Table, TableColumn, View, Watermark, without_precisions
from rsqldb.sql.parser.lexer import fingerprint
from rsqldb_engine.formats.registry import uses_precision

Relation = Table | View
InferColumns = Callable[[Table, SourceLocation], Table]
"""Gives a table that has only options the columns of its input."""


@stored("Index")
@dataclass(frozen=True)
class Index:
    name: str
    columns: tuple[str, ...]


@stored("Entry")
@dataclass(frozen=True)
class CatalogEntry:
    """One table or view of the catalog."""

    relation: Relation
    needs: frozenset[str] = frozenset()
    """The tables and views that a view reads."""
    created_as: Table | None = None
    """For a table that was altered, what CREATE said, so that the script can be run again."""
    query: SqlText | None = None
    """The query of a materialized view."""
    indexes: tuple[Index, ...] = ()

    def with_indexes_of(self, old: "CatalogEntry | None") -> "CatalogEntry":
        """A table that is changed or replaced keeps the indexes whose columns it still has."""
        if old is None or not old.indexes or old.relation is self.relation or not isinstance(self.relation, Table):
            return self
        names = {column.name for column in self.relation.columns}
        return replace(self, indexes=tuple(index for index in old.indexes if names.issuperset(index.columns)))


STORED_CLASSES = (
    CatalogEntry,
    Index,
    StoredTime,
    Table,
    TableColumn,
    Watermark,
    View,
    SqlType,
    TypeKind,
    SqlText,
    SourceLocation,
)


class Catalog:
    """A session's working copy of the catalog, in which a script is checked.

    A temporary entry hides a persistent one.
    """

    def __init__(
        self,
        lasting: Mapping[str, CatalogEntry],
        temporary: Mapping[str, CatalogEntry],
        infer: InferColumns | None = None,
    ) -> None:
        self._infer = infer
        self._file_tables: dict[object, Table] = {}
        self.lasting = dict(lasting)
        self.temporary = dict(temporary)

    def entries(self) -> dict[str, CatalogEntry]:
        return self.lasting | self.temporary

    def find(self, name: str) -> Relation | None:
        key = name.casefold()
        entry = self.temporary.get(key) or self.lasting.get(key)
        return entry.relation if entry else system.TABLES.get(key) or postgres_tables.TABLES.get(key)

    def file_table(self, path: str, options: Mapping[str, str], place: SourceLocation) -> Table:
        assert self._infer is not None
        if (key := (path, frozenset(options.items()))) not in self._file_tables:
            given = [*options.items(), ("connector", "filesystem"), ("path", path)]
            pairs = [(SqlText(name, place), SqlText(value, place)) for name, value in given]
            self._file_tables[key] = self._infer(table_options.configured(Table(path, ()), pairs, place), place)
        return self._file_tables[key]

    def names(self) -> Iterable[str]:
        return [*(entry.relation.name for entry in self.entries().values()), *system.TABLES]

    def relation(self, name: SqlText) -> Relation:
        if found := self.find(name.text):
            return found
        raise SqlError(f"there is no table or view {name.text}{near_miss(name.text, self.names())}", name.start)

    def table(self, name: SqlText) -> Table:
        found = self.relation(name)
        if isinstance(found, View):
            raise SqlError(f"{found.name} is a view, not a table", name.start)
        return found

    def views_over(self, name: str) -> list[str]:
        return [entry.relation.name for entry in self.entries().values() if name.casefold() in entry.needs]


def kind_of(relation: Relation) -> str:
    return "view" if isinstance(relation, View) else "table" if relation.view_key is None else "materialized view"


def detached(relation: Relation) -> Relation:
    """Without the script that it was cut from, which may be long and hold secrets."""
    return _retold(relation, compare=False)


def same_definition(one: Relation, other: Relation) -> bool:
    if isinstance(one, Table) and isinstance(other, Table) and not (_has_precisions(one) and _has_precisions(other)):
        one, other = without_precisions(one), without_precisions(other)
    return _retold(one, compare=True) == _retold(other, compare=True)


def _has_precisions(table: Table) -> bool:
    """Whether its times have precisions that matter. A table that 0.1.0 stored has none."""
    return uses_precision(table.options) and any(column.precision is not None for column in table.columns)


def _retold(relation: Relation, compare: bool) -> Relation:
    def own(sql: SqlText) -> SqlText:
        return SqlText.of(fingerprint(sql.text) if compare else sql.text, f"{kind_of(relation)} {relation.name}")

    if isinstance(relation, View):
        return replace(relation, query=own(relation.query))
    columns = tuple(replace(column, computed=column.computed and own(column.computed)) for column in relation.columns)
    watermark = relation.watermark and replace(relation.watermark, expression=own(relation.watermark.expression))
    return replace(relation, columns=columns, watermark=watermark, storage=None if compare else relation.storage)
