"""Whatever its arguments, a function is refused when planned, or else runs on any data without raising."""

import itertools
import random

import polars as pl
import pytest

from rsqldb.common.errors import SqlError
from rsqldb.sql.functions import call, can_fail, cast, is_strict
from rsqldb.sql.functions.registry import FUNCTIONS
from rsqldb.sql.ir.expressions import Call
from rsqldb.sql.ir.expressions import columns_of as read_by
from tests.rsqldb.sql.functions.harness import bind, checked, columns_of
from tests.rsqldb.sql.functions.samples import DECLARED, sample_frame

COLUMNS = columns_of(DECLARED)
CONSTANTS = "NULL; 0; -1; 2; 9223372036854775807; 0.5; TRUE; ''; 'a'; '$.a'; 'yyyy-MM-dd X'; 'MONTH'; 'UTC'; 'HOST'"
ARGUMENTS = [*COLUMNS.values(), *map(bind, CONSTANTS.split(";"))]
WRITTEN_BY_THE_PARSER = {"cast", "try_cast", "case", "json_value", "json_query", "json_object", "json_exists"}
ENTRIES = {e.name: e for e in FUNCTIONS.values() if not (e.internal or e.volatile or e.name in WRITTEN_BY_THE_PARSER)}
ZONE = "Asia/Kolkata"


def exercise(expression, rows):
    if "CURRENT_TIMESTAMP" in repr(expression).upper():
        return
    frame = sample_frame().head(rows).rename({name: column.name for name, column in COLUMNS.items()})
    outcome = checked(expression, frame)
    assert can_fail(expression) or outcome["reason"].is_null().all(), expression
    if isinstance(expression, Call) and is_strict(expression):
        for argument in expression.arguments:
            hidden = checked(argument, frame)["value"].is_null() & outcome["reason"].is_null()
            assert outcome["value"].filter(hidden).is_null().all(), expression


def accepted_calls(entry, rng, count):
    least = sum(not parameter.optional for parameter in entry.parameters)
    for _ in range(150 * count):
        try:
            yield call(entry.name, *rng.choices(ARGUMENTS, k=rng.randint(least, len(entry.parameters))), zone=ZONE)
        except SqlError:
            continue


@pytest.mark.parametrize("name", ENTRIES)
def test_no_function_raises(name, count=5):
    entry = ENTRIES[name]
    for expression in itertools.islice(accepted_calls(entry, random.Random(name), count), count):
        exercise(expression, rows=12 if entry.per_value else 60)


@pytest.mark.parametrize("source", COLUMNS)
def test_no_cast_raises(source):
    for to in dict.fromkeys(column.type for column in COLUMNS.values()):
        try:
            expression = cast(COLUMNS[source], to, ZONE)
        except SqlError:
            continue
        exercise(expression, rows=100)


@pytest.mark.parametrize(
    "sql",
    [
        *(
            "x / y",
            "x / 49",
            "f / f",
            "POWER(x, n)",
            "POWER(x, 3)",
            "POWER(ABS(x), n / 2e0)",
            "POWER(2, x)",
            "LOG(d, e)",
        ),
        *("ROUND(x, 2)", "MOD(x, y)", "LOG10(x)", "x * y + x", "CAST(wide AS DOUBLE)", "span / x"),
    ],
)
def test_floats_do_not_depend_on_the_batch(sql):
    """Or a row could not be retracted. Polars takes short cuts where an operand has one value."""
    expression = bind(sql, DECLARED)
    frame = sample_frame().head(80).rename({name: column.name for name, column in COLUMNS.items()})
    is_full = frame.select(pl.all_horizontal(pl.col(c.name).is_not_null() for c in read_by(expression))).to_series()
    alone = pl.concat(checked(expression, row) for row in frame.iter_slices(1))
    assert alone.equals(checked(expression, frame))
    assert alone.filter(is_full).equals(checked(expression, frame.filter(is_full)))
