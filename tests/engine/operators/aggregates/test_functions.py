"""The arithmetic of aggregates, against exact fractions."""

import datetime
import math
import statistics
from decimal import Decimal
from fractions import Fraction
from random import Random

import polars as pl
import pytest

from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.operators.aggregates.calls import AggregateCall
from rsqldb_engine.operators.aggregates.grouped import Aggregate
from tests.engine.operators.aggregates.trial import Trial

INF, NAN, DOUBLE = math.inf, math.nan, pl.Float64()


class Total(Trial):
    def __init__(self, function, argument_type, dtype, *, removals=True):
        self.argument_type = argument_type
        call = AggregateCall(function=function, argument="v", output="out", dtype=dtype)
        arguments = {"keys": [], "closing": None, "ttl_us": None, "labels": {"out": "total"}}
        operator = Aggregate(schema={"v": argument_type}, calls=[call], updating=removals, **arguments)
        super().__init__(operator, updating=True)

    def change(self, add=(), remove=()):
        values = pl.Series([*remove, *add], dtype=self.argument_type)
        self.step(pl.DataFrame({"v": values, WEIGHT: [-1] * len(remove) + [1] * len(add)}))
        return self.rows[0][0] if self.rows else "rejected"


@pytest.mark.parametrize("seed", range(8))
def test_removed_floats_leave_no_trace(seed):
    random, live = Random(seed), []
    total, variance = Total("sum", DOUBLE, DOUBLE), Total("var_pop", DOUBLE, DOUBLE)
    for _ in range(12):
        removed = [live.pop(random.randrange(len(live))) for _ in range(len(live) * 3 // 4)]
        added = [random.uniform(-1, 1) * 10.0 ** random.choice([-320, -100, 0, 0, 0, 20, 150]) for _ in range(3)]
        live += added
        assert total.change(added, removed) == pytest.approx(math.fsum(live), rel=1e-15, abs=0)
        assert variance.change(added, removed) == pytest.approx(statistics.pvariance(live), rel=1e-14, abs=1e-300)


def test_infinities_and_nan_can_be_taken_back():
    total = Total("sum", DOUBLE, DOUBLE)
    assert total.change([0.1, INF]) == INF
    assert total.change([-INF]) == "NaN"
    assert total.change(remove=[INF]) == -INF
    assert total.change([NAN], [-INF]) == "NaN"
    assert total.change([1.7e308, 1.7e308], [NAN]) == INF
    assert total.change(remove=[1.7e308, 1.7e308]) == 0.1
    assert total.change(remove=[0.1]) is None


@pytest.mark.parametrize("removals", [False, True])
def test_variance_is_unharmed_by_a_large_mean(removals):
    variance, values = Total("var_samp", DOUBLE, DOUBLE, removals=removals), [1e15 + n / 4 for n in (4, 7, 13, 16, 1)]
    assert variance.change(values[:1]) is None
    variance.change(values[1:3])
    assert variance.change(values[3:]) == pytest.approx(statistics.variance(values), rel=1e-14)
    assert variance.change([INF]) == "NaN"


@pytest.mark.parametrize("removals", [False, True])
def test_nan_is_the_greatest_float(removals):
    least, most = (Total(function, DOUBLE, DOUBLE, removals=removals) for function in ("min", "max"))
    assert (least.change([NAN, None]), most.change([-INF, None])) == ("NaN", -INF)
    assert (least.change([INF]), most.change([NAN, INF])) == (INF, "NaN")


@pytest.mark.parametrize(
    ("dtype", "largest"),
    [
        (pl.Int64(), 2**63 - 1),
        (pl.Int64(), -(2**63)),
        (pl.Decimal(38, 0), Decimal(10**38 - 1)),
        (pl.Decimal(38, 10), Decimal("-" + "9" * 28 + "." + "9" * 10)),
    ],
)
def test_a_sum_that_overflows_is_rejected_until_it_fits(dtype, largest):
    total = Total("sum", dtype, dtype)
    assert total.change([largest]) == largest
    assert total.change([largest]) == "rejected"
    assert total.change([largest] * 3) == "rejected"
    assert total.reasons == ["overflow: total is too large for its type"]
    assert total.change(remove=[largest] * 4) == largest
    assert total.rejected.total() == 0


@pytest.mark.parametrize(
    ("precision", "scale", "result_scale"), [(10, 2, 2), (10, 2, 6), (30, 0, 6), (38, 30, 30), (5, 0, 30)]
)
def test_the_mean_of_decimals_is_exact_with_halves_away_from_zero(precision, scale, result_scale):
    random, units = Random(precision), []
    mean = Total("avg", pl.Decimal(precision, scale), pl.Decimal(38, result_scale))
    for unit in [-1, -2, 0, 9, *(random.randint(-(10 ** (precision - 1)), 10 ** (precision - 1)) for _ in range(12))]:
        units.append(unit)
        exact = Fraction(sum(units), len(units)) * 10 ** (result_scale - scale)
        rounded = math.floor(abs(exact) + Fraction(1, 2)) * (1 if exact > 0 else -1)
        assert mean.change([Decimal(f"{unit}e-{scale}")]) == Decimal(f"{rounded}e-{result_scale}")


def test_the_mean_of_integers_outlives_their_sum():
    assert Total("avg", pl.Int64(), DOUBLE).change([2**63 - 1] * 3) == 2.0**63


def test_intervals_add_up():
    dtype, minute = pl.Duration("us"), datetime.timedelta(minutes=1)
    assert Total("sum", dtype, dtype).change([minute, 2 * minute]) == 3 * minute
    assert Total("avg", dtype, dtype).change([minute, 2 * minute]) == 1.5 * minute


@pytest.mark.parametrize("removals", [False, True])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (pl.Int8(), [-128, 127]),
        (pl.Float32(), [0.5, 1.5]),
        (pl.Binary(), [b"a", b"b"]),
        (pl.Date(), [datetime.date(1, 1, 1), datetime.date(2000, 1, 1)]),
        (pl.Time(), [datetime.time(1), datetime.time(2)]),
        (pl.Datetime("us", "UTC"), [datetime.datetime(year, 1, 1, tzinfo=datetime.UTC) for year in (1960, 2000)]),
        (pl.Null(), [None, None]),
    ],
)
def test_extremes_of_other_types(dtype, values, removals):
    for function, expected in zip(("min", "max"), values, strict=True):
        total = Total(function, dtype, dtype, removals=removals)
        assert total.change([None]) is None
        assert total.change(values) == expected
