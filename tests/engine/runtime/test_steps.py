"""What each step takes."""

import threading

import polars as pl
import pytest

from rsqldb_engine.connectors.blackhole import BlackholeSink
from rsqldb_engine.connectors.rows import RowsSource
from rsqldb_engine.core.time import END_OF_TIME
from rsqldb_engine.runtime.input import batch_scheduler
from rsqldb_engine.runtime.options import JobOptions
from rsqldb_engine.runtime.task import open_task
from rsqldb_engine.topology import OperatorNode, SinkNode, SourceNode, Topology
from tests.engine.runtime.rig import SECOND, Spy, at, event_time, values


def two_inputs(first, second, spy):
    return Topology((first, second, OperatorNode("spy", spy, (0, 1))))


def heights(spy):
    return [tuple(0 if batch is None else batch.height for batch in batches) for batches in spy.batches]


def test_a_step_takes_what_has_arrived_up_to_the_cap(rig):
    rig.produce("in", values(*range(7)))
    report = rig.run(rig.chain(rig.source(), spy := Spy()), max_rows=3)
    assert heights(spy) == [(3,), (3,), (1,)]
    assert rig.read("out", "v") == list(range(7))
    assert [(node.rows_in, node.rows_out) for node in report.nodes] == [(7, 7)] * 3


def test_bytes_cap_a_step_too(rig):
    rig.produce("in", [{"k": "x" * 100_000}] * 10)
    rig.run(rig.chain(rig.source(), spy := Spy()), max_bytes=250_000)
    assert max(heights(spy)) <= (3,)
    assert len(rig.read()) == 10


def test_one_step_takes_many_shards(rig):
    rig.topic("in", shards=40)
    for shard in range(40):
        rig.produce("in", values(shard), shard)
    assert rig.run(rig.copy()).steps == 1
    assert sorted(rig.read("out", "v")) == list(range(40))


def test_there_is_a_step_even_with_no_input(rig):
    nothing = SourceNode("values", RowsSource(pl.DataFrame(schema={"v": pl.Int64})))
    rig.run(Topology((nothing, OperatorNode("spy", spy := Spy(), (0,)))), kept=False)
    assert spy.watermarks == [END_OF_TIME]


def test_rows_with_no_columns_keep_their_number(rig):
    source = SourceNode("values", RowsSource(pl.DataFrame(height=5)), mark_origin=False)
    rig.run(Topology((source, OperatorNode("spy", spy := Spy(), (0,)))), kept=False, max_rows=3)
    assert heights(spy) == [(3,), (2,)]


def test_a_run_ends_where_the_topic_ended_when_it_began(rig):
    rig.produce("in", values(1, 2))
    with rig.open(rig.copy(), max_rows=1) as run:
        while not run.finished:
            run.step()
            rig.produce("in", values(9))
        assert run.report().sources[0].backlog == 1
    assert rig.read("out", "v") == [1, 2]


def test_the_report_shows_progress(rig):
    rig.produce("in", values(*range(10)))
    with rig.open(rig.copy(), max_rows=4) as run:
        run.step()
        (source,) = run.report().sources
    assert (source.name, source.done + source.backlog) == ("in", 10)
    assert 0 < source.done < 10


def test_a_table_is_read_before_the_rows_that_probe_it_also_while_following(rig):
    rig.produce("in", values(1, 2))
    rig.produce("table", values(*range(5)))
    topology = two_inputs(rig.source(), rig.source("table", backlog_first=True), spy := Spy())
    with rig.open(topology, mode="follow", max_rows=2) as run:
        rig.settle(run)
        rig.produce("in", values(3))
        rig.produce("table", values(*range(3)))
        rig.settle(run)
    assert heights(spy) == [(0, 2), (0, 2), (2, 1), (0, 2), (1, 1)]


def test_a_table_that_keeps_growing_does_not_starve_its_probes(rig):
    rig.produce("in", values(1))
    rig.produce("table", values(1, 2, 3))
    topology = two_inputs(rig.source(), rig.source("table", backlog_first=True), spy := Spy())
    with rig.open(topology, mode="follow", max_rows=1) as run:
        for _ in range(3):
            run.step()
            rig.produce("table", values(4, 5))
    assert heights(spy)[-1] == (1, 1)


def test_a_sparse_source_does_not_run_ahead_of_a_dense_one(rig):
    rig.produce("dense", at(*(t // 10 for t in range(1000))))
    rig.produce("sparse", at(*range(100)))
    topology = two_inputs(rig.source("dense", event_time()), rig.source("sparse", event_time()), spy := Spy())
    rig.run(topology, max_rows=10)
    reached = [0, 0]
    for batches in spy.batches:
        reached = [old if batch is None else batch["t"].max() for old, batch in zip(reached, batches, strict=True)]
        assert abs(reached[0] - reached[1]) <= 11
    assert reached == [99, 99]


def test_a_following_source_waits_for_a_silent_one_until_that_is_idle(rig, monkeypatch):
    monkeypatch.setattr(batch_scheduler, "MAX_LEAD_ROWS", 20)
    rig.produce("fast", at(*range(100)))
    rig.produce("slow", at(0))
    topology = two_inputs(rig.source("fast", event_time()), rig.source("slow", event_time()), Spy())
    with rig.open(topology, mode="follow", max_rows=10, kept=False) as run:
        rig.settle(run)
        assert run.report().sources[0].done == 30
        assert run.wait_s() == 60
        rig.now_us += 60 * SECOND
        rig.settle(run)
        assert run.report().sources[0].done == 100


@pytest.mark.parametrize(("max_rows", "is_overlapped"), [(10, False), (batch_scheduler.MIN_OVERLAPPED_MESSAGES, True)])
def test_only_large_steps_of_a_backlog_go_to_other_threads(rig, max_rows, is_overlapped):
    class Noting(BlackholeSink):
        def write(self, encoded, sequence):
            threads.add(threading.current_thread())

    threads = set()
    rig.produce("in", values(*range(3 * max_rows)))
    topology = Topology((rig.source(), SinkNode("out", Noting(), 0, {"v": pl.col("v")})))
    with open_task("job", topology, JobOptions(max_rows=max_rows), rejects=rig.rejects, threaded=True) as task:
        rig.settle(task)
    assert (threads != {threading.current_thread()}) == is_overlapped


def test_a_sink_that_keeps_nothing_waits_for_no_flush(rig):
    rig.produce("in", values(*range(50)))
    before = rig.store.flushes[0]
    rig.run(Topology((rig.source(), SinkNode("out", BlackholeSink(), 0, {"v": pl.col("v")}))), max_rows=1)
    assert rig.store.flushes[0] - before < 20
