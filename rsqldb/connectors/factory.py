"""The sources and sinks behind tables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import polars as pl

from rsqldb.catalog import system
from rsqldb.common import option_types as q
from rsqldb.common.errors import SourceLocation, SqlError
from rsqldb.common.settings import Settings
from rsqldb.common.types import SqlType
from rsqldb.connectors import key_fields
from rsqldb.connectors.brokers import Brokers
from rsqldb.connectors.file_access import FileAccess
from rsqldb.connectors.format_options import format_options
from rsqldb.results.stream import frame_of
from rsqldb.sql.connector_factory import ScanSpec, SinkSpec
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.broker_options import OFFSET_RESET
from rsqldb.sql.ir.expressions import PythonFunction
from rsqldb.sql.ir.relations import Table, TableColumn
from rsqldb.sql.udf.catalog import FunctionCatalog
from rsqldb_engine.connectors import topics
from rsqldb_engine.connectors.blackhole import BlackholeSink
from rsqldb_engine.connectors.console import PrintSink
from rsqldb_engine.connectors.datagen import DatagenSource
from rsqldb_engine.connectors.files import FileSink, FileSource
from rsqldb_engine.connectors.keyed import KeyedTopicSource
from rsqldb_engine.connectors.metadata import Metadata
from rsqldb_engine.connectors.protocols import Sink, Source
from rsqldb_engine.connectors.rows import RowsSource
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.formats.keys import KeyWriter
from rsqldb_engine.formats.protocols import DecodeOptions, EncodeOptions, Field, FormatError
from rsqldb_engine.formats.registry import decoder
from rsqldb_engine.runtime.output.rejects import RejectsTopic, rejects_source
from rsqldb_engine.topology import EventTime
from rsqldb_storage.store import Store


@dataclass(frozen=True)
class TableConnectorFactory:
    store: Store
    settings: Settings
    rejects: Sequence[RejectsTopic]
    functions: FunctionCatalog
    system_rows: Callable[[Table], Sequence[Sequence[object]]]
    result: Sink | None
    """Where a SELECT's rows go."""
    files: FileAccess = field(default_factory=FileAccess)
    brokers: Brokers | None = None

    def source(self, read: ScanSpec) -> Source:
        table = read.table
        metadata = {
            name: Metadata(column.metadata, column.type.dtype)
            for name, column in read.columns.items()
            if column.metadata and column.type
        }
        match table_options.connector_of(table):
            case table_options.SYSTEM:
                return self._system_source(read)
            case "filesystem":
                within = self.files.folder if self.files.confined else None
                return FileSource(_reading(replace(read, table=self.files.resolved(table))), metadata, within)
            case "datagen":
                return DatagenSource(_reading(read))
        if read.keys is not None and not table_options.filter_of(table):
            keys = [key for key in KeyWriter(read.keys.schema).write(read.keys).to_list() if key is not None]
            return KeyedTopicSource(self.store, str(table_options.topic_of(table)), decoder(_reading(read)), keys)
        return topics.TopicSource(
            *self._topic_of(table),
            key_fields.decoder(table, _reading(read)),
            metadata=metadata,
            start=_scan_place(table, "scan.startup", read.zone),
            end=_scan_place(table, "scan.bounded", read.zone),
            tags=table.options.get("tag"),
            topic_filter=table_options.filter_of(table),
            group=table.options.get("group"),
            is_outside=table_options.outside_topic_of(table) is not None,
        )

    def event_time(self, table: Table, watermark: CompiledExpressions, time: CompiledExpressions) -> EventTime:
        idle_us = table_options.value_of(table, "watermark.idle-timeout")
        return EventTime(
            watermark,
            time,
            idle_timeout_us=(self.settings["watermark.idle-timeout"] if idle_us is None else idle_us) or None,
            quiet_close_us=table_options.value_of(table, "watermark.quiet-timeout"),
            max_ahead_us=table_options.value_of(table, "watermark.max-ahead"),
        )

    def sink(self, write: SinkSpec) -> Sink:
        if (table := write.table) is None:
            assert self.result is not None
            return self.result
        match table_options.connector_of(table):
            case "blackhole":
                return BlackholeSink()
            case "print":
                return PrintSink(writing_of(write))
            case "filesystem":
                return FileSink(writing_of(replace(write, table=self.files.resolved(table))))
        metadata = {c.name: c.metadata for c in table.columns if c.metadata and c.name in write.columns}
        return topics.TopicSink(
            *self._topic_of(table),
            key_fields.encoder(table, writing_of(write)),
            metadata=metadata,
            tag=table_options.tag_of(table),
        )

    def code(self, function: PythonFunction) -> object:
        return self.functions.code_of(function)

    def _topic_of(self, table: Table) -> tuple[Store, str]:
        outside = self.brokers and self.brokers.store_of(table, self.files)
        return outside or self.store, str(table_options.outside_topic_of(table) or table_options.topic_of(table))

    def _system_source(self, read: ScanSpec) -> Source:
        names = {name: column.name for name, column in read.columns.items()}
        if read.table.name == system.REJECTS.name:
            return rejects_source(self.rejects, names, read.deleted)
        rows = frame_of(system.columns_of(read.table), self.system_rows(read.table))
        columns = [rows[old].alias(new) for new, old in names.items()]
        return RowsSource(pl.DataFrame(columns or None, height=rows.height), read.table.name)


def physical_columns(table: Table) -> dict[str, SqlType]:
    return {column.name: column.type for column in table.columns if column.type and not column.metadata}


def writing_of(write: SinkSpec) -> EncodeOptions:
    assert write.table is not None
    physical = physical_columns(write.table)
    columns = {name: type_.dtype for name, type_ in write.columns.items() if name in physical}
    return EncodeOptions(
        columns, format_options(write.table), write.zone, write.updating, write.table.view_key or write.key
    )


def check_table(table: Table, place: SourceLocation) -> None:
    """Connectors and formats check their own options as they are built, which touches nothing outside."""
    columns: Mapping[str, TableColumn] = {
        f"c{number}": column for number, column in enumerate(table.columns) if column.type and not column.metadata
    }
    builders: dict[str, Callable[[DecodeOptions], object]] = {
        "topic": partial(key_fields.decoder, table),
        "filesystem": FileSource,
        "datagen": DatagenSource,
    }
    try:
        reading = _reading(ScanSpec(table, columns, "deleted" if table.changelog or table.primary_key else None, "UTC"))
        if build := builders.get("topic" if table_options.has_messages(table) else table_options.connector_of(table)):
            build(reading)
        elif table_options.connector_of(table) == "print":
            PrintSink(EncodeOptions({each.name: each.dtype for each in reading.fields}, table.options))
    except FormatError as fault:
        raise SqlError(str(fault), place) from None


def _reading(read: ScanSpec) -> DecodeOptions:
    table = read.table
    fields = tuple(Field(c.name, name, c.type.dtype) for name, c in read.columns.items() if c.type and not c.metadata)
    names = tuple(physical_columns(table))
    return DecodeOptions(fields, names, format_options(table), read.zone, table.primary_key, read.deleted)


def _scan_place(table: Table, side: str, zone: str) -> topics.StartupMode | None:
    mode = table_options.value_of(table, f"{side}.mode")
    if mode == "offset":
        by_shard = table_options.value_of(table, f"{side}.specific-offsets")
        return topics.StartupMode("offset", by_shard or table_options.value_of(table, f"{side}.offset"))
    if mode == "timestamp":
        text = table.options.get(f"{side}.timestamp") or table.options[f"{side}.timestamp-millis"]
        return topics.StartupMode("time", q.instant_us(text.strip(), zone))
    if mode == "group-offsets":
        is_late = table_options.value_of(table, OFFSET_RESET) == "latest"
        return topics.StartupMode("group-or-latest" if is_late else "group")
    return topics.StartupMode(mode) if mode in ("earliest", "latest") else None
