"""Watermarks at the sources, and the ends of input."""

import pytest

from rsqldb_engine.connectors.topic.topics import StartupMode
from rsqldb_engine.core.batch import SHARD_WATERMARK
from rsqldb_engine.core.time import END_OF_TIME, NO_WATERMARK
from rsqldb_engine.topology import OperatorNode, Topology
from tests.engine.runtime.rig import SECOND, Spy, at, event_time


@pytest.mark.parametrize("max_rows", [1, 2, 100])
def test_each_row_has_its_own_shards_watermark_whatever_the_batch(rig, max_rows):
    rig.topic("in", shards=2)
    rig.produce("in", [{"v": 0, "t": 5}, "broken", {"v": 1, "t": 3}, {"v": 2}, {"v": 3, "t": 9}, {"v": 4, "t": 1}], 0)
    rig.produce("in", [{"v": 5, "t": 100}, {"v": 6, "t": 2}], 1)
    rig.run(rig.chain(rig.source(event_time=event_time()), spy := Spy()), max_rows=max_rows)
    marks = dict(row for (batch,) in spy.batches for row in batch.select("v", SHARD_WATERMARK).rows())
    expected = [NO_WATERMARK, 5 * SECOND, 5 * SECOND, 5 * SECOND, 9 * SECOND, NO_WATERMARK, 100 * SECOND]
    assert marks == dict(enumerate(expected))
    assert spy.watermarks == sorted(spy.watermarks)
    assert spy.watermarks[-1] == 9 * SECOND


def test_a_topic_leaves_its_windows_open_for_the_next_run(rig):
    rig.produce("in", at(1, 12))
    assert rig.run(rig.windowed_count()).left_open
    rig.produce("in", at(13, 25))
    rig.run(rig.windowed_count())
    assert rig.windows() == [(0, 1), (10, 2)]


@pytest.mark.parametrize("crash", [False, True])
def test_draining_closes_windows_for_good_and_later_ones_still_work(rig, crash):
    rig.produce("in", at(1, 12))
    assert not rig.run(rig.windowed_count(), mode="drain", crash=crash).left_open
    rig.produce("in", at(19, 20, 21, 30))
    report = rig.run(rig.windowed_count())
    assert rig.windows() == [(0, 1), (10, 1), (20, 2)]
    assert rig.read("sys.rejects", "message") == ['{"t": 19}']
    assert (report.rejected, report.count("late"), report.left_open) == (1, 1, True)


def test_a_quiet_shard_holds_the_others_back_until_it_is_idle(rig):
    rig.topic("in", shards=2)
    rig.produce("in", at(1), 1)
    with rig.open(rig.windowed_count(), mode="follow") as run:
        rig.settle(run)
        rig.now_us += 59 * SECOND
        rig.produce("in", at(2, 15), 0)
        rig.settle(run)
        assert (rig.windows(), run.wait_s()) == ([], 1)
        rig.now_us += SECOND
        rig.settle(run)
        assert rig.windows() == [(0, 2)]
        assert [shard.idle for shard in run.report().sources[0].shards] == [False, True]
        rig.produce("in", at(3), 1)
        rig.settle(run)
    assert rig.read("sys.rejects", "shard", "offset") == [("1", 1)]


def test_idleness_counts_the_time_between_runs(rig):
    rig.topic("in", shards=2)
    rig.produce("in", at(1, 15))
    rig.run(rig.windowed_count())
    assert rig.windows() == []
    rig.now_us += 60 * SECOND
    rig.run(rig.windowed_count())
    assert rig.windows() == [(0, 1)]


def test_a_shard_with_a_backlog_is_never_idle(rig):
    rig.topic("in", shards=2)
    rig.produce("in", at(1, 50, 60), 0)
    with rig.open(rig.windowed_count(), max_rows=1) as run:
        run.step()
        rig.produce("in", at(2), 1)
        rig.now_us += 600 * SECOND
        rig.settle(run)
    assert rig.windows() == []


def test_the_time_spent_reading_a_table_makes_no_shard_idle(rig):
    rig.topic("in", shards=2)
    rig.produce("in", at(50))
    rig.produce("table", at(1, 2))
    sources = rig.source("in", event_time()), rig.source("table", backlog_first=True)
    with rig.open(Topology(sources), mode="follow", max_rows=1) as run:
        run.step()
        rig.produce("in", at(2), shard=1)
        rig.now_us += 600 * SECOND
        rig.settle(run)
        assert run.report().nodes[0].watermark_us == 2 * SECOND


def test_a_silent_source_holds_back_the_one_that_it_meets(rig):
    rig.produce("quiet", at(1))
    sources = rig.source("quiet", event_time()), rig.source("in", event_time())
    with rig.open(Topology((*sources, OperatorNode("spy", spy := Spy(), (0, 1)))), mode="follow") as run:
        rig.settle(run)
        rig.now_us += 600 * SECOND
        rig.produce("in", at(40))
        rig.settle(run)
        assert spy.watermarks[-1] == 1 * SECOND


def test_a_source_that_may_idle_rises_with_the_one_that_it_meets(rig):
    rig.produce("quiet", at(1))
    sources = rig.source("quiet", event_time(table_idles=True)), rig.source("in", event_time())
    with rig.open(Topology((*sources, OperatorNode("spy", spy := Spy(), (0, 1)))), mode="follow") as run:
        rig.settle(run)
        rig.now_us += 60 * SECOND
        rig.produce("in", at(40))
        rig.settle(run)
        assert spy.watermarks[-1] == 40 * SECOND
        rig.produce("quiet", at(2))
        rig.settle(run)
    assert spy.batches[-1][0][SHARD_WATERMARK].to_list() == [40 * SECOND]


def test_the_end_of_one_input_leaves_the_watermark_to_the_other(rig):
    rig.produce("ending", at(1))
    rig.produce("in", at(40))
    sources = rig.source("ending", event_time(), end=StartupMode("latest")), rig.source("in", event_time())
    report = rig.run(Topology((*sources, OperatorNode("spy", Spy(), (0, 1)))))
    assert [node.watermark_us for node in report.nodes] == [END_OF_TIME, 40 * SECOND, 40 * SECOND]


def test_a_wholly_quiet_source_can_close_its_windows_by_the_clock(rig):
    rig.produce("in", at(3))
    with rig.open(
        rig.windowed_count(quiet_close_us=5 * SECOND, idle_timeout_us=None), mode="follow", kept=False
    ) as run:
        rig.settle(run)
        assert run.wait_s() == 5
        rig.now_us += 6 * SECOND
        rig.settle(run)
        assert rig.windows() == []
        rig.now_us += SECOND
        rig.settle(run)
        assert (rig.windows(), run.wait_s()) == ([(0, 1)], None)


def test_a_row_from_the_far_future_is_rejected_and_closes_nothing(rig):
    rig.produce("in", [*at(991), "broken", *at(10**12, 992, 1001)])
    rig.run(rig.windowed_count(max_ahead_us=60 * SECOND))
    assert rig.windows() == [(990, 2)]
    assert rig.read("sys.rejects", "offset") == [1, 2]
    assert "max-ahead" in rig.read("sys.rejects", "reason")[1]


def test_processing_time_wakes_the_job(rig):
    rig.produce("in", at(0, 0))
    with rig.open(rig.windowed_count(processing_time=True), mode="follow", kept=False) as run:
        rig.settle(run)
        assert run.wait_s() == 10
        rig.now_us += 10 * SECOND
        rig.settle(run)
        assert (rig.windows(), run.wait_s()) == ([(1000, 2)], None)
