import polars as pl
import pytest

from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.unnest import Unnest


def unnest(arrays, elements=("element",), *, outer=False, fields=False):
    operator = Unnest(array="array", keep=["id"], elements=elements, ordinal="place", outer=outer, fields=fields)
    rows = pl.DataFrame({"id": range(len(arrays)), "array": arrays, WEIGHT: -1})
    output = operator.process_batch([rows], Step(0, 0))
    assert output[WEIGHT].to_list() == [-1] * output.height
    return output.select("id", *elements, "place").rows()


ARRAYS = pl.Series([[5, None], [], None, [6]])


def test_gives_each_element_with_its_place():
    assert unnest(ARRAYS) == [(0, 5, 1), (0, None, 2), (3, 6, 1)]


def test_an_outer_one_pads_rows_without_elements():
    assert unnest(ARRAYS, outer=True) == [(0, 5, 1), (0, None, 2), (1, None, None), (2, None, None), (3, 6, 1)]


@pytest.mark.parametrize("array", [[], None])
def test_a_batch_may_have_no_elements(array):
    assert unnest(pl.Series([array], dtype=pl.List(pl.Int64))) == []


def test_spreads_the_fields_of_rows():
    arrays = pl.Series([[{"x": 1, "y": "a"}, None]])
    assert unnest(arrays, ["x", "y"], fields=True) == [(0, 1, "a", 1), (0, None, None, 2)]


def test_spreads_the_entries_of_maps():
    maps = pl.Series([{"a": 1, "b": None}, {}], dtype=pl.Map(pl.String, pl.Int64))
    rows = unnest(maps, ["key", "value"], outer=True, fields=True)
    assert rows == [(0, "a", 1, 1), (0, "b", None, 2), (1, None, None, None)]
