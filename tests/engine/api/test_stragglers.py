"""`time=` with no `delay`: no record is late. And a pipeline's watermark goes with its output."""

from datetime import datetime, timedelta

import polars as pl
import pytest

import rsqldb
from rsqldb_engine import Error, Pipeline

START = datetime(2025, 1, 1)
SCHEMA = {"k": str, "ts": datetime}


def at(*seconds, k="a"):
    return [{"k": k, "ts": START + timedelta(seconds=second)} for second in seconds]


def seconds(frame, *columns):
    since = (pl.col("window_start") - START).dt.total_seconds()
    return sorted(frame.select(since, *columns).rows())


WINDOWS = {
    "tumble": (lambda keyed: keyed.tumble("1 min").count(), [(0, 2), (120, 1), (600, 1)]),
    "hop": (lambda keyed: keyed.hop("2 min", every="2 min").count(), [(0, 2), (120, 1), (600, 1)]),
    "session": (lambda keyed: keyed.session("30 s").count(), [(0, 2), (130, 1), (600, 1)]),
    "fold": (
        lambda keyed: keyed.tumble("1 min").aggregate(0, count_one).select("k", "window_start", count="value"),
        None,
    ),
    "session fold": (
        lambda keyed: keyed.session("30 s").aggregate(0, count_one).select("window_start", count="value"),
        [(0, 2), (130, 1), (600, 1)],
    ),
    "cascade": (
        lambda keyed: keyed.tumble("1 min").count().key_by("k").tumble("5 min").sum("count", name="count"),
        [(0, 3), (600, 1)],
    ),
}


def count_one(total: int, record) -> int:
    return total + 1


@pytest.mark.parametrize("source", ["list", "topic"])
@pytest.mark.parametrize("kind", WINDOWS)
def test_input_that_ends_gives_the_batch_answer(kind, source):
    window, expected = WINDOWS[kind]
    pipeline, records = Pipeline("p", max_rows=1), at(600, 0, 130, 10)
    pipeline.produce("t", records)
    stream = (
        pipeline.from_topic("t", SCHEMA, time="ts") if source == "topic" else pipeline.from_iterable(records, time="ts")
    )
    assert seconds(window(stream.key_by("k")).collect(), "count") == (expected or WINDOWS["tumble"][1])


@pytest.mark.parametrize("kind", ["tumble", "hop", "session"])
def test_a_straggler_corrects_its_window(tmp_path, kind):
    seen, pipeline = [], Pipeline("p", tmp_path)
    counts = WINDOWS[kind][0](pipeline.from_topic("t", SCHEMA, time="ts").key_by("k"))
    counts.for_each(lambda record: seen.append((record["_op"], record["count"])))
    for second, changes in ((0, []), (600, [("+I", 1)]), (0, [("+I", 1), ("-U", 1), ("+U", 2)])):
        pipeline.produce("t", at(second))
        assert pipeline.run().rejected == 0
        assert seen == changes


def test_a_file_takes_such_windows_only_where_the_input_ends(tmp_path):
    def run(folder):
        pipeline = Pipeline("p", folder)
        pipeline.produce("t", at(600, 0))
        pipeline.from_topic("t", SCHEMA, time="ts").key_by("k").tumble("1 min").count().to_file(tmp_path / "out.jsonl")
        return pipeline.run()

    with pytest.raises(Error, match="delay="):
        run(tmp_path / "data")
    assert run(None).written == 2


@pytest.mark.parametrize(("how", "pairs"), [("inner", 1), ("left", 2)])
def test_a_join_within_forgets_no_record(tmp_path, how, pairs):
    pipeline = Pipeline("p", tmp_path, max_rows=1)
    pipeline.produce("l", at(600, 0))
    pipeline.produce("r", at(900, 1))
    left, right = (pipeline.from_topic(name, SCHEMA, time="ts").key_by("k") for name in "lr")
    assert left.join(right, how=how, within="5 s").collect().height == pairs


def test_the_watermark_of_a_pipeline_reaches_sql_and_back(tmp_path):
    with rsqldb.connect(tmp_path) as db:
        db.execute("CREATE TOPIC t WITH ('shards' = '4'); CREATE TABLE t (k STRING, ts TIMESTAMP(3))")
        db.produce("t", [at(second, k=str(second))[0] for second in range(1250)], key="k")
        first = db.pipeline("first")
        first.from_topic("t", SCHEMA, time="ts", delay="0 s").select("k", moment="ts").to_topic("copied")
        first.run()
        db.execute("""CREATE TABLE copied (k STRING, moment TIMESTAMP(3), WATERMARK FOR moment AS moment);
            CREATE TABLE again AS SELECT * FROM copied""")
        last = db.pipeline("last")
        again = last.from_topic("again", {"moment": datetime}, time="moment", delay="0 s")
        again.key_by().tumble("1 min").count().to_topic("counts")
        report = last.run()
        assert (report.written, report.rejected) == (20, 0)
        assert last.from_topic("counts", {"count": int}).collect()["count"].sum() == 1200
