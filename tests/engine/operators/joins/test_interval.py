from random import Random

import polars as pl
import pytest

from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.time import END_OF_TIME, WatermarkLag
from rsqldb_engine.operators.joins.interval import IntervalJoin
from rsqldb_engine.operators.joins.side import Side
from tests.engine.operators.change_streams import Changes, Driver, frame
from tests.engine.operators.joins import reference

LEFT = {"lk": pl.String(), "lv": pl.Int64(), "lt": TIMESTAMP}
RIGHT = {"rk": pl.String(), "rv": pl.Int64(), "rt": TIMESTAMP}


def driver(kind, lower_us, upper_us, watermark_lags, condition="none", null_safe=False):
    outputs = reference.output_columns(kind, LEFT, RIGHT)
    join = IntervalJoin(
        kind=kind,
        left=Side(LEFT, ["lk"], time="lt", watermark_lag=watermark_lags[0]),
        right=Side(RIGHT, ["rk"], time="rt", watermark_lag=watermark_lags[1]),
        null_safe=[null_safe],
        lower_us=lower_us,
        upper_us=upper_us,
        condition=reference.CONDITIONS[condition],
        outputs=outputs,
        mark="found" if kind == "mark" else None,
        labels={name: name for name in (*LEFT, *RIGHT)},
    )
    return Driver(join, outputs + ["found"] * (kind == "mark"), updating=False)


@pytest.mark.parametrize("condition", reference.CONDITIONS)
@pytest.mark.parametrize("kind", reference.KINDS)
def test_equals_nested_loops(kind, condition):
    for size, lower_us, upper_us in ((2, -3, 4), (6, 0, 0), (10, 2, 6), (16, -7, -2), (4, 1, -1)):
        check(Random(f"{kind} {condition} {size}"), kind, condition, size, lower_us, upper_us)


def check(random, kind, condition, size, lower_us, upper_us):
    lags_us, null_safe, watermark_us = (random.randint(0, 3), random.randint(0, 3)), random.random() < 0.3, 100

    def make_row(lag_us):
        time = reference.moment(watermark_us - lag_us + random.randint(0, 8))
        return random.choice(["hot", "hot", "a", "b", None]), random.choice([0, 1, 2, 3, 4, None]), time

    def meet(one, other):
        near = lower_us <= (other[2] - one[2]) / reference.MICROSECOND <= upper_us
        return near and reference.equal_keys(one, other, null_safe)

    left = Changes(random, LEFT, lambda: make_row(lags_us[0]), False)
    right = Changes(random, RIGHT, lambda: make_row(lags_us[1]), False)
    run = driver(kind, lower_us, upper_us, [WatermarkLag(lag_us) for lag_us in lags_us], condition, null_safe)
    for _ in range(8):
        batches = left.batch(size), right.batch(size)
        watermark_us += random.randint(0, 4)
        run.step(*batches, watermark_us=watermark_us)
    run.step(None, None, watermark_us=random.choice([END_OF_TIME, run.operator.latest_timer_us() or END_OF_TIME]))
    assert (run.result, run.rejects) == reference.join(kind, left.rows, right.rows, meet, condition, len(RIGHT))
    assert run.rows_held("left", "right") == 0
    assert run.operator.latest_timer_us() is None


def test_tells_of_an_absence_just_when_no_partner_can_come():
    run = driver("left", 0, 10, [WatermarkLag(), WatermarkLag()])
    order = ("a", 1, reference.moment(100))
    assert run.step(frame(LEFT, [order]), None, watermark_us=110) == []
    assert run.operator.latest_timer_us() == 111
    assert run.step(None, None, watermark_us=111) == [((*order, None, None, None), 1)]


def test_tells_of_an_absence_by_the_clock():
    run = driver("anti", 0, 10, [WatermarkLag(processing_time=True)] * 2)
    order = ("a", 1, reference.moment(100))
    run.step(frame(LEFT, [order]), None, now_us=100)
    assert run.operator.wake_at_us() == 111
    assert run.step(None, None, now_us=110) == []
    assert run.step(None, None, now_us=111) == [(order, 1)]
    assert run.operator.wake_at_us() is None


def test_goes_on_after_the_end_of_time():
    run = driver("inner", 0, 10, [WatermarkLag(), WatermarkLag()])
    run.step(frame(LEFT, [("a", 1, reference.moment(100))]), None, watermark_us=END_OF_TIME)
    run.step(frame(LEFT, [("a", 2, reference.moment(200))]), None, watermark_us=200)
    assert len(run.step(None, frame(RIGHT, [("a", 3, reference.moment(205))]), watermark_us=205)) == 1
