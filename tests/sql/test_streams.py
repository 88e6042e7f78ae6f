"""What shows only while a query runs: the order of a sorted stream, and rows that expire."""

import json

import pytest

from rsqldb.sql import planner
from tests.sql.sandbox import Sandbox, Stepper


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as opened:
        opened.execute("""
            CREATE TABLE a (k INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '2' SECOND);
            CREATE TABLE b (k INT);
        """)
        yield opened


def test_a_stream_ordered_by_event_time_writes_rows_as_the_watermark_passes_them(sandbox):
    stepper = Stepper(sandbox, sandbox.plan("SELECT k FROM a ORDER BY ts", use="job"), restores=True)
    assert not stepper.plan.writes[0].order
    for seconds, written in (([3, 1, 2], []), ([6, 5], [1, 2, 3]), ([4, 9], [1, 2, 3, 4, 5, 6])):
        sandbox.produce("a", [json.dumps({"k": each, "ts": each * 1000}) for each in seconds])
        stepper.settle()
        assert stepper.result()["k"].to_list() == written


def test_a_stream_ordered_by_another_column_is_not_held_back(sandbox):
    stepper = Stepper(sandbox, sandbox.plan("SELECT k FROM a ORDER BY k", use="job"), restores=True)
    sandbox.produce("a", ['{"k": 1}'])
    stepper.settle()
    assert stepper.result().rows() == [(1,)]


def settled(sandbox, stepper, *writes):
    """Each write is a restart and a checkpoint, which take far longer than a millisecond."""
    for topic, key in writes:
        sandbox.produce(topic, [json.dumps({"k": key})])
        stepper.settle()
    return sorted(stepper.result().rows())


@pytest.mark.parametrize(("hint", "kept"), [("'a' = '0'", 1), ("'y' = '1 d'", 2)])
def test_a_hint_sets_the_time_to_live_of_one_side_of_a_join(hint, kept, sandbox):
    sandbox.execute("SET 'state.ttl' = '1 ms'")
    plan = sandbox.plan(f"SELECT /*+ STATE_TTL({hint}) */ a.k FROM a JOIN b y ON a.k = y.k")
    stepper = Stepper(sandbox, plan, restores=True)
    assert settled(sandbox, stepper, ("a", 1), ("b", 2), ("a", 3), ("b", 1), ("a", 2)) == [(kept,)]


def test_a_hint_sets_the_time_to_live_of_groups(sandbox):
    plan = sandbox.plan("SELECT /*+ STATE_TTL('b' = '1 ms') */ k, COUNT(*) FROM b GROUP BY k")
    assert "freed 0.001 s after its last change" in planner.explain(plan)
    stepper = Stepper(sandbox, plan, restores=True)
    settled_counts = []
    for key in (1, 2, 1):
        sandbox.produce("b", [json.dumps({"k": key})])
        stepper.settle()
        settled_counts.append(stepper.sink.frames[-1].row(-1)[1])
    assert settled_counts == [1, 1, 1]
