"""Tables of an outside database, as its catalog describes them."""

from collections.abc import Iterable
from dataclasses import dataclass

from rsqldb.common import types
from rsqldb.common.errors import near_miss
from rsqldb.common.serde import stored
from rsqldb.common.types import MAX_DECIMAL_DIGITS, SqlType
from rsqldb_engine.core.errors import JobError


@stored("RemoteColumn")
@dataclass(frozen=True)
class RemoteColumn:
    name: str
    type: SqlType
    """Our type for it. A type that we lack is read as its text, a STRING."""
    native: str
    """The database's name for its type, with any length or precision."""
    base: str
    """The same without a length or precision. For a PostgreSQL domain, its base type."""
    charset: str | None = None
    """In MySQL, for text."""
    generated: bool = False


@stored("RemoteTable")
@dataclass(frozen=True)
class RemoteTable:
    schema: str
    """In MySQL, the database."""
    name: str
    columns: tuple[RemoteColumn, ...]
    key: tuple[str, ...] = ()
    """The primary key."""
    unique_keys: tuple[tuple[str, ...], ...] = ()
    """Those that an upsert can use, the primary key among them."""
    kind: str = "table"
    """Or `partitioned`, `view`, or `non-transactional`."""
    id: int = 0
    """In PostgreSQL, its OID."""
    column_versions: tuple[str, ...] = ()
    """For change capture from PostgreSQL, the transaction that last defined each of `columns`."""
    cascades_from: tuple[tuple[str, str], ...] = ()
    """For change capture from MySQL, the tables whose deletes change its rows with no trace in the log."""

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"

    def find(self, name: str) -> RemoteColumn | None:
        """By its exact name, or else in any letter case."""
        alike = [column for column in self.columns if column.name.casefold() == name.casefold()]
        return next((column for column in alike if column.name == name), alike[0] if alike else None)

    def columns_named(self, names: Iterable[str]) -> tuple[RemoteColumn, ...]:
        found = {name: self.find(name) for name in names}
        for name, column in found.items():
            if column is None:
                raise JobError(f"{self} has no column {name}{near_miss(name, [c.name for c in self.columns])}")
        return tuple(column for column in found.values() if column)


def decimal_type(precision: int, scale: int) -> SqlType:
    """A number with more digits than a DECIMAL holds stays text, so that none is lost."""
    digits, scale = max(precision - min(scale, 0), scale), max(scale, 0)
    return types.decimal(digits, scale) if digits <= MAX_DECIMAL_DIGITS else types.STRING
