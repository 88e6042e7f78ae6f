"""The connector of the `sys.` tables, which describe the database itself, and of registered data frames."""

from collections.abc import Mapping

import polars as pl

from rsqldb.catalog import frames, system
from rsqldb.connectors.spi import Connector, ConnectorContext, ScanSpec, Shard, Source, Table
from rsqldb.results.stream import frame_of
from rsqldb_engine.connectors.rows import RowsSource
from rsqldb_engine.core.errors import JobError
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
        if not frames.is_frame(scan.table):
            rows = frame_of(system.columns_of(scan.table), context.system_rows(scan.table))
        elif (registered := frames.rows_of(scan.table)) is None:
            return _LostFrame(pl.DataFrame(), scan.table.name)
        else:
            rows = registered
        columns = [rows.get_column(old).alias(new) for new, old in names.items()]
        return RowsSource(pl.DataFrame(columns or None, height=rows.height), scan.table.name)


class _LostFrame(RowsSource):
    """Stands for a frame of an earlier session, so that a job that read it can still be looked at and dropped."""

    def end_offsets(self) -> Mapping[Shard, int]:
        raise JobError(f"the frame {self.name} is no longer registered; register the same rows, or drop the job")
