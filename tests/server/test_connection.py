"""`connect(url)` passes the embedded connection's tests."""

import pytest

import rsqldb
from tests.rsqldb.client.test_connection import (  # noqa: F401
    test_a_job_that_fails_later_is_logged_and_listed,
    test_a_result_as_rows_and_as_tables,
    test_a_subscription_follows_until_another_thread_closes_it,
    test_jobs_go_on_and_queries_wait_for_them,
    test_rows_with_a_primary_key_keep_to_their_shard,
    test_values_come_back_as_they_were_produced,
    test_wrong_calls,
)
from tests.server.serving import served, until
from tests.storage.servers import reserved_port


@pytest.fixture
def db(api):
    with rsqldb.connect(api.url) as connection:
        yield connection


def test_a_dropped_subscription_leaves_no_query_behind(api, db):
    db.execute("CREATE TABLE t (v INT); INSERT INTO t VALUES (1)")
    for change in db.subscribe("SELECT v FROM t"):
        assert change.row == (1,)
        break
    until(lambda: not api.service.queries)


def test_a_fault_reads_as_it_does_embedded(db):
    errors = []
    with rsqldb.connect() as embedded:
        for connection in (db, embedded):
            with pytest.raises(rsqldb.SqlError) as raised:
                connection.query("SELECT 1;\n\tSELECT 'é', nothing")
            errors.append((str(raised.value), raised.value.reason))
    assert errors[0] == errors[1]


def test_maps_rows_nulls_and_order_cross_the_wire(db):
    sql = "SELECT MAP['a', n] AS m, ROW(n, 'x') AS r, NULL AS z FROM (VALUES (1), (2)) AS t (n) ORDER BY -n"
    with rsqldb.connect() as embedded:
        assert list(db.query(sql)) == list(embedded.query(sql))


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


def test_a_restart_is_told_only_to_a_connection_that_lost_something(tmp_path, port):
    with served(tmp_path, port=port) as api:
        plain, zoned = rsqldb.connect(api.url), rsqldb.connect(api.url)
        zoned.execute("SET 'table.local-time-zone' = 'Asia/Tokyo'")
        changes = plain.subscribe("SELECT * FROM sys.rejects")
    with pytest.raises(rsqldb.Error, match="stopping"):
        next(changes)
    with served(tmp_path, port=port), plain, zoned:
        assert list(plain.query("SELECT 1")) == [(1,)]
        with pytest.raises(rsqldb.Error, match="SET"):
            zoned.query("SELECT 1")
        assert list(zoned.query("SELECT 1")) == [(1,)]
