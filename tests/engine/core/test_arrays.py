from datetime import date, datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

from rsqldb_engine.core.arrays import gather
from rsqldb_engine.core.batch import INSTANT

COLUMNS = [
    pl.Series("", [1, None, -3], pl.Int8),
    pl.Series("*", [2**100, 0, None], pl.Int128),
    pl.Series("^.*$", [None, 0.5, float("inf")]),
    pl.Series("text", ["é" * 40, None, ""]),
    pl.Series("bytes", [b"\xff", b"", None]),
    pl.Series("flag", [True, None, False]),
    pl.Series("nothing", [None] * 3),
    pl.Series("amount", [Decimal("1.50"), None, Decimal("-2.25")], pl.Decimal(20, 2)),
    pl.Series("day", [date(2025, 1, 1), None, date(1969, 1, 1)]),
    pl.Series("instant", [None, datetime(2025, 1, 1), datetime(1, 1, 1)]).cast(INSTANT),
    pl.Series("list", [[1, None], None, []]),
    pl.Series("row", [{"a": 1}, None, {"a": None}]),
    pl.Series("map", [{"a": 1}, None, {}], pl.Map(pl.String, pl.Int64)),
]


@pytest.mark.parametrize("rows", [[], [4], [1, 2, 3], [5, 0, 0, 4, 1], [3, 2] * 400])
@pytest.mark.parametrize("uneven", [False, True])
def test_gathering_keeps_every_type_name_and_null(rows, uneven):
    frame = pl.concat([pl.DataFrame(COLUMNS)] * 2, rechunk=not uneven)
    frame = frame.hstack([pl.Series("whole", range(6))]).with_columns(literal=pl.lit("the same"))
    gathered = gather(frame, np.array(rows, np.int64))
    assert gathered.schema == frame.schema
    assert gathered.rows() == [frame.row(row) for row in rows]


def test_gathering_from_no_columns_keeps_the_height():
    assert gather(pl.DataFrame(height=3), np.array([2, 0, 0, 1])).shape == (4, 0)
