"""A job under test, from Python."""

import re
import subprocess
import sys
from datetime import datetime, timedelta
from decimal import Decimal

import pytest

import rsqldb
from rsqldb.testing import JobTest


@pytest.fixture
def start(tmp_path, monkeypatch, rsqldb_job):
    def start(sql, **options):
        (tmp_path / "job.sql").write_text(sql)
        return rsqldb_job(tmp_path / "job.sql", **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.sleep", None)
    return start


def test_the_plug_in_is_light():
    check = "import sys, rsqldb.testing.plugin; assert not {'polars', 'numpy', 'sqlglot', 'lark'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_nothing_outside_is_touched(start, tmp_path, capfd):
    job = start("""
        CREATE TOPIC far WITH ('storage_type' = 'mysql', 'shards' = '2');
        CREATE TABLE made (n INT) WITH ('connector' = 'datagen');
        CREATE TABLE file_out (n INT) WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'parquet');
        CREATE TABLE file_in (n INT) WITH ('connector' = 'filesystem', 'path' = './out/', 'format' = 'parquet');
        CREATE TABLE far (n INT);
        CREATE TABLE gone (total BIGINT) WITH ('connector' = 'blackhole');
        CREATE TABLE shown (total BIGINT) WITH ('connector' = 'print');
        INSERT INTO far VALUES (100);
        INSERT INTO gone SELECT SUM(n) FROM far;
        INSERT INTO far SELECT n FROM file_in;
        INSERT INTO file_out SELECT n * 2 FROM made;
        INSERT INTO shown SELECT COUNT(*) FROM made;
        SELECT * FROM made;
    """)
    job.feed("made", [{"n": 1}])
    job.feed("made", [{"n": 2}])
    job.expect("gone", [{"total": 106}])
    job.expect("shown", [{"total": 2}])
    assert [path.name for path in tmp_path.iterdir()] == ["job.sql"] and capfd.readouterr().out == ""


def test_the_clock_closes_windows_and_stamps_messages(start):
    job = start(
        """CREATE TABLE t (n INT, sent TIMESTAMP_LTZ(3) METADATA FROM 'time', now AS PROCTIME());
        CREATE TABLE u AS SELECT MAX(sent) AS sent, SUM(n) * ${factor} AS n
        FROM t GROUP BY TUMBLE(now, INTERVAL '1' HOUR)""",
        start=datetime(2030, 1, 1, 9, 30),
        variables={"factor": 10},
    )
    job.feed("t", [{"n": 1}, {"n": 2}])
    job.move_clock("2030-01-01 09:59:59")
    job.expect("u", [])
    job.move_clock(timedelta(seconds=1))
    job.expect("u", [{"sent": "2030-01-01T10:30:00+01:00", "n": 30}])
    with pytest.raises(rsqldb.Error, match="cannot go back"):
        job.move_clock("2030-01-01")


@pytest.mark.parametrize("by_draining", [False, True])
def test_windows_of_chained_jobs_lose_no_row(start, by_draining):
    job = start(
        """CREATE TABLE t (ts BIGINT);
        CREATE TABLE minutes (ts TIMESTAMP(3), n BIGINT, WATERMARK FOR ts AS ts);
        CREATE TABLE hours AS SELECT SUM(n) AS n FROM minutes GROUP BY TUMBLE(ts, INTERVAL '1' HOUR);
        INSERT INTO minutes SELECT TUMBLE_START(ts, INTERVAL '1' MINUTE), COUNT(*)
        FROM t GROUP BY TUMBLE(ts, INTERVAL '1' MINUTE)""",
        settings={"table.local-time-zone": "Asia/Tokyo"},
    )
    job.feed("t", [{"ts": 0}, {"ts": 60_000}])
    if by_draining:
        job.drain()
    else:
        job.move_watermark("1970-01-01 09:01:59")
        assert len(job.query("minutes")) == 1
        job.expect("hours", [])
        job.move_watermark("1970-01-01 10:00:00", "t")
    job.expect("hours", [{"n": 2}])


def test_upserts_deletes_and_functions(start):
    def tenth(cents: int) -> float:
        return cents / 10

    job = start(
        """CREATE TABLE t (id INT PRIMARY KEY, k STRING, cents INT); CREATE TABLE sums (k STRING, total DOUBLE);
        INSERT INTO sums SELECT k, SUM(f(cents)) FROM t GROUP BY k""",
        functions={"f": tenth},
    )
    job.feed("t", [{"id": 1, "k": "a", "cents": 1}, {"id": 2, "k": "b", "cents": 5}])
    job.feed("t", [{"id": 3, "k": "a", "cents": 2}])
    job.delete("t", [{"id": 2}])
    job.expect("sums", [{"k": "a", "total": 0.3}])


@pytest.mark.parametrize(
    ("sql", "right", "wrong"),
    [
        ("1.50", [1.5, Decimal("1.500")], [1.504, None, "x"]),
        ("1", [1, 1.0], [True, 1.2, "1"]),
        ("'1'", ["1"], [1, "1 "]),
        ("0.1e0 + 0.2e0", [0.3], [0.3000001]),
        ("TIMESTAMP '2025-01-01 09:00:00'", [datetime(2025, 1, 1, 9), "2025-01-01 09:00"], ["2025-01-01", 0]),
        ("ARRAY[1.0, 2.5]", [[1, 2.5]], [[2.5, 1], [1]]),
        ("MAP['a', TRUE]", [{"a": True}], [{"a": 1}, {}]),
    ],
)
def test_values_are_compared_by_type(start, sql, right, wrong):
    job = start(f"CREATE VIEW v AS SELECT {sql} AS x")
    for value in right:
        job.expect("v", [{"X": value}])
    for value in wrong:
        with pytest.raises(AssertionError):
            job.expect("v", [{"x": value}])


def test_copies_and_order_count(start):
    job = start("CREATE VIEW v (n) AS VALUES (1), (1), (2)")
    job.expect("v", [{"n": 2}, {"n": 1}, {"n": 1}])
    with pytest.raises(AssertionError, match=re.escape('+ {"n":1}')):
        job.expect("v", [{"n": 2}, {"n": 1}])
    with pytest.raises(AssertionError, match="in this order"):
        job.expect("SELECT n FROM v ORDER BY n", [{"n": 2}, {"n": 1}, {"n": 1}])


def test_each_reject_must_be_stated_once(tmp_path):
    (tmp_path / "job.sql").write_text("CREATE TABLE t (n INT); CREATE TABLE u AS SELECT n FROM t")
    with pytest.raises(AssertionError, match=r"1 unexpected(.|\n)*third"), JobTest(tmp_path / "job.sql") as job:
        job.feed("t", [{"n": "bad one"}, {"n": "bad"}])
        job.expect_rejects("bad", "bad one")
        with pytest.raises(AssertionError, match="1 missing"):
            job.expect_rejects("bad one", "bad one")
        job.expect_rejects("bad", "bad")
        job.feed("t", [{"n": "third"}])
