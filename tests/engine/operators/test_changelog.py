from collections import Counter
from random import Random

import polars as pl
import pytest

from rsqldb_engine.operators.changelog import Changelog
from tests.engine.operators.change_streams import BATCH_SIZES, Changes, Driver, frame

SCHEMA = {"name": pl.String(), "value": pl.Int64()}
MESSAGES = {**SCHEMA, "gone": pl.Boolean()}


def driver(arrival=None, schema=SCHEMA):
    changelog = Changelog(schema=schema, deleted="gone", arrival=arrival, labels={name: name for name in schema})
    return Driver(changelog, [*schema, *([arrival] if arrival else [])], updating=True)


@pytest.mark.parametrize("size", BATCH_SIZES)
@pytest.mark.parametrize("arrival", [None, "arrival"])
def test_equals_applying_the_messages_one_by_one(arrival, size):
    random = Random(size)

    def make_message():
        return random.choice(["a", "b", None]), random.choice([1, 1, 1, None]), random.random() < 0.5

    run, messages = driver(arrival), Changes(random, MESSAGES, make_message, False)
    for _ in range(25):
        run.step(messages.batch(size))
        standing, rejects = [], Counter()
        for number, (*row, gone) in enumerate(messages.rows):
            if not gone:
                standing.append((*row, number))
            elif equal := [entry for entry in standing if list(entry[:2]) == row]:
                standing.remove(equal[0])
            else:
                rejects[(*row, "the message deletes a row that is not there")] += 1
        assert run.result == Counter(entry[: len(run.columns)] for entry in standing)
        assert run.rejects == rejects
        assert run.rows_held("ledger") == len(standing)


def test_an_update_that_changes_nothing_gives_nothing():
    run = driver()
    run.step(frame(MESSAGES, [("a", 1, False)]))
    assert run.step(frame(MESSAGES, [("a", 1, True), ("a", 1, False)])) == []


def test_counts_rows_that_have_no_columns():
    run = driver(schema={})
    run.step(pl.DataFrame({"gone": [False, False, False]}))
    run.step(pl.DataFrame({"gone": [True, True, False]}))
    assert run.result == Counter({(): 2})
