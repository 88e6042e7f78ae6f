import subprocess
import sys

import polars as pl
import pytest
from sqlglot import exp

from rsqldb.common.errors import SourceLocation, SqlError, SqlText
from rsqldb.sql.functions import fold, show
from rsqldb.sql.parser.scalar_parser import parse
from rsqldb.sql.parser.tokens import MAX_NESTING
from rsqldb.sql.parser.type_names import parse_type
from tests.rsqldb.sql.functions.harness import TableBinder, bind, run


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("varchar(20)", "STRING"),
        ("Long", "BIGINT"),
        ("double precision NOT NULL", "DOUBLE"),
        ("NUMERIC", "DECIMAL(10, 0)"),
        ("dec(5 /* wide */, 2)", "DECIMAL(5, 2)"),
        ("TIMESTAMP(3) WITHOUT TIME ZONE", "TIMESTAMP"),
        ("TIMESTAMP(3) WITH LOCAL TIME ZONE", "TIMESTAMP_LTZ"),
        ("INTERVAL DAY(2) TO SECOND(3)", "INTERVAL DAY TO SECOND"),
        ("INT ARRAY", "ARRAY<INT>"),
        ("ROW(`a b` MAP<STRING, ARRAY<INT NOT NULL>> 'about', c DATE)", "ROW<a b MAP<STRING, ARRAY<INT>>, c DATE>"),
    ],
)
def test_type_spellings(written, meant):
    assert str(parse_type(SqlText.of(written))) == meant


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("ARRAY<STRNG>", "1:7: unknown type STRNG; did you mean STRING"),
        ("DECIMAL(39, 0)", "precision must be a number from 1 to 38"),
        ("DECIMAL(3, 4)", "scale must be a number from 0 to 3"),
        ("ROW<a INT, a INT>", "declared twice"),
        ("MAP<INT>", "expected ,"),
        ("INT UNSIGNED", "unexpected UNSIGNED"),
        ("VARIANT", "not supported"),
        pytest.param("ARRAY<" * 1000, "nested at most", id="deep"),
    ],
)
def test_bad_types(written, message):
    with pytest.raises(SqlError, match=message):
        parse_type(SqlText.of(written))


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT 1,, 2", "1:10: expected an item"),
        ("SELECT , 2", "1:8: expected an item"),
        ("SELECT a, FROM t", "1:11: expected an item"),
        ("SELECT f(1,)", "1:12: expected an item"),
        ("SELECT 1 +\nFROM t", "2:1: expected an expression, but found FROM"),
        ("SELECT (1", "expected \\), but found the end"),
        ("SELECT a, 'open", "1:11: this quote or comment is never closed"),
        ("SELECT CASE WHEN a THEN b", "expected END"),
        ("SELECT a & b", "1:10: the operator & is not supported"),
        ("SELECT 1; SELECT 2", "one statement"),
    ],
)
def test_bad_syntax_is_placed(sql, message):
    with pytest.raises(SqlError, match=message):
        parse(SqlText.of(sql))


def test_a_place_counts_from_the_start_of_the_script():
    script = "-- first\nSELECT 1 + UPPER(2)"
    binder = TableBinder("")
    binder.text = SqlText(script[16:], SourceLocation("job.sql", script, 16))
    with pytest.raises(SqlError, match=r"job\.sql:2:12: the text of UPPER"):
        binder.bound()


@pytest.mark.parametrize("name", ["count", "position", "value", "key", "date", "timestamp", "user", "comment", "year"])
def test_common_words_name_columns(name):
    assert show(bind(f"{name} + `{name}`", f"{name} INT")) == f"{name} + {name}"
    query = parse(SqlText.of(f"SELECT {name}, 1 AS {name} FROM t GROUP BY {name} ORDER BY {name}"))
    assert [column.name for column in query.find_all(exp.Column)] == [name] * 3


def test_quoted_text_that_names_no_column_is_a_string_on_the_right_only():
    binder = TableBinder('city = "east" AND city IN (`west`, "city") AND city LIKE "n%"', "city STRING")
    assert show(binder.bound()) == "city = 'east' AND city IN ('west', city) AND city LIKE 'n%'"
    assert [warning.split(" ")[0] for warning in binder.warnings] == ["<sql>:1:8:", "<sql>:1:28:", "<sql>:1:58:"]
    with pytest.raises(SqlError, match="unknown column east"):
        bind('"east" = city', "city STRING")


@pytest.mark.parametrize("opener", ["(", "ABS(", "NOT ", "- ", "CASE WHEN TRUE THEN ", "ARRAY[", "(SELECT "])
def test_deep_nesting_is_refused(opener):
    with pytest.raises(SqlError, match="nested at most"):
        bind(opener * 3000 + "1")


@pytest.mark.parametrize("link", [" IS NULL", " = TRUE", "::STRING"])
def test_deep_nesting_to_the_left_is_refused(link):
    with pytest.raises(SqlError, match="nested at most"):
        bind("TRUE" + link * 3000)


@pytest.mark.parametrize(
    ("sql", "values"),
    [
        (" OR ".join(f"a = {n}" for n in range(2, 2000)), [False, True]),
        (" AND ".join(f"10 / a <> {n}" for n in range(10, 500)), [False, True]),
        (f"a IN ({', '.join(map(str, range(2, 5000)))})", [False, True]),
        (" + ".join(["a"] * 1000) + " - 0.5", [999.5, 1999.5]),
        (f"CASE a {' '.join(f'WHEN {n} THEN {-n}' for n in range(1000))} END", [-1, -2]),
        ("ABS(1 + " * (MAX_NESTING - 2) + "a" + ")" * (MAX_NESTING - 2), [MAX_NESTING - 1, MAX_NESTING]),
    ],
    ids=["or", "and", "in", "sum", "case", "nested"],
)
def test_long_expressions_run(sql, values):
    expression = bind(sql, "a INT")
    assert show(fold(expression))
    assert expression in {bind(sql, "a INT")}
    assert run(sql, "a INT", pl.DataFrame({"a": [1, 2]}))["value"].to_list() == values


def test_compiled_sqlglot_is_named():
    script = "import sqlglot.parser; sqlglot.parser.__file__ = 'parser.so'; import rsqldb.sql.parser.tokens"
    assert (
        "pip uninstall sqlglotc"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
