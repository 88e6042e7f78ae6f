"""Tables in Avro, from SQL."""

import pytest

from rsqldb_storage.errors import Error

STRICT = '{"type": "record", "name": "r", "fields": [{"name": "n", "type": "int"}]}'


def test_a_derived_schema_serves_a_query_of_some_columns_and_upserts(db):
    db.execute(
        """
        CREATE TABLE words (w STRING, at TIMESTAMP(3), m MAP<STRING, DECIMAL(5, 2)>) WITH ('format' = 'avro');
        CREATE TABLE counts (w STRING PRIMARY KEY NOT ENFORCED, n BIGINT) WITH ('format' = 'avro');
        CREATE TABLE bytes (b BYTES) WITH ('topic' = 'counts', 'format' = 'raw');
        SET 'batch.max-rows' = '1';
        INSERT INTO words VALUES ('a', TIMESTAMP '2025-01-01 00:00:00', MAP['k', 1.5]), ('b', NULL, NULL);
        """
    )
    db.produce("words", [{"W": "a"}])
    db.execute("INSERT INTO counts SELECT w, COUNT(*) FROM words GROUP BY w HAVING COUNT(*) < 2")
    assert [tuple(row) for row in db.query("SELECT * FROM counts").to_polars().rows()] == [("b", 1)]
    assert db.query("SELECT b FROM bytes").to_polars()["b"].to_list() == [b"\x02a\x02\x02", b"\x02b\x02\x02"]
    assert db.query("SELECT CAST(m['k'] AS STRING) AS k FROM words").to_polars()["k"].to_list() == ["1.50", None, None]


def test_a_row_that_the_schema_refuses_is_rejected_alone(db):
    db.execute(
        f"""
        CREATE TABLE t (n BIGINT) WITH ('format' = 'avro', 'avro.schema' = '{STRICT}');
        INSERT INTO t VALUES (1), (NULL), (3);
        """
    )
    assert db.query("SELECT n FROM t").to_polars()["n"].to_list() == [1, 3]
    [reason] = db.query("SELECT reason FROM sys.rejects").to_polars()["reason"]
    assert "column n: the Avro schema does not allow NULL" in reason
    with pytest.raises(Error, match="does not allow NULL"):
        db.produce("t", [{"n": None}])


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("(n INT) WITH ('format' = 'avro', 'avro.schema' = '{')", "not JSON"),
        ("(m MAP<INT, INT>) WITH ('format' = 'avro')", "Avro has no type for the column m"),
        ("(n INT) WITH ('format' = 'avro', 'connector' = 'filesystem', 'path' = 'a.avro')", "messages of topics"),
    ],
)
def test_what_cannot_work_is_refused_when_the_table_is_created(db, table, complaint):
    with pytest.raises(Error, match=complaint):
        db.execute(f"CREATE TABLE t {table}")
