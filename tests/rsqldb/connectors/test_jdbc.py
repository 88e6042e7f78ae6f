"""The `jdbc` connector, against real PostgreSQL, MariaDB and MySQL."""

import shutil
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest
import trustme

import rsqldb
from rsqldb.connectors.databases import mysql as mysql_client
from rsqldb.connectors.databases import postgres as postgres_client
from rsqldb.connectors.jdbc.sink import JdbcSink
from rsqldb_engine.runtime.checkpoint.committer import Committer
from rsqldb_storage.store import Store
from tests.database_fixtures import started
from tests.rsqldb.connectors.conftest import Remote
from tests.server.serving import until
from tools.databases import MariaDb, Postgres

AWKWARD = "a'b\"c\\d\te\nf\r%s `é😀; DROP TABLE t; --\\N"
COLUMNS = (
    "id INT, b BOOLEAN, small TINYINT, big BIGINT, f FLOAT, d DOUBLE, n DECIMAL(20, 4), s STRING, raw BYTES, day DATE,"
    " clock TIME, ts TIMESTAMP(6), ltz TIMESTAMP_LTZ(6), items ARRAY<STRING>, r ROW<x INT, y STRING>"
)
MOMENT = datetime(2024, 7, 8, 9, 10, 11, 123456)


def rows(db, sql):
    return sorted((tuple(row) for row in db.query(sql)), key=repr)


def test_every_type_is_written_and_read_back(remote):
    with rsqldb.connect() as db:
        db.execute(
            f"""SET 'table.local-time-zone' = 'Asia/Tokyo';
            CREATE TABLE t ({COLUMNS}) {remote.jdbc("Odd `name' %s")};
            INSERT INTO t VALUES (1, TRUE, -128, 9223372036854775807, 1.2345678, 0.1e0 + 0.2e0, -12.3456, '${{s}}',
                X'00ff5c', DATE '2024-02-29', TIME '23:59:58.5', TIMESTAMP '{MOMENT}', TIMESTAMP '{MOMENT}',
                ARRAY['${{s}}', NULL, 'NULL', ''], ROW(1, '${{s}}'));
            INSERT INTO t (id, s) VALUES (2, ''), (3, NULL), (4, '\\.')""",
            {"s": AWKWARD},
        )
        first, *others = rows(db, "SELECT * FROM t")
    assert first[:7] == (1, True, -128, 2**63 - 1, pytest.approx(1.2345678, rel=1e-7), 0.1 + 0.2, Decimal("-12.3456"))
    assert first[7:12] == (AWKWARD, b"\x00\xff\\", date(2024, 2, 29), time(23, 59, 58, 500000), MOMENT)
    assert first[12:] == (MOMENT.replace(hour=0, tzinfo=UTC), [AWKWARD, None, "NULL", ""], {"x": 1, "y": AWKWARD})
    assert others == [(n, *[None] * 6, text, *[None] * 7) for n, text in [(2, ""), (3, None), (4, "\\.")]]


def test_an_updating_result_is_upserted_and_deleted_by_key(remote, tmp_path):
    with rsqldb.connect(tmp_path) as db:
        db.execute(
            f"""CREATE TABLE events (k STRING, n INT);
            CREATE TABLE totals {remote.jdbc("totals")}
            AS SELECT k, SUM(n) AS n FROM events GROUP BY k HAVING SUM(n) > 0"""
        )
        db.produce("events", [{"k": k, "n": 1} for k in ("a", "A", "a ", "b")])
        until(lambda: len(remote.execute("SELECT * FROM totals")) == 4)
        db.produce("events", [{"k": "a", "n": 5}, {"k": "b", "n": -1}])
        until(lambda: sorted(remote.execute("SELECT * FROM totals")) == [("A", 1), ("a", 6), ("a ", 1)])


def test_a_refused_row_goes_alone_to_the_rejects(remote, tmp_path):
    remote.execute("CREATE TABLE t (id INT PRIMARY KEY, n SMALLINT CHECK (n <> 13), s VARCHAR(3) NOT NULL)")
    events = [{"id": n, "n": n, "s": "ok"} for n in range(40)]
    events[5]["s"], events[6]["s"], events[7]["n"] = "too long", None, 1 << 20
    with rsqldb.connect(tmp_path) as db:
        db.produce("events", [*events, {"id": 8, "n": 13, "s": "bad"}])
        db.execute(
            f"""CREATE TABLE events (id INT, n INT, s STRING);
            CREATE TABLE t (id INT PRIMARY KEY NOT ENFORCED, n INT, s STRING) {remote.jdbc("t")};
            INSERT INTO t SELECT * FROM events"""
        )
        assert rows(db, "SELECT CAST(JSON_VALUE(message, '$.id') AS INT) FROM sys.rejects") == sorted(
            [(5,), (6,), (7,), (8,), (13,)], key=repr
        )
    assert remote.execute("SELECT id, n FROM t ORDER BY id") == [(n, n) for n in range(40) if n not in (5, 6, 7, 13)]


def copy_job(remote):
    return f"CREATE TABLE events (n INT); CREATE TABLE t (n INT) {remote.jdbc('t')}; INSERT INTO t SELECT * FROM events"


def test_a_step_that_is_replayed_is_written_once(remote, tmp_path, monkeypatch):
    with monkeypatch.context() as crash, rsqldb.connect(tmp_path) as db:
        crash.setattr(Committer, "commit_checkpoint", lambda *_: None)
        db.produce("events", [{"n": 1}, {"n": 2}])
        db.execute(copy_job(remote))
    with rsqldb.connect(tmp_path) as db:
        db.produce("events", [{"n": 3}])
        db.execute(copy_job(remote))
    assert remote.execute("SELECT n FROM t ORDER BY n") == [(1,), (2,), (3,)]


def test_an_old_run_is_fenced(remote, tmp_path):
    with rsqldb.connect(tmp_path / "old") as db:
        db.execute(copy_job(remote))
    with rsqldb.connect(tmp_path / "old") as old:
        old.execute(copy_job(remote))
        shutil.copytree(tmp_path / "old", tmp_path / "new")
        with rsqldb.connect(tmp_path / "new") as new:
            new.execute(copy_job(remote))
            old.produce("events", [{"n": 1}])
            until(lambda: "has taken over" in str(rows(old, "SELECT error FROM sys.jobs")))
    assert remote.execute("SELECT * FROM t") == []


def test_a_sink_waits_through_an_outage(remote, tmp_path):
    with rsqldb.connect(tmp_path) as db:
        db.execute(copy_job(remote))
        remote.server.stop()
        try:
            db.produce("events", [{"n": 1}])
            until(lambda: rows(db, "SELECT status FROM sys.jobs") == [("retrying",)])
            assert f"127.0.0.1:{remote.server.port} is not available" in str(rows(db, "EXPLAIN JOB 't'"))
        finally:
            remote.server.start()
        until(lambda: remote.execute("SELECT * FROM t") == [(1,)])


@pytest.mark.parametrize(
    ("setup", "options", "error"),
    [
        ("CREATE TABLE t (id INT, n INT)", {}, r"needs a primary key or a unique index on \(id\)"),
        ("CREATE TABLE t (id INT PRIMARY KEY, nn INT)", {}, "has no column n; did you mean nn"),
        ("SELECT 1", {"sink.create-table": "false"}, "has no table t"),
        ("SELECT 1", {"password": "not-the-password"}, "authentication failed|Access denied"),
    ],
)
def test_a_target_that_does_not_fit_is_named(remote, setup, options, error):
    remote.execute(setup)
    table = f"CREATE TABLE t (id INT PRIMARY KEY NOT ENFORCED, n INT) {remote.jdbc('t', **options)}"
    with rsqldb.connect() as db, pytest.raises(rsqldb.Error, match=error) as raised:
        db.execute(f"{table}; INSERT INTO t VALUES (1, 1)")
    assert "not-the-password" not in str(raised.value)


def test_updates_need_a_primary_key(pg):
    with rsqldb.connect() as db, pytest.raises(rsqldb.SqlError, match="give it a PRIMARY KEY"):
        db.execute(copy_job(pg).replace("SELECT *", "SELECT SUM(n)"))


@pytest.fixture
def fetched(monkeypatch):
    """How many columns and rows each query has asked for and got."""
    queries = []
    for module in (postgres_client, mysql_client):

        def select(self, table, columns, *more, original=module.Client.select):
            blocks = list(original(self, table, columns, *more))
            queries.append((len(columns), sum(map(len, blocks))))
            yield from blocks

        monkeypatch.setattr(module.Client, "select", select)
    return queries


def products(remote, **options):
    remote.execute("CREATE TABLE products (id INT PRIMARY KEY, name VARCHAR(60), price DECIMAL(6, 2), since DATE)")
    remote.execute(
        "INSERT INTO products VALUES (1, 'Pen', 1.50, '2024-01-01'), (2, 'pen', 20, '2024-02-01'),"
        " (3, %s, 300, '2024-03-01'), (4, NULL, NULL, NULL)",
        parameters=[AWKWARD],
    )
    return f"CREATE TABLE products {remote.jdbc('products', **options)};"


def test_columns_and_filters_are_pushed_down(remote, fetched):
    cases = [
        ("id > 2", [3, 4], (1, 2)),
        ("2 >= id AND id IN (2, 4, NULL)", [2], (1, 1)),
        ("id < 3000000000", [1, 2, 3, 4], (1, 4)),
        ("price <= 20 AND since > DATE '2024-01-01'", [2], (3, 1)),
        ("name = '${s}'", [3], (2, 1)),
        ("name = 'pen'", [2], (2, 1 if remote.is_postgres else 2)),
        ("name < 'a' OR id = 4", [1, 4], (2, 4)),
        ("name < 'a'", [1], (2, 4)),
    ]
    with rsqldb.connect() as db:
        db.execute(products(remote))
        for condition, ids, asked in cases:
            result = db.query(f"SELECT id FROM products WHERE {condition}", {"s": AWKWARD})
            assert (sorted(row[0] for row in result), fetched.pop()) == (ids, asked), condition
        assert rows(db, "SELECT COUNT(*) FROM products") == [(4,)]


def crash_before_writing(monkeypatch, folder, script):
    def fail(*_):
        raise rsqldb.Error("the power is gone")

    with monkeypatch.context() as crash, rsqldb.connect(folder) as db, pytest.raises(rsqldb.Error, match="power"):
        crash.setattr(JdbcSink, "write", fail)
        db.execute(script)


def test_a_replay_reads_the_rows_that_the_first_run_read(remote, tmp_path, monkeypatch):
    script = f"{products(remote)} CREATE TABLE t (id INT) {remote.jdbc('t')}; INSERT INTO t SELECT id FROM products"
    crash_before_writing(monkeypatch, tmp_path, script)
    remote.execute("DELETE FROM products WHERE id < 3")
    with rsqldb.connect(tmp_path) as db:
        db.execute(script)
    assert remote.execute("SELECT id FROM t ORDER BY id") == [(1,), (2,), (3,), (4,)]


def lookup_job(remote, **options):
    return f"""{products(remote, **options)}
        CREATE TABLE orders (id INT, product BIGINT, pt AS PROCTIME());
        CREATE TABLE t (id INT, price DECIMAL(8, 2)) {remote.jdbc("t")};
        INSERT INTO t SELECT o.id, p.price * 2 FROM orders o
            LEFT JOIN products FOR SYSTEM_TIME AS OF o.pt p ON p.id = o.product AND p.price < 100"""


def orders(*pairs):
    return [{"id": n, "product": product} for n, product in pairs]


@pytest.mark.parametrize(("options", "price"), [({}, 14), ({"lookup.cache.ttl": "1 h"}, 3)], ids=["fresh", "cached"])
def test_a_join_looks_up_each_step_s_keys(remote, fetched, options, price):
    with rsqldb.connect() as db:
        db.produce("orders", orders((1, 1), (2, 1), (3, 3), (4, None), (5, 1 << 40)))
        db.execute(lookup_job(remote, **options))
        assert len(fetched) == 1 and fetched[0][1] <= 2
        remote.execute("UPDATE products SET price = 7 WHERE id = 1")
        db.produce("orders", orders((6, 1), (7, 2)))
        until(lambda: len(remote.execute("SELECT * FROM t")) == 7)
    expected = [(1, 3), (2, 3), (3, None), (4, None), (5, None), (6, price), (7, 40)]
    assert remote.execute("SELECT * FROM t ORDER BY id") == expected


def test_a_replay_gets_the_answers_that_the_first_run_got(remote, tmp_path, monkeypatch):
    script = lookup_job(remote)
    with rsqldb.connect(tmp_path) as db:
        db.produce("orders", orders((1, 1)))
    crash_before_writing(monkeypatch, tmp_path, script)
    remote.execute("UPDATE products SET price = 7")
    with rsqldb.connect(tmp_path) as db:
        db.produce("orders", orders((2, 1)))
        db.execute(script)
    assert remote.execute("SELECT * FROM t ORDER BY id") == [(1, 3), (2, 14)]


def test_a_lookup_by_other_columns_gives_every_match(pg):
    key = "6f1c2f0e-8a55-4c1e-9d0b-3a1f4f6f7a10"
    pg.execute(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE notes (owner uuid, mood mood, n int);"
        f"INSERT INTO notes VALUES ('{key}', 'ok', 1), ('{key}', 'ok', 2), (gen_random_uuid(), 'ok', 3)"
    )
    with rsqldb.connect() as db:
        db.produce("asks", [{"k": key, "m": "ok"}, {"k": "no uuid", "m": "ok"}, {"k": key, "m": "no\0mood"}])
        db.execute(f"CREATE TABLE notes {pg.jdbc('public.NOTES')}; CREATE TABLE asks (k STRING, m STRING)")
        join = "SELECT n FROM asks JOIN notes FOR SYSTEM_TIME AS OF PROCTIME() ON"
        assert rows(db, f"{join} k = owner AND m = mood") == [(1,), (2,)]
        assert rows(db, f"{join} UPPER(k) = UPPER(owner) AND m = 'ok'") == [(1,), (2,)]


def test_a_changed_job_deletes_the_keys_that_its_query_no_longer_gives(remote, tmp_path):
    job = "INSERT INTO big SELECT k, SUM(n) FROM events GROUP BY k HAVING SUM(n) "
    with rsqldb.connect(tmp_path) as db:
        db.execute(
            f"""CREATE TABLE events (k INT, n INT); CREATE TABLE big (k INT PRIMARY KEY, n BIGINT) {remote.jdbc("big")};
            INSERT INTO events VALUES (1, 1), (2, 5), (3, 9); {job} > 2; INSERT INTO big VALUES (4, 0)"""
        )
        db.execute(f"SET 'pipeline.on-change' = 'keep'; {job} < 7")
        assert rows(db, "SELECT * FROM big") == [(1, 1), (2, 5), (4, 0)]


@pytest.mark.parametrize("choice", ["keep", "rebuild", "afresh"])
@pytest.mark.parametrize(
    "query", ["SELECT k, n FROM events WHERE n {}", "SELECT k, MAX(n) AS n FROM events GROUP BY k HAVING MAX(n) {}"]
)
def test_a_changed_job_brings_its_table_to_the_new_result(pg, tmp_path, choice, query):
    pg.execute("CREATE TABLE t (k int PRIMARY KEY, n int CHECK (n <> 4)); INSERT INTO t VALUES (99, 0)")
    tables = (
        f"CREATE TABLE events (k INT, n INT); CREATE TABLE t {pg.jdbc('t')}; SET 'pipeline.on-change' = '{choice}';"
    )
    with rsqldb.connect(tmp_path) as db:
        db.produce("events", [{"k": n, "n": n} for n in range(6)])
        db.execute(f"{tables} INSERT INTO t {query.format('< 3')}")
        db.execute(f"{tables} INSERT INTO t {query.format('> 1')}")
        assert [message for (message,) in rows(db, "SELECT message FROM sys.rejects")] == ['{"k":4,"n":4}']
    assert pg.execute("SELECT k FROM t ORDER BY k") == [(2,), (3,), (5,), (99,)]


def test_a_copy_of_the_table_lasts_as_long_as_its_job(pg, tmp_path):
    job = f"CREATE TABLE t (id INT) {pg.jdbc('t')}; SET 'pipeline.on-change' = 'afresh'; INSERT INTO t SELECT id"
    with rsqldb.connect(tmp_path) as db:
        db.execute(f"{products(pg)} CREATE MATERIALIZED VIEW v AS SELECT COUNT(*) FROM products; {job} FROM products")
        pg.execute("DELETE FROM products WHERE id > 1", "DELETE FROM t")
        db.execute(f"REFRESH MATERIALIZED VIEW v; {job} + 10 FROM products")
        assert (rows(db, "SELECT * FROM v"), pg.execute("SELECT * FROM t")) == ([(1,)], [(11,)])
        db.execute("DROP TABLE products CASCADE")
    with Store(tmp_path) as store:
        assert not [topic.name for topic in store.topics(internal=True) if "source" in topic.name]


@pytest.mark.parametrize("kind", [Postgres, MariaDb])
def test_tls_is_verified_when_asked_for(kind, tmp_path):
    authority, server = trustme.CA(), started(kind)
    authority.cert_pem.write_to_path(tmp_path / "ours.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    authority.issue_cert(server.host).private_key_and_cert_chain_pem.write_to_path(pem := server.folder / "server.pem")
    pem.chmod(0o600)
    shutil.chown(pem, server.folder.stat().st_uid)
    keys = ("ssl_cert_file", "ssl_key_file") if kind is Postgres else ("ssl-cert", "ssl-key")
    server.settings |= {"ssl": "on", **dict.fromkeys(keys, pem)}
    with server, rsqldb.connect() as db:
        products(remote := Remote(server))
        for name, connector in [("once", remote.jdbc), ("followed", remote.cdc)]:
            table = f"CREATE TABLE {name} {{}}"
            with pytest.raises(rsqldb.Error, match="certificate"):
                db.execute(
                    table.format(connector("products", sslmode="verify-full", sslrootcert=tmp_path / "other.pem"))
                )
            db.execute(table.format(connector("products", sslmode="verify-full", sslrootcert=tmp_path / "ours.pem")))
            assert rows(db, f"SELECT COUNT(*) FROM {name}") == [(4,)]
