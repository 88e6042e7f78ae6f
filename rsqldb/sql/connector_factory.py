"""The interface through which lowering gets a plan's sources and sinks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import polars as pl

from rsqldb.common.serde import stored
from rsqldb.common.types import SqlType
from rsqldb.sql.ir.expressions import Expression, PythonFunction
from rsqldb.sql.ir.relations import Table, TableColumn
from rsqldb_engine.connectors.protocols import Sink, Source
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.topology import EventTime

stored("SortKey")(SortKey)


@dataclass(frozen=True)
class ScanSpec:
    """What a scan asks of its table's source."""

    table: Table
    columns: Mapping[str, TableColumn]
    """The physical and metadata columns to decode, each under the engine's name for it. There may be none."""
    deleted: str | None
    """For upserts and changelogs, the name of a BOOLEAN column that marks the rows which a message retracts."""
    zone: str
    keys: pl.DataFrame | None = None
    """Values of a materialized view's key. Other rows may be left out."""
    conditions: tuple[Expression, ...] = ()
    """What the query asks of each row. The source may leave out rows for which one does not hold."""
    lookup: bool = False
    """Only joins in processing time read it, and its connector `looks_up`. They ask a `LookupSource` for keys."""


@stored("Write")
@dataclass(frozen=True)
class SinkSpec:
    """What a plan asks of its sink."""

    table: Table | None
    """None for the result of a SELECT."""
    columns: Mapping[str, SqlType]
    """By the user's names. For a table: its physical and writable metadata columns, in its order and of its types."""
    updating: bool
    key: tuple[str, ...] | None
    """Columns that no two rows share at a time; for a table with a primary key, that key. Empty: at most one row."""
    zone: str
    order: tuple[SortKey, ...] = ()
    """How to sort a SELECT's final result. These columns reach the sink beside `columns`, and are not shown."""
    hidden_key: Mapping[str, SqlType] | None = None
    """Columns of `key` that reach the sink beside `columns`, and are written only into the message's key."""

    @property
    def is_keyed(self) -> bool:
        """Whether what it writes replaces or retracts rows of its table, rather than only adding to them."""
        return self.table is not None and bool(self.updating or self.table.primary_key or self.table.changelog)


class ConnectorFactory(Protocol):
    def source(self, read: ScanSpec) -> Source: ...

    def event_time(self, table: Table, watermark: CompiledExpressions, time: CompiledExpressions) -> EventTime:
        """Complete a table's event time from its `watermark.*` options."""

    def sink(self, write: SinkSpec) -> Sink: ...

    def code(self, function: PythonFunction) -> Any: ...
