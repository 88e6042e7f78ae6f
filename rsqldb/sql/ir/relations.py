"""Tables and views as they are declared: plain data, kept in the catalog and inside stored plans."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from rsqldb.common.errors import SourceLocation, SqlText
from rsqldb.common.serde import stored
from rsqldb.common.types import UNSTATED_SECOND_DIGITS, SqlType
from rsqldb.sql.ir.expressions import PythonFunction
from rsqldb_engine.formats.protocols import UNSTATED_PRECISION

FORMAT_METADATA = "value."


@stored("TableColumn")
@dataclass(frozen=True)
class TableColumn:
    name: str
    type: SqlType | None
    """None for a computed column, whose expression decides."""
    computed: SqlText | None = None
    metadata: str | None = None
    """One of key, tag, shard, offset, time, headers and topic; or `FORMAT_METADATA` and a key of the format's."""
    virtual: bool = False
    """A metadata column that is read and never written."""
    not_null: bool = False
    comment: str | None = None
    precision: int | None = None
    """The digits after the second that its times were declared with, as the engine's `Field` has them."""

    @property
    def declared_type(self) -> SqlType:
        """The type of a column that is not computed, with its precision."""
        assert self.type is not None
        return self.type.with_digits(UNSTATED_SECOND_DIGITS if self.precision == UNSTATED_PRECISION else self.precision)

    @property
    def format_metadata(self) -> str | None:
        """Its key, if the column is metadata of the table's format."""
        is_of_format = self.metadata and self.metadata.startswith(FORMAT_METADATA)
        return self.metadata.removeprefix(FORMAT_METADATA) if self.metadata and is_of_format else None


@stored("Watermark")
@dataclass(frozen=True)
class Watermark:
    column: str
    expression: SqlText


@stored("StoredTime")
@dataclass(frozen=True)
class StoredTime:
    """A time column of a materialized view or a CREATE TABLE AS, derived from its query."""

    column: str
    anchor: str
    """The column whose watermark it follows: itself, or another bound of the same window."""
    lag_us: int = 0
    """How far it trails that."""
    grain_us: int = 1
    is_window_bound: bool = False
    revisable: bool = False
    """Its windows have no WATERMARK, so a straggler may still change their rows."""


@stored("Table")
@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[TableColumn, ...]
    primary_key: tuple[str, ...] = ()
    """Spelled as the columns are."""
    watermark: Watermark | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    """Checked, and under their canonical keys."""
    changelog: bool = False
    """Its messages can retract rows even without a primary key, as those of `debezium-json` do."""
    comment: str | None = None
    view_key: tuple[str, ...] | None = None
    """Only for a materialized view: the columns, if any, that no two of its rows share, and that key its messages."""
    storage: str | None = None
    """Only for a table that is made of a query. It tells this table's rows from those of earlier ones of its name:
    for a materialized view it ends the topic's name, and otherwise it is the token of `table_start`."""
    time_columns: tuple[StoredTime, ...] = field(default=(), compare=False)


def without_precisions(table: Table) -> Table:
    return replace(table, columns=tuple(replace(column, precision=None) for column in table.columns))


@stored("View")
@dataclass(frozen=True)
class View:
    name: str
    column_names: tuple[str, ...]
    """Empty where the query names them."""
    query: SqlText
    comment: str | None = None


class Functions(Protocol):
    """What the planner asks about Python functions."""

    def find(self, name: str) -> PythonFunction | None:
        """By a name in any letter case."""

    def names(self) -> Iterable[str]: ...


class Relations(Protocol):
    """What the planner asks of a catalog."""

    def find(self, name: str) -> Table | View | None:
        """By a name in any letter case, such as `orders` or `sys.rejects`."""

    def file_table(self, path: str, options: Mapping[str, str], place: SourceLocation) -> Table:
        """The table that `FROM 'path'` reads, with its columns inferred."""

    def names(self) -> Iterable[str]: ...
