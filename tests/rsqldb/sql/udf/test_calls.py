"""Scalar, batch and table functions."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, NamedTuple, TypedDict

import polars as pl
import pytest

import rsqldb

NUMBERS = "(VALUES (0), (1), (2), (NULL), (4)) AS t (n)"
Money = Annotated[Decimal, "DECIMAL(5, 2)"]


class Point(TypedDict):
    x: int
    tags: list[str]


class Word(NamedTuple):
    word: str
    size: int


@dataclass
class Pair:
    left: str
    right: Money


def rows(db, sql):
    return [tuple(row) for row in db.query(sql)]


def reasons(db):
    return [reason for (reason,) in db.query("SELECT reason FROM sys.rejects")]


def annotated(code, result, **parameters):
    code.__annotations__ = {**parameters, "return": result}
    return code


@pytest.mark.parametrize(
    ("hint", "sql", "value"),
    [
        (bool, "TRUE", True),
        (int, "7", 7),
        (float, "7", 7.0),
        (str, "'é'", "é"),
        (bytes, "X'00FF'", b"\0\xff"),
        (Money, "1.5", Decimal("1.50")),
        (date, "DATE '2025-01-31'", date(2025, 1, 31)),
        (time, "TIME '08:30:00'", time(8, 30)),
        (datetime, "TIMESTAMP '2025-01-31 08:30:00.000001'", datetime(2025, 1, 31, 8, 30, 0, 1)),
        (Annotated[datetime, "TIMESTAMP_LTZ"], "TO_TIMESTAMP_LTZ(0, 3)", datetime(1970, 1, 1, tzinfo=UTC)),
        (timedelta, "INTERVAL '90' SECOND", timedelta(seconds=90)),
        (list[int], "ARRAY[1, NULL]", [1, None]),
        (dict[str, float], "MAP['a', 1]", {"a": 1.0}),
        (Point, "ROW(1, ARRAY['a'])", {"x": 1, "tags": ["a"]}),
    ],
    ids=str,
)
def test_values_go_there_and_back(db, hint, sql, value):
    seen = []
    db.function(annotated(lambda x: seen.append(x) or x, hint, x=hint), "same")
    assert rows(db, f"SELECT same(x) FROM (VALUES (1, {sql}), (2, NULL)) AS t (n, x)") == [(value,), (None,)]
    assert seen == [value] and type(seen[0]) is type(value)


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (int, 1, 2**63),
        (int, 1, 1.5),
        (Annotated[int, "TINYINT"], 1, 128),
        (str, "a", 1),
        (str, "a", "\ud800"),
        (list[str], ["a"], "ab"),
        (Money, Decimal("999.99"), Decimal("999.995")),
        (Money, Decimal("1.00"), float("nan")),
        (date, date(2025, 1, 1), datetime(2025, 1, 1, 1)),
        (datetime, datetime(2025, 1, 1), datetime(2025, 1, 1, tzinfo=UTC)),
        (Point, {"x": 1, "tags": []}, {"y": 1}),
        (Point, {"x": 1, "tags": []}, 3),
    ],
    ids=ascii,
)
def test_a_value_that_does_not_fit_rejects_its_row(db, hint, good, bad):
    db.function(annotated(lambda n: bad if n == 1 else good, hint, n=int), "f")
    assert rows(db, f"SELECT f(n) FROM {NUMBERS} WHERE n < 3") == [(good,), (good,)]
    assert len(reasons(db)) == 1


def test_nulls_defaults_and_repeats(db):
    @db.function
    def label(n: int | None, prefix: str = "#", *more: Decimal) -> str:
        return f"{prefix}{n}{''.join(map(str, more))}"

    found = rows(db, "SELECT label(NULL), LABEL(1, '-'), label(1, NULL), label(1, '', 1.50, 2)")
    assert found == [("#None", "-1", None, "11.502")]


def test_a_row_that_raises_is_rejected_alone(db):
    db.function(annotated(lambda n: 4 // n, int, n=int), "quarter")
    assert rows(db, f"SELECT quarter(n) FROM {NUMBERS}") == [(4,), (2,), (None,), (1,)]
    (reason,) = reasons(db)
    assert reason.startswith("quarter: ZeroDivisionError: ")


def test_a_batch_is_one_call_and_its_bad_row_fails_alone(db):
    sizes = []

    @db.function
    def halved(n: Annotated[pl.Series, int]) -> Annotated[pl.Series, float]:
        sizes.append(len(n))
        if (n == 2).any():
            raise ValueError("not two")
        return n / 2

    assert rows(db, f"SELECT halved(n * 10) FROM {NUMBERS}") == [(0,), (5,), (10,), (None,), (20,)]
    assert sizes == [5]
    assert rows(db, f"SELECT halved(n) FROM {NUMBERS}") == [(0,), (0.5,), (None,), (2,)]
    assert reasons(db) == ["halved: ValueError: not two"]


@pytest.mark.parametrize("by_batch", [False, True])
@pytest.mark.parametrize(
    ("clauses", "reached"),
    [
        ("CASE WHEN n > 1 THEN f(n) END FROM $", [2, 4]),
        (
            "CASE WHEN n = 0 THEN 0 WHEN n IS NULL THEN 0 WHEN f(n) = 2 THEN f(n) ELSE f(-n) END FROM $",
            [-4, -1, 1, 2, 4],
        ),
        ("IF(n > 0, IF(n < 4, f(n), 0), 0) FROM $", [1, 2]),
        ("COALESCE(NULLIF(n, 2), f(7)) FROM $", [7, 7]),
        ("n FROM $ WHERE f(n) > 0 AND n > 1", [2, 4]),
        ("n IS NULL OR n < 2 OR f(n) > 0 FROM $", [2, 4]),
        ("f(n) FROM $ WHERE n = 4", [4]),
        ("f(n) + f(n) FROM $ WHERE n = 4", [4]),
        ("SUM(f(n)) FILTER (WHERE n > 1) FROM $", [2, 4]),
        ("n FROM (SELECT n, f(n) FROM $)", []),
        ("CASE WHEN FALSE THEN f(1) END FROM $", []),
        ("f(4 / n) FROM $ WHERE n < 2", [4]),
        ("CASE WHEN 4 / n > 0 THEN 0 ELSE f(n) END FROM $ WHERE n < 2", []),
    ],
)
def test_it_is_called_only_where_sql_reaches_it(db, clauses, reached, by_batch):
    seen = []
    if by_batch:
        column = Annotated[pl.Series, int]
        db.function(annotated(lambda n: seen.extend(n) or n, column, n=column), "f")
    else:
        db.function(annotated(lambda n: seen.append(n) or n, int, n=int), "f")
    db.query("SELECT " + clauses.replace("$", NUMBERS))
    assert sorted(seen, key=str) == sorted(reached, key=str)


def test_table_functions(db):
    @db.function
    def words(text: str) -> Iterator[Word]:
        for word in text.split():
            yield Word(word, 10 // len(word.strip("!")))

    db.function(annotated(lambda n: range(n), Iterator[int], n=int), "upto")
    db.function(annotated(lambda: [Pair("a", 1.005)], Iterator[Pair]), "pairs")
    db.execute("CREATE VIEW t (id, line) AS VALUES (1, 'a bc'), (2, ''), (3, NULL), (4, 'x !')")
    found = [(1, "a", 10), (1, "bc", 5)]
    assert rows(db, "SELECT id, word, size FROM t, LATERAL TABLE(words(line))") == found
    assert len(reasons(db)) == 1
    outer = "SELECT id, w.a, w.b FROM t LEFT JOIN LATERAL TABLE(words(line)) AS w (a, b) ON TRUE"
    assert rows(db, outer) == [*found, (2, None, None), (3, None, None)]
    assert rows(db, "SELECT upto FROM TABLE(upto(2))") == [(0,), (1,)]
    assert rows(db, "SELECT id, n FROM t JOIN upto(id) AS u (n) ON n > 2") == [(4, 3)]
    assert rows(db, "SELECT * FROM pairs()") == [("a", Decimal("1.01"))]


def test_a_nondeterministic_value_is_taken_back_as_it_was_given(db):
    counter = itertools.count(1)

    @db.function
    @rsqldb.nondeterministic
    def ticket(v: int) -> int:
        return next(counter) * 100 // v

    db.execute("""
        CREATE TABLE t (k STRING PRIMARY KEY, v INT);
        CREATE TABLE total AS SELECT SUM(CASE WHEN v > 0 THEN ticket(v) END) AS s FROM t;
    """)
    for value in (1, 0, 1):
        db.produce("t", [{"k": "a", "v": value}])
        db.query("SELECT * FROM total")
    assert rows(db, "SELECT s FROM total") == [(200,)]
    assert not reasons(db)


def test_it_serves_in_columns_joins_and_values_and_hides_a_built_in(db):
    db.function(annotated(lambda text: text[::-1], str, text=str), "upper")
    db.execute("CREATE TABLE t (k STRING, back AS upper(k)); INSERT INTO t VALUES ('ab'), (upper('ab'))")
    assert sorted(rows(db, "SELECT a.back, b.k FROM t a JOIN t b ON upper(a.k) = b.k")) == [("ab", "ab"), ("ba", "ba")]


async def waits() -> int: ...


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        (lambda x: x, "f", "its result needs an annotation"),
        (annotated(lambda: 1, Decimal), "f", "for its result, a Decimal needs its digits"),
        (annotated(lambda x: 1, int, x=set[int]), "f", "for its parameter x, set[int] stands for no SQL type"),
        (annotated(lambda x: 1, int, x=pl.Series), "f", "takes a Series for each argument"),
        (annotated(lambda x: 1, int, x="Nowhere"), "f", "annotations cannot be read"),
        (annotated(lambda x: 1, int, x=Word), "f", "TypedDict"),
        (waits, "f", "it is async"),
        (Word, "f", "it lacks add"),
        (annotated(lambda: 1, int), "sum", "SUM is a part of SQL"),
        (annotated(lambda: 1, int), None, "unlike <lambda>"),
    ],
)
def test_what_cannot_be_a_function(db, code, name, message):
    with pytest.raises(rsqldb.Error, match=re.escape(message)):
        db.function(code, name)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT twice('a')", "1:8: the n of TWICE must be BIGINT, not STRING"),
        ("SELECT twice(1.5)", "must be BIGINT, not DECIMAL(2, 1)"),
        ("SELECT twice()", "TWICE(n BIGINT) BIGINT cannot take 0 arguments"),
        ("SELECT twise(1)", "did you mean TWICE?"),
        ("SELECT upto(1)", "belongs in FROM"),
        ("SELECT * FROM TABLE(twice(1))", "gives no rows"),
    ],
)
def test_wrong_calls(db, sql, message):
    db.function(annotated(lambda n: n * 2, int, n=int), "twice")
    db.function(annotated(lambda n: range(n), Iterator[int], n=int), "upto")
    with pytest.raises(rsqldb.SqlError, match=re.escape(message)):
        db.query(sql)
