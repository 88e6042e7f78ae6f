import threading
from collections import Counter, deque
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pytest

from rsqldb_engine import Pipeline, per_record
from rsqldb_engine.api.udf.packing import packer, unpack

START = datetime(2025, 1, 1)
TEN_S = timedelta(seconds=10)


def at(seconds):
    return START + timedelta(seconds=seconds)


@pytest.fixture(params=[1, 3, None], ids=lambda rows: f"batches of {rows}")
def pipeline(request):
    return Pipeline(max_rows=request.param)


def keyed(pipeline, text):
    records = [{"k": word[0], "ts": at(int(word[1:]))} for word in text.split()]
    return pipeline.from_iterable(records, time="ts", delay="3 s").key_by("k")


def heard(record, context) -> Iterator[str]:
    context.state = (context.state or 0) + 1
    context.set_timer(TEN_S)
    yield f"heard {(context.time - START).seconds}"


def silent(name, context):
    yield f"{context.key['k']} silent at {(context.time - START).seconds} after {context.state}"
    context.state = None


def test_records_and_timers_come_in_the_order_of_time(pipeline):
    result = keyed(pipeline, "a2 a1 b3 a12 a30 a20").process(heard, silent).collect()
    assert result["value"].to_list() == [
        *("heard 1", "heard 2", "heard 3", "heard 12", "b silent at 13 after 1", "a silent at 22 after 3"),
        *("heard 30", "a silent at 40 after 1"),
    ]
    assert [reason[:4] for reason in pipeline.rejects()["reason"]] == ["late"]


def test_results_have_the_time_of_their_call(pipeline):
    windows = keyed(pipeline, "a1 a4 b12 b40").process(heard, silent).key_by().tumble("10 s").count()
    assert [((start - START).seconds, n) for start, _, n in windows.collect().rows()] == [
        *((0, 2), (10, 2), (20, 1), (40, 1), (50, 1))
    ]


def test_named_timers_and_one_that_repeats(pipeline):
    def begin(record, context) -> list[str]:
        if context.state is None:
            context.state = True
            context.set_timer(TEN_S, "tick")
            context.set_timer(at(15), "once")
            context.set_timer(at(16), "never")
            context.cancel_timer("never")

    def ring(name, context):
        if name == "tick":
            context.set_timer(TEN_S, "tick")
        return [f"{name} {(context.time - START).seconds}"]

    result = keyed(pipeline, "a0 a25 a31").process(begin, ring).collect()
    assert result["value"].to_list() == ["tick 10", "once 15", "tick 20", "tick 30", "tick 40"]


def test_records_that_a_filter_drops_still_move_time(pipeline):
    def tick(given, context) -> list[int]:
        context.set_timer(TEN_S)
        return [context.time.second]

    stream = pipeline.from_iterable([{"k": k, "ts": at(n * 9)} for n, k in enumerate("abbbb")], time="ts")
    result = stream.filter(lambda record: record["k"] == "a").key_by("k").process(tick, tick).collect()
    assert result["value"].to_list() == [0, 10, 20, 30, 40]


def test_a_call_that_raises_leaves_no_trace(pipeline):
    def note(record, context) -> Iterator[list[int]]:
        context.state = context.state or []
        context.state.append(second := record["ts"].second)
        context.set_timer(TEN_S)
        yield list(context.state)
        if second == 2:
            raise ValueError("two")
        if second == 4:
            context.state = object()

    def ring(name, context):
        if context.key == {"k": "b"}:
            context.set_timer(context.time)
        yield [context.time.second]

    result = keyed(pipeline, "a1 a2 a3 a4 b5").process(note, ring).collect()
    assert result.rows() == [("a", [1]), ("a", [1, 3]), ("b", [5]), ("a", [13])]
    assert [reason[:35] for reason in pipeline.rejects()["reason"]] == [
        "ValueError: two",
        "TypeError: state cannot hold a obje",
        "in a timer: ValueError: a timer can",
    ]


def test_with_no_event_time_timers_go_by_the_clock():
    pipeline, rang, seen = Pipeline(), threading.Event(), []
    wait = per_record(lambda record, context: context.set_timer(timedelta(milliseconds=30)), [{"at": datetime}])
    alerts = (
        pipeline.from_topic("t", {"k": str}).key_by("k").process(wait, lambda name, context: [{"at": context.time}])
    )
    alerts.for_each(lambda record: (seen.append(record), rang.set()))
    before = datetime.now(UTC).replace(tzinfo=None)
    with pipeline:
        pipeline.produce("t", [{"k": "a"}])
        assert rang.wait(30)
    assert before + timedelta(milliseconds=30) <= seen[0]["at"] <= datetime.now(UTC).replace(tzinfo=None)


def test_state_comes_back_as_it_was():
    state = {
        (1, "a"): [{2}, frozenset({(3,)}), deque([4], 5), Counter("aab"), (), [], 2**70, -0.0, b"x", None, True],
        7: [START, START.replace(tzinfo=UTC), date.max, time(1), timedelta(-1, 2, 3), Decimal("1.50")],
    }
    assert repr(unpack(packer()(state))) == repr(state)
