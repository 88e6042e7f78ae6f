from collections import Counter
from random import Random

import polars as pl
import pytest

from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.time import END_OF_TIME, WatermarkLag
from rsqldb_engine.operators.joins.side import Side
from rsqldb_engine.operators.joins.temporal import TemporalJoin
from tests.engine.operators.change_streams import BATCH_SIZES, Changes, Driver, frame
from tests.engine.operators.joins import reference
from tests.engine.operators.joins.reference import moment

PROBE = {"lk": pl.String(), "lv": pl.Int64(), "lt": TIMESTAMP}
TABLE = {"rk": pl.String(), "rv": pl.Int64(), "rt": TIMESTAMP}
VERSIONS = {**TABLE, "gone": pl.Boolean()}


def driver(kind, condition="none", lags_us=(0, 0)):
    join = TemporalJoin(
        kind=kind,
        probe=Side(PROBE, ["lk"], time="lt", watermark_lag=WatermarkLag(lags_us[0])),
        table=Side(VERSIONS, ["rk"], time="rt", watermark_lag=WatermarkLag(lags_us[1])),
        deleted="gone",
        condition=reference.CONDITIONS[condition],
        outputs=[*PROBE, *TABLE],
        labels={name: name for name in (*PROBE, *TABLE)},
    )
    return Driver(join, [*PROBE, *TABLE], updating=False)


def expected(kind, condition, probes, versions):
    result, rejects = Counter(), Counter()
    for probe in probes:
        past = sorted((row for row in versions if row[0] == probe[0] and row[2] <= probe[2]), key=lambda row: row[2])
        current = [row[:3] for row in past[-1:] if not row[3]]
        rows, failed = reference.join(kind, [probe], current, reference.equal_keys, condition, len(TABLE))
        result, rejects = result + rows, rejects + failed
    return result, rejects


@pytest.mark.parametrize("size", BATCH_SIZES)
@pytest.mark.parametrize("lags_us", [(0, 0), (5, 0), (0, 5)])
@pytest.mark.parametrize(("kind", "condition"), [("inner", "none"), ("left", "failing")])
def test_each_probe_gets_the_version_of_its_time(kind, condition, lags_us, size):
    random, watermark_us = Random(f"{kind} {lags_us} {size}"), 100

    def make_row(lag_us):
        time = moment(watermark_us - lag_us + random.randint(0, 8))
        return random.choice(["hot", "hot", "a", "b", None]), random.choice([0, 1, 2, 3, 4, None]), time

    probes = Changes(random, PROBE, lambda: make_row(lags_us[0]), False)
    versions = Changes(random, VERSIONS, lambda: (*make_row(lags_us[1]), random.random() < 0.2), False)
    run = driver(kind, condition, lags_us)
    for _ in range(10):
        batches = probes.batch(size), versions.batch(min(size, 8))
        watermark_us += random.randint(0, 4)
        run.step(*batches, watermark_us=watermark_us)
        due = [row for row in probes.rows if row[2] < moment(watermark_us - lags_us[1])]
        assert (run.result, run.rejects) == expected(kind, condition, due, versions.rows)
    run.step(None, None, watermark_us=1000)
    assert (run.result, run.rejects) == expected(kind, condition, probes.rows, versions.rows)
    assert run.counts["unmatched"] == len(probes.rows) - run.result.total()
    last = {row[0]: row for row in sorted(versions.rows, key=lambda row: row[2])}
    assert run.rows_held("versions") == sum(key is not None for key in last)


def test_versions_outlast_the_end_of_time():
    run = driver("inner")
    versions = frame(VERSIONS, [("a", 1, moment(10), False), ("a", 2, moment(50), False)])
    run.step(frame(PROBE, [("a", 0, moment(20))]), versions, watermark_us=20)
    assert run.operator.latest_timer_us() == 21
    assert len(run.step(None, None, watermark_us=END_OF_TIME)) == 1
    changes = run.step(frame(PROBE, [("a", 0, moment(30))]), None, watermark_us=31)
    assert changes == [(("a", 0, moment(30), "a", 1, moment(10)), 1)]
