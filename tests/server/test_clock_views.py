"""A server's views with a condition on NOW() move on with no input."""

import json
import time

import rsqldb
from tests.server.serving import served

RECENT = "SELECT id FROM {} WHERE ends > NOW()"


def test_a_read_is_as_of_the_present_also_through_a_second_view_and_over_a_file(tmp_path):
    end_ms = int(time.time() * 1000) + 1500
    offers = [{"id": 1, "ends": end_ms}, {"id": 2, "ends": 2**42}]
    (path := tmp_path / "offers.jsonl").write_text("".join(f"{json.dumps(offer)}\n" for offer in offers))
    with rsqldb.connect(tmp_path / "d") as db:
        db.execute(f"""
            CREATE TABLE sent (id INT, ends TIMESTAMP_LTZ(3));
            CREATE TABLE filed (id INT, ends TIMESTAMP_LTZ(3))
                WITH ('connector' = 'filesystem', 'path' = '{path}', 'format' = 'json');
            CREATE MATERIALIZED VIEW of_file AS {RECENT.format("filed")};
            CREATE MATERIALIZED VIEW of_topic AS {RECENT.format("sent")};
            CREATE MATERIALIZED VIEW total AS SELECT SUM(id) FROM of_topic""")
        db.produce("sent", offers)
    with served(tmp_path) as api:
        api.query("SELECT * FROM total")
        time.sleep(max(end_ms / 1000 + 0.002 - time.time(), 0))
        assert [api.query(f"SELECT * FROM {view}") for view in ("total", "of_topic", "of_file")] == [[(2,)]] * 3
