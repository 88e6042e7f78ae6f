from random import Random

import pytest

from rsqldb_engine.core.time import WatermarkLag
from rsqldb_engine.operators.aggregates.windowed.sessions import SessionAggregate
from rsqldb_engine.operators.windows.assign_sessions import AssignSessions
from tests.engine.operators.aggregates.trial import (
    SCHEMA,
    SECOND,
    Trial,
    call_sql,
    random_calls,
    random_changes,
    random_stream,
)

NAMES = {"schema": SCHEMA, "time": "t", "zone": None, "start": "since", "end": "until", "stamp": None}


def with_sessions(keys, gap_us):
    partition = ", ".join([*keys, "1"])
    return f"""(
        SELECT * EXCLUDE (begins, number), min(t) OVER one AS since,
            max(t) OVER one + to_microseconds({gap_us}) AS until
        FROM (
            SELECT *, count(*) FILTER (WHERE begins) OVER (PARTITION BY {partition} ORDER BY t) AS number
            FROM (
                SELECT *, epoch_us(t - lag(t) OVER (PARTITION BY {partition} ORDER BY t)) > {gap_us} AS begins
                FROM input)
        ) WINDOW one AS (PARTITION BY {partition}, number))"""


def follow(trial, random, query, *, early):
    for batch, watermark, rows in random_stream(random):
        trial.step(batch, watermark)
        trial.check(f"FROM ({query}) WHERE {early} OR epoch_us(until) < {watermark}", rows)
    trial.step(watermark=trial.operator.latest_timer_us() or watermark)
    trial.check(query, rows)
    assert trial.state.rows == 0


def random_shape(random):
    return random.choice([[], ["k"], ["k", "j"]]), random.choice([1, 2, 5]) * SECOND


@pytest.mark.parametrize("seed", range(20))
def test_sessions_are_aggregated(seed):
    random, early = Random(seed), seed % 2 == 0
    (keys, gap_us), calls = random_shape(random), random_calls(random, combinable=True)
    operator = SessionAggregate(
        keys=keys, calls=calls, gap_us=gap_us, watermark_lag=WatermarkLag(), early=early, labels={}, **NAMES
    )
    columns = ", ".join([*keys, *map(call_sql, calls), "since, until"])
    follow(
        Trial(operator, updating=early),
        random,
        f"SELECT {columns} FROM {with_sessions(keys, gap_us)} GROUP BY ALL",
        early=early,
    )


@pytest.mark.parametrize("seed", range(10))
def test_rows_get_the_bounds_of_their_session(seed):
    random, early = Random(seed), seed % 2 == 0
    keys, gap_us = random_shape(random)
    operator = AssignSessions(
        keys=keys, gap_us=gap_us, watermark_lag=WatermarkLag(), early=early, updating=False, **NAMES
    )
    follow(Trial(operator, updating=early), random, f"FROM {with_sessions(keys, gap_us)}", early=early)


@pytest.mark.parametrize("seed", range(10))
def test_removals_shrink_and_split_sessions(seed):
    random = Random(seed)
    keys, gap_us = random_shape(random)
    trial = Trial(
        AssignSessions(keys=keys, gap_us=gap_us, watermark_lag=None, early=False, updating=True, **NAMES), updating=True
    )
    for batch, rows in random_changes(random, updating=True):
        trial.step(batch.vstack(batch))
        trial.check(f"FROM {with_sessions(keys, gap_us)}", rows * 2)
