"""Whoever gets a result learns of the rows that it lacks, and of a view whose job is not running."""

import pytest

import rsqldb
from tests.server.serving import served, until

SETUP = """CREATE TABLE t (n INT); CREATE MATERIALIZED VIEW m AS SELECT SUM(n) AS s FROM t;
    CREATE MATERIALIZED VIEW top AS SELECT MAX(s) AS s FROM m"""


@pytest.fixture(params=["embedded", "server"])
def db(request, tmp_path):
    if request.param == "embedded":
        with rsqldb.connect(tmp_path / "d") as db:
            yield db
    else:
        with served(tmp_path) as api, rsqldb.connect(api.url) as db:
            yield db


def test_a_result_tells_what_it_lacks(db):
    db.execute(SETUP)
    db.produce("t", [{"n": 1}])
    assert db.query("SELECT * FROM top").warnings == []
    db.produce("t", [{"n": "many"}])
    assert "rejected 1 row" in str(db.query("SELECT * FROM t").warnings)
    assert "m lacks 1 row that job m rejected" in str(db.query("SELECT * FROM top").warnings)
    db.execute("STOP JOB m")
    told = str(db.query("SELECT * FROM top").warnings)
    assert "the view m may be out of date, as its job is stopped" in told
    assert "m lacks 1 row" in told
    assert db.query("SELECT 1").warnings == []


def test_a_subscriber_is_told_of_rejects_and_of_a_dropped_view(tmp_path):
    with rsqldb.connect() as db:
        db.execute(SETUP)
        with db.subscribe("SELECT * FROM t") as rows, db.subscribe("SELECT * FROM top") as changes:
            db.produce("t", [{"n": "many"}])
            assert "rejected 1 row" in until(lambda: rows.warnings)[0]
            db.execute("DROP MATERIALIZED VIEW top")
            with pytest.raises(rsqldb.Error, match="the view top was dropped"):
                list(changes)


@pytest.mark.parametrize("format", ["jsonl", "csv", "arrow"])
def test_a_header_carries_warnings_as_one_line_of_ascii(tmp_path, format):
    with served(tmp_path) as api:
        api.submit("CREATE TABLE t (n INT)")
        api.produce("t", {"n": 1}, {"n": "é\r\nSet-Cookie: x" * 99})
        reply = api.http.post("/api/v1/query", content="SELECT * FROM t", params={"format": format})
        (warning,) = reply.headers.get_list("RSQLDB-Warning")
        assert "rejected 1 row" in warning and warning.isascii() and len(warning) <= 500
        assert "set-cookie" not in reply.headers
        assert "rejected 1 row" in api.post("/query", "SELECT * FROM t")["warnings"][0]
