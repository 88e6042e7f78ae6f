"""Writes a job's output to an outside table, exactly once.

Each step is one transaction, which also stores the step's number in the table `rsqldb_writers`. A step that comes
again after a crash is skipped. That row also has the job's epoch, which fences off an earlier run that still lives.
"""

from functools import partial
from typing import NamedTuple

import polars as pl

from rsqldb.common import types
from rsqldb.connectors.databases import text_rows
from rsqldb.connectors.databases.client import DatabaseClient, DatabaseError, RowsRefusedError, connect
from rsqldb.connectors.databases.schema import RemoteTable
from rsqldb.connectors.jdbc.target import target_of
from rsqldb.connectors.spi import ConnectorContext, JobContext, ProducerId, RemoteDownError, Sink, SinkSpec, Step, Table
from rsqldb.sql.ir.table_options import value_of
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.core.step import REASON
from rsqldb_storage.errors import FencedError

WRITERS_TABLE = "rsqldb_writers"
_WRITERS_COLUMNS = {"writer": types.STRING, "job": types.STRING, "epoch": types.BIGINT, "step": types.BIGINT}


class _Changes(NamedTuple):
    deletes: pl.DataFrame
    rows: pl.DataFrame
    step: Step


class JdbcSink(Sink):
    def __init__(self, table: Table, write: SinkSpec, context: ConnectorContext) -> None:
        self._table, self._write, self._context = table, write, context
        self._key = list(table.primary_key)
        self._job = JobContext()
        self._client: DatabaseClient | None = None

    def attach(self, job: JobContext) -> None:
        self._job = job

    def open(self, writer: ProducerId | None) -> None:
        self._writer, self._target = writer, target_of(self._table, self._context)
        client = self._connected()
        self._remote = remote = self._prepared_table(client)
        self._columns = dict(zip(self._write.columns, remote.columns_named(self._write.columns), strict=True))
        self._remote_key = [self._columns[name].name for name in self._key]
        if self._key and set(self._remote_key) not in map(set, remote.unique_keys):
            columns = ", ".join(self._remote_key)
            raise JobError(f"{remote} needs a primary key or a unique index on ({columns}), as {self._table.name} has")
        if remote.kind == "non-transactional":
            raise JobError(f"{remote} has no transactions, so rows could be written twice; make it ENGINE = InnoDB")
        if writer is not None:
            self._register(client, writer)

    def encode(self, frame: pl.DataFrame, step: Step) -> _Changes:
        if WEIGHT not in frame.columns:
            return _Changes(frame.clear(), frame, step)
        is_added, frame = frame[WEIGHT] > 0, frame.drop(WEIGHT)
        rows = frame.filter(is_added)
        deletes = frame.filter(~is_added).join(rows, on=self._key, how="anti", nulls_equal=True, maintain_order="left")
        return _Changes(deletes, rows, step)

    def write(self, encoded: _Changes, sequence: int) -> None:
        self._job.retry(partial(self._write_step, encoded, sequence), lambda: True)

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
            self._client = None

    def _connected(self) -> DatabaseClient:
        self._client = self._client or connect(self._target.address)
        return self._client

    def _prepared_table(self, client: DatabaseClient) -> RemoteTable:
        schema, name = self._target.schema, self._target.name
        if value_of(self._table, "sink.create-table", True) and client.describe(schema, name) is None:
            client.create_table(schema, name, self._write.columns, self._key)
        return client.require_table(schema, name)

    def _register(self, client: DatabaseClient, writer: ProducerId) -> None:
        schema = self._remote.schema
        if client.describe(schema, WRITERS_TABLE) is None:
            try:
                client.create_table(schema, WRITERS_TABLE, _WRITERS_COLUMNS, ["writer"])
            except DatabaseError as error:
                statement = client.creation_of(schema, WRITERS_TABLE, _WRITERS_COLUMNS, ["writer"])
                advice = "and let this user select, insert and update in it"
                raise JobError(f"{error}. Writing exactly once needs a table: run {statement}, {advice}") from None
        self._writers = client.quote(schema, WRITERS_TABLE).replace("%", "%%")
        with client.transaction():
            if self._last_step(client, writer) is None:
                insert = f"INSERT INTO {self._writers} (writer, job, epoch, step) VALUES (%s, %s, %s, 0)"
                client.execute(insert, [writer.name, writer.job, writer.epoch])
            client.execute(f"UPDATE {self._writers} SET epoch = %s WHERE writer = %s", [writer.epoch, writer.name])

    def _last_step(self, client: DatabaseClient, writer: ProducerId) -> int | None:
        """Locks the writer's row until the transaction ends."""
        found = client.execute(f"SELECT epoch, step FROM {self._writers} WHERE writer = %s FOR UPDATE", [writer.name])
        if found and found[0][0] > writer.epoch:
            raise FencedError(f"a later run of job '{writer.job}' has taken over writing to {self._remote}")
        return int(found[0][1]) if found else None

    def _write_step(self, changes: _Changes, sequence: int) -> None:
        is_committing, writer = False, self._writer
        try:
            client = self._connected()
            with client.transaction():
                if writer is not None:
                    if (last := self._last_step(client, writer)) is None:
                        raise JobError(f"the row of job '{writer.job}' in {WRITERS_TABLE} has been deleted")
                    if last >= sequence:
                        return
                    client.execute(f"UPDATE {self._writers} SET step = %s WHERE writer = %s", [sequence, writer.name])
                refused = self._apply(client, changes.deletes, is_delete=True) + self._apply(client, changes.rows)
                if refused:  # Before the commit, as a step that is committed is never tried again.
                    changes.step.refuse(pl.concat(refused), 0)
                is_committing = True
        except RemoteDownError as error:
            self.close()
            if is_committing and writer is None and not self._key:
                raise JobError(f"{error}; the last rows may or may not be in {self._remote}") from None
            raise

    def _apply(self, client: DatabaseClient, rows: pl.DataFrame, *, is_delete: bool = False) -> list[pl.DataFrame]:
        """Gives the rows that the database refuses, found by halving the batch, each with its `REASON`."""
        if not rows.height:
            return []
        client.execute("SAVEPOINT rsqldb")
        try:
            if is_delete:
                client.delete(self._remote, self._as_text(rows, self._key))
            else:
                latest = rows.unique(self._key, keep="last", maintain_order=True) if self._key else rows
                client.insert(self._remote, self._as_text(latest, list(self._columns)), self._remote_key)
        except RowsRefusedError as error:
            client.execute("ROLLBACK TO SAVEPOINT rsqldb")
            client.execute("RELEASE SAVEPOINT rsqldb")
            if rows.height == 1:
                reason = f"the row cannot be deleted: {error}" if is_delete else str(error)
                return [rows.with_columns(pl.lit(reason).alias(REASON))]
            halves = rows[: rows.height // 2], rows[rows.height // 2 :]
            return [refused for half in halves for refused in self._apply(client, half, is_delete=is_delete)]
        client.execute("RELEASE SAVEPOINT rsqldb")
        return []

    def _as_text(self, rows: pl.DataFrame, names: list[str]) -> pl.DataFrame:
        cells = []
        for name in names:
            value, dtype, column = pl.nth(rows.get_column_index(name)), rows.schema[name], self._columns[name]
            is_plain = dtype.is_integer() or dtype == pl.String
            cells.append(
                (value if is_plain else text_rows.encode(value, dtype, column.type, self._write.zone)).alias(
                    column.name
                )
            )
        return rows.select(cells)
