"""A named subscription goes on from what was acknowledged."""

import json
import subprocess
import sys
from datetime import datetime
from itertools import islice

import httpx
import pytest

import rsqldb
from rsqldb_server.server import serving

AT = datetime(2026, 1, 2, 3, 4, 5, 678901)
SCHEMA = """
CREATE TABLE t (k STRING, n INT, ts TIMESTAMP(6));
CREATE MATERIALIZED VIEW v AS SELECT k, SUM(n) AS total, MAX(ts) AS latest FROM t GROUP BY k HAVING SUM(n) > 0;
"""


def test_it_outlasts_its_database_and_a_replaced_view(tmp_path):
    with rsqldb.connect(tmp_path) as db:
        db.execute(SCHEMA)
        with db.subscribe("SELECT * FROM v WHERE k <> ?", parameters=["z"], name="billing") as changes:
            db.produce("t", [{"k": "a", "n": 1, "ts": AT}])
            assert dict(next(changes).row) == {"k": "a", "total": 1, "latest": AT}
            changes.ack()
            db.produce("t", [{"k": "b", "n": 5}])
            assert next(changes) == ("+I", ("b", 5, None))
    with rsqldb.connect(tmp_path) as db:
        db.produce("t", [{"k": "a", "n": -1}])
        with db.subscribe("SELECT * FROM v WHERE k <> ?", parameters=["z"], name="billing") as changes:
            assert list(islice(changes, 2)) == [("+I", ("b", 5, None)), ("-D", ("a", 1, AT))]
            db.execute(SCHEMA.replace("CREATE MAT", "CREATE OR REPLACE MAT").replace("SUM(n) AS", "2 * SUM(n) AS"))
            difference = [(op[0], row) for op, row in islice(changes, 2)]
            assert difference == [("-", ("b", 5, None)), ("+", ("b", 10, None))]
        assert list(changes) == []
        with pytest.raises(rsqldb.SqlError, match="subscription_billing"):
            db.subscribe("SELECT * FROM v", name="billing")


def test_it_outlasts_a_server_over_http_and_from_python(tmp_path):
    with serving(tmp_path, None, {"port": 0}) as server, rsqldb.connect(server.url) as db:
        route = f"{server.url}/api/v1/subscriptions/feed"
        db.execute("CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2), (3)")
        assert httpx.put(route, content="SELECT n FROM t", timeout=60).status_code == 204
        assert len(db.query("SELECT * FROM subscription_feed")) == 3
        assert httpx.post(f"{route}/ack?offset=0").status_code == 204
        assert httpx.post(f"{route}/ack?offset=3").status_code == 400
    with serving(tmp_path, None, {"port": 0}) as server, rsqldb.connect(server.url) as db:
        with db.subscribe("SELECT n FROM t", name="feed") as changes:
            assert next(changes) == ("+I", (2,))
            changes.ack()
        lines = httpx.get(f"{server.url}/api/v1/subscriptions/feed?follow=false").text.splitlines()
        assert [json.loads(line)["offset"] for line in lines] == [2]


def test_consume_reads_a_view_as_a_group(tmp_path):
    command = [sys.executable, "-m", "rsqldb_cli", "consume", "v", "--data", tmp_path, "--group", "g"]

    def totals():
        return [json.loads(line)["total"] for line in subprocess.check_output(command).splitlines()]

    with serving(tmp_path, None, {"port": 0}) as server, rsqldb.connect(server.url) as db:
        db.execute(f"{SCHEMA} INSERT INTO t (k, n) VALUES ('a', 1); SELECT * FROM v")
        assert totals() == [1]
        db.execute("INSERT INTO t (k, n) VALUES ('a', 2); SELECT * FROM v")
    assert totals() == [3]
