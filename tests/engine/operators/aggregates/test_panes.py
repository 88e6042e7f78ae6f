from random import Random

import pytest

from rsqldb_engine.core.batch import INSTANT
from rsqldb_engine.core.time import WatermarkLag
from rsqldb_engine.core.windows import Windows
from rsqldb_engine.operators.aggregates.windowed.panes import PaneAggregate
from tests.engine.operators.aggregates.trial import SCHEMA, SECOND, Trial, call_sql, random_calls, random_stream

SHAPES = [(10, 2, False), (7, 3, False), (2, 5, False), (4, 4, False), (60, 1, False), (12, 3, True), (60, 1, True)]
QUARTER = 900 * SECOND


def panes(keys, calls, windows, schema=SCHEMA, watermark_lag=None):
    names = {"time": "t", "start": "since", "end": "until", "stamp": None, "labels": {}}
    operator = PaneAggregate(
        schema=schema, keys=keys, calls=calls, watermark_lag=watermark_lag or WatermarkLag(), windows=windows, **names
    )
    return Trial(operator, updating=False)


def query(keys, calls, windows, origin_us, local="epoch_us(t)", closed="true"):
    """`origin_us` is a multiple of the size and the step."""
    end = f"{origin_us + windows.offset_us + windows.size_us} + n * {windows.step_us}"
    start = f"e - {windows.size_us}"
    if windows.cumulative:
        size, offset = windows.size_us, windows.offset_us
        start = f"floor((e - 1 - {offset}) / {size})::BIGINT * {size} + {offset}"
    return f"""
        SELECT {", ".join([*keys, *map(call_sql, calls), "make_timestamp(b), make_timestamp(e)"])}
        FROM input JOIN (SELECT {end} AS e, {start} AS b FROM range(-100, 400) r(n)) ON {local} >= b AND {local} < e
        WHERE {closed} GROUP BY {", ".join([*keys, "b, e"])}"""


@pytest.mark.parametrize("seed", range(28))
def test_each_window_is_written_when_the_watermark_reaches_its_end(seed):
    random = Random(seed)
    size, step, cumulative = SHAPES[seed % len(SHAPES)]
    windows = Windows(size * SECOND, step * SECOND, random.choice([0, 1, -13]) * SECOND, cumulative)
    keys, calls = random.choice([[], ["k"], ["k", "j"]]), random_calls(random, combinable=True)
    trial, twin = panes(keys, calls, windows), panes(keys, calls, windows)
    for batch, watermark, rows in random_stream(random):
        assert trial.step(batch, watermark) == twin.step(batch, watermark)
        trial.check(query(keys, calls, windows, 0, closed=f"e <= {watermark}"), rows)
    trial.step(watermark=trial.operator.latest_timer_us() or watermark)
    trial.check(query(keys, calls, windows, 0), rows)
    assert trial.state.rows == 0


@pytest.mark.parametrize("change_us", [1_743_296_400 * SECOND, 1_761_440_400 * SECOND], ids=["forward", "back"])
@pytest.mark.parametrize("lag_us", [0, 2 * QUARTER])
def test_no_window_is_written_twice_when_the_clocks_change(change_us, lag_us):
    windows, schema = Windows(2 * QUARTER, QUARTER, zone="Europe/Berlin"), {**SCHEMA, "t": INSTANT}
    calls = random_calls(Random(1), combinable=True)
    trial = panes([], calls, windows, schema, WatermarkLag(lag_us))
    stream = list(random_stream(Random(5), start_us=change_us - 6 * QUARTER, tick_us=QUARTER // 15, steps=30))
    rows = stream[-1][2]
    for batch, watermark, _ in stream:
        trial.step(batch.cast({"t": INSTANT}), watermark + lag_us)
    assert watermark > change_us + 4 * QUARTER
    trial.step(watermark=trial.operator.latest_timer_us() or watermark)
    trial.check(query([], calls, windows, change_us, "epoch_us(timezone('Europe/Berlin', t))"), rows, schema)
