import asyncio
import itertools
import json
import subprocess
import sys
import threading
from datetime import datetime

import polars as pl
import pytest

from rsqldb_engine import Error, Pipeline, Report, per_batch
from rsqldb_engine.runtime.log.step_log import read_log
from rsqldb_storage.store import Store

SCHEMA = {"k": str, "v": int, "ts": datetime}


def records(*values):
    return [{"k": "a", "v": v, "ts": datetime(2025, 1, 1, 0, v)} for v in values]


def written(pipeline, topic="out"):
    return pipeline.from_topic(topic, {"sum": int}).collect()["sum"].to_list()


def sums(folder, keep=lambda record: True, size="2 min", **choices):
    pipeline = Pipeline("sums", folder, **choices)
    pipeline.from_topic("in", SCHEMA, time="ts").filter(keep).key_by("k").tumble(size).sum("v").to_topic("out")
    return pipeline


def test_a_kept_pipeline_goes_on_where_it_stopped(tmp_path, caplog):
    sums(tmp_path).produce("in", records(0, 1, 2))
    assert sums(tmp_path).run() == Report(read=3, written=1, rejected=0)
    assert "leaves its windows open" in caplog.text
    sums(tmp_path).produce("in", [*records(3, 4), "{"])
    assert sums(tmp_path).run() == Report(read=3, written=1, rejected=1)
    assert sums(tmp_path).run(drain=True) == Report(read=0, written=1, rejected=0)
    assert written(sums(tmp_path)) == [1, 5, 4]
    assert sums(tmp_path).rejects()["message"].to_list() == ["{"]


def test_a_forgotten_pipeline_leaves_nothing_behind(tmp_path):
    sums(tmp_path).produce("in", records(0, 1, 2))
    sums(tmp_path).run()
    Pipeline("sums", tmp_path).forget()
    with Store(tmp_path) as store:
        assert [topic.name for topic in store.topics(internal=True) if "sums" in topic.name] == []
        assert store.holds("in", 0) == store.committed_offsets("in", 0) == {}
    assert sums(tmp_path, size="1 min").run().read == 3


def at_least(least):
    return lambda record: record["v"] >= least


@pytest.mark.parametrize(("choice", "expected"), [("keep", [1, 5]), ("rebuild", [1, 3]), ("afresh", [1, 3])])
def test_a_changed_pipeline_needs_a_choice(tmp_path, choice, expected):
    sums(tmp_path).produce("in", records(0, 1, 2))
    sums(tmp_path, at_least(0)).run()
    for other in (at_least(3), lambda record: record["v"] > 0, pl.col("v") >= 0):
        with pytest.raises(Error, match="'keep'     continue"):
            sums(tmp_path, other).run()
    with pytest.raises(Error, match="'keep'     not possible"):
        sums(tmp_path, at_least(0), "3 min", on_change="keep").run()
    sums(tmp_path).produce("in", records(3, 4))
    assert sums(tmp_path, at_least(3), on_change=choice).run().read == (2 if choice == "keep" else 5)
    assert sums(tmp_path, at_least(3)).run().read == 0
    assert written(sums(tmp_path)) == expected


def test_a_program_is_known_by_its_code_and_not_its_layout(tmp_path):
    program = """
import polars as pl, rsqldb
LIMITS = {"least": [3], "words": {"x", "y", "z"}}
def helper(v): return v in {"a", "b", "c"} or v > LIMITS["least"][0]
with rsqldb.connect("data") as db:
    db.execute("CREATE TABLE t (k STRING, v INT)")
    pipeline = db.pipeline()
    stream = pipeline.from_sql("SELECT k, SUM(v) AS v FROM t GROUP BY k").filter(lambda r: helper(r["v"]))
    stream.filter(pl.col("v").is_in(range(50))).to_topic("out")
    pipeline.run()
"""

    def run(text, seed):
        command = [sys.executable, "-c", text]
        return subprocess.run(
            command, cwd=tmp_path, env={"PYTHONHASHSEED": seed}, capture_output=True, text=True
        ).stderr

    assert run(program, "1") == run("# A comment.\n\n" + program, "2") == ""
    assert "was started with other steps" in run(program.replace("[3]", "[4]"), "1")


def test_functions_keep_their_state_between_runs(tmp_path):
    def running(record, context) -> list[int]:
        context.state = (context.state or 0) + record["v"]
        return [context.state]

    for values in ((1, 2), (3,), (4, 9)):
        pipeline = Pipeline("main", tmp_path)
        keyed = pipeline.from_topic("in", SCHEMA, time="ts", delay="1 min").key_by("k")
        keyed.process(running).select(sum="value").to_topic("out")
        keyed.tumble("5 min").reduce(lambda a, b: {"v": a["v"] + b["v"]}).select(sum="v").to_topic("reduced")
        pipeline.produce("in", records(*values))
        pipeline.run()
    assert (written(pipeline), written(pipeline, "reduced")) == ([1, 3, 6, 10], [10])


def test_a_kept_list_may_grow_and_not_change(tmp_path):
    def run(*values):
        pipeline = Pipeline("main", tmp_path)
        pipeline.from_iterable(records(*values)).to_topic("out")
        return pipeline.run().written

    assert (run(1, 2), run(1, 2), run(1, 2, 3)) == (2, 0, 1)
    with pytest.raises(Error, match="does not start with the 3 records"):
        run(4, 5, 6)
    with pytest.raises(Error, match="could not be read again after a crash"):
        Pipeline("main", tmp_path).from_iterable(iter([]), SCHEMA)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_files(tmp_path, name):
    pipeline = Pipeline()
    pipeline.from_iterable(pl.DataFrame(records(1, 2)).cast({"v": pl.UInt8, "ts": pl.Datetime("ns")})).to_file(
        tmp_path / name
    )
    pipeline.run()
    assert pipeline.from_file(tmp_path / name, SCHEMA).collect().to_dicts() == records(1, 2)


@pytest.mark.parametrize("kind", [pl.DataFrame.to_pandas, pl.DataFrame.to_arrow])
def test_tables_of_other_libraries(kind):
    pipeline, table = Pipeline(), kind(pl.DataFrame(records(1, 2)))
    assert pipeline.produce("in", table) == 2
    for stream in (pipeline.from_iterable(table), pipeline.from_topic("in", SCHEMA)):
        assert stream.collect().to_dicts() == records(1, 2)


def test_topics_with_keys_and_metadata():
    pipeline = Pipeline()
    pipeline.produce("in", pl.DataFrame(records(1, 2)))
    pipeline.from_topic("in", SCHEMA).key_by("k").sum("v").to_topic("out", options={"tag": "total"})
    pipeline.run()
    schema, metadata = {"text": str, "key": str, "tag": str}, {"key": "key", "tag": "tag"}
    ((text, key, tag),) = pipeline.from_topic("out", schema, format="raw", metadata=metadata).collect().rows()
    assert (json.loads(text), key, tag) == ({"k": "a", "sum": 3}, "a", "total")


def test_records_that_do_not_fit_the_schema_are_rejected():
    pipeline = Pipeline()
    stream = pipeline.from_iterable(iter([{"v": 1}, {"v": "x"}, None, 7, {}]), {"v": int})
    assert stream.collect()["v"].to_list() == [1, None]
    assert pipeline.rejects()["offset"].to_list() == [1, 2, 3]


@pytest.mark.parametrize("batched", [False, True])
def test_a_callback_that_raises_rejects_its_record(batched):
    pipeline, seen = Pipeline(), []
    one, many = lambda r: seen.append(6 // r["v"]), lambda f: seen.extend([6 // v for v in f["v"]])
    pipeline.from_callback(lambda emit: [emit({"v": v}) for v in (1, 0, 3)], {"v": int}).for_each(
        per_batch(many) if batched else one
    )
    assert (pipeline.run(), seen) == (Report(read=3, written=2, rejected=1), [6, 2])


def test_a_source_that_raises_stops_the_run_after_its_records():
    def numbers():
        yield {"v": 1}
        raise OSError("the line is down")

    pipeline, seen = Pipeline(), []
    pipeline.from_iterable(numbers(), {"v": int}).for_each(seen.append)
    with pytest.raises(Error, match="OSError: the line is down"):
        pipeline.run()
    assert seen == [{"v": 1}]


def test_changes_reach_a_callback_with_their_kind():
    pipeline, seen = Pipeline(), []
    pipeline.from_topic("in", SCHEMA).key_by("k").count().for_each(lambda r: seen.append((r["_op"], r["count"])))
    with pipeline:
        pipeline.produce("in", records(1))
        pipeline.catch_up()
        pipeline.produce("in", records(2))
        with pytest.raises(Error, match="running already"):
            pipeline.start()
    assert seen == [("+I", 1), ("-U", 1), ("+U", 2)]


def test_leaving_a_loop_ends_its_threads():
    before = set(threading.enumerate())
    endless = Pipeline().from_iterable(({"v": v} for v in itertools.count()), {"v": int})
    assert [record["v"] for record in itertools.islice(endless, 3)] == [0, 1, 2]
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_a_callback_can_stop_the_pipeline():
    pipeline = Pipeline()
    pipeline.from_topic("in", SCHEMA).for_each(lambda record: pipeline.stop())
    pipeline.produce("in", records(1))
    assert pipeline.run(follow=True) == Report(read=1, written=1, rejected=0)


def test_two_pipelines_share_a_folder_but_not_a_name(tmp_path):
    reader, seen = Pipeline("reader", tmp_path), []
    reader.from_topic("out", {"sum": int}).for_each(seen.append)
    with reader, sums(tmp_path) as writer:
        writer.produce("in", records(1, 2))
        with pytest.raises(Error, match="running already"):
            sums(tmp_path).run()
    assert seen == [{"sum": 1}]


def test_beside_asyncio():
    async def main():
        pipeline, seen = Pipeline(), asyncio.Queue()
        stream = pipeline.from_topic("in", SCHEMA).select("v")
        stream.for_each(seen.put)
        async with pipeline:
            pipeline.produce("in", records(1))
            assert await seen.get() == {"v": 1}
            with pytest.raises(Error, match="wait for itself"):
                pipeline.catch_up()
            pipeline.produce("in", records(2))
        assert seen.get_nowait() == {"v": 2}

        async def follow():
            async for record in stream:
                seen.put_nowait(record["v"])

        task = asyncio.create_task(follow())
        assert (await seen.get(), await seen.get()) == (1, 2)
        task.cancel()
        await asyncio.wait([task])
        assert not pipeline._environment.runs

    asyncio.run(main())


def test_a_tally_that_a_function_keeps_is_no_change(tmp_path):
    calls = []
    for value in (1, 2):
        pipeline = sums(tmp_path, lambda record: calls.append(record["v"]))
        pipeline.produce("in", records(value))
        pipeline.run()
    assert calls == [1, 2]


@pytest.mark.parametrize(
    ("ending", "while_starting"),
    [("SIGTERM", False), ("SIGTERM", True), ("SIGINT", False), ("SIGINT", True), ("exit", False)],
)
def test_a_program_that_ends_stops_cleanly(tmp_path, ending, while_starting):
    program = f"""
import os, signal, threading
from rsqldb_engine import Pipeline
from rsqldb_engine.jobs.runner import JobRunner
sent, start = threading.Event(), JobRunner.start
if {while_starting}:
    JobRunner.start = lambda job: (start(job), sent.wait())
pipeline = Pipeline("main", "data")
stream = pipeline.from_topic("in", {{"v": int}})
pipeline.produce("in", [{{"v": 1}}])
if {ending!r} == "exit":
    stream.for_each(print)
    pipeline.start()
else:
    stream.for_each(lambda record: (print(record), os.kill(os.getpid(), signal.{ending}), sent.set()))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pipeline.run(follow=True)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("{'v': 1}\n", -2 if ending == "SIGINT" else 0), done.stderr
    with Store(tmp_path / "data") as store:
        mark, steps = read_log(store, "pipeline main")
    assert mark.has_state
    assert not steps
