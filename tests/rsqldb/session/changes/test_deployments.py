"""Which values a script skips, and which stored job a statement stands for."""

import pytest

import rsqldb
from tests.server.serving import served

COUNT = "SELECT COUNT(*) FROM n"


@pytest.mark.parametrize("is_kept", [True, False])
def test_only_a_deployment_skips_values_and_only_the_last_deployments(tmp_path, is_kept):
    with rsqldb.connect(tmp_path if is_kept else None) as db:
        for value, count in ((1, 1), (1, 1), (2, 2), (1, 3), (1, 3)):
            db.execute(f"CREATE TABLE n (v INT); INSERT INTO n VALUES ({value})")
            assert list(db.query(COUNT)) == [(count,)]
        for count in (5, 7):
            db.execute("INSERT INTO n VALUES (1); INSERT INTO n VALUES (1)")
            assert list(db.query(COUNT)) == [(count,)]


def test_a_script_with_a_job_is_a_deployment(db):
    db.execute("CREATE TABLE n (v INT); CREATE TABLE o (v INT)")
    for _ in range(2):
        db.execute("INSERT INTO n VALUES (1); INSERT INTO o SELECT * FROM n")
    assert db.rows("o") == [(1,)]


@pytest.mark.parametrize("sql", ["INSERT INTO n VALUES (1), (2)", "INSERT INTO n VALUES (1); INSERT INTO n VALUES (1)"])
def test_over_http_a_script_inserts_each_time_unless_it_repeats_a_key(tmp_path, sql):
    def send(text, key=None, status=200):
        api.call("POST", "/scripts", status, content=text, headers={"Idempotency-Key": key} if key else {})

    with served(tmp_path) as api:
        api.submit("CREATE TABLE n (v INT)")
        for key in (None, None, "a", "a", "b"):
            send(sql, key)
        assert not api.service.database.jobs.records
    with served(tmp_path) as api:
        send(sql, "a")
        send("INSERT INTO n VALUES (3)", "a", 422)
        assert api.query(COUNT) == [(8,)]


def test_a_job_is_known_by_its_query_before_its_place(db):
    jobs = {key: f"INSERT INTO o SELECT * FROM t WHERE k = '{key}';" for key in "abc"}
    db.execute("CREATE TABLE o (k STRING, v INT);" + jobs["a"] + jobs["b"])
    for keys in ("b", "ba", "cab", "bca"):
        db.execute("".join(map(jobs.get, keys)))
    assert db.rows("o") == db.rows("t")
    db.refuses(jobs["b"] + jobs["a"].replace("'a'", "'z'") + jobs["c"], "job o was started with other SQL")
