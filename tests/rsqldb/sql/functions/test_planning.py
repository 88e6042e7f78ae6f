"""What the planner asks of expressions."""

import uuid
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import pytest

from rsqldb.common import types
from rsqldb.sql.functions import call, can_fail, common_type, compile_expressions, fold, is_volatile, literals, show
from rsqldb.sql.functions.folding import FoldBudget
from rsqldb.sql.functions.reference import listed_functions, reference_page
from rsqldb_engine.core.expressions import NOW, RANDOM
from tests.rsqldb.sql.functions.harness import bind, checked, run

DECLARED = "a INT, b BIGINT, d DECIMAL(10, 2), x DOUBLE, s STRING, ts TIMESTAMP"


@pytest.mark.parametrize(
    "sql",
    [
        *("a / 2", "MOD(b, 123)", "a = b", "d > b", "0.908 * b", "d + d", "d / 3", "x * x", "ROUND(d, 1)"),
        *("CAST(a AS BIGINT)", "CAST(d AS STRING)", "CAST(d AS INT)", "TRY_CAST(s AS INT)", "CAST(ts AS DATE)"),
        *("s LIKE 'a%'", "REGEXP_EXTRACT(s, 'a')", "DATE_FORMAT(ts, 'HH')", "JSON_VALUE(s, '$.a' RETURNING INT)"),
        *("ts > '2025-01-01'", "a IN (1, 2)", "LPAD(s, 5, '0')"),
    ],
)
def test_cannot_fail(sql):
    assert not can_fail(bind(sql, DECLARED))


@pytest.mark.parametrize("sql", ["a / b", "a / -1", "a / 0", "a + 1", "CAST(b AS INT)", "a = s", "REGEXP(s, s)"])
def test_can_fail_unless_tried(sql):
    assert can_fail(bind(sql, DECLARED))
    assert not can_fail(call("try", bind(sql, DECLARED)))


@pytest.mark.parametrize(
    ("sql", "folded"),
    [
        ("a > 1 + 2 * 3", "a > 7"),
        ("1 / 0 + a * (1 + 1)", "1 / 0 + a * 2"),
        ("a = 1 AND 2 > 1 AND (a = 2 OR FALSE)", "a = 1 AND a = 2"),
        ("a / 0 = 1 AND 1 = 2", "FALSE"),
        ("CASE WHEN 1 = 2 THEN a WHEN a = 1 THEN 2 WHEN TRUE THEN 3 ELSE a END", "CASE WHEN a = 1 THEN 2 ELSE 3 END"),
        ("IF(TRUE, 1, a) + 1", "2"),
        ("COALESCE(NULL, a, 1, a)", "COALESCE(a, 1)"),
        ("a + NULL", "NULL"),
        (
            "ts - 2 * INTERVAL '45' SECOND < DATE '2025-01-01'",
            "ts - INTERVAL '90' SECOND < TIMESTAMP '2025-01-01 00:00:00'",
        ),
        ("a - (a - CARDINALITY(ARRAY[1]))", "a - (a - 1)"),
        ("RAND() < 1", "RAND() < 1.0"),
        (" + ".join(["1"] * 100), "100"),
    ],
)
def test_fold(sql, folded):
    assert show(fold(bind(sql, DECLARED))) == folded


def test_common_types():
    assert common_type(types.INT, types.NULL, types.BIGINT) == types.BIGINT
    assert common_type(types.INT, types.decimal(5, 2)) == types.decimal(12, 2)
    assert common_type(types.array_of(types.DATE), types.array_of(types.TIMESTAMP)) == types.array_of(types.TIMESTAMP)
    assert common_type(types.INT, types.STRING) is None


def test_shared_parts_are_computed_once():
    outputs = {f"o{n}": bind(f"SPLIT_INDEX(UPPER(s), '/', {n})", DECLARED) for n in range(3)}
    formula = compile_expressions(outputs)
    text = " ".join(str(part) for stage in (*formula.stages, formula.outputs) for part in stage)
    assert text.count("uppercase") == 1


def test_a_bad_pattern_in_a_column_fails_its_row_alone():
    frame = pl.DataFrame({"s": ["ab", "ab", "ab", "cb"], "p": ["a.", "(", None, "a."]})
    outcome = run("REGEXP(s, p)", "s STRING, p STRING", frame)
    assert outcome["value"].to_list() == [True, None, None, False]
    assert outcome["reason"].to_list() == [None, "the pattern '(' is not valid: unclosed group", None, None]


def test_the_clock_and_random_bits_come_from_the_step():
    frame = pl.DataFrame({RANDOM: pl.Series(range(500), dtype=pl.UInt64), NOW: datetime(2025, 1, 1, 23, tzinfo=UTC)})

    def values(sql):
        expression = bind(sql, zone="Asia/Tokyo")
        formula = compile_expressions({"value": expression})
        assert is_volatile(expression) and (formula.reads_clock or formula.reads_random)
        return checked(expression, frame)["value"]

    assert set(values("CAST(CURRENT_DATE AS STRING)")) == {"2025-01-02"}
    assert set(values("UNIX_TIMESTAMP()")) == {1735772400}
    assert values("PROCTIME() = NOW()").all()
    assert values("RAND() <> RAND()").all()
    assert 0.45 < values("RAND()").mean() < 0.55
    assert set(values("RAND_INTEGER(3)")) == {0, 1, 2}
    assert values("UUID()").n_unique() == frame.height
    assert {uuid.UUID(text).version for text in values("UUID()")} == {4}


def test_the_planners_own_functions():
    b = bind("b", DECLARED)
    frame = pl.DataFrame({b.name: [1, 2, None, 2**62]})

    def rows(expression, count=4):
        return [reason or value for value, reason in checked(expression, frame.head(count)).rows()]

    time = call("from_epoch_millis", b)
    assert rows(call("epoch_micros", time)) == [1000, 2000, None, "the time is outside the years 1 to 9999"]
    assert rows(call("epoch_millis", call("try", time))) == [1, 2, None, None]
    assert rows(call("single_row", b, b), 3) == [1, "a scalar subquery gave more than one row", None]
    assert rows(call("cardinality", call("copies", b)), 3) == [1, 2, None]
    assert rows(call("require", b, literals.string("b is NULL")), 3) == [1, 2, "b is NULL"]


def test_the_reference_is_current():
    assert len(listed_functions()) >= 120
    page = Path(__file__).parents[4] / "docs/reference/functions.md"
    assert page.read_text("utf-8") == reference_page(), (
        "run: python -m rsqldb.sql.functions.reference > docs/reference/functions.md"
    )


def test_constants_that_share_a_budget_are_folded_only_while_it_lasts():
    budget, long = FoldBudget(250_000), bind("LPAD('', 50000, 'x')", DECLARED)
    sizes = [len(show(fold(long, budget))) for _ in range(6)]
    assert sizes[0] > 50_000
    assert sizes[-1] < 100
    assert show(fold(bind("1 + 2", DECLARED), budget)) == "3"
