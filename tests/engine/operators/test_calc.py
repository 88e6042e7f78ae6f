from collections import Counter

import polars as pl

from rsqldb_engine.core.batch import ORIGIN
from rsqldb_engine.core.expressions import RANDOM, CompiledExpressions
from rsqldb_engine.core.step import REASON, Step
from rsqldb_engine.operators.calc import Calc
from tests.engine.operators.change_streams import Driver, frame

SCHEMA = {"n": pl.Int64()}
N = pl.col("n")
SHARE = CompiledExpressions(((12 // N).alias("share"),), failed=N.eq_missing(0), reason=pl.lit("division by zero"))


def compute(condition=None, outputs=None, keep=("n",)):
    return Calc(condition=condition, outputs=outputs, keep=keep, labels={"n": "n"})


def test_a_row_that_the_condition_drops_cannot_fail():
    run = Driver(compute(CompiledExpressions(((N > 0).alias("holds"),)), SHARE), ["n", "share"], updating=False)
    assert run.step(frame(SCHEMA, [(3,), (0,), (None,), (4,)])) == [((3, 4), 1), ((4, 3), 1)]
    assert not run.rejects


def test_removing_a_failed_row_withdraws_its_reject():
    run = Driver(compute(outputs=SHARE), ["n", "share"], updating=True)
    run.step(frame(SCHEMA, [(0,), (2,)], [1, 1]))
    assert run.rejects == Counter({(0, "division by zero"): 1})
    run.step(frame(SCHEMA, [(0,)], [-1]))
    assert (run.result, run.rejects) == (Counter({(2, 6): 1}), Counter())


def test_a_row_whose_condition_fails_is_rejected_with_its_origin():
    condition = CompiledExpressions((pl.lit(True).alias("holds"),), failed=N == 0, reason=pl.format("{} is bad", N))
    step = Step(0, 0)
    output = compute(condition).process_batch([pl.DataFrame({"n": [1, 0], ORIGIN: [5, 6]})], step)
    assert output.to_dicts() == [{"n": 1, ORIGIN: 5}]
    assert step.rejected[0].rows.to_dicts() == [{"n": 0, ORIGIN: 6, REASON: "0 is bad"}]


def test_rows_are_still_counted_with_constant_outputs_or_none():
    rows = frame(SCHEMA, [(1,), (2,)])
    assert compute(keep=()).process_batch([rows], Step(0, 0)).shape == (2, 0)
    assert compute(outputs=CompiledExpressions((pl.lit(7).alias("c"),)), keep=()).process_batch(
        [rows], Step(0, 0)
    ).rows() == [
        (7,),
        (7,),
    ]


def test_random_bits_repeat_only_when_a_step_is_replayed():
    def draw(number, seed=0, name="bits"):
        formula = CompiledExpressions((pl.col(RANDOM).alias(name),), reads_random=True)
        return (
            compute(outputs=formula).process_batch([frame(SCHEMA, [(1,), (1,)])], Step(number, 0, seed))[name].to_list()
        )

    assert draw(1) == draw(1)
    assert len({*draw(1), *draw(2), *draw(1, seed=1), *draw(1, name="others")}) == 8
