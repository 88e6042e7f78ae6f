"""Name resolution: the columns that a part of a query can see."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from rsqldb.common.errors import SqlError, near_miss
from rsqldb.sql.ir.expressions import Column
from rsqldb.sql.parser.unsupported import unsupported_value
from rsqldb.sql.plan.nodes import Node, Sort


@dataclass(frozen=True)
class ScopeColumn:
    name: str
    column: Column
    table: str | None = None
    only_qualified: bool = False
    """A side's own column of a join USING it."""


@dataclass(frozen=True)
class Relation:
    """A bound table or query. Its node may have more columns than it shows; the optimizer drops those."""

    node: Node
    fields: tuple[ScopeColumn, ...]
    order: tuple[Sort, ...] = ()

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(field.column for field in self.fields)

    def named(self, table: str | None, names: Sequence[str] = ()) -> "Relation":
        if len(names) > len(self.fields):
            raise SqlError(f"{table} has {len(self.fields)} columns, but {len(names)} are named")
        given = [*names, *(field.name for field in self.fields[len(names) :])]
        return replace(self, fields=tuple(map(ScopeColumn, given, self.columns, [table] * len(given))))

    def with_columns(self, node: Node, columns: Mapping[Column, Column]) -> "Relation":
        fields = tuple(replace(field, column=columns[field.column]) for field in self.fields)
        return Relation(node, fields, tuple(replace(sort, column=columns[sort.column]) for sort in self.order))


@dataclass(frozen=True)
class Scope:
    fields: tuple[ScopeColumn, ...] = ()
    outer: "Scope | None" = None
    """That of the query which this one is a subquery of."""

    def find(self, parts: Sequence[str]) -> tuple[Column, Sequence[str]] | None:
        """The column that a dotted name starts with, and the rest of the name, which picks from a ROW."""
        for split in reversed(range(len(parts))):
            table, name = ".".join(parts[:split]), parts[split]
            found = [field for field in self.of_table(table) if field.name.casefold() == name.casefold()]
            found = [field for field in found if field.name == name and len({f.table for f in found}) == 1] or found
            if len({field.column for field in found}) > 1:
                choices = " or ".join(dict.fromkeys(f"{field.table}.{field.name}" for field in found if field.table))
                raise SqlError(f"{name} is ambiguous" + (f"; write {choices}" if " or " in choices else ""))
            if found:
                return found[0].column, parts[split + 1 :]
        return None

    def find_outwards(self, parts: Sequence[str]) -> tuple[Column, Sequence[str]] | None:
        return self.find(parts) or (self.outer.find_outwards(parts) if self.outer else None)

    def of_table(self, table: str) -> list[ScopeColumn]:
        """What `table.*` means, or with no table, `*`."""
        if not table:
            return [field for field in self.fields if not field.only_qualified]
        return [field for field in self.fields if table.casefold() in _spellings(field.table)]

    def unknown(self, parts: Sequence[str], aliases: Iterable[str] = ()) -> SqlError:
        table, name = ".".join(parts[:-1]), parts[-1]
        if not table and (refusal := unsupported_value(name)):
            return refusal
        fields = self._all_fields()
        candidates = Scope(fields).of_table(table)
        if table and not candidates:
            return SqlError(f"unknown table {table}{near_miss(table, (f.table for f in fields if f.table))}")
        names = list(dict.fromkeys([*(field.name for field in candidates), *aliases]))
        listed = f"; there are {', '.join(names[:20])}{', ...' * (len(names) > 20)}" if names else ""
        return SqlError(f"unknown column {'.'.join(parts)}{near_miss(name, names) or listed}")

    def _all_fields(self) -> tuple[ScopeColumn, ...]:
        return self.fields + (self.outer._all_fields() if self.outer else ())


def _spellings(table: str | None) -> tuple[str, ...]:
    return (table.casefold(), table.casefold().rpartition(".")[2]) if table else ()
