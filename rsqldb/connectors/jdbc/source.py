"""Reads an outside table once, with one statement, so that its rows are of one moment.

A durable job must get the same rows when it replays a step, whatever has become of the table. So it first copies them
to a topic of its own, the spool, which lasts as long as the job does. Any other job reads straight from the database.
"""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from rsqldb.common.metadata_table import pack, unpack
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.connectors.databases.schema import RemoteColumn
from rsqldb.connectors.jdbc.query import ScanQuery, decode
from rsqldb.connectors.spi import ConnectorContext, DecodedBatch, JobContext, RawBatch, ScanSpec, Shard, Source
from rsqldb.sql.functions.printer import show
from rsqldb_engine.connectors.job_context import source_topic
from rsqldb_engine.core.errors import DataLossError
from rsqldb_engine.formats.text.spans import readable
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.settings import MAX_MESSAGE_BYTES, TopicConfig

_UNKNOWN_END = 1 << 62
_COMPLETE = b"complete"
"""The key of the spool's last message, which says what query its rows came from."""


class JdbcSource(Source):
    """One shard. A position counts the rows before it."""

    unit = "rows"

    def __init__(self, scan: ScanSpec, context: ConnectorContext) -> None:
        self.name = scan.table.options["table-name"]
        self._scan, self._store = scan, context.store
        self._query = ScanQuery(scan, context)
        self._signature = (tuple(c.name for c in scan.columns.values()), tuple(map(show, scan.conditions)))
        self._job: JobContext | None = None
        self._spool: str | None = None
        self._spooled: tuple[object, Sequence[RemoteColumn], int] | None = None
        self._columns: Sequence[RemoteColumn] = ()
        self._blocks: Iterator[Values] = iter(())
        self._block = Values.from_list([])

    def attach(self, job: JobContext, rank: int) -> None:
        self._job = job
        self._spool = source_topic("rows", job.name, rank) if job.durable else None

    def start_offsets(self) -> Mapping[Shard, int]:
        return {0: 0}

    def end_offsets(self) -> Mapping[Shard, int]:
        if self._job is None:  # A listing or a diagnosis must not query the database.
            return {}
        if self._spool is not None:
            return {0: self._spooled_rows()}
        self._columns = self._job.retry(self._query.columns, lambda: False)
        self._blocks = self._query.rows()
        return {0: _UNKNOWN_END}

    def read(self, shard: Shard, start: int, until: int, max_rows: int, max_bytes: int) -> RawBatch | None:
        if self._spool is None:
            block = self._block if len(self._block) else next(self._blocks, self._block)
            count = min(len(block), max_rows)
            rows, self._block = block.slice(0, count), block.slice(count, len(block))
        else:
            rows = self._read_spool(self._spool, start, until, max_rows, max_bytes)
        return RawBatch(shard, start + len(rows), len(rows), len(rows.data), rows) if len(rows) else None

    def decode(self, pieces: Sequence[RawBatch]) -> DecodedBatch:
        rows, first = Values.concat([piece.payload for piece in pieces]), pieces[0].end - pieces[0].count
        decoded = decode(self._scan, self._columns, rows)

        def describe(index: pl.Series) -> pl.DataFrame:
            return pl.select(shard=pl.lit("0"), offset=index + first, message=readable(rows.take(index.to_numpy())))

        return DecodedBatch(decoded.frame, describe, decoded.index, decoded.errors)

    def backlog(self, shard: Shard, start: int, until: int) -> int:
        return 0 if until == _UNKNOWN_END else until - start

    def close(self) -> None:
        self._query.close()

    def _read_spool(self, spool: str, start: int, until: int, max_rows: int, max_bytes: int) -> Values:
        until = min(until, self._spooled_rows())
        assert self._spooled is not None
        if start >= until:
            return Values.from_list([])
        if self._spooled[0] != self._signature:
            reason = f"the job was changed before it had read all of {self.name}, and now needs other columns or rows"
            raise DataLossError(f"{reason}; start it 'afresh'", until)
        self._columns = self._spooled[1]
        page = self._store.read(spool, 0, start, max_messages=max_rows, max_bytes=max_bytes, end_offset=until)
        return page.messages.values

    def _spooled_rows(self) -> int:
        """Fills the spool, unless an earlier run has."""
        assert self._job is not None and self._spool is not None
        if self._spooled is None and not self._load_spool(self._spool):
            self._job.retry(self._fill_spool, lambda: self._query.was_reached)
            self._load_spool(self._spool)
        assert self._spooled is not None
        return self._spooled[2]

    def _load_spool(self, spool: str) -> bool:
        end = self._store.shard_bounds(spool)[0].next_offset if self._store.has_topic(spool) else 0
        last = self._store.read(spool, 0, end - 1, max_messages=1).messages if end else None
        if last is None or last.keys is None or last.keys[0] != _COMPLETE:
            return False
        (job_id, generation), signature, columns = unpack(
            last.values[0] or b"", spool, (RemoteColumn, SqlType, TypeKind)
        )
        assert self._job is not None
        if job_id != self._job.history[0] or (generation != self._job.history[1] and signature != self._signature):
            return False  # The job reads from the start again, and is not the one that these rows were for.
        self._spooled = signature, columns, end - 1
        return True

    def _fill_spool(self) -> None:
        assert self._job is not None and self._spool is not None
        columns = self._query.columns()
        self._store.drop_topic(self._spool, missing_ok=True)
        self._store.create_topic(self._spool, TopicConfig(max_message_bytes=MAX_MESSAGE_BYTES))
        for rows in self._query.rows():
            self._job.sleep(0)
            self._store.write(self._spool, Messages(rows), flush=False)
        self._store.write(
            self._spool, Messages.of([pack((self._job.history, self._signature, columns))], [_COMPLETE]), flush=True
        )
        self._query.close()
