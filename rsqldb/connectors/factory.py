"""Builds a plan's sources and sinks, each by its table's connector."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from rsqldb.common.errors import SourceLocation, SqlError
from rsqldb.common.settings import Settings
from rsqldb.connectors.common.brokers import Brokers
from rsqldb.connectors.common.services import ConnectorServices
from rsqldb.connectors.file_access import FileAccess
from rsqldb.connectors.spi import ConnectorContext, connector_of
from rsqldb.sql.connector_factory import ScanSpec, SinkSpec
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.expressions import PythonFunction
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.udf.catalog import FunctionCatalog
from rsqldb_engine.connectors.protocols import Sink, Source
from rsqldb_engine.connectors.rows import RowsSource
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.formats.protocols import FormatError
from rsqldb_engine.formats.registry import is_changelog
from rsqldb_engine.runtime.rejects.rejects import RejectsTopic
from rsqldb_engine.topology import DEFAULT_IDLE_TIMEOUT_US, EventTime
from rsqldb_storage.protocol import JobStore

_DUPLICATES = "table.exec.source.cdc-events-duplicate"

Snapshots = Mapping[frozenset[str], pl.DataFrame]
"""Rows that stand in for a scan's source, by the names of the scan's columns."""


@dataclass(frozen=True)
class TableConnectorFactory:
    store: JobStore
    settings: Settings
    rejects: Sequence[RejectsTopic]
    functions: FunctionCatalog
    system_rows: Callable[[Table], Sequence[Sequence[object]]]
    result: Sink | None
    """Where a SELECT's rows go."""
    files: FileAccess = field(default_factory=FileAccess)
    brokers: Brokers | None = None
    allowed_urls: Sequence[str] = ()
    services: ConnectorServices = field(default_factory=ConnectorServices)
    snapshots: Snapshots = field(default_factory=dict)

    @property
    def context(self) -> ConnectorContext:
        return ConnectorContext(
            self.store,
            self.files,
            self.brokers,
            self.rejects,
            self.system_rows,
            self.allowed_urls,
            self.settings,
            self.services,
        )

    def source(self, read: ScanSpec) -> Source:
        if (rows := self.snapshots.get(frozenset(read.columns))) is not None:
            return RowsSource(rows, read.table.name)
        if self.settings[_DUPLICATES] and is_changelog(read.table.options) and not read.table.primary_key:
            raise SqlError(f"with '{_DUPLICATES}', {read.table.name} needs a PRIMARY KEY to tell repeated events by")
        return connector_of(read.table).source(read, self.context)

    def event_time(self, table: Table, watermark: CompiledExpressions, time: CompiledExpressions) -> EventTime:
        idle_us = table_options.value_of(table, "watermark.idle-timeout", self.settings["watermark.idle-timeout"])
        return EventTime(
            watermark,
            time,
            idle_timeout_us=DEFAULT_IDLE_TIMEOUT_US if idle_us is None else idle_us or None,
            table_idles=idle_us is not None,
            quiet_close_us=table_options.value_of(table, "watermark.quiet-timeout"),
            max_ahead_us=table_options.value_of(table, "watermark.max-ahead"),
        )

    def sink(self, write: SinkSpec) -> Sink:
        if write.table is None:
            assert self.result is not None
            return self.result
        return connector_of(write.table).sink(write.table, write, self.context)

    def code(self, function: PythonFunction) -> object:
        return self.functions.code_of(function)


def check_table(table: Table, place: SourceLocation) -> None:
    try:
        connector_of(table).validate(table)
    except FormatError as error:
        raise SqlError(str(error), place) from None
    except SqlError as error:
        raise SqlError(error.reason, error.place or place) from None
