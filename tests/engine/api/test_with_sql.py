import threading
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest

import rsqldb
from rsqldb_storage.errors import UnavailableError

TUMBLED = """SELECT window_time, SUM(v) AS v FROM TABLE(TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '1' SECOND))
    GROUP BY window_start, window_end, window_time"""


@pytest.fixture(params=["memory", "folder"])
def db(request, tmp_path):
    with rsqldb.connect(tmp_path if request.param == "folder" else None) as db:
        db.execute("CREATE TABLE t (k STRING, v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND)")
        rows = [("a", 1, 3), ("b", 2, 12), ("a", 4, 9), ("a", 8, 30), ("b", 16, 2)]
        db.produce("t", [{"k": k, "v": v, "ts": second * 1000} for k, v, second in rows])
        yield db


@pytest.mark.parametrize(
    ("query", "time"), [("t", None), ("SELECT ts AS x, v FROM t WHERE v > 0", None), (TUMBLED, "window_time")]
)
def test_a_stream_follows_the_watermark_of_its_table(db, query, time):
    pipeline = db.pipeline(max_rows=1)
    pipeline.create_table("sums", pipeline.from_sql(query, time=time).key_by().tumble("10 s").sum("v"))
    assert pipeline.run(drain=True).rejected == 1
    assert list(db.query("SELECT SECOND(window_end), `sum` FROM sums")) == [(10, 5), (20, 2), (40, 8)]
    assert len(db.query("SELECT * FROM sys.rejects")) == 1


def test_changes_go_both_ways(db):
    pipeline = db.pipeline()
    totals = pipeline.from_sql("SELECT k, SUM(v) AS total FROM t GROUP BY k").filter(lambda r: r["total"] < 20)
    pipeline.create_table("small", totals)
    pipeline.create_table("unkeyed", totals.select("total"))
    pipeline.create_table("overall", totals.key_by().sum("total"))
    with pipeline:
        pipeline.catch_up()
        assert sorted(db.query("SELECT * FROM small")) == [("a", 13), ("b", 18)]
        db.produce("t", [{"k": "a", "v": 1}, {"k": "b", "v": 5}])
    assert list(db.query("SELECT * FROM small")) == [("a", 14)]
    assert list(db.query("SELECT * FROM unkeyed")) == list(db.query("SELECT * FROM overall")) == [(14,)]


def test_a_table_is_looked_up(db):
    db.execute(
        "CREATE TABLE names (k STRING PRIMARY KEY, name STRING); INSERT INTO names VALUES ('a', 'x'), ('a', 'y')"
    )
    pipeline = db.pipeline(max_rows=1)
    named = pipeline.from_sql("t").key_by("k").lookup(pipeline.from_sql("names").key_by("k"))
    assert named.select("v", "name").collect().rows() == [(1, "y"), (4, "y"), (8, "y")]


def test_every_type_reaches_a_table(db):
    now = datetime(2025, 1, 1, 1, 2, 3, 456789)
    record = {"a`b": Decimal("1.50"), "select": [date.min], "r": {"x y": b"\0", "t": now}, "u": now.replace(tzinfo=UTC)}
    pipeline = db.pipeline()
    pipeline.create_table("${all} types", pipeline.from_iterable([record]).map(n=pl.lit(1)))
    pipeline.run()
    assert pipeline.from_sql("${all} types").collect().to_dicts() == [record | {"n": 1}]


def test_closing_the_connection_lets_its_pipelines_finish(db):
    pipeline, seen = db.pipeline(), []
    db.execute("CREATE TABLE copy AS SELECT v FROM t")
    pipeline.from_sql("copy").for_each(seen.append)
    pipeline.start()
    db.produce("t", [{"v": 7}])
    db.close()
    assert (len(seen), pipeline.stop().read) == (6, 6)
    with pytest.raises(rsqldb.Error, match="closed"):
        pipeline.run()


@pytest.mark.parametrize(
    ("query", "time", "message"),
    [
        ("tt", None, "unknown table tt"),
        ("DROP TABLE t", None, "one SELECT"),
        ("t", "v", "no event time"),
        ("SELECT MAX(ts) AS ts FROM t", "ts", "no event time"),
    ],
)
def test_mistakes(db, query, time, message):
    with pytest.raises(rsqldb.Error, match=message):
        db.pipeline().from_sql(query, time=time)


def test_closing_waits_for_no_pipeline_that_cannot_write(tmp_path, monkeypatch):
    def fail(*_, **__):
        failed.set()
        raise UnavailableError("the disk is full")

    failed = threading.Event()
    monkeypatch.setattr("rsqldb_engine.connectors.topic.topics.TopicSink.write", fail)
    with rsqldb.connect(tmp_path) as db:
        pipeline = db.pipeline()
        pipeline.from_topic("in", {"v": int}).to_topic("out")
        pipeline.produce("in", [{"v": 1}])
        pipeline.start()
        failed.wait()
    monkeypatch.undo()
    with rsqldb.connect(tmp_path) as db:
        pipeline = db.pipeline()
        pipeline.from_topic("in", {"v": int}).to_topic("out")
        assert pipeline.run().written == 1
