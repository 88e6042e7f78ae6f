"""The `print` connector: a sink that prints each change."""

from collections.abc import Mapping

from rsqldb.connectors.common.format_options import encode_options, physical_columns
from rsqldb.connectors.spi import Connector, ConnectorContext, OptionParser, Sink, SinkSpec, Table
from rsqldb_engine.connectors import console


class PrintConnector(Connector):
    writable = True
    updates = "any"

    def options(self, table: Table) -> Mapping[str, OptionParser]:
        return dict.fromkeys(console.OPTIONS, str)

    def validate(self, table: Table) -> None:
        console.PrintSink(encode_options(SinkSpec(table, physical_columns(table), False, None, "UTC")))

    def check_access(self, table: Table, context: ConnectorContext) -> None:
        """It reaches only this process's output."""

    def sink(self, table: Table, write: SinkSpec, context: ConnectorContext) -> Sink:
        return console.PrintSink(encode_options(write))
