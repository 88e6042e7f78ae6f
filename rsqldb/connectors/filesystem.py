"""The `filesystem` connector: a file, a folder or a glob."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from rsqldb.connectors.common.format_options import (
    decode_options,
    encode_options,
    full_scan,
    metadata_columns,
    physical_columns,
)
from rsqldb.connectors.spi import Connector, ConnectorContext, OptionParser, ScanSpec, Sink, SinkSpec, Source, Table
from rsqldb_engine.connectors import files


class FilesystemConnector(Connector):
    readable = writable = has_format = True
    metadata = ("shard", "offset")
    required_options = MappingProxyType({"path": "a file, a folder or a glob"})

    def options(self, table: Table) -> Mapping[str, OptionParser]:
        return dict.fromkeys(files.OPTIONS, str)

    def is_bounded(self, table: Table) -> bool:
        return "source.monitor-interval" not in table.options

    def location(self, table: Table) -> str:
        return table.options["path"]

    def validate(self, table: Table) -> None:
        files.FileSource(decode_options(full_scan(table)))

    def check_access(self, table: Table, context: ConnectorContext) -> None:
        context.files.resolved(table)

    def source(self, scan: ScanSpec, context: ConnectorContext) -> Source:
        access = context.files
        options = decode_options(replace(scan, table=access.resolved(scan.table)))
        options = replace(options, declared_types=tuple(each.dtype for each in physical_columns(scan.table).values()))
        return files.FileSource(options, metadata_columns(scan), access.folder if access.confined else None)

    def sink(self, table: Table, write: SinkSpec, context: ConnectorContext) -> Sink:
        return files.FileSink(encode_options(replace(write, table=context.files.resolved(table))))
