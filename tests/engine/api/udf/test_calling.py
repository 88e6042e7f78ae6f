from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, NamedTuple, TypedDict

import numpy as np
import polars as pl
import pytest

from rsqldb_engine.api.errors import PipelineError
from rsqldb_engine.api.udf.calling import call_batch, call_each, convert
from rsqldb_engine.api.udf.types import dtype_of


class Typed(TypedDict):
    a: int


@dataclass
class Data:
    a: int


class Named(NamedTuple):
    a: int


@pytest.mark.parametrize(
    ("declared", "dtype"),
    [
        (int | None, pl.Int64),
        (Iterator[str], pl.List(pl.String)),
        (dict[str, float], pl.Map(pl.String, pl.Float64)),
        (Annotated[int, pl.Int8], pl.Int8),
        (pl.UInt32, pl.Int64),
        (pl.Datetime("ns", "Europe/Paris"), pl.Datetime("us", "UTC")),
        ([{"a": int}], pl.List(pl.Struct({"a": pl.Int64}))),
        *[(record, pl.Struct({"a": pl.Int64})) for record in (Typed, Data, Named)],
    ],
)
def test_types(declared, dtype):
    assert dtype_of(declared) == dtype


@pytest.mark.parametrize("declared", [list, dict, int | str, object, "int", pl.List, None])
def test_types_that_say_too_little(declared):
    with pytest.raises(PipelineError, match="cannot have the type"):
        dtype_of(declared)


NOON = datetime(2025, 1, 1, 12)
FITS = [
    (int, [1, np.int32(2)], [1, 2], [1.5, "3", 2**63, [1]]),
    (float, [1, 1.5, np.float32(2)], [1.0, 1.5, 2.0], ["1"]),
    (bool, [True, np.False_], [True, False], [1]),
    (str, ["a"], ["a"], [1, b"a", "\ud800"]),
    (datetime, [NOON, NOON.replace(hour=14, tzinfo=timezone(timedelta(hours=2)))], [NOON, NOON], [3, date.min]),
    (pl.Datetime("us", "UTC"), [NOON], [NOON.replace(tzinfo=UTC)], ["2025-01-01"]),
    (pl.Decimal(4, 2), [Decimal("1.5"), 2], [Decimal("1.50"), 2], [Decimal(100), 1.5]),
    (list[int], [[1, None], (), (2,)], [[1, None], [], [2]], [["a"], "ab", 1]),
    (dict[str, int], [{"a": 1}, {}], [{"a": 1}, {}], [{"a": "b"}, [1]]),
    (Typed, [{"a": 1, "b": 2}, {}, Data(2), Named(3)], [{"a": 1}, {"a": None}, {"a": 2}, {"a": 3}], [{"a": "x"}, 1]),
]


@pytest.mark.parametrize(("declared", "good", "expected", "bad"), FITS)
def test_a_value_that_does_not_fit_fails_alone_wherever_it_stands(declared, good, expected, bad):
    dtype = dtype_of(declared)
    converted = convert([*bad, *good, None, *bad], dtype)
    assert converted.values.dtype == dtype
    assert converted.values.to_list() == [None] * len(bad) + expected + [None] * (1 + len(bad))
    assert converted.failed.tolist() == [True] * len(bad) + [False] * (len(good) + 1) + [True] * len(bad)


def test_each_record_is_called_once():
    calls = []

    def inverse(number):
        calls.append(number)
        yield 6 // number

    called = call_each(inverse, [1, 0, 2], pl.List(pl.Int64))
    assert (called.values.to_list(), calls) == ([[6], None, [3]], [1, 0, 2])
    assert called.reasons.to_list() == ["ZeroDivisionError: integer division or modulo by zero"]


def test_a_batch_is_halved_down_to_the_rows_that_raise():
    sizes = []

    def parse(frame):
        sizes.append(frame.height)
        return frame["text"].cast(pl.Int32)

    frame = pl.DataFrame({"text": ["x" if n in (5, 700) else str(n) for n in range(1000)]})
    called = call_batch(parse, frame, pl.Int64())
    assert called.values.to_list() == [None if n in (5, 700) else n for n in range(1000)]
    assert sorted(called.errors) == [5, 700]
    assert len(sizes) < 45


@pytest.mark.parametrize(
    "result", [lambda f: f["a"].to_numpy(), lambda f: f["a"].to_list(), lambda f: f["a"].to_arrow()]
)
def test_a_batch_function_may_give_any_column(result):
    assert call_batch(result, pl.DataFrame({"a": [1, 2]}), pl.Float64()).values.to_list() == [1.0, 2.0]


def test_a_batch_function_is_not_cut_to_fit():
    frame = pl.DataFrame({"a": [1.5]})
    assert call_batch(lambda f: f["a"], frame, pl.Int64()).errors == {0: "TypeError: 1.5 is not of type Int64"}
    assert "2 values for 1" in call_batch(lambda f: [1, 2], frame, pl.Int64()).errors[0]
