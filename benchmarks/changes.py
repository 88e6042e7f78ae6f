"""What a change to a running pipeline costs: its time at ten times the state, and reads of a view that is replaced.

usage: changes.py [KEYS]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import polars as pl

import rsqldb

ROUNDS = 5
FIRST_ROWS = """INSERT INTO firsts SELECT k, v + {} FROM (
    SELECT k, v, ROW_NUMBER() OVER (PARTITION BY k ORDER BY PROCTIME()) AS place FROM t) WHERE place = 1"""
SUMS = "CREATE OR REPLACE MATERIALIZED VIEW sums AS SELECT k, SUM(v) + {} AS s FROM t GROUP BY k"
READ = "SELECT s FROM sums WHERE k = 7"


@contextmanager
def filled(keys: int) -> Iterator[rsqldb.Connection]:
    with tempfile.TemporaryDirectory() as folder, rsqldb.connect(folder) as db:
        db.register("source", pl.select(k=pl.int_range(keys), v=pl.int_range(keys) % 100))
        db.execute("CREATE TABLE t (k BIGINT, v BIGINT); INSERT INTO t SELECT * FROM source")
        yield db


def seconds(db: rsqldb.Connection, sql: str) -> float:
    began_s = time.perf_counter()
    db.query(sql) if sql.startswith("SELECT") else db.execute(sql)
    return time.perf_counter() - began_s


def change_s(keys: int) -> float:
    """A changed projection after a deduplication, into a sink that only appends."""
    with filled(keys) as db:
        db.execute("SET 'pipeline.on-change' = 'keep'; SET 'table.dml-sync' = 'true'")
        db.execute(f"CREATE TABLE firsts (k BIGINT, v BIGINT); {FIRST_ROWS.format(1)}")
        median_s = statistics.median(seconds(db, FIRST_ROWS.format(2 + at)) for at in range(ROUNDS))
        assert [*map(tuple, db.query("SELECT COUNT(*) FROM firsts"))] == [(keys,)]
        return median_s


def report_reads(keys: int) -> None:
    """Every row of the view changes, so the difference is as large as it can be."""
    with filled(keys) as db, ThreadPoolExecutor(1) as pool:
        db.execute(SUMS.format(1))
        at_rest_s = statistics.median(seconds(db, READ) for _ in range(ROUNDS))
        replacing = pool.submit(seconds, db, SUMS.format(2))
        reads_s = [seconds(db, READ)]
        while not replacing.done():
            reads_s.append(seconds(db, READ))
        print(
            f"replacing a view of {keys:,} rows: {replacing.result():.2f} s, with {len(reads_s)} reads meanwhile; "
            f"against a read at rest ({at_rest_s * 1000:.1f} ms), their median is "
            f"{statistics.median(reads_s) / at_rest_s:.1f} times and the slowest {max(reads_s) / at_rest_s:.1f} times"
        )


def main(keys: int = 200_000) -> None:
    small_s, large_s = change_s(keys), change_s(10 * keys)
    print(f"a change: {small_s:.3f} s, at ten times the state {large_s:.3f} s, ratio {large_s / small_s:.2f}")
    report_reads(keys)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
