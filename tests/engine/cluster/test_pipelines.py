"""The functional API on workers. Its functions are packed and unpacked as they are for Ray."""

import threading
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta

import polars as pl
import pytest

import rsqldb
from rsqldb_engine import Context, Error, Pipeline
from rsqldb_engine.cluster.providers import pickling
from rsqldb_engine.cluster.worker_pool import LocalWorkerProvider

CLICK = {"user": int, "n": int, "at": datetime}


@pytest.fixture(autouse=True)
def functions_are_sent(monkeypatch):
    monkeypatch.setattr(LocalWorkerProvider, "serialize", lambda self, make_factory: pickling.serialized(make_factory))


def clicks(first, count=40):
    return [{"user": n * n % 11, "n": n, "at": n * 1000} for n in range(first, first + count)]


def watch(click, context: Context) -> Iterator[int]:
    context.state = (context.state or 0) + 1
    context.set_timer(timedelta(seconds=3))
    yield context.state


def tick(name, context: Context) -> Iterator[int]:
    context.set_timer(timedelta(seconds=3))
    yield -1


def digits(so_far, click) -> int:
    return (so_far * 7 + click["n"]) % 1_000_003


def halves(click) -> list[int]:
    return [click["n"] // 2] * 2


def results(folder, counts):
    pipeline, seen = Pipeline("p", folder), {"timers": [], "joined": []}
    lock = threading.Lock()  # It cannot be sent, and need not be.

    def keep(name):
        def kept(record):
            with lock:
                seen[name].append(tuple(record.values()))

        return kept

    stream = pipeline.from_topic("clicks", CLICK, time="at", delay="5 s")
    names = pipeline.from_iterable([{"user": n, "name": f"u{n}"} for n in range(11)])
    stream.key_by("user").process(watch, tick).for_each(keep("timers"))
    stream.key_by("user").aggregate(0, digits).to_topic("folded")
    stream.flat_map(half=halves).key_by("half").tumble("10 s").aggregate(total=pl.col("n").sum()).to_topic("windows")
    stream.key_by("user").lookup(names.key_by("user")).for_each(keep("joined"))
    with pipeline:
        for round, workers in enumerate(counts):
            pipeline.produce("clicks", clicks(round * 40))
            pipeline.catch_up()
            pipeline.rescale(workers)
    pipeline.run(drain=True)
    folded = pipeline.from_topic("folded", {"user": int, "value": int}).collect()
    windows = pipeline.from_topic("windows", {"half": int, "total": int}).collect()
    return [*map(Counter, seen.values()), dict(folded.rows()), Counter(windows.rows())]


def test_rescaled_while_it_runs(tmp_path):
    assert all(alone := results(tmp_path / "alone", (0, 0, 0, 0)))
    assert results(tmp_path / "spread", (2, 3, 0, 3)) == alone


def test_with_sql_and_a_registered_function(tmp_path):
    with rsqldb.connect(tmp_path) as db:

        @db.function
        def doubled(n: int) -> int:
            return 2 * n

        db.execute("CREATE TABLE clicks (`user` INT, n BIGINT)")
        db.produce("clicks", [{"user": n % 2, "n": n} for n in range(10)])
        pipeline = db.pipeline("p", parallelism=2)
        pipeline.create_table(
            "sums", pipeline.from_sql("SELECT `user`, doubled(n) AS n FROM clicks").key_by("user").sum("n")
        )
        assert pipeline.run().read == 10
        assert sorted(db.query("SELECT * FROM sums")) == [(0, 40), (1, 50)]


def test_what_is_refused(tmp_path):
    with pytest.raises(Error, match="needs a data folder"):
        Pipeline(parallelism=2)
    with pytest.raises(Error, match="from 0 to 256"):
        Pipeline("p", tmp_path, parallelism=-1)
    pipeline, lock = Pipeline("p", tmp_path), threading.Lock()
    pipeline.from_topic("clicks", CLICK).filter(lambda click: not lock.locked()).to_topic("out")
    with pipeline:
        with pytest.raises(Error, match="cannot be sent to its workers"):
            pipeline.rescale(2)
        pipeline.produce("clicks", clicks(0))
        assert pipeline.catch_up().written == 40
