from dataclasses import replace
from itertools import pairwise
from random import Random

import numpy as np
import polars as pl
import pytest

from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.time import END_OF_TIME, WatermarkLag
from rsqldb_engine.operators.over.calls import Frame, OverCall
from rsqldb_engine.operators.over.over import Over
from rsqldb_engine.state.indexed_state import IndexedState
from tests.engine.operators.aggregates.trial import (
    ORDERED,
    SCHEMA,
    SECOND,
    Trial,
    call_sql,
    frame_of,
    order_sql,
    random_call,
    random_changes,
    random_stream,
)

TIES = [SortKey("id")]
UNITS = {"t": SECOND, "id": 20, "j": 0.5, "x": 0.25, "d": 0.25}
RANKS = ["row_number", "rank", "dense_rank"]


def over(calls, order, *, partition=(), schema=SCHEMA, ties=TIES, updating=False, watermark_lag=None, ttl_us=None):
    arguments = {"updating": updating, "watermark_lag": watermark_lag, "ttl_us": ttl_us, "labels": {}}
    operator = Over(schema=schema, partition=partition, order=order, ties=ties, calls=calls, **arguments)
    return Trial(operator, updating=watermark_lag is None)


def random_frame(random, order, looks_ahead):
    offsets = [-4, -2, -1, 0, 0, 1, 3] if looks_ahead else [-5, -2, -1, 0, 0]
    start, end = sorted(random.choices(offsets, k=2))
    unit = 1 if random.random() < 0.5 else UNITS.get(order[0].column, 0) if len(order) == 1 else 0
    return Frame(
        "rows" if unit == 1 else "range",
        None if random.random() < 0.35 else start * unit,
        None if looks_ahead and random.random() < 0.15 else end * unit,
    )


def random_over_call(random, output, order, *, looks_ahead):
    frame = random_frame(random, order, looks_ahead)
    if random.random() < 0.6:
        call = random_call(random, output)
        shared = {name: getattr(call, name) for name in ("function", "argument", "dtype", "filter", "skip_nulls")}
        distinct = call.distinct and call.function not in ORDERED
        return OverCall(output=output, frame=frame, distinct=distinct, separator="|", **shared)
    function = random.choice(
        [*RANKS, "lag", "nth_value", *["lead", "ntile", "percent_rank", "cume_dist"] * looks_ahead]
    )
    dtype = pl.Float64() if function in ("percent_rank", "cume_dist") else pl.Int64()
    offset, default = random.randint(function not in ("lag", "lead"), 3), random.choice([None, "id"])
    options = {"offset": offset, "default": default, "skip_nulls": offset > 0 and random.random() < 0.3}
    return OverCall(function=function, argument="n", output=output, dtype=dtype, frame=frame, **options)


def window_sql(call, partition, order):
    """Aggregates list their frame's rows first, as DuckDB's windows do not take all that its groups do."""

    def window(keys, frame=""):
        return f"OVER (PARTITION BY {', '.join([*partition, '1'])} ORDER BY {order_sql(keys) or 1} {frame})"

    def bound(offset, unbounded):
        if not offset:
            return f"UNBOUNDED {unbounded}" if offset is None else "CURRENT ROW"
        timed = call.frame.unit == "range" and order[0].column == "t"
        distance = f"to_microseconds({abs(offset)})" if timed else abs(offset)
        return f"{distance} {'PRECEDING' if offset < 0 else 'FOLLOWING'}"

    total, nulls = [*order, *TIES], "IGNORE NULLS" * call.skip_nulls
    if call.function in ("lag", "lead"):
        return f"{call.function}(n, {call.offset}, {call.default or 'NULL'} {nulls}) {window(total)}"
    if call.function in ("row_number", "ntile"):
        return f"{call.function}({call.offset if call.function == 'ntile' else ''}) {window(total)}"
    if call.aggregate is None and call.function != "nth_value":
        return f"{call.function}() {window(order)}"
    frame = f"{call.frame.unit} BETWEEN {bound(call.frame.start, 'PRECEDING')} AND {bound(call.frame.end, 'FOLLOWING')}"
    members = f"list(id) {window(total if call.frame.unit == 'rows' else order, frame)}"
    if call.aggregate is None:
        eligible = f"n IS NOT NULL OR {not call.skip_nulls}"
        return members, f"(list(n ORDER BY {order_sql(total)}) FILTER (WHERE {eligible}))[{call.offset}]"
    return members, call_sql(replace(call.aggregate, order=tuple(total) if call.function in ORDERED else ()))


def query(calls, partition, order):
    inner, outer = [], []
    for call in calls:
        sql = window_sql(call, partition, order)
        inner.append(f"{sql if isinstance(sql, str) else sql[0]} AS {call.output}")
        members = f"(SELECT {sql[1]} FROM input WHERE list_contains(framed.{call.output}, id))"
        outer.append(call.output if isinstance(sql, str) else members)
    framed = f"(SELECT *, {', '.join(inner)} FROM input) AS framed"
    return f"SELECT {', '.join([*SCHEMA, *outer])} FROM {framed}"


@pytest.mark.parametrize("seed", range(60))
def test_an_updating_output_equals_batch_sql(seed, tmp_path):
    random, updating = Random(seed), seed % 4 > 0
    columns = random.choice([[], ["t"], ["t"], ["id"], ["id"], ["x"], ["d"], ["s"], ["j", "t"]])
    order = [SortKey(column, random.random() < 0.4, random.random() < 0.5) for column in columns]
    calls = [random_over_call(random, f"out{n}", order, looks_ahead=True) for n in range(random.choice([1, 1, 2, 3]))]
    partition = random.choice([[], ["k"], ["k", "j"]])
    trial, twin = (over(calls, order, partition=partition, updating=updating) for _ in range(2))
    if seed % 7 == 0:
        twin.restore_at_every_step(tmp_path)
    for batch, rows in random_changes(random, updating=updating, steps=7):
        assert trial.step(batch) == twin.step(batch)
        assert trial.state.rows == len(rows)
        if random.random() < 0.25:
            trial.check(query(calls, partition, order), rows)
    trial.check(query(calls, partition, order), rows)


@pytest.mark.parametrize("seed", range(40))
def test_on_event_time_rows_are_written_once_the_watermark_has_passed(seed):
    random, order = Random(seed), [SortKey("t")]
    calls = [random_over_call(random, f"out{n}", order, looks_ahead=False) for n in range(random.choice([1, 1, 2, 3]))]
    partition = random.choice([[], ["k"]])
    trial = over(calls, order, partition=partition, watermark_lag=WatermarkLag())
    for batch, watermark, rows in random_stream(random, steps=7):
        trial.step(batch, watermark)
        assert len(trial.rows) == (frame_of(rows)["t"].cast(pl.Int64) < watermark).sum()
    trial.step(watermark=END_OF_TIME)
    trial.check(query(calls, partition, order), rows)


def total(frame, function="sum", **options):
    return OverCall(function=function, argument="n", output="out", dtype=pl.Int64(), frame=frame, **options)


def numbers(values, **columns):
    return pl.DataFrame({"n": np.array(values), **columns})


@pytest.fixture
def rows_found(monkeypatch):
    counts, find = [], IndexedState.find

    def counted(*arguments, **options):
        found = find(*arguments, **options)
        counts.append(len(found))
        return found

    monkeypatch.setattr(IndexedState, "find", counted)
    return counts


@pytest.mark.parametrize(
    ("call", "added"),
    [
        (total(Frame("rows", -3, 2)), [11, 5001, 9001]),
        (total(Frame("range", -6, 0)), [11, 5001, 9001]),
        (total(Frame("range", None, 0)), [10_001]),
        (total(Frame("rows", 0, 0), "rank"), [10_001]),
    ],
)
def test_a_change_in_a_large_partition_reads_only_its_neighbours(call, added, rows_found):
    trial = over([call], [SortKey("n")], schema={"n": pl.Int64()}, ties=[])
    trial.step(numbers(range(0, 10_000, 2)))
    assert len(trial.step(numbers(added))) <= 33
    assert sum(rows_found) <= 30


@pytest.mark.parametrize(
    "call",
    [
        total(Frame("rows", -3, 0)),
        total(Frame("range", -3, 0)),
        total(Frame("range", None, 0)),
        total(Frame("rows", 0, 0), "rank"),
        total(Frame("rows", 0, 0), "lag", skip_nulls=True),
        total(Frame("rows", None, 0), "nth_value", offset=3),
    ],
)
@pytest.mark.parametrize("processing_time", [False, True])
def test_on_time_only_what_frames_reach_is_kept(call, processing_time):
    trial = over(
        [call], [SortKey("n")], schema={"n": pl.Int64()}, ties=[], watermark_lag=WatermarkLag(0, processing_time)
    )
    for start in range(0, 500, 100):
        assert len(trial.step(numbers(range(start, start + 100)), start + 100, now=start + 99)) == 100
    assert trial.state.rows <= 4


@pytest.mark.parametrize("frame", [Frame("rows", None, 0), Frame("rows", -300, 7), Frame("rows", -5, None)])
@pytest.mark.parametrize("function", ["sum", "max", "first_value"])
def test_long_frames(function, frame):
    random = Random(0)
    rows = [(n, random.choice([0] * 8 + [1, 2]), random.randrange(1000)) for n in range(2000)]
    schema, call = dict.fromkeys(["id", "j", "n"], pl.Int64()), total(frame, function)
    trial = over([call], TIES, partition=["j"], schema=schema)
    trial.step(frame_of(rows[:1200], schema))
    trial.step(frame_of(rows[1200:], schema))
    start, end = ("UNBOUNDED" if offset is None else abs(offset) for offset in (frame.start, frame.end))
    window = f"PARTITION BY j ORDER BY id ROWS BETWEEN {start} PRECEDING AND {end} FOLLOWING"
    trial.check(f"SELECT *, {function}(n) OVER ({window}) FROM input", rows, schema)


@pytest.mark.parametrize("seed", range(8))
def test_long_sliding_frames_read_each_row_a_few_times(seed, rows_found):
    random, schema = Random(seed), dict.fromkeys(["t", "id", "j", "n"], pl.Int64())
    unit, length = random.choice([("rows", 70), ("rows", 400), ("range", 30), ("range", 300)])
    functions = ["sum", "min", "count"] + ["first_value"] * (unit == "rows")
    calls = [replace(total(Frame(unit, -length, 0), function), output=function) for function in functions]
    rows = [(n // 3, n, random.choice([0] * 20 + [1, 1, 2]), random.choice([None, n, 7 - n])) for n in range(1500)]
    trial = over(calls, [SortKey("t")], partition=["j"], schema=schema, watermark_lag=WatermarkLag())
    for start, end in pairwise([0, *sorted(random.sample(range(1500), 30)), 1500]):
        trial.step(frame_of(rows[start:end], schema), end // 3)
    order = "t, id" if unit == "rows" else "t"
    window = f"(PARTITION BY j ORDER BY {order} {unit} {length} PRECEDING)"
    trial.check(f"SELECT *, {', '.join(f'{name}(n) OVER {window}' for name in functions)} FROM input", rows, schema)
    assert sum(rows_found) < 3 * len(rows)
    assert unit == "range" or trial.state.rows <= 3 * (length + 1)


def test_a_row_whose_sum_overflows_is_rejected_until_it_fits():
    trial = over([total(Frame("rows", -1, 0))], [SortKey("n")], schema={"n": pl.Int64()}, ties=[], updating=True)
    large = 2**62
    trial.step(numbers([large, large + 1], **{WEIGHT: [1, 1]}))
    assert (trial.rows, trial.rejected.total()) == ([(large, large)], 1)
    trial.step(numbers([large], **{WEIGHT: [-1]}))
    assert (trial.rows, trial.rejected.total()) == ([(large + 1, large + 1)], 0)


def test_the_removal_of_an_expired_row_does_nothing():
    trial = over(
        [total(Frame("rows", None, 0))], [SortKey("n")], schema={"n": pl.Int64()}, ties=[], updating=True, ttl_us=10
    )
    trial.step(numbers([1, 2], **{WEIGHT: [1, 1]}))
    assert trial.step(numbers([1, 3], **{WEIGHT: [-1, 1]}), now=20) == [((3, 3), 1)]
