import polars as pl

from rsqldb_engine.core.batch import ORIGIN, WEIGHT
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.union import Union
from tests.engine.operators.change_streams import frame


def test_lines_up_columns_weights_and_origins():
    appended = pl.DataFrame({"b": ["x"], ORIGIN: [4], "a": [1]})
    updated = frame({"a": pl.Int64(), "b": pl.String()}, [(2, "y")], [-1])
    output = Union(columns=["a", "b"], updating=True).process_batch([appended, None, updated], Step(0, 0))
    assert output.select("a", "b", WEIGHT, ORIGIN).rows() == [(1, "x", 1, 4), (2, "y", -1, None)]


def test_counts_rows_that_have_no_columns():
    output = Union(columns=[], updating=False).process_batch(
        [pl.DataFrame(height=2), pl.DataFrame(height=3)], Step(0, 0)
    )
    assert output.shape == (5, 0)
