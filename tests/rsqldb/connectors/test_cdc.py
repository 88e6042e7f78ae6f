"""Change data capture from real PostgreSQL, MariaDB and MySQL."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date

import pytest

import rsqldb
from rsqldb.connectors.cdc import capture, topic
from rsqldb.connectors.cdc.mysql import events
from rsqldb.connectors.cdc.postgres import pgoutput
from rsqldb.connectors.cdc.writer import ChangeWriter
from rsqldb_engine.cluster import rescale
from rsqldb_engine.cluster.worker_pool import LocalWorkerProvider
from rsqldb_engine.runtime.options import ADDRESS_VARIABLE
from rsqldb_storage.store import Store
from tests.database_fixtures import started
from tests.rsqldb.connectors.conftest import Remote
from tests.server.serving import until
from tools.databases import MariaDb, Postgres

AWKWARD = "a'b\"c\\d\te\nf\r\b\f\v%s `é😀 \\N \\U"


def rows(db, sql):
    return sorted((tuple(row) for row in db.query(sql)), key=repr)


def source_rows(remote, sql):
    return sorted(remote.execute(sql), key=repr)


def slots(pg):
    return pg.execute("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()")


def accounts(remote, name="accounts", count=5):
    remote.execute(
        f"CREATE TABLE {name} (id INT PRIMARY KEY, balance INT)",
        f"INSERT INTO {name} VALUES {', '.join(f'({n}, 100)' for n in range(count))}",
    )
    return f"CREATE TABLE {name} {remote.cdc(name)};"


def test_a_view_follows_the_snapshot_and_every_kind_of_change(remote, tmp_path):
    script = f"{accounts(remote)} CREATE MATERIALIZED VIEW copy AS SELECT * FROM accounts"
    with rsqldb.connect(tmp_path) as db:
        db.execute(script)
        assert rows(db, "SELECT * FROM copy") == [(n, 100) for n in range(5)]
        for statement in (
            "INSERT INTO accounts VALUES (7, NULL)",
            "UPDATE accounts SET balance = id WHERE id < 3",
            "UPDATE accounts SET id = id + 10 WHERE id IN (1, 7)",
            "DELETE FROM accounts WHERE id = 2",
            "TRUNCATE TABLE accounts",
            "INSERT INTO accounts VALUES (1, 1), (2, 2)",
        ):
            remote.execute(statement)
            expected = source_rows(remote, "SELECT * FROM accounts")
            assert rows(db, "SELECT * FROM accounts") == expected
            until(lambda expected=expected: rows(db, "SELECT * FROM copy") == expected)
    remote.execute("DELETE FROM accounts WHERE id = 1")
    with rsqldb.connect(tmp_path) as db:
        db.execute(script)
        assert rows(db, "SELECT * FROM copy") == [(2, 2)]


def test_a_script_of_flink_runs_as_pasted(remote):
    remote.execute(
        "CREATE TABLE t (a VARCHAR(9), b INT, n INT, PRIMARY KEY (a, b))", "INSERT INTO t VALUES ('x', 1, 1)"
    )
    theirs = {"decoding.plugin.name": "pgoutput", "server-time-zone": "UTC", "debezium.snapshot.mode": "initial"}
    with rsqldb.connect() as db:
        db.execute(
            f"""CREATE TABLE t (
                name STRING METADATA FROM 'table_name' VIRTUAL,
                at TIMESTAMP_LTZ(3) METADATA FROM 'op_ts' VIRTUAL, N BIGINT
            ) {remote.cdc("t", **theirs)}"""
        )
        assert rows(db, "SELECT name, YEAR(at), n FROM t") == [("t", 1970, 1)]
        remote.execute("INSERT INTO t VALUES ('x', 2, 1), ('y', 1, 5)", "UPDATE t SET n = 2 WHERE b = 1")
        assert rows(db, "SELECT n FROM t WHERE at > NOW() - INTERVAL '1' HOUR") == [(1,), (2,), (2,)]


def compare_snapshot_and_log(remote, columns, values):
    """Each row comes once in the snapshot and once in the log."""
    remote.execute(
        f"CREATE TABLE t (id INT PRIMARY KEY, {', '.join(f'c{n} {kind}' for n, kind in enumerate(columns))})"
    )
    with rsqldb.connect() as db:
        for first in (0, 100):
            remote.execute(*(f"INSERT INTO t VALUES ({first + n}, {', '.join(row)})" for n, row in enumerate(values)))
            if not first:
                db.execute(f"CREATE TABLE t {remote.cdc('t')}")
            result = [tuple(row)[1:] for row in db.query("SELECT * FROM t ORDER BY id")]
        assert rows(db, "SELECT reason FROM sys.rejects") == []
    assert len(result) == 2 * len(values)
    for row, again in zip(result, result[len(values) :], strict=False):
        assert list(zip(columns, map(repr, again), strict=True)) == list(zip(columns, map(repr, row), strict=True))
    return [str(value) for value in result[0]]


def check_types(remote, cases):
    columns, first, second, expected = zip(*cases, strict=True)
    found = compare_snapshot_and_log(remote, columns, [first, second, ["NULL"] * len(columns)])
    assert list(zip(columns, found, strict=True)) == list(zip(columns, expected, strict=True))


def test_the_types_of_postgresql(pg):
    pg.execute("CREATE TYPE mood AS ENUM ('ok'); CREATE DOMAIN price AS numeric(6, 2)")
    text, key = "'" + AWKWARD.replace("'", "''") + "'", "6f1c2f0e-8a55-4c1e-9d0b-3a1f4f6f7a10"
    cases = [
        ("boolean", "true", "false", "True"),
        ("smallint", "-32768", "0", "-32768"),
        ("bigint", "9223372036854775807", "-1", "9223372036854775807"),
        ("real", "0.5", "'NaN'", "0.5"),
        ("float8", "0.1::float8 + 0.2", "'-Infinity'", "0.30000000000000004"),
        ("price", "-12.5", "0", "-12.50"),
        ("numeric", "1.5", "1e19", "1.500000000000000000"),
        ("numeric(60, 1)", "1e50", "0", f"1{'0' * 50}.0"),
        ("text", text, "''", AWKWARD),
        ("char(3)", "'a'", "''", "a  "),
        ("bytea", r"'\x005cff'", "''", r"b'\x00\\\xff'"),
        ("date", "'2024-02-29'", "'0001-01-01'", "2024-02-29"),
        ("time", "'23:59:59.25'", "'00:00'", "23:59:59.250000"),
        ("timestamp", "'2024-01-02 03:04:05.000006'", "'1900-01-01'", "2024-01-02 03:04:05.000006"),
        ("timestamptz", "'2024-01-02 03:04:05+02'", "'1900-01-01Z'", "2024-01-02 01:04:05+00:00"),
        ("interval", "'1 day 2 hours'", "'1 month'", "1 day 02:00:00"),
        ("uuid", f"'{key}'", f"'{key}'", key),
        ("jsonb", """'{"a":[1]}'""", "'null'", '{"a": [1]}'),
        ("mood", "'ok'", "'ok'", "ok"),
        ("inet", "'127.0.0.1'", "'::1'", "127.0.0.1"),
        ("int[]", "'{1,NULL}'", "'{}'", "[1, None]"),
        ("text[]", f"ARRAY[{text}, 'NULL', '', '{{,}}']", "'[2:2]={a}'", str([AWKWARD, "NULL", "", "{,}"])),
        ("price[]", "'{1}'", "'{}'", "[Decimal('1.00')]"),
    ]
    check_types(pg, cases)


def test_the_types_of_mysql(my):
    text = f"_utf8mb4 x'{AWKWARD.encode().hex()}'"
    document = '{"a": [1, -70000, 2.5, "é\\\\n", null, true, {}], "bb": 12345678901}'
    cases = [
        ("boolean", "2", "0", "True"),
        ("tinyint", "-128", "127", "-128"),
        ("smallint unsigned", "65535", "0", "65535"),
        ("mediumint", "-8388608", "1", "-8388608"),
        ("int(5) zerofill", "42", "4294967295", "42"),
        ("bigint", "-9223372036854775808", "9223372036854775807", "-9223372036854775808"),
        ("bigint unsigned", "18446744073709551615", "0", "18446744073709551615"),
        ("bit(1)", "1", "0", "True"),
        ("bit(10)", "513", "0", "513"),
        ("float", "0.5", "1.2345678", "0.5"),
        ("double", "0.1e0 + 0.2e0", "-1e300", "0.30000000000000004"),
        ("decimal(30, 12)", "-1000000001.000000001005", "0.5", "-1000000001.000000001005"),
        ("decimal(4, 4)", "-0.01", "0", "-0.0100"),
        ("decimal(60, 0)", "1000000000000000000000", "0", "1000000000000000000000"),
        ("char(100)", "'é '", "''", "é"),
        ("varchar(300)", text, "''", AWKWARD),
        ("varchar(9) character set latin1", "'é€\\t'", "'plain'", "é€\t"),
        ("text character set utf16", "'😀'", "''", "😀"),
        ("longtext", "REPEAT('ab', 3)", "REPEAT('x', 70000)", "ababab"),
        ("binary(3)", "x'5c'", "x''", r"b'\\\x00\x00'"),
        ("blob", "x'00ff'", "x''", r"b'\x00\xff'"),
        ("enum('a', 'it''s', 'c,\\\\d')", "2", "3", "it's"),
        ("set('a', 'b', 'c')", "'c,a'", "''", "a,c"),
        (
            "json",
            f"'{document}'",
            "JSON_ARRAY(1.50, DATE '2024-01-02', TIME '-01:02:03', REPEAT('x', 70000))",
            document.replace("\\\\", "\\"),
        ),
        ("year", "2155", "0", "2155"),
        ("date", "'2024-02-29'", "'1000-01-01'", "2024-02-29"),
        ("time(3)", "'23:59:59.25'", "'00:00:00'", "23:59:59.250000"),
        ("datetime", "'2024-12-31 23:59:58'", "'1000-01-01'", "2024-12-31 23:59:58"),
        ("datetime(6)", "'2024-01-02 03:04:05.000006'", "'9999-12-31'", "2024-01-02 03:04:05.000006"),
        (
            "timestamp(1) null",
            "FROM_UNIXTIME(1709164800.5)",
            "FROM_UNIXTIME(86400)",
            "2024-02-29 00:00:00.500000+00:00",
        ),
    ]
    if my.server.name == "mariadb":
        key = "6f1c2f0e-8a55-4c1e-9d0b-3a1f4f6f7a00"
        cases += [
            ("uuid", f"'{key}'", "'00000000-0000-0000-0000-000000000001'", key),
            ("inet6", "'::1'", "'::ffff:1.2.3.4'", "::1"),
        ]
    check_types(my, cases)


def test_a_row_that_does_not_fit_is_rejected_and_leaves_no_old_version(remote, tmp_path):
    accounts(remote, count=2)
    with rsqldb.connect(tmp_path) as db:
        db.execute(
            f"""CREATE TABLE accounts (id INT PRIMARY KEY NOT ENFORCED, balance TINYINT) {remote.cdc("accounts")};
            CREATE MATERIALIZED VIEW copy AS SELECT * FROM accounts"""
        )
        remote.execute("UPDATE accounts SET balance = 1000 WHERE id = 0")
        until(lambda: rows(db, "SELECT * FROM copy") == [(1, 100)])
        assert rows(db, "SELECT reason FROM sys.rejects") == [("column balance: '1000' is not a TINYINT",)]


@pytest.mark.parametrize("startup", ["initial", "latest-offset"])
def test_long_values_that_an_update_leaves_out_are_kept(pg, startup):
    pg.execute(
        "CREATE TABLE docs (id int PRIMARY KEY, n int, a text, b text);"
        "ALTER TABLE docs ALTER a SET STORAGE EXTERNAL, ALTER b SET STORAGE EXTERNAL;"
        "INSERT INTO docs SELECT n, 0, repeat(n || E'a\\t', 2000), repeat(n || 'b', 3000) FROM generate_series(1, 3) n"
    )
    with rsqldb.connect() as db:
        db.execute(
            f"""CREATE TABLE docs {pg.cdc("docs", **{"scan.startup.mode": startup})};
            CREATE MATERIALIZED VIEW copy AS SELECT * FROM docs"""
        )
        assert len(rows(db, "SELECT * FROM copy")) == (3 if startup == "initial" else 0)
        for transaction in (
            "UPDATE docs SET n = 1",
            "UPDATE docs SET a = a || 'x' WHERE id = 1; UPDATE docs SET n = 2; UPDATE docs SET n = 3",
            "UPDATE docs SET id = 9 WHERE id = 1; UPDATE docs SET id = 1 WHERE id = 2;"
            "UPDATE docs SET id = 2 WHERE id = 9",
            "ALTER TABLE docs REPLICA IDENTITY FULL; UPDATE docs SET n = 4",
        ):
            pg.execute(transaction)
            until(lambda: rows(db, "SELECT * FROM copy") == source_rows(pg, "SELECT * FROM docs"))


def test_a_transaction_is_seen_whole_across_tables(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(pgoutput, "MAX_PENDING_BYTES", 100)
    monkeypatch.setattr(events, "MAX_PENDING_BYTES", 100)
    monkeypatch.setattr(topic, "_PAGE_BYTES", 20_000)
    monkeypatch.setattr(topic, "_SNAPSHOT_STEP_PAGES", 1000)
    script = accounts(remote, "checking", 2000) + accounts(remote, "savings", 2000)

    def transfer():
        with closing(remote.server.connect(remote.database)) as connection, connection.cursor() as cursor:
            for n in range(60):
                where = f"id = {n}" if n % 20 else "TRUE"
                cursor.execute("BEGIN")
                cursor.execute(f"UPDATE checking SET balance = balance - 1 WHERE {where}")
                cursor.execute(f"UPDATE savings SET balance = balance + 1 WHERE {where}")
                cursor.execute("COMMIT")

    both = "SELECT balance, 0 AS saved FROM checking UNION ALL SELECT balance, balance FROM savings"
    with rsqldb.connect(tmp_path) as db, ThreadPoolExecutor() as pool:
        db.execute(script)
        transfers = pool.submit(transfer)
        with db.subscribe(f"SELECT SUM(balance) AS total, SUM(saved) AS saved FROM ({both})") as changes:
            for change in changes:
                assert change.row["total"] == 400_000
                if change.row["saved"] == 200_000 + 3 * 2000 + 57:
                    break
        transfers.result()


def test_a_snapshot_goes_on_after_a_restart_and_takes_in_what_changed(remote, tmp_path, monkeypatch):
    remote.execute(
        "CREATE TABLE t (k VARCHAR(20), n INT, v INT, PRIMARY KEY (k, n))",
        f"INSERT INTO t VALUES {', '.join(f'({k!r}, {n}, 0)' for k in ('a', 'B', 'c d', 'É') for n in range(5))}",
    )
    script = f"CREATE TABLE t {remote.cdc('t', **{'scan.incremental.snapshot.chunk.size': 3})}"
    chunks, copy_chunk = [], ChangeWriter.copy_chunk

    def interrupted(self, *arguments):
        chunks.append(self.state.tables)
        if len(chunks) == 4:
            raise rsqldb.Error("the power is gone")
        remote.execute(f"UPDATE t SET v = v + 1, n = n + {len(chunks) * 100} WHERE n = {len(chunks) % 5}")
        copy_chunk(self, *arguments)

    monkeypatch.setattr(ChangeWriter, "copy_chunk", interrupted)
    with rsqldb.connect(tmp_path) as db, pytest.raises(rsqldb.Error, match="power"):
        db.execute(f"{script}; SELECT * FROM t")
    remote.execute("DELETE FROM t WHERE k = 'a' AND n = 0")
    with rsqldb.connect(tmp_path) as db:
        assert rows(db, "SELECT * FROM t") == source_rows(remote, "SELECT * FROM t")
    assert chunks[4] == chunks[3] != chunks[0]


def test_columns_are_added_and_changed_at_the_source(remote, tmp_path):
    with rsqldb.connect(tmp_path) as db:
        db.execute(f"{accounts(remote, count=2)} CREATE MATERIALIZED VIEW copy AS SELECT * FROM accounts")
        remote.execute("ALTER TABLE accounts ADD tier INT DEFAULT 3", "INSERT INTO accounts VALUES (2, 5, 1)")
        until(lambda: rows(db, "SELECT * FROM copy") == [(0, 100), (1, 100), (2, 5)])
        db.execute(f"CREATE TABLE wider {remote.cdc('accounts')}")
        assert rows(db, "SELECT id, tier FROM wider") == [(0, 3), (1, 3), (2, 1)]
        change = "ALTER balance TYPE bigint USING 7" if remote.is_postgres else "MODIFY balance BIGINT AFTER tier"
        remote.execute(f"ALTER TABLE accounts {change}", "UPDATE accounts SET balance = 8 WHERE id = 2")
        until(lambda: rows(db, "SELECT * FROM copy") == source_rows(remote, "SELECT id, balance FROM accounts"))
        remote.execute("ALTER TABLE accounts DROP balance", "INSERT INTO accounts VALUES (3, 3)")
        until(lambda: "has no column balance" in str(rows(db, "SELECT error FROM sys.jobs")))


def test_a_column_that_is_replaced_or_rewritten_gets_its_new_values(pg, tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "_UPKEEP_S", 0.1)
    with rsqldb.connect(tmp_path) as db:
        db.execute(f"{accounts(pg)} CREATE MATERIALIZED VIEW copy AS SELECT * FROM accounts")
        assert rows(db, "SELECT * FROM copy") == [(n, 100) for n in range(5)]
        for migration in (
            "ALTER TABLE accounts ALTER balance TYPE int USING balance * 100",
            "ALTER TABLE accounts DROP balance, ADD balance int DEFAULT 5",
            "ALTER TABLE accounts ADD next int; UPDATE accounts SET next = id;"
            " ALTER TABLE accounts DROP balance; ALTER TABLE accounts RENAME next TO balance",
        ):
            pg.execute(migration)
            expected = source_rows(pg, "SELECT * FROM accounts")
            assert rows(db, "SELECT * FROM accounts") == expected
            until(lambda expected=expected: rows(db, "SELECT * FROM copy") == expected)


@pytest.mark.parametrize("time", ["commit", "own"])
def test_heartbeats_close_the_windows_of_a_quiet_table(remote, time):
    remote.execute("CREATE TABLE t (id INT PRIMARY KEY, ts TIMESTAMP(3))")
    column, more = ("METADATA FROM 'op_ts'", {}) if time == "commit" else ("", {"heartbeat.interval": "200 ms"})
    with rsqldb.connect() as db:
        db.execute(
            f"""CREATE TABLE t (id INT, ts TIMESTAMP_LTZ(3) {column}, WATERMARK FOR ts AS ts - INTERVAL '1' SECOND)
                {remote.cdc("t", **more)};
            CREATE TABLE counts AS SELECT window_end, COUNT(*) AS n
                FROM TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '1' SECOND) GROUP BY window_start, window_end"""
        )
        remote.execute("INSERT INTO t VALUES (1, CURRENT_TIMESTAMP(3))")
        until(lambda: rows(db, "SELECT n FROM counts") == [(1,)])


def test_the_slot_is_shared_confirmed_and_dropped_with_its_last_table(pg, tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "_UPKEEP_S", 0.05)
    with rsqldb.connect(tmp_path) as db:
        db.execute(f"{accounts(pg, 'a')} {accounts(pg, 'b')} SELECT * FROM a; SELECT * FROM b")
        assert slots(pg) == [(pg.database,)]
        [(lsn,)] = pg.execute("CREATE TABLE other AS SELECT 1", "SELECT pg_current_wal_lsn()")
        confirmed = f"SELECT confirmed_flush_lsn >= '{lsn}' FROM pg_replication_slots WHERE slot_name = '{pg.database}'"
        until(lambda: pg.execute(confirmed) == [(True,)])
        db.execute("DROP TABLE a")
        until(lambda: pg.execute("SELECT tablename FROM pg_publication_tables") == [("b",)])
    with rsqldb.connect(tmp_path) as db:
        db.execute("DROP TABLE b")
    assert slots(pg) == pg.execute("SELECT pubname FROM pg_publication") == []


@pytest.mark.parametrize("has_folder", [False, True])
def test_what_is_temporary_leaves_no_slot(pg, tmp_path, has_folder):
    with rsqldb.connect(tmp_path if has_folder else None) as db:
        db.execute(accounts(pg).replace("TABLE", "TEMPORARY TABLE" if has_folder else "TABLE"))
        assert len(rows(db, "SELECT * FROM accounts")) == 5
    until(lambda: slots(pg) == pg.execute("SELECT pubname FROM pg_publication") == [])


def lose_the_log(remote):
    if remote.is_postgres:
        until(
            lambda: (
                not remote.execute(
                    f"SELECT 1 FROM pg_replication_slots WHERE active AND slot_name = '{remote.database}'"
                )
            )
        )
        return remote.execute("SELECT pg_drop_replication_slot(current_database()::text)")
    remote.execute("FLUSH BINARY LOGS")
    last = remote.execute("SHOW BINARY LOGS")[-1][0]
    return until(lambda: len(remote.execute("FLUSH STATUS", f"PURGE BINARY LOGS TO '{last}'", "SHOW BINARY LOGS")) == 1)


def test_a_lost_log_stops_the_job_until_a_new_snapshot_is_asked_for(remote, tmp_path):
    script = f"{accounts(remote)} CREATE MATERIALIZED VIEW copy AS SELECT * FROM accounts"
    with rsqldb.connect(tmp_path) as db:
        db.execute(script)
    remote.execute("DELETE FROM accounts WHERE id > 1", "UPDATE accounts SET balance = id")
    lose_the_log(remote)
    with rsqldb.connect(tmp_path) as db:
        with pytest.raises(rsqldb.Error, match=r"(?s)have been lost: .*(is gone|has purged).*'on-expired' = 'skip'"):
            db.execute(script)
        db.execute(f"SET 'on-expired' = 'skip'; {script}")
        assert rows(db, "SELECT * FROM copy") == [(0, 0), (1, 1)]


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_job_waits_for_its_source(remote, tmp_path, has_folder):
    with rsqldb.connect(tmp_path if has_folder else None) as db:
        db.execute(f"{accounts(remote)} CREATE MATERIALIZED VIEW copy AS SELECT * FROM accounts")
        remote.server.stop() if remote.is_postgres else remote.server.kill()
        try:
            until(lambda: rows(db, "SELECT status FROM sys.jobs") == [("retrying",)])
            assert f"{remote.server.port} is not available" in str(rows(db, "EXPLAIN JOB 'copy'"))
        finally:
            remote.server.start()
        remote.execute("DELETE FROM accounts WHERE id > 0")
        until(lambda: rows(db, "SELECT * FROM copy") == [(0, 100)])
        assert rows(db, "SELECT status FROM sys.jobs") == [("running",)]


def refusal(remote, table="accounts", **options):
    with rsqldb.connect() as db, pytest.raises(rsqldb.Error) as raised:
        db.execute(f"CREATE TABLE t (id INT) {remote.cdc(table, **options)}; SELECT * FROM t")
    return str(raised.value)


@pytest.mark.parametrize(
    ("kind", "settings", "advice"),
    [
        (Postgres, {"wal_level": "replica"}, "ALTER SYSTEM SET wal_level = logical"),
        (Postgres, {"max_replication_slots": 0}, "ALTER SYSTEM SET max_replication_slots"),
        (MariaDb, {"binlog-format": "MIXED"}, "SET GLOBAL binlog_format = 'ROW'"),
    ],
)
def test_a_server_that_is_not_set_up_is_told_what_to_set(kind, settings, advice):
    with started(kind, settings) as server:
        accounts(remote := Remote(server))
        assert advice in refusal(remote)


def test_the_advice_on_rights_is_enough(remote):
    accounts(remote)
    user = f"reader_{remote.database}"
    remote.execute(f"CREATE USER {user} {'PASSWORD' if remote.is_postgres else 'IDENTIFIED BY'} 'their-secret'")
    if not remote.is_postgres:
        remote.execute(f"GRANT SELECT ON accounts TO {user}")
    login = {"username": user, "password": "their-secret"} | (
        {"publication.name": "theirs"} if remote.is_postgres else {}
    )
    for _ in range(3 if remote.is_postgres else 1):
        remote.execute(refusal(remote, **login).rpartition(" run ")[2])
    with rsqldb.connect() as db:
        db.execute(f"CREATE TABLE t {remote.cdc('accounts', **login)}")
        assert len(rows(db, "SELECT * FROM t")) == 5


def test_a_table_without_a_key_is_refused_and_can_still_be_updated(remote):
    remote.execute("CREATE TABLE t (id INT)", "INSERT INTO t VALUES (1)")
    assert "ADD PRIMARY KEY" in refusal(remote, "t")
    remote.execute("UPDATE t SET id = 2")


def test_a_table_that_is_added_gets_the_changes_of_an_open_transaction(pg):
    with rsqldb.connect() as db, closing(pg.server.connect(pg.database)) as other, ThreadPoolExecutor() as pool:
        db.execute(f"{accounts(pg, 'a')} {accounts(pg, 'b', 1)} SELECT * FROM a")
        other.execute("BEGIN; UPDATE b SET balance = 1")
        result = pool.submit(rows, db, "SELECT * FROM b")
        until(lambda: len(pg.execute("SELECT * FROM pg_publication_tables")) == 2)
        other.execute("COMMIT")
        assert result.result() == [(0, 1)]


def test_a_partitioned_table_is_one_table(pg):
    pg.execute(
        "CREATE TABLE t (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) STORED)"
        " PARTITION BY RANGE (id);"
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10); CREATE TABLE high PARTITION OF t DEFAULT;"
        "INSERT INTO t VALUES (1, 1), (11, 11)"
    )
    with rsqldb.connect() as db:
        db.execute(f"CREATE TABLE t {pg.cdc('t')}; SELECT * FROM t")
        pg.execute("UPDATE t SET id = 12 WHERE id = 1")
        assert rows(db, "SELECT * FROM t") == [(11, 11), (12, 1)]


@pytest.mark.parametrize(
    "statements",
    [
        ["SET binlog_format = 'STATEMENT'", "UPDATE accounts SET balance = 1"],
        ["SET binlog_row_image = 'MINIMAL'", "UPDATE accounts SET balance = 1"],
        ["XA START 'x'", "DELETE FROM accounts", "XA END 'x'", "XA PREPARE 'x'", "XA ROLLBACK 'x'"],
        [
            "CREATE TABLE new LIKE accounts",
            "INSERT INTO new VALUES (9, 9)",
            "RENAME TABLE accounts TO old, new TO accounts",
        ],
    ],
    ids=["statement", "minimal", "xa", "swap"],
)
def test_changes_that_the_binary_log_does_not_list_are_not_missed(my, statements):
    with rsqldb.connect() as db:
        db.execute(f"{accounts(my)} SELECT * FROM accounts")
        my.execute(*statements)
        assert rows(db, "SELECT * FROM accounts") == source_rows(my, "SELECT * FROM accounts")


def test_a_delete_that_cascades_through_other_tables_is_not_missed(my):
    declaration = accounts(my)
    my.execute(
        "CREATE TABLE banks (id INT PRIMARY KEY)",
        "CREATE TABLE `bran``ches` (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES banks (id) ON DELETE CASCADE)",
        "INSERT INTO banks SELECT id FROM accounts",
        "INSERT INTO `bran``ches` SELECT id FROM accounts",
        "ALTER TABLE accounts ADD FOREIGN KEY (id) REFERENCES `bran``ches` (id) ON DELETE CASCADE",
    )
    with rsqldb.connect() as db:
        db.execute(declaration)
        before = rows(db, "SELECT * FROM accounts")
        my.execute("DELETE FROM banks WHERE id = 1")
        assert before != rows(db, "SELECT * FROM accounts") == source_rows(my, "SELECT * FROM accounts")


def test_a_new_reader_of_a_compacted_topic_gets_the_table(pg, tmp_path):
    with rsqldb.connect(tmp_path) as db:
        db.execute(f"{accounts(pg, count=3000)} SELECT * FROM accounts")
        pg.execute("UPDATE accounts SET balance = 1", "DELETE FROM accounts WHERE id >= 2000")
        db.execute("SELECT * FROM accounts")
    for _ in range(2):
        with rsqldb.connect(tmp_path) as db:
            assert rows(db, "SELECT COUNT(*), SUM(balance) FROM accounts") == [(2000, 2000)]
        with Store(tmp_path) as store:
            store.clean()
            (name,) = (each.name for each in store.topics(internal=True) if each.name.startswith("sys.cdc."))
            assert 3000 < len(store.read(name, 0, 0).messages) < 3010


def test_a_job_on_workers_captures_and_writes(pg, tmp_path, monkeypatch):
    monkeypatch.setattr(rescale, "provider_at", lambda address: LocalWorkerProvider())
    monkeypatch.setenv(ADDRESS_VARIABLE, "threads")
    with rsqldb.connect(tmp_path) as db:
        db.execute(
            f"""{accounts(pg)} SET 'parallelism' = '2';
            CREATE TABLE counts {pg.jdbc("counts")} AS SELECT balance, COUNT(*) AS n FROM accounts GROUP BY balance"""
        )
        pg.execute("UPDATE accounts SET balance = id % 2")
        until(lambda: source_rows(pg, "SELECT * FROM counts") == [(0, 3), (1, 2)])
        join = "FROM accounts a JOIN counts FOR SYSTEM_TIME AS OF PROCTIME() c ON c.balance = a.balance"
        with pytest.raises(rsqldb.Error, match="runs in one process"):
            db.execute(f"CREATE TABLE joined AS SELECT a.id, c.n {join}")


def test_the_binary_log_gives_the_text_that_a_query_gives(my):
    """Keys from the snapshot and from the log must be the same bytes. Read as STRING, a cell is that text."""
    rng = random.Random(1)

    def digits(most):
        return "".join(rng.choices("00123456789", k=rng.randint(0, most)))

    def clock(hours):
        return f"{rng.randrange(hours)}:{rng.randrange(60)}:{rng.randrange(60)}.{digits(6)}0"

    columns = {}
    for scale in (0, 1, 8, 9, 10, 19, 30):
        whole = rng.choice([0, 1, 9, 10, 18, 35]) if scale else 27
        columns[f"decimal({whole + scale}, {scale})"] = lambda w=whole, s=scale: (
            f"{rng.choice('+-')}0{digits(w)}.{digits(s)}"
        )
    for precision in range(7):
        columns[f"time({precision})"] = lambda: f"{rng.choice(['', '-'])}{clock(rng.choice([1, 838]))}"
        columns[f"datetime({precision})"] = lambda: f"{date.fromordinal(rng.randrange(400_000, 3_600_000))} {clock(24)}"
        columns[f"timestamp({precision}) null"] = lambda: (
            f"{date.fromordinal(rng.randrange(719_170, 744_000))} {clock(24)}"
        )
    values = [", ".join(f"'{value()}'" for value in columns.values()) for _ in range(200)]
    names = [f"c{number}" for number in range(len(columns))]
    my.execute(f"CREATE TABLE t (id INT PRIMARY KEY, {', '.join(map(' '.join, zip(names, columns, strict=True)))})")
    with rsqldb.connect() as db:
        db.execute(f"CREATE TABLE t (id INT, {', '.join(f'{name} STRING' for name in names)}) {my.cdc('t')}")
        for first in (0, 1000):
            my.execute(f"INSERT INTO t VALUES {', '.join(f'({first + n}, {row})' for n, row in enumerate(values))}")
            result = [tuple(row)[1:] for row in db.query("SELECT * FROM t ORDER BY id")]
    assert result[:200] == result[200:]
