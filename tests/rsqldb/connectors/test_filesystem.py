"""Files as pyarrow and DuckDB write and read them."""

import gzip
from datetime import UTC, date, datetime
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rsqldb

ODD_KEYS = ["a b/c+d%20", "", None, "NULL", "..", "é=x", "__HIVE_DEFAULT_PARTITION__"]


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rsqldb.connect() as db:
        yield db


def declare(db, columns, path, more="", clause=""):
    db.execute(f"CREATE TABLE t ({columns}) {clause} WITH ('connector' = 'filesystem', 'path' = '{path}' {more})")


def rows(db, sql):
    return list(db.query(sql))


@pytest.mark.parametrize("writer", ["pyarrow", "parquet", "csv", "json"])
def test_partition_folders_give_their_columns(db, writer):
    keys = ODD_KEYS[:-1]
    source = pa.table({"k": keys, "dt": [date(2025, 1, 1 + n % 2) for n in range(6)], "n": range(6)})
    if writer == "pyarrow":
        pq.write_to_dataset(source, "s", ["dt", "k"])
    else:
        duckdb.sql(f"COPY source TO 's' (FORMAT {writer}, PARTITION_BY (dt, k))")
    declare(db, "K STRING, dt DATE, n INT", "s")
    expected = [tuple(row.values()) for row in source.to_pylist()]
    assert rows(db, "SELECT * FROM t ORDER BY n") == rows(db, "SELECT k, dt, n FROM 's' ORDER BY n") == expected
    assert rows(db, "SELECT dt, COUNT(*) FROM 's/dt=2025-01-02' GROUP BY dt") == [(date(2025, 1, 2), 3)]


def test_a_condition_on_partition_columns_leaves_other_files_unread(db):
    pq.write_to_dataset(pa.table({"y": [2024, 2025, 2025], "m": [12, 1, 2], "n": [1, 2, 4]}), "s", ["y", "m"])
    Path("s/y=2024/m=12/broken.parquet").write_text("no Parquet")
    declare(db, "n INT, y INT, m INT", "s", ", 'format' = 'parquet'")
    assert rows(db, "SELECT SUM(n) FROM t WHERE y = 2025") == [(6,)]
    assert rows(db, "SELECT SUM(n) FROM t WHERE y * 100 + m > 202412 AND n < 4") == [(2,)]
    assert rows(db, "SELECT COUNT(*) FROM t WHERE y = 1999") == [(0,)]
    for sql in ("SELECT n FROM t WHERE y = 2025 OR n = 1", "SELECT n FROM t WHERE y = 2025 UNION ALL SELECT n FROM t"):
        with pytest.raises(rsqldb.Error, match=r"broken\.parquet"):
            rows(db, sql)


def test_the_rows_of_a_folder_with_a_bad_value_are_rejected(db):
    for folder, content in (("y=2025", "1,a\n"), ("y=soon", "2,b\n3,c\n")):
        Path("s", folder).mkdir(parents=True)
        Path("s", folder, "a.csv").write_text(content)
    declare(db, "n INT, y INT, s STRING", "s")
    assert rows(db, "SELECT * FROM t WHERE y > 0") == [(1, 2025, "a")]
    assert rows(db, "SELECT reason FROM sys.rejects") == [("its folder's column y: 'soon' is not an INT",)] * 2


@pytest.mark.parametrize("name", ["parquet", "csv", "json"])
def test_partitions_are_written_as_others_read_them(db, name):
    declare(db, "k STRING, n INT, dt DATE", "out", f", 'format' = '{name}'", "PARTITIONED BY (dt, k)")
    expected = [(key, n, date(2025, 1, 2)) for n, key in enumerate(ODD_KEYS)]
    db.execute("CREATE TABLE given (k STRING, n INT)")
    db.produce("given", [{"k": key, "n": n} for n, key in enumerate([*ODD_KEYS, "x" * 300])])
    db.execute("INSERT INTO t SELECT k, n, DATE '2025-01-02' FROM given")
    assert rows(db, "SELECT * FROM t ORDER BY n") == expected
    assert rows(db, "SELECT COUNT(*) FROM sys.rejects WHERE reason LIKE '%255 bytes'") == [(1,)]
    theirs = duckdb.sql(f"SELECT k, n, dt FROM read_{name}('out/dt=*/*/part-*', hive_partitioning = true) ORDER BY n")
    assert [row for row in theirs.fetchall() if row[1] not in (3, 6)] == [*expected[:3], *expected[4:6]]
    assert "PARTITIONED BY (dt, k)" in rows(db, "SHOW CREATE TABLE t")[0][0]


@pytest.mark.parametrize(("keys", "message"), [("z", "none of its physical columns"), ("a, b", "all of its columns")])
def test_partition_keys_are_checked(db, keys, message):
    with pytest.raises(rsqldb.Error, match=message):
        declare(db, "a INT, b INT", "out", clause=f"PARTITIONED BY ({keys})")


@pytest.mark.parametrize("store_schema", [False, True])
def test_int96_timestamps_keep_their_year(db, store_schema):
    times = [datetime(9999, 12, 31, 1, 2, 3, 4), datetime(1600, 1, 1), None]
    stored = pa.table({"ts": times, "instant": times, "nested": [{"items": [time]} for time in times]})
    pq.write_table(stored, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=store_schema)
    assert rows(db, "SELECT ts, nested FROM 'a.parquet'") == [(time, {"items": [time]}) for time in times]
    db.execute("SET 'table.local-time-zone' = 'Asia/Tokyo'")
    declare(db, "instant TIMESTAMP_LTZ(6)", "a.parquet")
    assert rows(db, "SELECT * FROM t") == [(time and time.replace(tzinfo=UTC),) for time in times]


@pytest.mark.parametrize("path", ["a.csv", "a.tsv", "a.csv.gz", "a.csv.zst", "a.jsonl.gz", "a.json", "a.parquet"])
def test_the_format_and_compression_follow_the_ending(db, path):
    declare(db, "n INT, s STRING", path)
    db.execute("INSERT INTO t VALUES (1, 'a, b'); INSERT INTO t VALUES (2, NULL)")
    theirs = duckdb.sql(f"FROM '{path}{'/*.parquet' * path.endswith('parquet')}' ORDER BY n").fetchall()
    assert rows(db, "SELECT * FROM t ORDER BY n") == theirs == [(1, "a, b"), (2, None)]
    duckdb.sql(f"COPY (SELECT 3 AS n, 'c' AS s) TO 'their-{path}'")
    assert rows(db, f"SELECT * FROM 'their-{path}'") == [(3, "c")]


def test_a_folder_with_no_format_is_read_by_its_files_endings(db):
    Path("in").mkdir()
    Path("in/a.csv").write_text("n\n1\n")
    Path("in/b.csv").write_text('{"n":2}\n')  # As a table of release 0.1.0 with no format writes it.
    Path("in/c.log.gz").write_bytes(gzip.compress(b'{"n": 3}'))
    pq.write_table(pa.table({"n": [4]}), "in/d.parquet")
    declare(db, "n INT", "in")
    assert rows(db, "SELECT * FROM t") == [(1,), (2,), (3,), (4,)]


def test_a_query_that_rejects_all_of_its_input_fails(db):
    Path("a.json").write_text('{"n": "x", "s": "y"}\n\n{"n": "z", "s": "1"}\n')
    declare(db, "n INT, s STRING", "a.json")
    with pytest.raises(rsqldb.Error, match=r"rejected all of its input: .*a\.json.*\"x\" is not an INT"):
        rows(db, "SELECT SUM(n) FROM t")
    with pytest.raises(rsqldb.Error, match="rejected all of its input"):
        rows(db, "SELECT CAST(s AS DATE) FROM t")
    assert rows(db, "SELECT CAST(s AS INT) FROM t") == [(1,)]
    assert rows(db, "SELECT s FROM t WHERE CAST(s AS INT) > 5") == []
