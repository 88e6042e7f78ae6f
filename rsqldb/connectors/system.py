"""The connector of the `sys.` tables, which describe the database itself."""

import polars as pl

from rsqldb.catalog import system
from rsqldb.connectors.spi import Connector, ConnectorContext, ScanSpec, Source, Table
from rsqldb.results.stream import frame_of
from rsqldb_engine.connectors.rows import RowsSource
from rsqldb_engine.runtime.rejects.sources import OpenRejectsSource, RejectHistorySource


class SystemConnector(Connector):
    readable = True

    def is_bounded(self, table: Table) -> bool:
        return table.name != system.REJECTS.name

    def check_access(self, table: Table, context: ConnectorContext) -> None:
        """It reaches only this database."""

    def source(self, scan: ScanSpec, context: ConnectorContext) -> Source:
        names = {name: column.name for name, column in scan.columns.items()}
        if scan.table.name == system.REJECTS.name:
            return OpenRejectsSource(context.rejects, {**names, scan.deleted: "withdrawn"} if scan.deleted else names)
        if scan.table.name == system.REJECT_HISTORY.name:
            return RejectHistorySource(context.rejects, names)
        rows = frame_of(system.columns_of(scan.table), context.system_rows(scan.table))
        columns = [rows[old].alias(new) for new, old in names.items()]
        return RowsSource(pl.DataFrame(columns or None, height=rows.height), scan.table.name)
