from collections import Counter
from random import Random

import polars as pl
import pytest

from rsqldb_engine.operators.upsert import Upsert
from tests.engine.operators.change_streams import BATCH_SIZES, Changes, Driver, frame

SCHEMA = {"key": pl.String(), "value": pl.Int64()}
MESSAGES = {**SCHEMA, "gone": pl.Boolean()}


def driver(arrival=None, ttl_us=None):
    upsert = Upsert(schema=SCHEMA, key=["key"], deleted="gone", arrival=arrival, ttl_us=ttl_us)
    return Driver(upsert, [*SCHEMA, *([arrival] if arrival else [])], updating=True)


@pytest.mark.parametrize("size", BATCH_SIZES)
@pytest.mark.parametrize("arrival", [None, "arrival"])
def test_gives_each_keys_latest_row(arrival, size):
    random = Random(size)

    def make_message():
        return random.choice(["a", "b", "c", "", None]), random.choice([1, 2, None]), random.random() < 0.3

    run, messages = driver(arrival), Changes(random, MESSAGES, make_message, False)
    for _ in range(25):
        changes = run.step(messages.batch(size))
        latest = {key: (key, value, number, gone) for number, (key, value, gone) in enumerate(messages.rows)}
        assert run.result == Counter(row[: len(run.columns)] for row in latest.values() if not row[3])
        assert len({row for row, _ in changes}) == len(changes), "an unchanged row is removed and added again"


def test_a_repeated_message_renews_its_row_and_an_expired_row_is_not_retracted():
    run = driver(ttl_us=10)
    run.step(frame(MESSAGES, [("a", 1, False), ("b", 1, False)]), now_us=0)
    assert run.step(frame(MESSAGES, [("a", 1, False)]), now_us=8) == []
    assert run.step(frame(MESSAGES, [("a", None, True), ("b", None, True)]), now_us=16) == [(("a", 1), -1)]
