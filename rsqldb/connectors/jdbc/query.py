"""The query behind a scan of a `jdbc` table, and the decoding of its rows."""

from collections.abc import Generator, Sequence

from rsqldb.connectors.databases import text_rows
from rsqldb.connectors.databases.client import Comparison, DatabaseClient, connect
from rsqldb.connectors.databases.schema import RemoteColumn, RemoteTable
from rsqldb.connectors.jdbc import pushdown
from rsqldb.connectors.jdbc.target import target_of
from rsqldb.connectors.spi import ConnectorContext, RemoteDownError, ScanSpec
from rsqldb_engine.formats.protocols import Decoded, Field
from rsqldb_storage.common.values import Values


class ScanQuery:
    """It connects at first use, and again after an outage."""

    def __init__(self, scan: ScanSpec, context: ConnectorContext) -> None:
        self._scan, self._context = scan, context
        self._client: DatabaseClient | None = None
        self._remote: RemoteTable | None = None
        self.was_reached = False

    def table(self) -> RemoteTable:
        if self._remote is None:
            target = target_of(self._scan.table, self._context)
            try:
                self._client = self._client or connect(target.address)
                self._remote = self._client.require_table(target.schema, target.name)
            except RemoteDownError:
                self.close()
                raise
            self.was_reached = True
        return self._remote

    def columns(self) -> tuple[RemoteColumn, ...]:
        return self.table().columns_named(column.name for column in self._scan.columns.values())

    def rows(self, where: Sequence[Comparison] = ()) -> Generator[Values]:
        remote, columns = self.table(), self.columns()
        assert self._client is not None
        try:
            yield from self._client.select(remote, columns, [*where, *pushdown.comparisons(self._scan, remote)])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
        self._client = self._remote = None


def decode(scan: ScanSpec, columns: Sequence[RemoteColumn], rows: Values) -> Decoded:
    fields = [Field(column.name, name, column.type.dtype) for name, column in scan.columns.items() if column.type]
    wanted = [(field, place, columns[place].type) for place, field in enumerate(fields)]
    return text_rows.decode(text_rows.Cells(rows, len(columns) or 1), wanted, scan.zone).decoded()
