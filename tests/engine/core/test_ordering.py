import polars as pl

from rsqldb_engine.core.ordering import SortKey, sort, sorted_by

ROWS = pl.DataFrame({"a": [1, None, 2, 1, 2], "b": ["x", "y", None, "x", "z"], "n": range(5)})


def test_each_column_has_its_own_direction_and_place_for_nulls_and_ties_keep_their_order():
    order = [SortKey("a", descending=True), SortKey("b", nulls_last=False)]
    assert sort(ROWS, order)["n"].to_list() == [2, 4, 0, 3, 1]
    assert ROWS.select(sorted_by(pl.col("n"), order))["n"].to_list() == [2, 4, 0, 3, 1]
