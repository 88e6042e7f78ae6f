import pytest

import rsqldb
from rsqldb_storage.store import Store
from tests.rsqldb.session.diagnosis.bench import Bench

TABLE = "CREATE TABLE t (k STRING, n BIGINT, v INT);"
VIEW = "CREATE MATERIALIZED VIEW totals AS SELECT k, SUM(v) AS total FROM t GROUP BY k;"


@pytest.fixture(params=["kept", "in memory"])
def bench(request, tmp_path):
    opened = Bench(tmp_path / "data" if request.param == "kept" else None)
    yield opened
    opened.close()


def test_it_is_kept_current_and_read_by_jobs(db):
    db.execute(TABLE + VIEW + "CREATE TABLE grand AS SELECT SUM(total) AS total FROM totals")
    for v, expected in ((1, 1), (2, 3)):
        db.produce("t", [{"k": "a", "v": v}, {"k": f"b{v}", "v": 0}])
        assert list(db.query("SELECT * FROM totals WHERE total > 0")) == [("a", expected)]
        assert list(db.query("SELECT * FROM grand")) == [(expected,)]


def test_reading_it_runs_its_job_and_those_beneath(bench):
    script = TABLE + VIEW + "CREATE MATERIALIZED VIEW big (name) AS SELECT k FROM totals WHERE total > 5;"
    bench.run(script)
    bench.produce("t", {"k": "a", "v": 6}, {"k": "b", "v": 1})
    assert bench.run("SELECT name FROM big") == [("a",)]
    bench.produce("t", {"k": "a", "v": -6}, {"k": "b", "v": 5})
    assert bench.run("SELECT name FROM big") == [("b",)]
    assert bench.run(script + "SELECT name FROM big") == [("b",)]


def test_an_appending_view_holds_each_row_once(bench):
    script = TABLE + "CREATE MATERIALIZED VIEW m AS SELECT v FROM t; SELECT * FROM m"
    bench.produce("t", {"v": 1}, {"v": 1})
    assert bench.run(script) == bench.run(script) == [(1,), (1,)]
    bench.produce("t", {"v": 2})
    assert bench.run("SELECT * FROM m") == [(1,), (1,), (2,)]


def test_it_outlasts_the_process(tmp_path):
    for expected in (1, 2):
        with rsqldb.connect(tmp_path) as db:
            if expected == 1:
                db.execute(TABLE + VIEW)
            db.produce("t", [{"k": "a", "v": 1}])
            assert list(db.query("SELECT total FROM totals WHERE k = 'a'")) == [(expected,)]


def test_a_changed_view_is_computed_anew(bench):
    bench.produce("t", {"k": "a", "v": 1}, {"k": "b", "v": 2})
    bench.run(TABLE + VIEW)
    changed = VIEW.replace("FROM t", "FROM t WHERE v > 1")
    with pytest.raises(rsqldb.Error, match="use CREATE OR REPLACE"):
        bench.run(changed)
    assert len(bench.run(changed.replace("VIEW", "VIEW IF NOT EXISTS") + "SELECT * FROM totals")) == 2
    assert bench.run(changed.replace("CREATE", "CREATE OR REPLACE") + "SELECT * FROM totals") == [("b", 2)]


@pytest.mark.parametrize(
    ("query", "condition", "keys"),
    [
        ("SELECT k, SUM(v) AS total FROM t GROUP BY k", "k = 'k7'", 1),
        ("SELECT k, SUM(v) AS total FROM t GROUP BY k", "k IN ('k1', '{\"k\":1}', '', 'none', NULL)", 4),
        ("SELECT n, SUM(v) AS total FROM t GROUP BY n", "(n = 3 OR 5 = n) AND total > 0", 2),
        ("SELECT k, n, MAX(v) AS most FROM t GROUP BY k, n", "n IN (1, 2) AND k = 'k1'", 2),
        ("SELECT k, COUNT(*) AS c FROM t GROUP BY k HAVING COUNT(*) < 11", "k IN ('k1', 'k2')", 2),
        ("SELECT DISTINCT k FROM t", "k = 'k3'", 1),
        ("SELECT CAST(v AS DECIMAL(9, 2)) AS d, COUNT(*) AS c FROM t GROUP BY 1", "d = 7", 1),
        ("SELECT CAST(v AS SMALLINT) AS s, COUNT(*) AS c FROM t GROUP BY 1", "s IN (7, 100000)", 1),
        ("SELECT k, SUM(v) AS total FROM t GROUP BY k", "k = 'k1' OR total = 1", 0),
        ("SELECT k, n, MAX(v) AS most FROM t GROUP BY k, n", "n = 1", 0),
    ],
)
def test_a_look_up_by_key_gives_the_querys_rows_without_a_scan(tmp_path, monkeypatch, query, condition, keys):
    with rsqldb.connect(tmp_path) as db:
        db.execute(f"{TABLE} CREATE MATERIALIZED VIEW m AS {query}")
        db.produce("t", [{"k": f"k{i % 10}", "n": i % 7, "v": i} for i in range(100)])
        db.query("SELECT 1")
        db.produce("t", [{"k": k, "n": 3, "v": 1} for k in ("k1", '{"k":1}', "", None)])
        expected = sorted(db.query(f"SELECT * FROM ({query}) WHERE {condition}"), key=str)
        read, scanned = Store.read, []
        monkeypatch.setattr(Store, "read", lambda s, topic, *a, **o: scanned.append(topic) or read(s, topic, *a, **o))
        assert sorted(db.query(f"SELECT * FROM m WHERE {condition}"), key=str) == expected != []
        assert ("sys.view.m" in scanned) == (not keys)
        ((plan,),) = db.query(f"EXPLAIN SELECT * FROM m WHERE {condition}")
        assert (f"looks up {keys} key" in plan) == bool(keys)


def test_a_subscription_to_one_key_goes_on(db):
    db.execute(TABLE + VIEW)
    db.produce("t", [{"k": "a", "v": 1}, {"k": "b", "v": 1}])
    with db.subscribe("SELECT * FROM totals WHERE k = 'a'") as changes:
        assert next(changes).row == ("a", 1)
        db.produce("t", [{"k": "b", "v": 1}, {"k": "a", "v": 2}])
        assert [next(changes).row for _ in range(2)] == [("a", 1), ("a", 3)]


def test_it_is_listed_shown_and_dropped(db):
    db.execute(TABLE + VIEW)
    db.produce("t", [{"k": "a", "v": 1}])
    assert list(db.query("SHOW VIEWS")) == [("totals",)]
    assert ("totals", "materialized view", None) in list(db.query("SHOW TABLES"))
    ((statement,),) = db.query("SHOW CREATE MATERIALIZED VIEW totals")
    db.execute(statement)
    db.execute("DROP MATERIALIZED VIEW totals; DROP MATERIALIZED VIEW IF EXISTS totals")
    assert list(db.query("SHOW JOBS")) == []
    assert list(db.query(statement + "; SELECT * FROM totals")) == [("a", 1)]


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("INSERT INTO totals VALUES ('a', 1)", "only its own job writes"),
        ("ALTER TABLE totals ADD x INT", "is a materialized view"),
        ("DROP TABLE totals", "use DROP MATERIALIZED VIEW"),
        ("DROP MATERIALIZED VIEW t", "use DROP TABLE"),
        ("DROP JOB totals", "keeps a materialized view"),
        ("REWIND JOB totals TO EARLIEST", "keeps a materialized view"),
        ("DROP TABLE t", "job totals needs t"),
        ("CREATE TABLE o AS SELECT * FROM totals; DROP MATERIALIZED VIEW totals", "job o needs totals"),
        ("CREATE TEMPORARY MATERIALIZED VIEW m AS SELECT * FROM t", "cannot be temporary"),
        ("CREATE MATERIALIZED VIEW m AS SELECT 1 AS one", "must read a table"),
        ("CREATE OR REPLACE MATERIALIZED VIEW totals AS SELECT * FROM totals", "cannot read itself"),
    ],
)
def test_what_would_part_it_from_its_query_is_refused(db, sql, reason):
    db.execute(TABLE + VIEW)
    with pytest.raises(rsqldb.Error, match=reason):
        db.execute(sql)


def test_nothing_is_produced_to_it_and_a_stopped_one_warns(db, caplog):
    db.execute(TABLE + VIEW + "STOP JOB totals")
    with pytest.raises(rsqldb.Error, match="nothing can be produced"):
        db.produce("totals", [{"k": "a"}])
    db.query("SELECT * FROM totals")
    assert "may be out of date" in caplog.text
