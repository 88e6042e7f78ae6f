"""DECIMAL arithmetic at every width, against Python's exact fractions."""

import math
import operator
import random
from fractions import Fraction

import polars as pl
import pytest

from tests.rsqldb.sql.functions.harness import bind, run
from tests.rsqldb.sql.functions.samples import decimal_value

TYPES = [(1, 0), (5, 2), (19, 0), (19, 19), (21, 18), (30, 5), (38, 0), (38, 18), (38, 38)]
OPERATIONS = {"a + b": operator.add, "a - b": operator.sub, "a * b": operator.mul, "a / b": operator.truediv}


def rounded(value, scale):
    return Fraction(math.floor(abs(value) * 10**scale + Fraction(1, 2)) * (-1 if value < 0 else 1), 10**scale)


def fitting(value, type_):
    value = rounded(value, type_.scale)
    return value if abs(value) < 10 ** (type_.precision - type_.scale) else None


def results(sql, left, right):
    rng = random.Random(f"{left}{right}")
    declared = f"a DECIMAL{left}, b DECIMAL{right}"
    sides = {"a": left, "b": right}
    frame = pl.DataFrame(
        pl.Series(name, [decimal_value(rng, *type_) for _ in range(120)], pl.Decimal(*type_))
        for name, type_ in sides.items()
    )
    type_ = bind(sql, declared).type
    for (a, b), (value, reason) in zip(frame.rows(), run(sql, declared, frame).rows(), strict=True):
        yield Fraction(a), Fraction(b), type_, None if reason else Fraction(value)


@pytest.mark.parametrize("left", TYPES)
@pytest.mark.parametrize("sql", OPERATIONS)
def test_arithmetic_is_exact_or_fails(sql, left):
    for right in TYPES:
        for a, b, type_, got in results(sql, left, right):
            wanted = None if sql == "a / b" and not b else fitting(OPERATIONS[sql](a, b), type_)
            # A sum also fails where an operand alone does not fit in the sum's type.
            if sql[2] in "+-" and None in (fitting(a, type_), fitting(b, type_)):
                wanted = None
            assert got == wanted, (a, b, left, right)


@pytest.mark.parametrize("left", TYPES)
def test_casts_and_rounding(left):
    for right in TYPES:
        for a, _, type_, got in results(f"CAST(a AS DECIMAL{right})", left, right):
            assert got == fitting(a, type_), (a, left, right)
    for places in (-39, -38, -3, 0, 1, 20):
        for a, _, type_, got in results(f"ROUND(a, {places})", left, left):
            assert got == fitting(rounded(a / Fraction(10) ** -places, 0) * Fraction(10) ** -places, type_), (a, places)
