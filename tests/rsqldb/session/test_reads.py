"""Reads from row caches and indexes give what DuckDB gives, and start no job."""

import random

import duckdb
import polars as pl
import pytest

import rsqldb
from rsqldb.results import row_cache, sorted_index
from rsqldb.session.query import Query

QUERIES = [
    "SELECT * FROM v WHERE k = 7",
    "SELECT total AS x, v.k FROM v WHERE v.k = 12",
    "SELECT total + 1 FROM v WHERE k IN (1, 2, 3, 9999)",
    "SELECT k FROM v WHERE total = 5",
    "SELECT k FROM v WHERE total BETWEEN 3 AND 9 AND total > 4",
    "SELECT k FROM v WHERE 8 > total AND k > 20",
    "SELECT k FROM v WHERE tag IN ('a', 'c')",
    "SELECT k FROM v WHERE tag IS NULL",
    "SELECT k, total FROM v ORDER BY total DESC NULLS LAST, k LIMIT 5",
    "SELECT k, total FROM v ORDER BY total NULLS FIRST, k DESC LIMIT 30",
    "SELECT k FROM v WHERE MOD(k, 40) = 0 ORDER BY total NULLS LAST, k LIMIT 3 OFFSET 1",
    "SELECT k FROM v WHERE tag = 'b' ORDER BY total DESC NULLS LAST, k LIMIT 4",
    "SELECT n FROM t WHERE k = 30",
    "SELECT k FROM t WHERE n >= 20",
]
NEED_A_JOB = ["SELECT tag, COUNT(*), SUM(total) FROM v GROUP BY tag", "SELECT v.k, n FROM v JOIN t ON v.k = t.n"]
VIEW = "SELECT k, MAX(tag) AS tag, SUM(n) AS total FROM t WHERE n IS NULL OR n <> 0 GROUP BY k"


@pytest.fixture
def db():
    with rsqldb.connect() as connection:
        connection.execute(f"""
            CREATE TABLE t (k BIGINT PRIMARY KEY NOT ENFORCED, tag STRING, n BIGINT);
            CREATE MATERIALIZED VIEW v AS {VIEW};
            CREATE INDEX by_total ON v (total DESC); CREATE INDEX ON v (tag); CREATE INDEX ON t (n);
        """)
        yield connection


@pytest.fixture
def jobs(monkeypatch):
    """The queries that have started a job."""
    started, original = [], Query.__init__
    monkeypatch.setattr(Query, "__init__", lambda *args, **more: started.append(original(*args, **more)))
    return started


def test_reads_equal_batch_sql_through_updates_and_deletes(db, jobs, monkeypatch):
    monkeypatch.setattr(sorted_index, "_MIN_UNSORTED_ROWS", 100)
    monkeypatch.setattr(row_cache, "_MIN_DEAD_ROWS", 100)
    chance, latest = random.Random(1), {}
    for round_ in range(6):
        written = []
        for _ in range(90 if round_ else 400):
            k = chance.randrange(300)
            latest[k] = {"k": k, "tag": chance.choice([*"abc", None]), "n": chance.choice([*range(25), 0, 0, None])}
            written.append(latest[k])
        db.produce("t", written)
        t = pl.DataFrame(list(latest.values()))  # noqa: F841  DuckDB reads it.
        for sql in QUERIES + NEED_A_JOB:
            jobs.clear()
            given, expected = list(db.query(sql)), duckdb.sql(f"WITH v AS ({VIEW}) {sql}").fetchall()
            assert given == expected if "ORDER" in sql else sorted(given, key=str) == sorted(expected, key=str), sql
            assert bool(jobs) == (sql in NEED_A_JOB), sql


def test_a_look_up_sees_the_write_before_it(db):
    for n in range(20, 30):
        db.produce("t", [{"k": 1, "n": n}])
        for _ in range(3):
            assert list(db.query("SELECT total FROM v WHERE k = ?", parameters=[1])) == [(n,)]
    assert list(db.query("SELECT total FROM v WHERE k = ?", parameters=[1.0])) == [(29,)]
    assert list(db.query("SELECT total FROM v WHERE k = ?", parameters=[None])) == []


def test_a_look_up_follows_the_catalog_and_the_job(db):
    def total():
        return [db.query("SELECT total FROM v WHERE k = 1") for _ in range(3)][-1]

    db.produce("t", [{"k": 1, "n": 5}])
    assert list(total()) == [(5,)]
    db.execute("CREATE OR REPLACE MATERIALIZED VIEW v AS SELECT k, SUM(n) * 2 AS total FROM t GROUP BY k")
    assert list(total()) == [(10,)]
    assert {name for (name,) in db.query("SELECT indexname FROM pg_catalog.pg_indexes WHERE tablename = 'v'")} == {
        "v_pkey",
        "by_total",
    }
    db.execute("STOP JOB v")
    assert "its job is stopped" in total().warnings[0]
    db.register("v", pl.DataFrame({"k": [1], "total": [0]}))
    assert list(total()) == [(0,)]


def test_rows_that_fail_are_still_told(db):
    db.produce("t", [{"k": 1, "tag": "1", "n": 1}, {"k": 2, "tag": "x", "n": 1}])
    result = db.query("SELECT CAST(tag AS INT) FROM v")
    assert (list(result), len(result.warnings)) == ([(1,)], 1)
    db.produce("t", ["{not json"])
    assert all(db.query("SELECT n FROM t WHERE k = 1").warnings for _ in range(3))


def test_a_view_with_no_index_is_cached_once_it_is_read_often(db, jobs):
    db.execute("DROP INDEX by_total; DROP INDEX v_tag_idx; INSERT INTO t VALUES (1, 'a', 1)")
    assert [list(db.query("SELECT k FROM v")) for _ in range(3)] == [[(1,)]] * 3
    assert len(jobs) == 1


def test_an_index_outlasts_a_restart_and_bad_ones_are_refused(tmp_path):
    script = "CREATE TABLE t (k INT PRIMARY KEY, n INT); CREATE TABLE log (n INT); CREATE INDEX i ON t (n)"
    for _ in range(2):
        with rsqldb.connect(tmp_path) as db:
            db.execute(script)
    with rsqldb.connect(tmp_path) as db:
        refusals = {"CREATE INDEX i ON t (k)": "another index i", "CREATE INDEX ON t (m)": "no column m"}
        for sql, reason in (
            refusals | {"CREATE INDEX ON log (n)": "not supported", "DROP INDEX j": "no index"}
        ).items():
            with pytest.raises(rsqldb.SqlError, match=reason):
                db.execute(sql)
