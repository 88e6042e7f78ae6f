from collections import Counter
from random import Random

import polars as pl
import pytest

from rsqldb_engine.core.batch import ORIGIN
from rsqldb_engine.core.expressions import NOW, RANDOM, CompiledExpressions
from rsqldb_engine.operators.nondeterministic import MaterializeNonDeterministic
from tests.engine.operators.change_streams import BATCH_SIZES, Changes, Driver, frame

SCHEMA = {"value": pl.Int64()}
FORMULA = CompiledExpressions(
    (pl.col(NOW).cast(pl.Int64).alias("at"), pl.col(RANDOM).alias("bits")),
    failed=pl.col(RANDOM) % 4 == 0,
    reason=pl.format("bad luck: {}", RANDOM),
    reads_clock=True,
    reads_random=True,
)


@pytest.mark.parametrize("size", BATCH_SIZES)
@pytest.mark.parametrize("updating", [False, True])
def test_a_removal_gets_its_rows_values_or_withdraws_its_reject(updating, size):
    random = Random(size)
    stamp = MaterializeNonDeterministic(
        schema=SCHEMA, updating=updating, arrival="arrival", formula=FORMULA, labels={"value": "value"}
    )
    run = Driver(stamp, ["value", "at", "bits", "arrival"], updating=updating)
    rows = Changes(random, SCHEMA, lambda: (random.choice([1, 2, 3, None]),), updating)
    for now_us in range(20):
        changes = run.step(rows.batch(size), now_us=now_us)
        assert Counter(row[:1] for row in (run.result + run.rejects).elements()) == Counter(rows.rows)
        assert all(row[1] == now_us for row, weight in changes if weight > 0)
    arrivals = [row[3] for changes in run.log for row, weight in changes if weight > 0]
    assert arrivals == sorted(set(arrivals))


def test_numbers_an_append_only_input_and_passes_its_origin():
    stamp = MaterializeNonDeterministic(schema=SCHEMA, updating=False, arrival="arrival", formula=None, labels={})
    run = Driver(stamp, ["value", ORIGIN, "arrival"], updating=False)
    for _ in range(2):
        run.step(frame({**SCHEMA, ORIGIN: pl.Int64()}, [(7, 0), (8, 1)]))
    assert list(run.result) == [(7, 0, 0), (8, 1, 1), (7, 0, 2), (8, 1, 3)]
