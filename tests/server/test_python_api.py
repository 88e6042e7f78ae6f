"""Parameters, variables, data frames and asyncio, embedded and through a server."""

import asyncio
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import httpx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rsqldb
from rsqldb_server.server import serving

VALUES = [
    *(None, True, -5, 2**63 - 1, -(2**63), 0.1, -1e300, float("inf"), Decimal("-12.340"), b"\x00'\xff", b""),
    *("", "'; DROP TABLE t; --", "a\r\nb\\", "${x} ? $1 /*", "żółw 🐢", date(2026, 11, 30), time(1, 2, 3, 4)),
    *(datetime(2026, 1, 2, 3, 4, 5, 6), datetime(2026, 1, 2, tzinfo=timezone(timedelta(hours=5)))),
    *(timedelta(days=-3, microseconds=1), [1, None, 3], {"a": 1}),
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "data"
    with serving(folder, None, {"port": 0}) as running:
        yield running.url, folder


@pytest.fixture(params=["embedded", "server"])
def db(request, served):
    with rsqldb.connect(served[0] if request.param == "server" else None) as connection:
        yield connection


def test_every_parameter_comes_back_as_it_went(db):
    sql = "SELECT " + ", ".join("?" * len(VALUES))
    assert list(db.query(sql, {"x": "no"}, parameters=VALUES)) == [tuple(VALUES)]
    given = [np.int32(3), np.True_, np.datetime64("2026-01-02T00:00:00.000000000"), pd.NaT]
    assert list(db.query("SELECT ?, ?, ?, ?", parameters=given)) == [(3, True, datetime(2026, 1, 2), None)]


def test_a_parameter_is_one_operand(db):
    assert list(db.query("SELECT 10-$1, $1::STRING, '?' /* ? */ LIMIT $2", parameters=[-5, 1])) == [(15, "-5", "?")]


@pytest.mark.parametrize(
    ("sql", "parameters", "message"),
    [
        ("SELECT ?, ?", [1], "parameter 2 has no value"),
        ("SELECT ?", [1, 2], "2 parameters were given"),
        ("SELECT ?, $1", [1], "either as"),
        ("SELECT ?", "a", "is a list"),
        ("SELECT ?", [object()], "no type for a object"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(sql, parameters, message):
    with rsqldb.connect() as db, pytest.raises(rsqldb.Error, match=message):
        db.query(sql, parameters=parameters)


def test_a_variable_that_is_not_text_is_a_literal(db):
    given = {"x": -5, "s": "-5", "d": date(2026, 11, 30), "e": "", "n": 7}
    result = db.query("SELECT 10-${x}, 10-${s}, 10-${e}-1, ${d}, '${d}', 1 AS c_${n}", given)
    assert list(result) == [(15, 15, 11, date(2026, 11, 30), "2026-11-30", 1)]
    assert result.columns[-1] == "c_7"


@pytest.mark.parametrize("value", ["1; DROP TABLE t", "1 --", "1 /* x", "'", "1 INSERT INTO t VALUES (1)"])
def test_a_variable_stays_within_its_statement(value):
    with rsqldb.connect() as db, pytest.raises(rsqldb.SqlError, match=r"the value of \$\{id\} would"):
        db.execute("CREATE TABLE t (id INT); SELECT * FROM t WHERE id = ${id} AND 'a' = 'a'", {"id": value})


def test_parameters_over_http(served):
    day = {"type": "DATE", "value": "2026-01-31"}
    body = {"sql": "SELECT ? AS a, ? + INTERVAL '1' DAY AS b", "parameters": ["'", day]}
    assert httpx.post(f"{served[0]}/api/v1/query", json=body).json()["rows"] == [{"a": "'", "b": "2026-02-01"}]
    assert httpx.post(f"{served[0]}/api/v1/query", json={"query": "SELECT 1"}).status_code == 400


def test_frames_go_in_and_out(db):
    at = datetime(2026, 1, 1, tzinfo=UTC)
    sales = pd.DataFrame({"k": pd.Categorical(["a", "a"]), "v": np.array([1, 2], "uint8"), "at": [at, at]})
    for frame in (sales, sales.set_index("k"), pl.from_pandas(sales), pa.table(sales)):
        db.register("sales", frame)
        result = db.query("SELECT k, SUM(v) AS s, MAX(`at`) AS m FROM sales GROUP BY k")
        assert result.to_pandas().to_dict("records") == pa.table(result).to_pylist() == [{"k": "a", "s": 3, "m": at}]


def test_each_insert_from_a_frame_inserts(db):
    db.execute("CREATE TABLE loaded (n BIGINT)")
    for numbers in ([1, 2], [1, 2], [3]):
        db.register("batch", pl.DataFrame({"n": numbers}))
        db.execute("INSERT INTO loaded SELECT n FROM batch")
    assert list(db.query("SELECT COUNT(*), SUM(n) FROM loaded")) == [(5, 9)]


def test_a_notebook_shows_text_as_text():
    with rsqldb.connect() as db:
        shown = db.query("SELECT '<script>' AS `<b>`")._repr_html_()
    assert "<table" in shown
    assert "<script>" not in shown
    assert "<b>" not in shown


def test_a_folder_that_a_server_has_open_is_reached(served):
    with rsqldb.connect(served[0]) as remote, rsqldb.connect(served[1]) as local:
        remote.execute("CREATE TABLE reached (n INT); INSERT INTO reached VALUES (?)", parameters=[7])
        assert list(local.query("SELECT n FROM reached")) == [(7,)]


def test_a_cancelled_wait_loses_no_change():
    async def main():
        async with rsqldb.connect_async() as db:
            await db.execute("CREATE TABLE t (n INT)")
            async with db.subscribe("SELECT n FROM t WHERE n > ?", parameters=[0]) as changes:
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(0.05):
                        await anext(changes)
                await db.produce("t", [{"n": 0}, {"n": 1}, {"n": 2}])
                seen = [await anext(changes), await anext(changes)]
            return seen, [change async for change in changes], list(await db.query("SELECT COUNT(*) FROM t"))

    assert asyncio.run(main()) == ([("+I", (1,)), ("+I", (2,))], [], [(3,)])
