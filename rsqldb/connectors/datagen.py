"""The `datagen` connector: a source of made-up rows."""

from collections.abc import Mapping

from rsqldb.connectors.common.format_options import decode_options, full_scan
from rsqldb.connectors.spi import Connector, ConnectorContext, OptionParser, ScanSpec, Source, Table
from rsqldb_engine.connectors.datagen import DatagenSource, option_names


class DatagenConnector(Connector):
    readable = rate_limited = True

    def options(self, table: Table) -> Mapping[str, OptionParser]:
        return dict.fromkeys(option_names([column.name for column in table.columns]), str)

    def is_bounded(self, table: Table) -> bool:
        return "number-of-rows" in table.options or "sequence" in map(str.lower, table.options.values())

    def validate(self, table: Table) -> None:
        DatagenSource(decode_options(full_scan(table)))

    def check_access(self, table: Table, context: ConnectorContext) -> None:
        """It reaches nothing."""

    def source(self, scan: ScanSpec, context: ConnectorContext) -> Source:
        return DatagenSource(decode_options(scan))
