"""A step whose output is large writes it in pieces, and a replay of it is exact."""

import polars as pl
import pytest

from rsqldb_engine.connectors.topic.topics import TopicSink
from rsqldb_engine.core.errors import RejectError
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.operators.calc import Calc
from rsqldb_engine.operators.ranking.top_n import TopN
from rsqldb_engine.operators.unnest import Unnest
from rsqldb_engine.runtime.log.step_log import StepLog
from tests.engine.runtime.rig import hundred_divided_by_v, values

V = {"v": pl.Int64()}


def counting_down(rig, *others):
    """For a row with v: the rows v, v - 1, ... 1."""
    lists = CompiledExpressions((pl.int_ranges(pl.col("v"), pl.col("t").fill_null(0), -1).alias("all"),))
    return rig.chain(
        rig.source(),
        Calc(condition=None, outputs=lists, keep=(), labels={}),
        Unnest(array="all", keep=(), elements=["v"], ordinal=None, outer=False, fields=False),
        *others,
        columns=V,
    )


@pytest.fixture
def writes(monkeypatch):
    """The size of each write. While the list has a `fatal` length, a write fails after it is made."""
    write = TopicSink.write

    class Writes(list):
        fatal = None

    def noting(self, encoded, sequence):
        write(self, encoded, sequence)
        noted.append(len(encoded.messages))
        if len(noted) == noted.fatal:
            raise SystemError("crash")

    noted = Writes()
    monkeypatch.setattr(TopicSink, "write", noting)
    return noted


@pytest.mark.parametrize("fatal", [1, 4, 9])
def test_a_step_that_crashed_between_pieces_is_finished_exactly(rig, writes, fatal):
    rig.produce("in", values(*[5] * 20))
    writes.fatal = fatal
    with pytest.raises(SystemError):
        rig.run(counting_down(rig), piece_bytes=900)
    assert 0 < len(rig.read()) < 100
    assert max(writes) <= 15
    for _ in range(2):  # Another size of piece, and then a run from a checkpoint.
        rig.produce("in", values(2, 2, 2))
        rig.run(counting_down(rig), piece_bytes=100)
    assert rig.read("out", "v") == [5, 4, 3, 2, 1] * 20 + [2, 1] * 6


def test_a_step_that_was_logged_with_no_piece_size_is_replayed_whole(rig, writes, monkeypatch):
    add_step = StepLog.add_step
    rig.produce("in", values(*[5] * 20))
    with monkeypatch.context() as patch:
        patch.setattr(StepLog, "add_step", lambda log, record: add_step(log, record._replace(piece_bytes=0)))
        rig.run(counting_down(rig), crash=True)
    rig.run(counting_down(rig), piece_bytes=100)
    assert (writes, len(rig.read())) == ([100, 100], 100)


def test_a_bad_row_in_a_later_piece_stops_the_job_again_in_a_replay(rig):
    rig.produce("in", [*values(*[5] * 20), {"v": 1, "t": -1}])
    for _ in range(2):
        with pytest.raises(RejectError):
            rig.run(counting_down(rig, hundred_divided_by_v()), piece_bytes=900, fail_on_reject=True)
    rig.run(counting_down(rig, hundred_divided_by_v()))
    assert len(rig.read()) == 101


def test_a_full_limit_ends_the_step_and_a_query(rig):
    rig.produce("in", values(*[5] * 1000))
    limit = TopN(
        schema=V,
        partition=(),
        order=(),
        ranking="row_number",
        limit=3,
        rank=None,
        updating=False,
        closing=None,
        first_wins=True,
        ttl_us=None,
    )
    report = rig.run(counting_down(rig, limit), kept=False, piece_bytes=900, max_rows=100)
    assert rig.read("out", "v") == [5, 4, 3]
    assert (report.nodes[0].rows_in, report.nodes[2].rows_out) == (100, 10)
