"""Change events in a job with workers."""

import json

import pytest

import rsqldb
from tests.rsqldb.formats.test_change_streams import event, story


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_a_truncation_reaches_every_worker(tmp_path, key):
    events, wanted = story(7, bool(key))
    earlier = [event("c", None, {"k": number}) for number in range(10, 50)]
    with rsqldb.connect(tmp_path) as db:
        db.execute("CREATE TOPIC t WITH ('shards' = '3', 'flush' = 'async')")
        db.execute(f"CREATE TABLE t (k INT {key}, a STRING, b STRING) WITH ('format' = 'debezium-json')")
        for each in (*earlier, event("t"), *events):
            db.produce("t", [json.dumps(each).encode()])
        db.execute("SET 'parallelism' = 2; SET 'batch.max-rows' = 30; CREATE TABLE copied AS SELECT * FROM t")
        assert db.query("SELECT * FROM copied ORDER BY k").to_polars().rows() == [row[:3] for row in wanted]
