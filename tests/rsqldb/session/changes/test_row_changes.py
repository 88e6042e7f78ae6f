"""DELETE, UPDATE and TRUNCATE."""

import pytest


@pytest.fixture(params=["json", "debezium-json"])
def keyed(db, request):
    db.execute(f"""CREATE TABLE p (id INT PRIMARY KEY, v INT, twice AS v * 2) WITH ('format' = '{request.param}');
        INSERT INTO p VALUES (1, 10), (2, 20), (3, 0); CREATE MATERIALIZED VIEW total AS SELECT SUM(v) AS s FROM p""")
    return db


def test_rows_change_and_views_follow(keyed):
    keyed.execute("UPDATE p SET v = v + 1, id = id + 1 WHERE twice IN (20, 40) -- both")
    assert keyed.rows("SELECT id, v FROM p") == [(2, 11), (3, 21)]
    keyed.execute("DELETE FROM p WHERE v = (SELECT MAX(v) FROM p WHERE id > 0)")
    assert keyed.rows("total") == [(11,)]
    keyed.execute("TRUNCATE TABLE p")
    assert (keyed.rows("p"), keyed.rows("total")) == ([], [(None,)])


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("UPDATE p SET id = NULL WHERE id = 1", "cannot be NULL"),
        ("UPDATE p SET id = 1", "same primary key"),
        ("UPDATE p SET v = 100 / v", "zero"),
        ("DELETE FROM p WHERE 100 / v > 0", "zero"),
        ("UPDATE p SET twice = 1", "no column twice to set"),
        ("DELETE FROM p WHERE nope = 1", "nope"),
        ("DELETE FROM p WHERE TRUE LIMIT 1", "LIMIT"),
        ("DELETE FROM t", "needs a table with a PRIMARY KEY"),
        ("TRUNCATE total", "only its job changes"),
    ],
)
def test_a_refused_statement_changes_no_row(keyed, sql, reason):
    keyed.refuses(sql, reason)
    assert keyed.rows("SELECT id, v FROM p") == [(1, 10), (2, 20), (3, 0)]


def test_a_table_without_a_key_is_truncated_unless_a_job_has_read_it(db):
    db.execute("CREATE TABLE x AS SELECT * FROM t")
    db.refuses("TRUNCATE t", "job x has read rows of t")
    db.execute("DROP TABLE x; TRUNCATE t; INSERT INTO t VALUES ('z', 0)")
    assert db.rows("t") == [("z", 0)]
