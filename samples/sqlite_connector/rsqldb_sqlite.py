"""A connector for append-only tables of an SQLite file, with columns of numbers and text."""

import sqlite3
from contextlib import closing
from types import MappingProxyType

import polars as pl

from rsqldb import Error, SqlError
from rsqldb.connectors.spi import Connector, DecodedBatch, RawBatch, Sink, Source


class SqliteConnector(Connector):
    readable = writable = True
    required_options = MappingProxyType({"database": "the path of an SQLite file"})

    def options(self, table):
        return {"database": str, "table-name": str}

    def location(self, table):
        return table.options["database"]

    def validate(self, table):
        for column in table.columns:
            if column.type and column.type.dtype not in (pl.Int32, pl.Int64, pl.Float64, pl.String):
                raise SqlError(f"{column.name}: an SQLite column is an INT, a BIGINT, a DOUBLE or a STRING")

    def source(self, scan, context):
        return SqliteSource(scan.table, scan.columns)

    def sink(self, table, write, context):
        return SqliteSink(table, list(write.columns))


class SqliteSource(Source):
    """One shard, whose position is the last `rowid` read. Reading a range again gives the same rows."""

    unit = "rows"

    def __init__(self, table, columns):
        self.name = table.options["database"]
        self._table = _table_name(table)
        self._selected = ", ".join(["rowid", *(_quoted(column.name) for column in columns.values())])
        self._schema = {"rowid": pl.Int64, **{name: column.type.dtype for name, column in columns.items()}}

    def start_offsets(self):
        return {0: 0}

    def end_offsets(self):
        return {0: self._query(f"SELECT coalesce(max(rowid), 0) FROM {self._table}")[0][0]}

    def backlog(self, shard, start, until):
        return until - start

    def read(self, shard, start, until, max_rows, max_bytes):
        sql = f"SELECT {self._selected} FROM {self._table} WHERE rowid > ? AND rowid <= ? ORDER BY rowid LIMIT ?"
        rows = self._query(sql, start, until, max_rows)
        return RawBatch(shard, end=rows[-1][0], count=len(rows), size_bytes=0, payload=rows) if rows else None

    def decode(self, pieces):
        frame = pl.DataFrame([row for piece in pieces for row in piece.payload], self._schema, orient="row")

        def describe(index):
            unknown = pl.lit(None, pl.String)
            return frame[index].select(shard=unknown, offset="rowid", message=unknown)

        return DecodedBatch(frame.drop("rowid"), describe)

    def _query(self, sql, *parameters):
        try:
            with closing(sqlite3.connect(self.name)) as connection:
                return connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise Error(f"{self.name}: {error}") from None


class SqliteSink(Sink):
    """Exactly once: a step's rows and its number are committed together, and a step that comes again is skipped."""

    def __init__(self, table, columns):
        self._path, self._table, self._columns = table.options["database"], _table_name(table), columns

    def open(self, writer):
        self._writer = writer
        with closing(sqlite3.connect(self._path)) as connection:
            connection.execute(f"CREATE TABLE IF NOT EXISTS {self._table} ({', '.join(map(_quoted, self._columns))})")
            connection.execute("CREATE TABLE IF NOT EXISTS steps (writer, step, PRIMARY KEY (writer, step))")

    def write(self, encoded, sequence):
        names, marks = ", ".join(map(_quoted, self._columns)), ", ".join("?" * len(self._columns))
        with closing(sqlite3.connect(self._path)) as connection, connection:
            mark_step = "INSERT OR IGNORE INTO steps VALUES (?, ?)"
            if self._writer is None or connection.execute(mark_step, (self._writer.name, sequence)).rowcount:
                connection.executemany(f"INSERT INTO {self._table} ({names}) VALUES ({marks})", encoded.iter_rows())


def _table_name(table):
    return _quoted(table.options.get("table-name", table.name))


def _quoted(name):
    return "`" + name.replace("`", "``") + "`"
