"""Placeholders on workers for the sources and sinks that only the coordinator can reach, such as files and
callbacks.
"""

import polars as pl

from rsqldb_engine.connectors.protocols import Sink
from rsqldb_engine.connectors.rows import RowsSource


class RemoteSourceStub(RowsSource):
    def __init__(self, *, is_shared: bool = False) -> None:
        """EXPLAIN, which opens no table, also has it stand for a shared source."""
        super().__init__(pl.DataFrame(), "elsewhere")
        self.is_shared = is_shared


class RemoteSinkStub(Sink):
    def write(self, encoded: object, sequence: int) -> None:
        raise AssertionError("rows have reached a sink that another member writes")
