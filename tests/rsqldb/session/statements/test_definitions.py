"""Tables, views, options and settings."""

import msgpack
import pytest

import rsqldb
from rsqldb.common import metadata_table
from rsqldb_storage.messages import Messages
from rsqldb_storage.store import Store

FULL = """CREATE TABLE `my table` (
  id INT NOT NULL COMMENT 'it''s',
  `like` ROW<a INT, b ARRAY<STRING>>,
  ts TIMESTAMP,
  twice AS id * 2,
  at BIGINT METADATA FROM 'offset' VIRTUAL,
  WATERMARK FOR ts AS ts - INTERVAL '1' SECOND,
  PRIMARY KEY (id) NOT ENFORCED
) COMMENT 'all' WITH (
  'topic' = 'x',
  'format' = 'json'
)"""


def columns(db, table="t"):
    return [row[:2] for row in db.query(f"DESCRIBE {table}")]


def test_a_definition_outlasts_the_process_and_reads_back(tmp_path):
    with rsqldb.connect(tmp_path) as db:
        db.execute(f"{FULL}; CREATE VIEW v (n) AS SELECT twice FROM `my table`; CREATE TEMPORARY TABLE gone (a INT)")
    with rsqldb.connect(tmp_path) as db:
        assert list(db.query("SHOW CREATE TABLE `MY TABLE`")) == [(FULL,)]
        assert list(db.query("SHOW TABLES")) == [("my table", "topic", "x"), ("v", "view", None)]
        assert list(db.query("SHOW TABLES LIKE 'M_ %'")) == [("my table", "topic", "x")]
        assert columns(db, "v") == [("n", "INT")]
        db.execute(FULL.replace("id * 2", "ID*2 /* the same */"))


def test_a_catalog_of_a_later_release_is_refused(tmp_path):
    with Store(tmp_path) as store:
        store.create_topic("sys.catalog")
        store.write("sys.catalog", Messages.of([msgpack.packb([metadata_table.VERSION + 1, None])], ["t"]))
    for _ in range(2):  # The refusal lets go of the folder.
        with pytest.raises(rsqldb.Error, match="upgrade"):
            rsqldb.connect(tmp_path)


@pytest.mark.parametrize(
    "definition",
    [
        "(a INT, PROPERTIES ('topic' = 'x', 'format' = 'json'))",
        "(a INT) PROPERTIES (TOPIC = \"x\", data_format = 'JSON')",
        "(a INT, PROPERTIES (topic = x)) WITH ('value.format' = json)",
    ],
)
def test_options_stand_in_any_of_their_places(db, definition):
    db.execute(f"CREATE TABLE t (a INT) WITH ('topic' = 'x', 'format' = 'json'); CREATE TABLE t {definition}")
    db.produce("x", [{"a": 1}])
    assert list(db.query("SELECT * FROM t")) == [(1,)]


def test_replacing_and_hiding(db):
    db.execute("CREATE TABLE t (a INT); CREATE TABLE IF NOT EXISTS t (b INT); CREATE TEMPORARY TABLE t (c INT)")
    assert columns(db) == [("c", "INT")]
    db.execute("DROP TEMPORARY TABLE t; DROP TEMPORARY TABLE IF EXISTS t; DROP VIEW IF EXISTS v")
    assert columns(db) == [("a", "INT")]
    db.execute("CREATE OR REPLACE TABLE t (d INT)")
    assert columns(db) == [("d", "INT")]


def test_altering_keeps_the_messages(db):
    db.execute("CREATE TABLE t (a INT, b INT, z INT)")
    db.produce("t", [{"a": 1, "b": 2, "c": 3, "d": 4}, {"a": 1, "b": 5, "c": 6, "d": 7}])
    db.execute("""
        ALTER TABLE t ADD (c INT FIRST, e AS a + 1, PRIMARY KEY (a)); ALTER TABLE t MODIFY b STRING AFTER c;
        ALTER TABLE t RENAME z TO d; ALTER TABLE t RENAME TO u; ALTER TABLE IF EXISTS t DROP a
    """)
    assert [dict(row) for row in db.query("SELECT * FROM u")] == [{"c": 6, "b": "5", "a": 1, "d": 7, "e": 2}]
    db.execute("ALTER TABLE u DROP PRIMARY KEY; ALTER TABLE u DROP (b, c, d, e); ALTER TABLE u SET (tag = x)")
    assert list(db.query("SELECT * FROM u")) == []
    assert list(db.query("ALTER TABLE u RESET (tag); SELECT * FROM u")) == [(1,), (1,)]


def test_like_copies_what_it_is_told_to(db):
    db.execute(f"{FULL}; CREATE TABLE t (more INT) WITH (connector = print) LIKE `my table` (EXCLUDING ALL)")
    assert [name for name, _ in columns(db)] == ["id", "like", "ts", "more"]
    db.execute("CREATE TABLE u (twice AS id + id) LIKE `my table` (OVERWRITING GENERATED)")
    db.produce("x", [{"id": 4}])
    assert list(db.query("SELECT twice, `at` FROM u")) == [(8, 0)]


@pytest.mark.parametrize(
    ("query", "rows"),
    [("SELECT k, COUNT(*) AS n FROM t GROUP BY k", [("a", 2)]), ("SELECT COUNT(*) AS n FROM t", [(2,)])],
)
def test_a_table_made_from_an_updating_query_reads_as_its_result(db, query, rows):
    db.execute(f"CREATE TABLE t (k STRING); CREATE TABLE o AS {query}")
    for _ in range(2):
        db.execute("INSERT INTO t VALUES ('a')")
        result = list(db.query("SELECT * FROM o"))
    assert result == rows


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("CREATE TABLE §t (b INT)", "use CREATE OR REPLACE"),
        ("CREATE OR REPLACE VIEW §t AS SELECT 1", "there is a table t"),
        ("CREATE OR REPLACE VIEW §v AS SELECT * FROM v", "cannot read itself"),
        ("CREATE VIEW w (§a, b) AS SELECT 1", "each of its query's 1 columns"),
        ("CREATE TABLE §sys.u (a INT)", "no dot"),
        ("CREATE TABLE u (a INT, §a INT)", "has a column a already"),
        ("CREATE TABLE u (a §INTEGR)", "did you mean"),
        ("CREATE TABLE u (price INT, b AS §prize)", "did you mean price?"),
        ("CREATE TABLE u (price INT, PRIMARY KEY (§prize))", "did you mean price?"),
        ("CREATE TABLE u (a INT, b STRING METADATA FROM §'kay')", "did you mean key?"),
        ("CREATE TABLE u (a INT) WITH (§'topci' = 'x')", "did you mean topic?"),
        ("CREATE TABLE u (a INT) WITH (topic = x, §TOPIC = y)", "given twice"),
        ("CREATE TABLE u (a INT) WITH (topic = §'sys.jobs')", "belong to the database"),
        ("CREATE TABLE u (a INT) WITH (§path = 'x')", "goes with 'connector' = 'filesystem'"),
        ("CREATE TABLE u (a INT) WITH (format = §jsn)", "did you mean json?"),
        ("CREATE TABLE §u (a INT) WITH (connector = kafka)", "needs 'properties.bootstrap.servers'"),
        ("CREATE TABLE §u (a INT) WITH (connector = filesystem)", "needs 'path'"),
        ("CREATE TABLE §u (a INT) WITH (format = parquet)", "for files"),
        ("CREATE TABLE §u (a INT) WITH (timestamp.unit = fortnights)", "timestamp.unit"),
        ("CREATE TABLE u (a INT) WITH (watermark.max-ahead = §soon)", "a length of time"),
        ("CREATE TABLE u (a INT) WITH (§scan.startup.offset = 3)", "needs 'scan.startup.mode' = 'offset'"),
        ("CREATE TABLE u (a INT) WITH (§scan.bounded.mode = timestamp)", "needs one 'scan.bounded.timestamp'"),
        ("CREATE TABLE §u (a INT) WITH (connector = print, standard-error = maybe)", "standard-error"),
        ("CREATE TABLE §u (_weight INT)", "belongs to the engine"),
        ("§SELECT a AS _weight FROM t", "belongs to the engine"),
        ("ALTER TABLE §t DROP a", "at least one column"),
        ("ALTER TABLE §v ADD b INT", "is a view"),
        ("DROP VIEW §t", "use DROP TABLE"),
        ("DROP TABLE §sys.rejects", "belongs to the database"),
        ("INSERT INTO §sys.jobs SELECT * FROM sys.jobs", "can only be read"),
        ("INSERT INTO t (a §STRING) VALUES (1)", "of type INT"),
        ("INSERT INTO t /*+ OPTIONS(§'topci' = 'x') */ VALUES (1)", "did you mean topic?"),
        ("SET §'on-eror' = 'fail'", "did you mean on-error?"),
        ("SET 'batch.max-rows' = §'0'", "above zero"),
        ("SET 'table.local-time-zone' = §'Europe/Pariss'", "did you mean Europe/Paris?"),
        ("STOP JOB §nobody", "there is no job"),
        ("CREATE TOPIC §x WITH (storage_type = rockdb)", "did you mean"),
    ],
)
def test_a_fault_has_its_place_and_changes_nothing(db, sql, reason):
    db.execute("CREATE TABLE t (a INT); CREATE VIEW v AS SELECT a FROM t")
    with pytest.raises(rsqldb.SqlError) as raised:
        db.execute(f"CREATE TABLE before (a INT);\n{sql.replace('§', '')}")
    assert reason in raised.value.reason
    assert raised.value.place.line_and_column() == (2, sql.index("§") + 1)
    assert len(db.query("SHOW TABLES")) == 2


def test_flinks_spelling_of_a_zone(db):
    result = db.query("SET 'table.local-time-zone' = 'GMT+08:00'; SELECT CAST(TO_TIMESTAMP_LTZ(0, 3) AS STRING)")
    assert list(result) == [("1970-01-01 08:00:00.000",)]


def test_functions_are_listed(db):
    assert [name for name, *_ in db.query("SHOW FUNCTIONS LIKE '_pad'")] == ["LPAD", "RPAD"]
