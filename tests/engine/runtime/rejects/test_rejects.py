import json

import polars as pl
import pytest

from rsqldb_engine.connectors.rows import RowsSource
from rsqldb_engine.core.errors import RejectError
from rsqldb_engine.operators.aggregates.calls import AggregateCall
from rsqldb_engine.operators.aggregates.grouped import Aggregate
from rsqldb_engine.runtime.rejects.rejects import RejectsTopic
from rsqldb_engine.runtime.rejects.sources import OpenRejectsSource
from rsqldb_engine.topology import OperatorNode, SourceNode, Topology
from rsqldb_storage.store import Store
from tests.engine.runtime.rig import Rig, Spy, hundred_divided_by_v, values

V = {"v": pl.Int64()}


def division(rig):
    return rig.chain(rig.source(), hundred_divided_by_v(), columns=V)


def division_of_a_sum(rig):
    total = Aggregate(
        schema={"k": pl.String(), "t": pl.Int64()},
        keys=("k",),
        calls=(AggregateCall(function="sum", argument="t", output="v", dtype=pl.Int64()),),
        updating=False,
        closing=None,
        ttl_us=None,
        labels={},
    )
    columns = {"k": pl.String(), **V}
    return rig.chain(rig.source(), total, hundred_divided_by_v(["k"]), columns=columns, updating=True, key=("k",))


@pytest.mark.parametrize("max_rows", [1, 100])
def test_a_reject_has_its_place_and_its_raw_message(rig, max_rows):
    rig.produce("in", [{"v": 1}, b"{\xff", '{"v":  0, "other": "é"}', {"v": 2}])
    report = rig.run(division(rig), max_rows=max_rows)
    assert rig.read("out", "v") == [100, 50]
    assert rig.read("sys.rejects", "job", "source", "shard", "offset", "message") == [
        ("job", "in", "0", 1, "{?"),
        ("job", "in", "0", 2, '{"v":  0, "other": "é"}'),
    ]
    assert [node.rejected for node in report.nodes] == [1, 1, 0]
    assert report.reject_reasons[1].startswith("in, shard 0, offset 2: division by zero")


def test_rows_that_were_never_messages_show_their_values(rig):
    source = SourceNode("values", RowsSource(pl.DataFrame({"v": [1, 0]})))
    rig.run(rig.chain(source, hundred_divided_by_v(), columns=V))
    ((offset, message),) = rig.read("sys.rejects", "offset", "message")
    assert (offset, json.loads(message)) == (2, {"v": 0})


def test_a_message_that_fails_in_two_operators_is_rejected_once(rig):
    rig.produce("in", values(0, 1, 0))
    operators = [OperatorNode("divide", hundred_divided_by_v(), (0,)) for _ in range(2)]
    assert rig.run(Topology((rig.source(), *operators))).rejected == 2
    assert rig.read("sys.rejects", "offset") == [0, 2]


def test_a_removed_row_withdraws_its_reject(rig):
    rig.produce("in", [{"k": "a", "t": 0}, {"k": "a", "t": 5}])
    assert rig.run(division_of_a_sum(rig), max_rows=1).rejected == 0
    added, withdrawn = rig.read("sys.rejects")
    assert withdrawn == {**added, "withdrawn": True}
    assert (json.loads(added["message"]), added["offset"]) == ({"k": "a", "v": 0}, None)


def test_on_error_fail_stops_before_the_step_writes_and_loses_nothing(rig):
    rig.produce("in", values(1, 2, 0, 4))
    with pytest.raises(RejectError, match="in, shard 0, offset 2: division by zero"):
        rig.run(division(rig), max_rows=2, fail_on_reject=True)
    assert (rig.read("out", "v"), rig.read("sys.rejects")) == ([100, 50], [])
    rig.run(division(rig))
    assert rig.read("out", "v") == [100, 50, 25]


def test_a_row_too_large_for_its_topic_is_rejected_alone(rig):
    rig.topic("out", max_message_bytes=100)
    rig.produce("in", [{"k": "x" * 200}, {"k": "y"}])
    report = rig.run(rig.copy())
    assert (rig.read("out", "k"), report.rows_written, report.rejected) == (["y"], 1, 1)
    assert "100 bytes" in rig.read("sys.rejects", "reason")[0]


def test_rejects_of_two_stores_read_as_one_changelog(rig, tmp_path):
    rig.produce("in", [{"k": "a", "t": 0}, {"k": "a", "t": 5}])
    rig.run(division_of_a_sum(rig), max_rows=1)
    with Store() as memory:
        other = Rig(memory, tmp_path)
        other.produce("in", ["broken"])
        other.run(other.copy(), kept=False)
        topics = [rig.rejects, other.rejects, RejectsTopic(memory, "sys.none")]
        source = SourceNode(
            "rejects", OpenRejectsSource(topics, {"at": "offset"} | {"gone": "withdrawn"}), mark_origin=False
        )
        other.run(Topology((source, OperatorNode("spy", spy := Spy(), (0,)))), kept=False)
    assert spy.batches[0][0].rows() == [(None, False), (None, True), (0, False)]
